"""The operators on packed weights, ``torch.ops.torchstow.*``, and their derivatives.

Exported programs name an operator and its arguments, so a schema may only gain arguments with defaults.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchstow._torch import dispatch
from torchstow.errors import warn
from torchstow.quant import packing, rotation
from torchstow.quant.backends import cuda, native, reference
from torchstow.quant.config import COMPUTE_DTYPES

__all__ = ["kernel_path"]

_library = torch.library.Library("torchstow", "FRAGMENT")


def _define(schema: str) -> Any:
    name = _library.define(f"{schema} -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
    return getattr(torch.ops.torchstow, name).default


_WEIGHT = "Tensor codes, Tensor scales, Tensor? zeros"
_SIZES = "int bits, int group_size, int rows, int columns"
_REST = f"{_SIZES}, Tensor? input_scales=None"

#: ``x``, rounded to int8, times a packed weight, plus ``bias``. :func:`linear` adds its derivatives.
linear_op = _define(f"linear(Tensor x, {_WEIGHT}, Tensor? bias, {_REST})")
#: The same with ``x`` left in float.
weight_only_linear = _define(f"weight_only_linear(Tensor x, {_WEIGHT}, Tensor? bias, {_REST})")
#: How the native kernels compute that: ``x`` is split into int8 terms, whose sum is ``x`` to its last bits.
refined_linear = _define(f"refined_linear(Tensor x, {_WEIGHT}, Tensor? bias, {_REST})")
#: The gradient of ``x``. As an operator it keeps a compiler from unpacking the whole weight.
linear_backward = _define(f"linear_backward(Tensor grad, {_WEIGHT}, {_REST})")
#: Rows of a packed weight, in float32.
embedding = _define(f"embedding(Tensor indices, {_WEIGHT}, {_REST})")
#: ``rounding.search``. Only the native kernels have it.
search_grids = _define("search_grids(Tensor groups, int bits, bool zero_point, bool positive_scales)")

# Programs that Torchstow 0.1 exported call a rotated weight's operators by these names.
for _schema, _op in (
    (f"rotated_linear(Tensor x, {_WEIGHT}, Tensor? bias, {_SIZES}, Tensor input_scales)", linear_op),
    (f"rotated_embedding(Tensor indices, {_WEIGHT}, {_SIZES}, Tensor input_scales)", embedding),
):
    _library.impl(_define(_schema), _op, "CompositeImplicitAutograd")


def kernel_path() -> str:
    """Name the code that runs quantized layers on this CPU.

    The answer is ``"amx"``, ``"avx512_vnni"``, ``"avx512"``, ``"avx2"``, ``"neon_i8mm"``, ``"neon_dot"`` or
    ``"scalar"``: the fastest that the CPU has, unless the environment variable ``TORCHSTOW_KERNEL_PATH``
    named another at import. It is ``"reference"`` if the native kernels did not load. That is plain PyTorch,
    which runs on any device.
    CUDA has kernels of its own: see :doc:`/guide/devices`.

    >>> stow.kernel_path() in {"amx", "avx512_vnni", "avx512", "avx2", "neon_i8mm", "neon_dot", "scalar"}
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


def _weight_only_linear(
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
    bands = reference.bands(codes, scales, zeros, bits, group_size, rows, columns)
    if input_scales is not None:
        bands = ((band, rotation.restore_weight(values, input_scales)) for band, values in bands)
    return _times_bands(x, bands, bias, rows, columns)


def _times_bands(
    x: Tensor, bands: Iterator[tuple[slice, Tensor]], bias: Tensor | None, rows: int, columns: int
) -> Tensor:
    reference.check_linear(x, bias, rows, columns)
    products = [x.new_empty((*x.shape[:-1], 0))]
    with _no_autocast(x):
        for band, values in bands:
            products.append(F.linear(x, values.to(x.dtype), None if bias is None else bias[band].to(x.dtype)))
        return torch.cat(products, -1)


def are_few(tokens: int, bits: int) -> bool:
    """Whether the CPU's kernels multiply so many float32 tokens faster than unpacking the weight would."""
    if tokens <= 16 or bits > 8:
        return tokens <= 16
    if native.current_path() in ("avx2", "avx512"):  # which have no dot product of bytes
        return tokens <= (128 if bits <= 6 else 32)
    return tokens <= 256


def _weight_only_on_the_cpu(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None, bits: int, *rest: Any
) -> Tensor:
    if x.dtype in COMPUTE_DTYPES and (x.dtype != torch.float32 or are_few(x.shape[:-1].numel(), bits)):
        return refined_linear(x, codes, scales, zeros, bias, bits, *rest)
    rows, columns = rest[1:3]
    indices, weight = torch.arange(rows, device="cpu"), (codes, scales, zeros, bits, *rest)
    slices = packing.row_slices(rows, columns, reference.BAND)
    bands = ((band, embedding(indices[band], *weight)) for band in slices)
    return _times_bands(x, bands, bias, rows, columns)


def _linear_backward(
    grad: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bits: int,
    group_size: int,
    rows: int,
    columns: int,
    input_scales: Tensor | None = None,
) -> Tensor:
    total = grad.new_zeros((*grad.shape[:-1], columns), dtype=torch.promote_types(grad.dtype, torch.float32))
    with _no_autocast(grad):
        for band, values in reference.bands(codes, scales, zeros, bits, group_size, rows, columns):
            total = total + grad[..., band].to(total.dtype) @ values.to(total.dtype)
    return (total if input_scales is None else rotation.restore_weight(total, input_scales)).to(grad.dtype)


def autocasts(x: Tensor) -> bool:
    """Whether autocast is on for this tensor's device."""
    return torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type)


