"""A checkpoint's tree with a meta tensor for each tensor, so that it can be matched before it is read."""

import copy
from typing import Any

import torch
from torch import Tensor

from torchstow.checkpoint import encoding
from torchstow.checkpoint.reader import Reader
from torchstow.formats.parsing import collector_paused
from torchstow.index.live import materialize
from torchstow.index.regions import Box
from torchstow.quant import stored
from torchstow.quant.selection import Choice
from torchstow.quant.tensor import IntxTensor
from torchstow.views.trees import map_tree


class StandIns:
    """``tree`` is a part of a reader's tree, with stand-ins. Tied tensors have the same one."""

    def __init__(self, reader: Reader, tree: Any) -> None:
        self.reader = reader
        self._by_identity: dict[Any, Tensor] = {}
        self._nodes: dict[int, Any] = {}  # by the id of the stand-in
        self._quantized: dict[tuple[int, Choice], IntxTensor] = {}
        with reader.explaining(), collector_paused():
            self.tree = map_tree(tree, self._stand_in)

    def _stand_in(self, node: Any) -> Any:
        if not stored.is_weight(node):
            return node
        identity = stored.identity(node)
        if identity not in self._by_identity:
            if isinstance(node, dict):
                stand_in = materialize(node, device="meta", leave=stored.decoded)
            else:
                stand_in = torch.empty(node.shape, dtype=node.dtype, device="meta")
            self._by_identity[identity], self._nodes[id(stand_in)] = stand_in, node
        return self._by_identity[identity]

    def narrowed(self, subtree: Any) -> "StandIns":
        """The same, with a part of ``tree`` for its tree."""
        part = copy.copy(self)
        part.tree = subtree
        return part

    def node(self, stand_in: Any) -> Any:
        """What a stand-in stands for; None for anything else."""
        return self._nodes.get(id(stand_in))

    def expect(self, subtree: Any) -> None:
        """Say that all of a part of ``tree`` is about to be read."""
        self.reader.expect(map_tree(subtree, lambda each: self._nodes.get(id(each), each)))

    def read(self, subtree: Any) -> Any:
        """A part of ``tree`` with real tensors."""
        if id(subtree) in self._nodes:
            return self.reader.weight(self._nodes[id(subtree)])
        return map_tree(
            subtree, lambda each: self.read(each) if id(each) in self._nodes else each, encoding.decode
        )

    def part(self, stand_in: Tensor, box: Box) -> Tensor:
        if id(stand_in) not in self._nodes:
            return box.of(stand_in).clone()
        return self.reader.part(self._nodes[id(stand_in)], box, stand_in.dtype)

    def quantized(self, name: str, stand_in: Tensor, choice: Choice) -> IntxTensor:
        """Kept, so that a model which has to be built twice is quantized once."""
        key = id(stand_in), choice
        if key not in self._quantized:
            self._quantized[key] = self.reader.quantized(name, self._nodes[id(stand_in)], choice)
        return self._quantized[key]
