"""Reading a box of a tensor and nothing else, from one stretch of a file or from a tensor's chunks."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from torchstow._torch.serialization import set_lazy_signs
from torchstow.index.blocks import Block, FileBlock, as_buffer
from torchstow.index.live import read_tensor
from torchstow.index.nodes import Stored
from torchstow.tensors.overlap import row_major

_BAND = 4 << 20  # the most that is held beside the result
_PAGE = 4096  # a smaller gap between rows is read through, as the disk would anyway


class Box(NamedTuple):
    """A rectangular part of a tensor."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    def overlap(self, other: "Box") -> "Box | None":
        """What both hold.

        >>> Box((0, 0), (4, 6)).overlap(Box((3, 2), (5, 2)))
        Box(offsets=(3, 2), sizes=(1, 2))
        """
        starts = tuple(map(max, self.offsets, other.offsets))
        stops = [min(a + m, b + n) for a, m, b, n in zip(*self, *other, strict=True)]
        sizes = tuple(stop - start for start, stop in zip(starts, stops, strict=True))
        return Box(starts, sizes) if all(size > 0 for size in sizes) else None

    def within(self, outer: "Box") -> "Box":
        """The same box, counted from the corner of ``outer``."""
        return Box(tuple(a - b for a, b in zip(self.offsets, outer.offsets, strict=True)), self.sizes)

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor[tuple(slice(start, start + size) for start, size in zip(*self, strict=True))]


class Chunk(NamedTuple):
    box: Box
    open: Callable[[], Stored]  # reads the chunk's header, the first time


class ChunkedBlock(Block):
    """A row-major tensor whose parts were saved by different ranks. The chunks tile it exactly."""

    __slots__ = ("chunks", "dtype", "shape")

    def __init__(self, dtype: torch.dtype, shape: tuple[int, ...], chunks: list[Chunk]) -> None:
        self.dtype, self.shape, self.chunks = dtype, shape, chunks
        self.nbytes = math.prod(shape) * dtype.itemsize

    def stored_in(self) -> Sequence[FileBlock]:
        return [stretch for chunk in self.chunks for stretch in chunk.open().block.stored_in()]

    def map(self, dtype: torch.dtype) -> torch.Tensor | None:
        if len(self.chunks) != 1:
            return None
        only = self.chunks[0].open()
        plain = only.stride == row_major(self.shape) and not (only.traits.conj or only.traits.neg)
        return only.block.map(dtype) if plain and only.block.nbytes == self.nbytes else None

    def read(self, start: int, stop: int) -> torch.Tensor:
        data = torch.empty(self.nbytes, dtype=torch.uint8, device="cpu")
        if self.nbytes:
            self.read_box(Box.whole(self.shape), data.view(self.dtype).view(self.shape))
        return data[start:stop]

    def read_box(self, box: Box, out: torch.Tensor) -> None:
        for chunk in self.chunks:
            if (shared := chunk.box.overlap(box)) is not None:
                read_box(chunk.open(), shared.within(chunk.box), shared.within(box).of(out))


def _chunked(node: Stored) -> ChunkedBlock | None:
    block = node.block
    if isinstance(block, ChunkedBlock) and (node.shape, node.stride) == (block.shape, row_major(block.shape)):
        return block
    return None


def blocks_under(node: Stored, box: Box) -> Iterator[FileBlock]:
    """The stretches of files, each with a checksum of its own, that the box draws on."""
    if (block := _chunked(node)) is not None:
        for chunk in block.chunks:
            if chunk.box.overlap(box) is not None:
                yield from chunk.open().block.stored_in()
    elif all(box.sizes):
        yield from node.block.stored_in()


def read_box(node: Stored, box: Box, out: torch.Tensor) -> None:
    """Copy a box of ``node`` into ``out``, a CPU tensor of its dtype.

    A checksum covers a whole block, so it is compared only where the box takes in all of one.
    """
    if not all(box.sizes):
        return
    if (chunked := _chunked(node)) is not None:
        chunked.read_box(box, out)
        return
    offset = node.offset + sum(start * step for start, step in zip(box.offsets, node.stride, strict=True))
    part, block = Stored(node.block, node.dtype, box.sizes, node.stride, offset, node.traits), node.block
    if not isinstance(block, FileBlock) or block.deflated is not None or block.swap > 1:
        out.copy_(read_tensor(part))
        return
    if out.nbytes == block.nbytes and _verbatim(part, out):
        block.read_all(_bytes_of(out))
        return
    if out.nbytes >= block.nbytes:
        block.check()
    _read_bands(block, part, out)


def _read_bands(block: FileBlock, part: Stored, out: torch.Tensor) -> None:
    """Read along the outermost dimension, a few rows at a time, skipping what lies between them."""
    itemsize, start = part.dtype.itemsize, block.offset + part.view.start
    if _verbatim(part, out):
        block.source.read_into(_bytes_of(out), start)
        return
    shape, stride = part.shape or (1,), part.stride or (1,)
    out = out if part.shape else out.unsqueeze(0)
    dim = max(range(len(shape)), key=lambda d: stride[d] if shape[d] > 1 else -1)
    step = stride[dim] * itemsize
    row = part.view.span - (shape[dim] - 1) * step
    if row > _BAND:
        for i in range(shape[dim]):
            one = out.narrow(dim, i, 1)
            offset = part.offset + i * stride[dim]
            _read_bands(block, Stored(block, part.dtype, tuple(one.shape), stride, offset, part.traits), one)
        return
    pitch = row if step - row >= _PAGE else step  # between rows, in the buffer
    most = min(shape[dim], _BAND // max(pitch, 1) or 1)
    data = torch.empty((most - 1) * pitch + row, dtype=torch.uint8, device="cpu")
    buffer, packed = as_buffer(data), (*stride[:dim], pitch // itemsize, *stride[dim + 1 :])
    for first in range(0, shape[dim], most):
        count = min(most, shape[dim] - first)
        if pitch == step:
            block.source.read_into(buffer[: (count - 1) * pitch + row], start + first * step)
        else:
            for i in range(count):
                block.source.read_into(buffer[i * row : (i + 1) * row], start + (first + i) * step)
        target = out.narrow(dim, first, count)
        band = data.view(part.dtype).as_strided(target.shape, packed)
        set_lazy_signs(band, conj=part.traits.conj and band.is_complex(), neg=part.traits.neg)
        target.copy_(band)


def _verbatim(node: Stored, out: torch.Tensor) -> bool:
    """Whether ``out`` is to have one run of the file's bytes, as they are."""
    steps = zip(node.shape, node.stride, row_major(node.shape), strict=True)
    plain = not (node.traits.conj or node.traits.neg)
    return plain and out.is_contiguous() and all(size == 1 or step == wanted for size, step, wanted in steps)


def _bytes_of(out: torch.Tensor) -> memoryview:
    return as_buffer(out.as_strided((out.numel(),), (1,)).view(torch.uint8))
