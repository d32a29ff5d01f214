"""The least storage that keeps a tree's values and sharing."""

import copy
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from torchstow._torch.serialization import set_lazy_signs
from torchstow._torch.subclass import as_class
from torchstow.tensors import slots
from torchstow.tensors.kinds import has_storage, inner_tensors, is_dense, memory_place, storage_bytes
from torchstow.tensors.overlap import View, fill, plan
from torchstow.tensors.trees import collect, map_tree


def compact(obj: Any) -> Any:
    """Return the same tree, with the same values and sharing, on the least storage.

    A write through any tensor of the result shows in exactly the tensors that it showed in before.
    Like :meth:`~torch.Tensor.contiguous`, this copies only what it must: tensors whose storage is
    already fully used are returned as they are. ``obj`` is never changed.

    Args:
        obj: A tensor, a module, or any nesting of dicts, lists, tuples and dataclasses of them.

    >>> big = torch.arange(1000.0)
    >>> small = stow.compact({"a": big[:5], "b": big[3:8]})
    >>> small["a"].untyped_storage().nbytes()
    32
    >>> small["a"][4] = -1
    >>> small["b"]
    tensor([ 3., -1.,  5.,  6.,  7.])
    """
    by_space: dict[Hashable, dict[int, torch.Tensor]] = {}
    for node in collect(obj, torch.Tensor | nn.Module):
        for tensor in _dense_parts(node):
            space, _ = memory_place(tensor.untyped_storage())
            by_space.setdefault(space, {})[id(tensor)] = tensor
    moved: dict[int, Any] = {}
    for tensors in by_space.values():
        moved |= _compact_dense(list(tensors.values()))

    def replace(node: Any) -> Any:
        if isinstance(node, nn.Module):
            moved.update({id(tensor): replace(tensor) for tensor in _parts(node)})
            return copy.deepcopy(node, moved)
        if id(node) not in moved and hasattr(node, "__tensor_flatten__") and inner_tensors(node):
            names, context = node.__tensor_flatten__()
            inner = {name: replace(getattr(node, name)) for name in names}
            if any(new is not getattr(node, name) for name, new in inner.items()):
                new = type(node).__tensor_unflatten__(inner, context, node.shape, node.stride())
                is_parameter = isinstance(node, nn.Parameter)
                moved[id(node)] = nn.Parameter(new, node.requires_grad) if is_parameter else new
        return moved.get(id(node), node)

    return map_tree(obj, replace)


def _parts(node: Any) -> list[torch.Tensor]:
    if isinstance(node, nn.Module):
        held = [each.tensor for each in slots.registered(node).values()]
        return held + [tensor for _, tensor in slots.unregistered(node)]
    return list(inner_tensors(node).values())


def _dense_parts(node: Any) -> list[torch.Tensor]:
    if isinstance(node, torch.Tensor) and is_dense(node) and has_storage(node):
        return [node]
    return [tensor for part in _parts(node) for tensor in _dense_parts(part)]


def _view(tensor: torch.Tensor) -> View:
    _, address = memory_place(tensor.untyped_storage())
    size = tensor.element_size()
    return View(address + int(tensor.storage_offset()) * size, tuple(tensor.shape), tensor.stride(), size)


def _compact_dense(tensors: list[torch.Tensor]) -> dict[int, torch.Tensor]:
    """New tensors for those of one address space that have to move, by the ``id`` of the old."""
    views = list(map(_view, tensors))

    def read(i: int) -> torch.Tensor:
        start = int(tensors[i].storage_offset()) * views[i].itemsize
        return storage_bytes(tensors[i].untyped_storage())[start : start + views[i].span]

    moved = {}
    for buffer in plan(views):
        whole = buffer.verbatim is not None or not buffer.nbytes
        if whole and all(tensors[i].untyped_storage().nbytes() == buffer.nbytes for i in buffer.members):
            continue
        data = fill(buffer, views, read, tensors[0].device)
        storage = (data if buffer.verbatim is None else data.clone()).untyped_storage()
        for i, view in buffer.members.items():
            old = tensors[i]
            new = torch.empty(0, dtype=old.dtype, device=old.device)
            new.set_(storage, view.start // view.itemsize, view.shape, view.stride)
            set_lazy_signs(new, conj=old.is_conj(), neg=old.is_neg())
            if type(old) is not torch.Tensor:
                new = as_class(new, type(old))
            vars(new).update(vars(old))
            moved[id(old)] = new.requires_grad_(old.requires_grad)
    return moved
