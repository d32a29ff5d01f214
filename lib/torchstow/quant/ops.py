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

from torchstow._private import dispatch
from torchstow.errors import TorchstowWarning
from torchstow.quant import gradients, packing
from torchstow.quant.backends import native, reference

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
        return gradients.Transformable.apply(*arguments)
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return gradients.StraightThrough.apply(*arguments)
    return gradients.product(*arguments)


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
