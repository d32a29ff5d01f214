"""The private torch calls behind tensor flags, rare layouts, and the names that a ``.pt`` file uses."""

from typing import Any

import torch


def rebuild_function(name: str) -> Any:
    """The function that stock ``torch.load`` calls to make a ``name``. Files name it; we never call it."""
    return getattr(torch._tensor if name.startswith("from_type") else torch._utils, f"_rebuild_{name}")


def set_lazy_signs(tensor: torch.Tensor, *, conj: bool, neg: bool) -> None:
    """Mark a tensor as conjugated or negated without touching its bytes."""
    if conj:
        torch._C._set_conj(tensor, True)
    if neg:
        torch._C._set_neg(tensor, True)


def coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Indices and values, also of a tensor that is not coalesced."""
    return tensor._indices(), tensor._values()


def nested_parts(tensor: Any) -> tuple[torch.Tensor, ...]:
    """A strided nested tensor's buffer, sizes, strides and offsets."""
    return (
        tensor.values(),
        tensor._nested_tensor_size(),
        tensor._nested_tensor_strides(),
        tensor._nested_tensor_storage_offsets(),
    )


def nested_from_parts(*parts: torch.Tensor) -> torch.Tensor:
    return torch._nested_view_from_buffer(*parts)


def ragged_dim(tensor: Any) -> int:
    return int(tensor._ragged_idx)


def empty_quantized(dtype: torch.dtype, shape: tuple[int, ...], parameters: tuple[Any, ...]) -> torch.Tensor:
    """``parameters`` is (scale, zero point), or (scales, zero points, axis)."""
    if len(parameters) == 2:
        scale, zero = parameters
        return torch._empty_affine_quantized(shape, scale=scale, zero_point=zero, dtype=dtype, device="cpu")
    scales, zeros, axis = parameters
    return torch._empty_per_channel_affine_quantized(
        shape, scales=scales, zero_points=zeros, axis=axis, dtype=dtype, device="cpu"
    )


def typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> Any:
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def untyped_storage(storage: Any) -> torch.UntypedStorage:
    return getattr(storage, "_untyped_storage", storage)


def reduce_jagged(values: Any, offsets: Any, lengths: Any, dim: int, requires_grad: bool) -> tuple[Any, Any]:
    from torch.nested._internal.nested_tensor import _rebuild_njt

    fields = {"values": values, "offsets": offsets, "lengths": lengths, "_ragged_idx": dim}
    return _rebuild_njt, ({**fields, "requires_grad": requires_grad},)


def safe_mode_names() -> list[str]:
    """The classes and functions that ``torch.load`` allows a file to name, before anyone adds more."""
    from torch._weights_only_unpickler import _get_allowed_globals

    return sorted(_get_allowed_globals())