def _no_autocast(x: Tensor) -> AbstractContextManager[Any]:
    return torch.autocast(x.device.type, enabled=False) if autocasts(x) else nullcontext()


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


def _fake_linear_backward(grad: Tensor, codes: Tensor, scales: Tensor, zeros: Any, *sizes: Any) -> Tensor:
    _check_devices(grad, codes, scales, zeros)
    return grad.new_empty((*grad.shape[:-1], sizes[3]))  # the weight's columns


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
    (weight_only_linear, _weight_only_linear, _fake_linear),
    (linear_backward, _linear_backward, _fake_linear_backward),
    (embedding, reference.embedding, _fake_embedding),
):
    _library.impl(_op, _plain, "CompositeExplicitAutograd")
    torch.library.register_fake(_op, _fake, lib=_library)
    torch.library.register_vmap(_op, functools.partial(_batched, _op), lib=_library)

_library.impl(linear_op, cuda.linear, "CUDA")
if native.available_paths():  # the kernels have registered their own operators for the CPU
    _library.impl(weight_only_linear, _weight_only_on_the_cpu, "CPU")
else:
    _library.impl(linear_op, functools.partial(_without_kernels, reference.linear), "CPU")
    _library.impl(embedding, functools.partial(_without_kernels, reference.embedding), "CPU")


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
    weight_only: bool = False,
) -> Tensor:
    """``x`` times a packed weight, plus ``bias``. Gradients pass straight through the rounding of ``x``."""
    arguments = (x, codes, scales, zeros, bias, bits, group_size, rows, columns, input_scales, weight_only)
    # An autograd kernel registered on the operator would put Python into every call, even from compiled code.
    if dispatch.is_transformed():
        return _Transformable.apply(*arguments)
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return _StraightThrough.apply(*arguments)
    return _forward(*arguments)


def _forward(*arguments: Any) -> Tensor:
    return (weight_only_linear if arguments[-1] else linear_op)(*arguments[:-1])


def _keep(ctx: Any, x: Tensor, codes: Tensor, scales: Tensor, zeros: Any, bias: Any, *rest: Any) -> None:
    # Nothing writes to packed tensors, so they need no version check; and unlike
    # save_for_backward, attributes accept tensors that were loaded in inference mode.
    ctx.weight = (codes, scales, zeros, *rest[:-1])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_x = grad_bias = None
    if ctx.needs_input_grad[0]:  # the plain function can be differentiated again, and the operator can't
        grad_x = (linear_backward if torch.compiler.is_compiling() else _linear_backward)(grad, *ctx.weight)
    if ctx.needs_input_grad[4]:
        grad_bias = grad.unsqueeze(0).flatten(0, -2).sum(0, dtype=torch.float32)
    return grad_x, None, None, None, grad_bias, None, None, None, None, None, None


class _StraightThrough(torch.autograd.Function):
    """For ordinary backward passes, compiled ones too."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        _keep(ctx, *arguments)
        return _forward(*arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(ctx, grad)


class _Transformable(torch.autograd.Function):
    """For ``torch.func`` and forward mode. This form is slower to call, and ``torch.compile`` refuses it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        return _forward(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _keep(ctx, *inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(ctx, grad)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        codes, scales, zeros, *rest = ctx.weight
        return _weight_only_linear(tangents[0], codes, scales, zeros, tangents[4], *rest)
