"""An open file: read in pieces, or mapped."""

import errno
import io
import os
from typing import IO, Any

from torchstow.errors import CheckpointError, DamagedFileError
from torchstow.storage.mapping import map_file

PathLike = str | os.PathLike[str]

REFETCH = "Download or copy it again, or go back to an earlier checkpoint."


class MissingFileError(CheckpointError, FileNotFoundError):
    """There is nothing at the path."""


def truncated(detail: str) -> DamagedFileError:
    return DamagedFileError(f"The file is truncated: {detail}. {REFETCH}")


def damaged(detail: str) -> DamagedFileError:
    return DamagedFileError(f"The file is damaged: {detail}. {REFETCH}")


class Source:
    """A path, or an open binary file from its current position on. The caller's file stays open."""

    def __init__(self, file: PathLike | IO[bytes]) -> None:
        self._mapping: memoryview | None = None
        self._owned = isinstance(file, str | os.PathLike)
        stream: Any = file
        if isinstance(file, str | os.PathLike):
            self.name = os.fspath(file)
            try:
                stream = open(file, "rb", buffering=0)  # noqa: SIM115
            except FileNotFoundError:
                raise MissingFileError(errno.ENOENT, "No such checkpoint", self.name) from None
        elif isinstance(file, io.TextIOBase) or not hasattr(file, "read"):
            raise TypeError(
                f"Expected a path or a file opened with 'rb', not {type(file).__name__}. "
                "Wrap bytes in io.BytesIO."
            )
        else:
            name = getattr(file, "name", None)
            self.name = name if isinstance(name, str) else f"<{type(file).__name__}>"
        if not (hasattr(stream, "seekable") and stream.seekable()):  # a pipe or a download
            pipe, stream = stream, io.BytesIO(stream.read())
            if self._owned:
                pipe.close()
        self._stream = stream
        self.start: int = stream.tell()
        self.size: int = stream.seek(0, os.SEEK_END) - self.start
        # Not just any fileno(): a gzip stream's is that of the compressed bytes.
        plain = isinstance(stream, io.BufferedReader | io.BufferedRandom | io.FileIO)
        plain = plain and isinstance(getattr(stream, "raw", stream), io.FileIO) and hasattr(os, "pread")
        self._fd: int | None = stream.fileno() if plain else None

    def close(self) -> None:
        self._mapping = None
        if self._owned:
            self._stream.close()
        elif not getattr(self._stream, "closed", False):
            self._stream.seek(self.start)

    def require(self, offset: int, count: int) -> None:
        if offset < 0 or count < 0 or offset + count > self.size:
            raise truncated(f"it has {self.size:,} bytes and needs {offset + count:,}")

    def read(self, offset: int, count: int) -> bytes:
        if self._fd is not None and 0 <= offset <= offset + count <= self.size:
            data = os.pread(self._fd, count, self.start + offset)
            if len(data) == count:
                return data
        self.require(offset, count)
        buffer = bytearray(count)
        self.read_into(memoryview(buffer), offset)
        return bytes(buffer)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        while buffer:
            if self._fd is not None:
                count = os.preadv(self._fd, [buffer[: 1 << 30]], self.start + offset)
            else:
                self._stream.seek(self.start + offset)
                piece = self._stream.read(min(len(buffer), 1 << 24))
                count = len(piece)
                buffer[:count] = piece
            if not count:
                raise truncated("it shrank while it was being read")
            buffer, offset = buffer[count:], offset + count

    def mapping(self) -> memoryview | None:
        """The whole file, copy-on-write, or None where it can't be mapped."""
        if self._mapping is None and self._fd is not None:
            self._mapping = map_file(self._fd, self.start + self.size)
            if self._mapping is None:
                self._fd = None
        return self._mapping
