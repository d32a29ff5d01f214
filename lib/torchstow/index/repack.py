"""Move a tree's tensors onto the least storage. Nothing is read until a new block is."""

from collections.abc import Hashable, Iterator
from functools import partial
from operator import itemgetter
from typing import Any

import torch

from torchstow.index.blocks import Block, ComputedBlock
from torchstow.index.nodes import Stored
from torchstow.tensors.overlap import View, fill, measure, plan
from torchstow.tensors.trees import collect, map_tree

Placed = list[tuple[int, Stored]]  # each with its block's address


def _neighbours(nodes: list[Stored]) -> Iterator[Placed]:
    """Group the tensors whose blocks overlap. Nearly always, that is one tensor a group."""
    spaces: dict[Hashable, Placed] = {}
    for node in nodes:
        space, address = node.block.place()
        spaces.setdefault(space, []).append((address, node))
    for placed in spaces.values():
        placed.sort(key=itemgetter(0))
        first = end = 0
        for i, (address, node) in enumerate(placed):
            if address >= end and i:
                yield placed[first:i]
                first = i
            end = max(end, address + node.block.nbytes)
        yield placed[first:]


def _fills_its_block(node: Stored) -> bool:
    reach, contiguous = measure(node.shape, node.stride)
    return contiguous and 0 < reach * node.dtype.itemsize == node.block.nbytes


def _read(nodes: list[Stored], i: int) -> torch.Tensor:
    view = nodes[i].view
    return nodes[i].block.read(view.start, view.start + view.span)


def _repack(placed: Placed, contiguous: bool) -> Iterator[tuple[int, Stored]]:
    nodes = [node for _, node in placed]
    views: list[View] = [node.view._replace(start=address + node.view.start) for address, node in placed]
    for buffer in plan(views, contiguous=contiguous):
        block: Block
        if buffer.verbatim is not None and nodes[buffer.verbatim].block.nbytes == buffer.nbytes:
            block = nodes[buffer.verbatim].block
        else:
            compute = partial(fill, buffer, views, partial(_read, nodes), "cpu")
            block = ComputedBlock(buffer.nbytes, compute, [nodes[i].block for i in buffer.members])
        for i, view in buffer.members.items():
            old, offset = nodes[i], view.start // view.itemsize
            yield id(old), Stored(block, old.dtype, view.shape, view.stride, offset, old.traits)


def pack(tree: Any, *, contiguous: bool = False) -> Any:
    """The same tree, in which tensors share a block only if they overlap, and no block holds other values."""
    moved: dict[int, Stored] = {}
    for placed in _neighbours(collect(tree, Stored)):
        if len(placed) > 1 or not _fills_its_block(placed[0][1]):
            moved.update(_repack(placed, contiguous))
    return map_tree(tree, lambda node: moved.get(id(node), node)) if moved else tree
