"""An open file: read in ranges, or mapped. ``remote`` has the same for a URL."""

import errno
import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from torchstow.errors import CheckpointError, MissingFileError, truncated
from torchstow.storage import system
from torchstow.storage.locations import Location, version_of

Range = tuple[int, int]  # an offset and a number of bytes


class Source:
    """The bytes of one file."""

    name: str  # for messages
    size: int
    location: Location | None = None  # None for a file that the caller opened
    version: Any = None  # what ``version_of`` gave when it was opened
    start = 0  # how far into the mapping it begins
    remote = False  # whether each read is a request to a server
    concurrent = False  # whether several threads may read at once

    def read_into(self, buffer: memoryview, offset: int) -> None:
        raise NotImplementedError

    def require(self, offset: int, count: int) -> None:
        if offset < 0 or count < 0 or offset + count > self.size:
            raise truncated(f"it has {self.size:,} bytes and needs {offset + count:,}")

    def read(self, offset: int, count: int) -> bytes:
        self.require(offset, count)
        buffer = bytearray(count)
        self.read_into(memoryview(buffer), offset)
        return bytes(buffer)

    def mapping(self) -> memoryview | None:
        """The whole file, copy-on-write, or None where it can't be mapped."""
        return None

    def expect(self, ranges: Iterable[Range]) -> None:
        """Say which ranges are about to be read, in order, so that they can be fetched ahead."""

    def spare_descriptor(self) -> None:
        """Hold no file descriptor between reads."""

    def confirm_unchanged(self) -> None:
        """Refuse if the reads so far may have come from two versions of the file."""

    def close(self) -> None:
        pass

    def replaced(self) -> CheckpointError:
        return CheckpointError(f"{self.name} was replaced while it was being read. Try again.")


class Window(Source):
    """A stretch of another source, which stays its owner's to close."""

    def __init__(self, whole: Source, offset: int, size: int) -> None:
        self.name, self.size, self.concurrent = whole.name, size, whole.concurrent
        self._whole, self._offset, self.start = whole, offset, whole.start + offset

    def read(self, offset: int, count: int) -> bytes:
        self.require(offset, count)
        return self._whole.read(self._offset + offset, count)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self._whole.read_into(buffer, self._offset + offset)

    def mapping(self) -> memoryview | None:
        return self._whole.mapping()


class LocalSource(Source):
    """A path, or an open binary file from its current position on. The caller's file stays open."""

    def __init__(self, file: Path | IO[bytes]) -> None:
        self._mapping: memoryview | None = None
        stream: Any = file
        if isinstance(file, Path):
            self.name, self.location = str(file), file
            try:
                stream = system.open_to_read(file)
            except FileNotFoundError:
                raise MissingFileError(errno.ENOENT, "No such checkpoint", self.name) from None
            self.version = version_of(file)
        elif isinstance(file, io.TextIOBase) or not hasattr(file, "read"):
            raise TypeError(
                f"Expected a path, a URL or a file opened with 'rb', not {type(file).__name__}. "
                "Wrap bytes in io.BytesIO."
            )
        else:
            name = getattr(file, "name", None)
            self.name = name if isinstance(name, str) else f"<{type(file).__name__}>"
        if not (hasattr(stream, "seekable") and stream.seekable()):  # a pipe or a download
            pipe, stream = stream, io.BytesIO(stream.read())
            if self.location:
                pipe.close()
        self._stream = stream
        self.start = stream.tell()
        self.size = stream.seek(0, os.SEEK_END) - self.start
        # Not just any fileno(): a gzip stream's is that of the compressed bytes.
        plain = isinstance(stream, io.BufferedReader | io.BufferedRandom | io.FileIO)
        self._on_disk = plain and isinstance(getattr(stream, "raw", stream), io.FileIO)
        self.concurrent = self._mappable = self._on_disk
        self._spared: Path | None = None  # set once the descriptor has been given up

    def close(self) -> None:
        self._mapping = None
        if self.location:
            self._stream.close()
        elif not getattr(self._stream, "closed", False):
            self._stream.seek(self.start)

    def spare_descriptor(self) -> None:
        if self._on_disk and isinstance(self.location, Path):
            self._stream.close()
            self._spared = self.location.absolute()

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        """The file, opened again if its descriptor was given up."""
        if self._spared is None:
            yield self._stream
            return
        try:
            file = system.open_to_read(self._spared)
        except FileNotFoundError:
            raise self.replaced() from None
        with file:
            if version_of(self._spared) != self.version:
                raise self.replaced()
            yield file

    def read(self, offset: int, count: int) -> bytes:
        if self._on_disk and not self._spared and 0 <= offset <= offset + count <= self.size:
            data = system.read_at(self._stream, count, self.start + offset)
            if len(data) == count:
                return data
        return super().read(offset, count)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        with self._opened() as file:
            while buffer:
                if self._on_disk:
                    count = system.read_into_at(file, buffer[: 1 << 30], self.start + offset)
                else:
                    file.seek(self.start + offset)
                    piece = file.read(min(len(buffer), 1 << 24))
                    count = len(piece)
                    buffer[:count] = piece
                if not count:
                    raise truncated("it shrank while it was being read")
                buffer, offset = buffer[count:], offset + count

    def mapping(self) -> memoryview | None:
        if self._mapping is None and self._mappable:
            with self._opened() as file:
                self._mapping = system.map_file(file, self.start + self.size)
            self._mappable = self._mapping is not None
        return self._mapping


def spare_descriptors(newest: Source, count: int) -> None:
    """Of a set of files, only the first keep a descriptor, so that no set uses up the process's limit.

    The others are opened for each read, which fails if a save has replaced them meanwhile.
    """
    if count > system.open_file_limit() // 8:
        newest.spare_descriptor()
