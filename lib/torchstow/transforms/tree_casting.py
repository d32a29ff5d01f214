"""A cast of an index's tree. Nothing is read until the writer asks for it."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from torchstow.index import blocks
from torchstow.index.blocks import Block, ComputedBlock, as_buffer
from torchstow.index.live import materialize, read_tensor
from torchstow.index.nodes import Composite, Stored, is_tensor
from torchstow.index.repacking import pack
from torchstow.quant import stored
from torchstow.transforms.casting import Cast
from torchstow.transforms.streaming import blaming_damage, runs
from torchstow.views.trees import dotted, map_tree, walk


class _CastBlock(ComputedBlock):
    """Another block's elements in a new dtype. It is written a piece at a time, however large it is."""

    def __init__(self, name: str, block: Block, old: torch.dtype, new: torch.dtype, cast: Cast) -> None:
        flat = Stored(block, old, (block.nbytes // old.itemsize,), (1,))
        super().__init__(flat.shape[0] * new.itemsize, lambda: cast(name, read_tensor(flat)), [block])
        self._name, self._old, self._cast = name, old, cast

    def pieces(self) -> Iterator[memoryview]:
        with blaming_damage(self):
            for values in runs(self.inputs[0], self._old, max(1, blocks.CHUNK // 16)):
                yield as_buffer(self._cast(self._name, values).view(torch.uint8))


def _relabelled(name: str, node: dict[str, Any], cast: Cast) -> dict[str, Any]:
    """A quantized weight only changes the dtype that it reports. Only float16 can overflow."""
    weight = materialize(node, device="meta", leave=stored.decoded)
    if cast.changes(name, weight.dtype) and cast.dtype is torch.float16:
        weight = materialize(node, mmap=False, leave=stored.decoded)
    fields = stored.encode(cast(name, weight))  # type: ignore[arg-type]
    return node | {field: value for field, value in fields.items() if not isinstance(value, torch.Tensor)}


def cast_tree(tree: Any, cast: Cast) -> Any:
    """Cast whole blocks, once they hold nothing but what the tensors show. That keeps the sharing."""
    if (dtype := cast.dtype) is None:
        return tree
    tree = pack(tree)
    weights = [(path, node) for path, node in walk(tree, stored.is_weight) if stored.is_weight(node)]
    cast.keep_scales((dotted(path), node) for path, node in weights if is_tensor(node))
    made: dict[tuple[Block, torch.dtype], Block] = {}
    replaced: dict[int, Any] = {}

    def dense(name: str, node: Any) -> Any:
        if type(node) is not Stored or not cast.changes(name, node.dtype):
            return node
        if (node.block, node.dtype) not in made:
            made[node.block, node.dtype] = _CastBlock(name, node.block, node.dtype, dtype, cast)
        return Stored(made[node.block, node.dtype], dtype, node.shape, node.stride, node.offset, node.traits)

    for path, node in weights:
        name = dotted(path)
        if id(node) in replaced:
            continue
        if stored.is_encoded(node):
            replaced[id(node)] = _relabelled(name, node, cast)
        elif type(node) is Composite and node.kind != "storage" and cast.changes(name, node.dtype):
            parts = tuple(dense(name, part) for part in node.parts)
            replaced[id(node)] = dataclasses.replace(node, dtype=dtype, parts=parts)
        elif type(node) is Stored and (node.shape or path[-1:] != ("step",)):  # bfloat16 can't count past 256
            replaced[id(node)] = dense(name, node)
    return map_tree(tree, lambda node: replaced.get(id(node), node))
