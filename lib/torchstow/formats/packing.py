"""Move a tree's tensors onto the least storage. Nothing is read until a new block is."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import torch

from torchstow.formats.blocks import Block, ComputedBlock
from torchstow.formats.index import Stored
from torchstow.views.layout import View, fill, plan
from torchstow.views.trees import collect, map_tree


def _read(nodes: list[Stored], i: int) -> torch.Tensor:
    view = nodes[i].view
    return nodes[i].block.read(view.start, view.start + view.span)


def pack(tree: Any, *, contiguous: bool = False) -> Any:
    """The same tree, in which tensors share a block only if they overlap, and no block holds other values."""
    spaces: dict[Hashable, tuple[list[Stored], list[View]]] = {}
    for node in collect(tree, Stored):
        space, address = node.block.place()
        nodes, views = spaces.setdefault(space, ([], []))
        itemsize = node.dtype.itemsize
        nodes.append(node)
        views.append(View(address + node.offset * itemsize, node.shape, node.stride, itemsize))
    moved: dict[int, Stored] = {}
    for nodes, views in spaces.values():
        for buffer in plan(views, contiguous=contiguous):
            block: Block
            if buffer.verbatim is not None and nodes[buffer.verbatim].block.nbytes == buffer.nbytes:
                block = nodes[buffer.verbatim].block
            else:
                compute = partial(fill, buffer, views, partial(_read, nodes), "cpu")
                block = ComputedBlock(buffer.nbytes, compute, [nodes[i].block for i in buffer.members])
            for i, view in buffer.members.items():
                old, offset = nodes[i], view.start // view.itemsize
                moved[id(old)] = Stored(block, old.dtype, view.shape, view.stride, offset, old.traits)
    return map_tree(tree, lambda node: moved.get(id(node), node))
