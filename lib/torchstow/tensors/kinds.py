"""Questions about one live tensor: what kind it is, where its values lie, and whether another is the same."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

#: The devices whose tensors have no storage to look into.
NO_STORAGE = ("lazy", "xla")
_MAPPED = "_torchstow_mapped"


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor is strides over one storage, on any device: not sparse, lazy or a wrapper."""
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and tensor.layout is torch.strided
        and not (tensor.is_nested or nn.parameter.is_lazy(tensor))
    )


def is_dense(tensor: Tensor) -> bool:
    """Whether a tensor is plain, and its storage holds its values as they are."""
    return is_plain(tensor) and not (tensor.is_meta or tensor.is_quantized)


def has_storage(tensor: Tensor) -> bool:
    """Whether a tensor is plain, and has a storage."""
    return is_plain(tensor) and tensor.device.type not in NO_STORAGE


def inner_tensors(tensor: Tensor) -> dict[str, Tensor]:
    """What a wrapper such as ``IntxTensor`` or ``DTensor`` is made of, by attribute; nothing for others."""
    if not hasattr(tensor, "__tensor_flatten__") or tensor.is_nested:
        return {}
    parts = {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
    return {name: part for name, part in parts.items() if isinstance(part, Tensor)}


def cloned(node: Any) -> Any:
    """For ``map_tree``, to copy a tree with its tensors."""
    return node.detach().clone() if isinstance(node, Tensor) else node


def storage_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def memory_place(storage: torch.UntypedStorage) -> tuple[Hashable, int]:
    """An address space, and where the storage begins in it. Storages overlap only within one space.

    Two storages can wrap one NumPy or CuPy array, so addresses are used where there are any. On other
    devices ``data_ptr`` may be a handle: on an Apple GPU, those of separate buffers are a few bytes apart.
    There each storage is a space of its own. Valid while the storage lives.
    """
    if storage.device.type in ("cpu", "cuda"):
        return storage.device, storage.data_ptr()
    return (storage.device, id(storage)), 0


def identity(tensor: Tensor) -> Hashable:
    """Equal for tied tensors: those that show the same memory in the same way. Valid while they live.

    >>> x = torch.ones(4)
    >>> identity(x) == identity(x.detach()), identity(x) == identity(x[1:])
    (True, False)
    """
    if parts := inner_tensors(tensor):
        return tuple(map(identity, parts.values())), tensor.shape
    if not has_storage(tensor) or not tensor.numel():
        return id(tensor)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return id(tensor.untyped_storage()), tensor.dtype, layout


def same_values(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors are equal, counting NaN as equal to NaN."""
    if identity(first) == identity(second):
        return True
    if first.shape != second.shape:
        return False
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


def mark_mapped(tensor: Tensor, intact: Callable[[], bool]) -> None:
    """Note, on the storage itself, that it is a view of a file, and how to ask if that file is as it was."""
    setattr(tensor.untyped_storage(), _MAPPED, intact)


def is_intact(tensor: Tensor) -> bool:
    """False for a mapped tensor whose file has been written over. Reading it could then crash."""
    return getattr(tensor.untyped_storage(), _MAPPED, lambda: True)()


def is_mapped(tensor: Tensor) -> bool:
    """Whether ``load_model`` left this tensor, or a part of it, on a file's mapping."""
    if parts := inner_tensors(tensor):
        return any(map(is_mapped, parts.values()))
    return has_storage(tensor) and hasattr(tensor.untyped_storage(), _MAPPED)
