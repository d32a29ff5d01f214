"""Writing blocks to a file, with their checksums."""

import os
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

from zlib_ng.zlib_ng import crc32

from torchstow.index.blocks import Block
from torchstow.progress import Progress, silent

_PIECE = 512 << 10  # still in the CPU's cache when it is written, after its checksum
_WRITEBACK = 8 << 20


class Sink:
    def __init__(self, file: BinaryIO, progress: Progress = silent) -> None:
        self.file, self._progress = file, progress
        self._pending = 0
        self.checksums: list[int] = []  # of the blocks written

    def write_block(self, block: Block) -> int:
        """Write at the current position, and return the CRC-32."""
        crc = 0
        for data in block.pieces():
            chunk = memoryview(data)
            for at in range(0, len(chunk), _PIECE):
                piece = chunk[at : at + _PIECE]
                crc = crc32(piece, crc)
                self.file.write(piece)
                self._wrote(len(piece))
        self.checksums.append(crc)
        return crc

    def _wrote(self, count: int) -> None:
        self._progress(count)
        self._pending += count
        if self._pending >= _WRITEBACK and hasattr(os, "posix_fadvise"):
            # On pages that are still dirty this only starts the disk, so the final fsync has little left.
            start = max(0, self.file.tell() - self._pending)
            os.posix_fadvise(self.file.fileno(), start, self._pending, os.POSIX_FADV_DONTNEED)
            self._pending = 0


class Prepared(NamedTuple):
    """A file that is known to be writable, and that nothing has been read or written for yet."""

    blocks: list[Block]  # the tensor data
    write: Callable[[Sink], None]
    listed: list[str]  # of a flat dict, the keys that other programs will find
    lost: set[str]  # the classes that a load will not give back

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for block in self.blocks)
