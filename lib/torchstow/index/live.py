"""Between an index's tree and a tree of live tensors, in both directions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torchstow._private.serialization import set_lazy_signs
from torchstow.errors import DamagedFileError, UnsupportedError
from torchstow.index import limits
from torchstow.index.blocks import Block, MemoryBlock
from torchstow.index.composites import STORAGES, put_together, take_apart
from torchstow.index.nodes import PLAIN, Composite, Stored, Traits, with_traits
from torchstow.progress import Progress, silent
from torchstow.views.layout import measure
from torchstow.views.snapshots import Snapshot
from torchstow.views.tensors import NO_STORAGE, has_storage, is_dense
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
    on_map: Callable[[torch.Tensor], None] | None = None,
    progress: Progress = silent,
) -> Any:
    """Turn an index's tree into tensors that share storage as they did. What is copied is checked."""
    target = torch.device(device)
    mmap = mmap and target.type == "cpu"
    home = torch.device("cpu") if target.type in NO_STORAGE else target  # where storages are made
    first: dict[Block, torch.Tensor] = {}

    def dense(node: Stored) -> torch.Tensor:
        block = node.block
        if block not in first:
            mapped = block.map(node.dtype) if mmap else None
            if mapped is not None:
                first[block] = mapped
                if on_map:
                    on_map(mapped)
                return mapped.as_strided_(node.shape, node.stride, node.offset)
            if target.type == "meta":
                first[block] = torch.empty(block.nbytes, dtype=torch.uint8, device=target)
            else:
                data = block.read(0, block.nbytes)
                borrowed = type(block) is MemoryBlock or data.untyped_storage().nbytes() != data.nbytes
                first[block] = data.to(home, copy=borrowed)
                progress(block.nbytes)
        tensor = torch.empty(0, dtype=node.dtype, device=home)
        return tensor.set_(first[block].untyped_storage(), node.offset, node.shape, node.stride).to(target)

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

    def __init__(
        self, expand: Callable[[Any], Any] = lambda node: node, leave: Callable[[Any], Any] | None = None
    ) -> None:
        super().__init__(self._describe, leave)
        self._expand = expand

    def once(self, tree: Any) -> Any:
        try:
            return self.map(tree)
        finally:
            vars(self).clear()  # it refers to itself; don't leave the tensors to the cycle collector

    def _describe(self, node: Any) -> Any:
        if isinstance(node, torch.Tensor) and is_dense(node):
            if node.ndim > limits.MAX_DIMENSIONS:
                limits.check("A tensor's number of dimensions", node.ndim, limits.MAX_DIMENSIONS)
            if not (node.is_cpu or has_storage(node)):
                return with_traits(self.map(node.detach().cpu()), _traits(node))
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
        if composite.kind == "sparse":
            _check_readable(composite)
        composite.parts = self.map(composite.parts)
        if composite.kind == "jagged":
            composite.traits = Traits(node.requires_grad, isinstance(node, nn.Parameter))
        elif composite.kind != "storage":
            composite.traits = _traits(node)
        return composite


def _check_readable(composite: Composite) -> None:
    try:
        put_together(composite, composite.parts)
    except DamagedFileError as error:
        raise UnsupportedError(
            f"A sparse tensor of shape {composite.shape} breaks torch's rules for its indices "
            f"({error.__cause__}), so it would not load. Build it with check_invariants=True."
        ) from None


def _traits(tensor: torch.Tensor) -> Traits:
    cls, conj, neg = type(tensor), tensor.is_conj(), tensor.is_neg()
    if cls is torch.Tensor and not (tensor.requires_grad or conj or neg or vars(tensor)):
        return PLAIN
    parameter = issubclass(cls, nn.Parameter)
    subclass = None if cls in (torch.Tensor, nn.Parameter, Snapshot) else cls
    return Traits(tensor.requires_grad, parameter, conj, neg, dict(vars(tensor)) or None, subclass)
