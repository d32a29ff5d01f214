"""A saved tensor's values as a stream of pieces, so that none need be in memory whole."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from torchstow.errors import PrecisionError
from torchstow.index.blocks import Block


def runs(block: Block, dtype: torch.dtype, count: int) -> Iterator[torch.Tensor]:
    """A block's elements, ``count`` at a time and then the rest. Each byte is read once, and is checked.

    The runs share one buffer, so each must be used before the next is asked for.
    """
    buffer = bytearray(min(count * dtype.itemsize, block.nbytes))
    filled = 0
    for piece in block.pieces():
        data = memoryview(piece)
        while data:
            taken = min(len(data), len(buffer) - filled)
            buffer[filled : filled + taken] = data[:taken]
            data, filled = data[taken:], filled + taken
            if filled == len(buffer):
                yield torch.frombuffer(buffer, dtype=dtype)
                filled = 0
    if filled:
        yield torch.frombuffer(buffer, dtype=dtype, count=filled // dtype.itemsize)


@contextmanager
def blaming_damage(block: Block) -> Iterator[None]:
    """A flipped bit can make a value overflow before the checksum is reached. Then say that instead."""
    try:
        yield
    except PrecisionError:
        for stretch in block.stored_in():
            stretch.check()
        raise
