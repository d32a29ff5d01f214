"""``torch.ops.torchstow.linear`` and ``embedding``: calling them, fake kernels, other devices.

Each has a twin for rotated weights, with one more argument. Exported programs name the ops, so an op's
signature never changes.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchstow._torch import dispatch
from torchstow.errors import TorchstowWarning
from torchstow.quant import packing, rotation
from torchstow.quant.backends import native, reference

# Derivatives of the linear op. They pass straight through the rounding of its input.


def product(*arguments: Any) -> Tensor:
    """The linear op, or its rotated twin if the last argument, the input scales, is not None."""
    if arguments[-1] is None:
        return torch.ops.torchstow.linear.default(*arguments[:-1])
    return torch.ops.torchstow.rotated_linear.default(*arguments)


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
        return product(*arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(ctx, grad)


class Transformable(torch.autograd.Function):
    """For ``torch.func`` and forward mode. This form is slower to call, and ``torch.compile`` refuses it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        return product(*arguments)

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


# `torch.ops.torchstow.linear` and `embedding`: calling them, fake kernels, other devices.

__all__ = ["kernel_path"]

SIGNATURES = {
    "linear": "(Tensor x, Tensor codes, Tensor scales, Tensor? zeros, Tensor? bias, "
    "int bits, int group_size, int rows, int columns) -> Tensor",
    "embedding": "(Tensor indices, Tensor codes, Tensor scales, Tensor? zeros, "
    "int bits, int group_size, int rows, int columns) -> Tensor",
}
SIGNATURES |= {
    f"rotated_{name}": signature.replace(") ->", ", Tensor input_scales) ->")
    for name, signature in SIGNATURES.items()
}


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        f"Torchstow's native kernels did not load ({native.load()}), so quantized layers run in plain "
        "PyTorch, which is many times slower. Reinstall torchstow where GCC or Clang is available.",
        TorchstowWarning,
        stacklevel=2,
    )


def _with_warning(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def fallback(*args: Any) -> Tensor:
        _warn_once()
        return function(*args)

    return fallback


_library = torch.library.Library("torchstow", "FRAGMENT")
for _name in SIGNATURES:
    _reference = getattr(reference, _name.removeprefix("rotated_"))
    if not native.available_paths():  # otherwise the kernels have defined the op, and serve the CPU
        _library.define(_name + SIGNATURES[_name], tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(_name, _with_warning(_reference), "CPU")
    _library.impl(_name, _reference, "CompositeExplicitAutograd")


def embedding(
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
    """Rows of a packed weight, in float32."""
    arguments = (indices, codes, scales, zeros, bits, group_size, rows, columns)
    if input_scales is None:
        return torch.ops.torchstow.embedding.default(*arguments)
    return torch.ops.torchstow.rotated_embedding.default(*arguments, input_scales)


def kernel_path() -> str:
    """Name the code that runs quantized layers on this CPU.

    The answer is ``"avx512_vnni"``, ``"avx512"``, ``"avx2"``, ``"neon_dot"`` or ``"scalar"``: the fastest
    that the CPU has, unless the environment variable ``TORCHSTOW_KERNEL_PATH`` named another at import. It is
    ``"reference"`` if the native kernels did not load. That is plain PyTorch, which also serves every
    other device.

    >>> stow.kernel_path() in {"avx512_vnni", "avx512", "avx2", "neon_dot", "scalar"}
    True
    """
    return native.current_path()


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
    # An autograd kernel registered on the op would put Python into every call, even from compiled code.
    if dispatch.is_transformed():
        return Transformable.apply(*arguments)
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return StraightThrough.apply(*arguments)
    return product(*arguments)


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


def _batched(op: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, int]]:
    """The rule for ``torch.vmap``. The ops take any leading dimensions on their first argument."""

    def rule(info: Any, dims: tuple[int | None, ...], *args: Any) -> tuple[Tensor, int]:
        first, *rest = (
            arg if dim is None else arg.movedim(dim, 0) for arg, dim in zip(args, dims, strict=True)
        )
        if all(dim is None for dim in dims[1:]):
            return op(first, *rest), 0
        samples = (
            [arg if dim is None else arg[i] for arg, dim in zip((first, *rest), dims, strict=True)]
            for i in range(info.batch_size)
        )
        return torch.stack([op(*sample) for sample in samples]), 0

    return rule


for _name in SIGNATURES:
    _op = getattr(torch.ops.torchstow, _name).default
    torch.library.register_fake(_op, _fake_linear if "linear" in _name else _fake_embedding, lib=_library)
    torch.library.register_vmap(_op, _batched(_op), lib=_library)


def _check_devices(*tensors: Tensor | None) -> None:
    # One meta tensor sends a call to the fake kernel, which would answer real input with unset memory.
    devices = {str(tensor.device) for tensor in tensors if tensor is not None}
    if len(devices) > 1:
        raise ValueError(f"all tensors must be on one device, but are on {' and '.join(sorted(devices))}")
