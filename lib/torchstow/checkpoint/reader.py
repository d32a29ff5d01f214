"""An open checkpoint whose tensors are read one at a time, whole or in part."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from torchstow.checkpoint.loading import check_headers, decode, is_weight, open_checkpoint
from torchstow.errors import TorchstowWarning
from torchstow.formats.opening import File, collector_paused, naming
from torchstow.index.blocks import FileBlock
from torchstow.index.live import materialize
from torchstow.index.nodes import Index, Stored
from torchstow.index.regions import Box, blocks_under, read_box
from torchstow.quant.tensor import IntxTensor
from torchstow.views.layout import row_major
from torchstow.views.trees import collect, map_tree


class Slices:
    """``tree`` has a stand-in on the meta device for each tensor. Tied tensors have the same one."""

    def __init__(self, index: Index, verify: bool) -> None:
        self.unchecked = False  # whether a block that was to be verified had no checksum
        self._verify = verify
        self._stand_ins: dict[Any, Tensor] = {}
        self._nodes: dict[int, Any] = {}
        self._whole: dict[int, Tensor] = {}
        with naming(index.name), collector_paused():
            self.tree = map_tree(index.tree, self._stand_in)

    def _stand_in(self, node: Any) -> Any:
        if not is_weight(node):
            return node
        identity = node.identity if type(node) is Stored else id(node)
        if identity not in self._stand_ins:
            if isinstance(node, dict):
                stand_in = materialize(node, device="meta", leave=decode)
            else:
                stand_in = torch.empty(node.shape, dtype=node.dtype, device="meta")
            self._stand_ins[identity], self._nodes[id(stand_in)] = stand_in, node
        return self._stand_ins[identity]

    def _check(self, blocks: Iterable[FileBlock]) -> None:
        for block in blocks:
            block.check()
            self.unchecked |= self._verify and block.crc is None

    def _read(self, stand_in: Tensor, check: bool = False) -> Any:
        node = self._nodes[id(stand_in)]
        if check or self._verify:
            self._check(block for part in collect(node, Stored) for block in part.block.stored_in())
        return materialize(node, leave=decode)

    def whole(self, subtree: Any, *, check: bool = False) -> Any:
        """A part of ``tree`` with real tensors, mapped if they can be."""

        def real(node: Any) -> Any:
            if id(node) in self._nodes and id(node) not in self._whole:
                self._whole[id(node)] = self._read(node, check)
            return self._whole.get(id(node), node)

        return map_tree(subtree, real)

    def part(self, stand_in: Tensor, box: Box) -> Tensor:
        """A box of a tensor, dense and in memory of its own."""
        node = self._nodes[id(stand_in)]
        out = torch.empty(box.sizes, dtype=stand_in.dtype, device="cpu")
        if type(node) is Stored:
            if self._verify:
                self._check(blocks_under(node, box))
            read_box(node, box, out)
        elif out.numel():
            value = self._read(stand_in).detach()
            out.copy_(_dequantized(value, box) if isinstance(value, IntxTensor) else box.of(value.to_dense()))
        return out


def _dequantized(weight: IntxTensor, box: Box) -> Tensor:
    (first, left), (count, width) = (part[::-1] if weight.transposed else part for part in box)
    rows = weight.dequantize_rows(slice(first, first + count))[:, left : left + width]
    return rows.T if weight.transposed else rows


@contextmanager
def open_slices(path: File, verify: bool) -> Iterator[Slices]:
    """With ``verify``, every block that is drawn on is first compared with its checksum."""
    with open_checkpoint(path) as index:
        if verify:
            check_headers(index)
        with naming(index.name):
            for guard in index.guards:
                guard()
        slices = Slices(index, verify)
        yield slices
    if slices.unchecked:
        message = f"{index.name}: unverifiable; its tensors have no checksums. Convert it once to add them."
        warnings.warn(message, TorchstowWarning, stacklevel=2)


def spread_like(target: Any, part: Tensor) -> Tensor:
    """The DTensor, laid out as ``target`` is, of which this rank holds ``part``. No rank is contacted."""
    from torch.distributed.tensor import DTensor

    mesh, placements, shape = target.device_mesh, target.placements, target.shape
    return DTensor.from_local(part, mesh, placements, run_check=False, shape=shape, stride=row_major(shape))
