"""The operators on packed weights, ``torch.ops.torchstow.linear`` and ``embedding``, with their derivatives.

Exported programs name an operator and its arguments, so a schema may only gain arguments with defaults.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchstow._torch import dispatch
from torchstow.errors import warn
from torchstow.quant import packing, rotation
from torchstow.quant.backends import native, reference

__all__ = ["kernel_path"]

_library = torch.library.Library("torchstow", "FRAGMENT")


def _define(schema: str) -> Any:
    name = _library.define(f"{schema} -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
    return getattr(torch.ops.torchstow, name).default


_WEIGHT = "Tensor codes, Tensor scales, Tensor? zeros"
_SIZES = "int bits, int group_size, int rows, int columns"

#: ``x`` times a packed weight, plus ``bias``. It has no derivative: :func:`linear` adds that.
linear_op = _define(f"linear(Tensor x, {_WEIGHT}, Tensor? bias, {_SIZES}, Tensor? input_scales=None)")
#: Rows of a packed weight, in float32.
embedding = _define(f"embedding(Tensor indices, {_WEIGHT}, {_SIZES}, Tensor? input_scales=None)")
#: ``rounding.search`` without importances. Only the native kernels have it.
search_grids = _define("search_grids(Tensor groups, int bits, bool zero_point, bool positive_scales)")

# Programs that Torchstow 0.1 exported call a rotated weight's operators by these names.
for _schema, _op in (
    (f"rotated_linear(Tensor x, {_WEIGHT}, Tensor? bias, {_SIZES}, Tensor input_scales)", linear_op),
    (f"rotated_embedding(Tensor indices, {_WEIGHT}, {_SIZES}, Tensor input_scales)", embedding),
):
    _library.impl(_define(_schema), _op, "CompositeImplicitAutograd")


def kernel_path() -> str:
    """Name the code that runs quantized layers on this CPU.

    The answer is ``"avx512_vnni"``, ``"avx512"``, ``"avx2"``, ``"neon_dot"`` or ``"scalar"``: the fastest
    that the CPU has, unless the environment variable ``TORCHSTOW_KERNEL_PATH`` named another at import. It is
    ``"reference"`` if the native kernels did not load. That is plain PyTorch, which runs on any device.

    >>> stow.kernel_path() in {"avx512_vnni", "avx512", "avx2", "neon_dot", "scalar"}
    True
    """
    return native.current_path()


@functools.cache
def _say_how_to_get_the_kernels() -> None:
    warn(
        f"Torchstow's native kernels did not load ({native.load()}), so on the CPU quantized layers run in "
        "plain PyTorch, which is slower. To get them, install a wheel, or install a C++ compiler (GCC or "
        "Clang) and repeat your pip install with --force-reinstall --no-deps --no-cache-dir."
    )


def _without_kernels(function: Callable[..., Tensor], *args: Any) -> Tensor:
    _say_how_to_get_the_kernels()
    return function(*args)


def _check_devices(*tensors: Tensor | None) -> None:
    # One meta tensor sends a call to the fake kernel, which would answer real input with unset memory.
    devices = {str(tensor.device) for tensor in tensors if tensor is not None}
    if len(devices) > 1:
        raise ValueError(f"all tensors must be on one device, but are on {' and '.join(sorted(devices))}")


def _fake_linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bias: Tensor | None,
    bits: int,
    group_size: int,
    rows: int,
    columns: int,
    input_scales: Tensor | None = None,
) -> Tensor:
    _check_devices(x, codes, scales, zeros, bias, input_scales)
    packing.check_input_scales(input_scales, columns)
    packing.check(codes, scales, zeros, bits, group_size, rows, columns)
    reference.check_linear(x, bias, rows, columns)
    return x.new_empty((*x.shape[:-1], rows))


def _fake_embedding(
    indices: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bits: int,
    group_size: int,
    rows: int,
    columns: int,
    input_scales: Tensor | None = None,
) -> Tensor:
    _check_devices(indices, codes, scales, zeros, input_scales)
    packing.check_input_scales(input_scales, columns)
    reference.check_embedding(indices)
    packing.check(codes, scales, zeros, bits, group_size, rows, columns)
    return codes.new_empty((*indices.shape, columns), dtype=torch.float32)


def _batched(op: Callable[..., Tensor], info: Any, dims: Any, *args: Any) -> tuple[Tensor, int]:
    """The rule for ``torch.vmap``. The operators take any leading dimensions on their first argument."""
    moved = [arg if dim is None else arg.movedim(dim, 0) for arg, dim in zip(args, dims, strict=True)]
    if all(dim is None for dim in dims[1:]):
        return op(*moved), 0
    samples = (
        [arg if dim is None else arg[i] for arg, dim in zip(moved, dims, strict=True)]
        for i in range(info.batch_size)
    )
    return torch.stack([op(*sample) for sample in samples]), 0


for _op, _plain, _fake in (
    (linear_op, reference.linear, _fake_linear),
    (embedding, reference.embedding, _fake_embedding),
):
    if not native.available_paths():  # once loaded, the kernels have registered themselves for the CPU
        _library.impl(_op, functools.partial(_without_kernels, _plain), "CPU")
    _library.impl(_op, _plain, "CompositeExplicitAutograd")
    torch.library.register_fake(_op, _fake, lib=_library)
    torch.library.register_vmap(_op, functools.partial(_batched, _op), lib=_library)


def linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bias: Tensor | None,
    bits: int,
    group_size: int,
    rows: int,
    columns: int,
    input_scales: Tensor | None = None,
) -> Tensor:
    """``x`` times a packed weight, plus ``bias``. Gradients pass straight through the rounding of ``x``."""
    arguments = (x, codes, scales, zeros, bias, bits, group_size, rows, columns, input_scales)
    # An autograd kernel registered on the operator would put Python into every call, even from compiled code.
    if dispatch.is_transformed():
        return Transformable.apply(*arguments)
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return StraightThrough.apply(*arguments)
    return linear_op(*arguments)


def _keep(ctx: Any, x: Tensor, codes: Tensor, scales: Tensor, zeros: Any, bias: Any, *rest: Any) -> None:
    # Nothing writes to packed tensors, so they need no version check; and unlike
    # save_for_backward, attributes accept tensors that were loaded in inference mode.
    ctx.weight, ctx.input_scales = (codes, scales, zeros, *rest[:-1]), rest[-1]


def _times_weight(grad: Tensor, weight: tuple[Any, ...]) -> Tensor:
    """Only a band of the weight is in float at a time. A compiler fuses the unpacking, and gets all of it."""
    if torch.compiler.is_compiling():
        return grad.float() @ reference.dequantize(*weight)
    total = grad.new_zeros((*grad.shape[:-1], weight[-1]), dtype=torch.float32)
    for rows, values in reference.bands(*weight):
        total = total + grad[..., rows].float() @ values
    return total


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_x = grad_bias = None
    if ctx.needs_input_grad[0]:
        grad_x = _times_weight(grad, ctx.weight)
        if ctx.input_scales is not None:
            grad_x = rotation.restore_weight(grad_x, ctx.input_scales)
        grad_x = grad_x.to(grad.dtype)
    if ctx.needs_input_grad[4]:
        grad_bias = grad.unsqueeze(0).flatten(0, -2).sum(0, dtype=torch.float32)
    return grad_x, None, None, None, grad_bias, None, None, None, None, None


class StraightThrough(torch.autograd.Function):
    """For ordinary backward passes, compiled ones too."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        _keep(ctx, *arguments)
        return linear_op(*arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(ctx, grad)


class Transformable(torch.autograd.Function):
    """For ``torch.func`` and forward mode. This form is slower to call, and ``torch.compile`` refuses it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        return linear_op(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _keep(ctx, *inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(ctx, grad)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        of_x, of_bias = tangents[0], tangents[4]
        inputs = of_x.float() if ctx.input_scales is None else rotation.rotate_inputs(of_x, ctx.input_scales)
        tangent = inputs @ reference.dequantize(*ctx.weight).T
        return (tangent if of_bias is None else tangent + of_bias).to(of_x.dtype)
