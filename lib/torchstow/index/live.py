"""Between an index's tree and a tree of live tensors, in both directions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torchstow._private.serialization import set_lazy_signs
from torchstow.index.blocks import Block, MemoryBlock
from torchstow.index.composites import STORAGES, put_together, take_apart
from torchstow.index.nodes import PLAIN, Composite, Stored, Traits
from torchstow.views.compacting import is_dense
from torchstow.views.layout import measure
from torchstow.views.trees import Mapper


def settable(attributes: Any, cls: type) -> dict[str, Any]:
    """The attributes from a file that would shadow nothing on an instance of ``cls``."""
    if not isinstance(attributes, dict):
        return {}
    return {
        name: value
        for name, value in dict.items(attributes)
        if type(name) is str and not name.startswith("__") and not hasattr(cls, name)
    }


def materialize(
    tree: Any,
    *,
    device: torch.device | str = "cpu",
    mmap: bool = True,
    leave: Callable[[Any], Any] | None = None,
) -> Any:
    """Turn an index's tree into tensors that share storage as they did. What is copied is checked."""
    target = torch.device(device)
    mmap = mmap and target.type == "cpu"
    first: dict[Block, torch.Tensor] = {}

    def dense(node: Stored) -> torch.Tensor:
        block = node.block
        if block not in first:
            mapped = block.map(node.dtype) if mmap else None
            if mapped is not None:
                first[block] = mapped
                return mapped.as_strided_(node.shape, node.stride, node.offset)
            if target.type == "meta":
                first[block] = torch.empty(block.nbytes, dtype=torch.uint8, device=target)
            else:
                data = block.read(0, block.nbytes)
                first[block] = data.to(target, copy=bool(data.storage_offset()))
        tensor = torch.empty(0, dtype=node.dtype, device=target)
        return tensor.set_(first[block].untyped_storage(), node.offset, node.shape, node.stride)

    def visit(node: Any) -> Any:
        if type(node) is Stored:
            tensor = dense(node)
        elif type(node) is Composite:
            tensor = put_together(node, mapper.map(node.parts))
        else:
            return node
        return tensor if node.traits is PLAIN else _dress(tensor, node.traits, mapper)

    mapper = Mapper(visit, leave)
    try:
        return mapper.map(tree)
    finally:
        # ``visit`` and the mapper refer to each other; don't leave the tensors to the cycle collector.
        first.clear()
        vars(mapper).clear()


def _dress(tensor: torch.Tensor, traits: Traits, mapper: Mapper) -> torch.Tensor:
    set_lazy_signs(tensor, conj=traits.conj and tensor.is_complex(), neg=traits.neg)
    trainable = traits.requires_grad and (tensor.is_floating_point() or tensor.is_complex())
    tensor = nn.Parameter(tensor, trainable) if traits.parameter else tensor.requires_grad_(trainable)
    if traits.attributes:
        vars(tensor).update(mapper.map(settable(traits.attributes, nn.Parameter)))
    return tensor


def read_tensor(node: Stored) -> torch.Tensor:
    """One tensor's values, checked, reading only its own stretch of its block."""
    view = node.view
    data = node.block.read(view.start, view.start + view.span) if view.span else None
    if data is None:
        return torch.empty(node.shape, dtype=node.dtype, device="cpu")
    tensor = data.view(node.dtype).as_strided(node.shape, node.stride)
    set_lazy_signs(tensor, conj=node.traits.conj and tensor.is_complex(), neg=node.traits.neg)
    return tensor


class Describer(Mapper):
    """Turns live tensors into an index's nodes, without copying. Unknown subclasses stay as they are.

    ``expand`` may give a tree to describe in place of any other object.
    """

    def __init__(self, expand: Callable[[Any], Any] = lambda node: node) -> None:
        super().__init__(self._describe)
        self._expand = expand

    def once(self, tree: Any) -> Any:
        try:
            return self.map(tree)
        finally:
            vars(self).clear()  # it refers to itself; don't leave the tensors to the cycle collector

    def _describe(self, node: Any) -> Any:
        if isinstance(node, torch.Tensor) and is_dense(node):
            block = MemoryBlock(node.untyped_storage())
            stored = Stored(block, node.dtype, tuple(node.shape), node.stride(), int(node.storage_offset()))
            reach = measure(stored.shape, stored.stride)[0]
            if reach and (stored.offset + reach) * stored.dtype.itemsize > block.nbytes:
                return node  # its storage was freed, as FSDP does; the writer refuses it by name
            stored.traits = _traits(node)
            return stored
        if (expanded := self._expand(node)) is not node:
            return self.map(expanded)
        composite = take_apart(node) if isinstance(node, (torch.Tensor, *STORAGES)) else None
        if composite is None:
            return node
        composite.parts = self.map(composite.parts)
        if composite.kind == "jagged":
            composite.traits = Traits(node.requires_grad, isinstance(node, nn.Parameter))
        elif composite.kind != "storage":
            composite.traits = _traits(node)
        return composite


def _traits(tensor: torch.Tensor) -> Traits:
    cls, conj, neg = type(tensor), tensor.is_conj(), tensor.is_neg()
    if cls is torch.Tensor and not (tensor.requires_grad or conj or neg or vars(tensor)):
        return PLAIN
    parameter = issubclass(cls, nn.Parameter)
    subclass = None if parameter or cls is torch.Tensor else cls
    return Traits(tensor.requires_grad, parameter, conj, neg, dict(vars(tensor)) or None, subclass)
