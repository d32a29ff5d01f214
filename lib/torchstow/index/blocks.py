"""The bytes of one storage, wherever they are: in a file, in memory, or not computed yet."""

import ctypes
import os
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from zlib_ng.zlib_ng import crc32, crc32_combine

from torchstow.errors import REFETCH, DamagedFileError, PrecisionError
from torchstow.progress import Progress, silent
from torchstow.storage.source import Range, Source
from torchstow.tensors.kinds import memory_place, storage_bytes

CHUNK = 4 << 20
_SMALL = 64 << 10
_PIECE = 512 << 10  # still in the CPU's cache when it is summed, after it was read
_LARGE = 4 << 20  # worth starting threads for
_SPAN = 16 << 20  # the most that one thread reads before it reports
_THREADS = min(4, os.cpu_count() or 1)

Result = TypeVar("Result")


class ChecksumError(DamagedFileError):
    """A block's bytes are wrong. The index that the block belongs to knows which tensors those are."""

    def __init__(self, block: "FileBlock") -> None:
        super().__init__(f"Tensor data at byte {block.offset:,} fails its checksum. {REFETCH}")
        self.block = block


def as_buffer(data: torch.Tensor) -> memoryview:
    return memoryview(data.numpy())  # type: ignore[arg-type]


class Block:
    __slots__ = ("nbytes",)
    nbytes: int
    device = "cpu"  # where it was when it was saved
    values: Any = None  # for a quantized weight's codes: a node for its floats, if those come band by band

    def place(self) -> tuple[Hashable, int]:
        """An address space and the block's address in it: blocks overlap only within one space."""
        return self, 0

    def read(self, start: int, stop: int) -> torch.Tensor:
        """A range of bytes, as uint8 on the CPU, checked against the checksum if there is one."""
        raise NotImplementedError

    def pieces(self) -> Iterable[bytes | memoryview]:
        """All the bytes, for writing."""
        return [as_buffer(self.read(0, self.nbytes))] if self.nbytes else []

    def map(self, dtype: torch.dtype) -> torch.Tensor | None:
        """The whole block as a flat tensor over the mapped file, or None if it must be read."""
        return None

    def stored_in(self) -> Sequence["FileBlock"]:
        """The stretches of files that the bytes come from."""
        return ()

    def freeze(self, buffer: torch.UntypedStorage) -> None:
        """Copy the bytes into ``buffer``, and give those from now on, whatever happens to the original."""
        raise NotImplementedError


class FileBlock(Block):
    __slots__ = ("checked", "crc", "deflated", "device", "offset", "source", "swap", "width")

    def __init__(
        self, source: Source, offset: int, nbytes: int, crc: int | None = None, width: int = 1
    ) -> None:
        self.source, self.offset, self.nbytes, self.crc = source, offset, nbytes, crc
        self.width = width  # the widest element, which decides the alignment that mapping needs
        self.deflated: int | None = None  # the size in the file, if compressed
        self.swap = 1  # the size of a number, if big-endian
        self.device = "cpu"
        self.checked = False

    def stored_in(self) -> Sequence["FileBlock"]:
        return (self,)

    @property
    def mappable(self) -> bool:
        if self.source.remote or self.deflated is not None or self.swap > 1:
            return False
        return (self.source.start + self.offset) % self.width == 0

    def extent(self) -> Range:
        """The stretch of the file that reading this block will ask for."""
        return self.offset, self.nbytes if self.deflated is None else self.deflated

    def map(self, dtype: torch.dtype) -> torch.Tensor | None:
        count, rest = divmod(self.nbytes, dtype.itemsize)
        mapping = self.source.mapping() if count and not rest and self.mappable else None
        if mapping is None:
            return None
        return torch.frombuffer(mapping, dtype=dtype, count=count, offset=self.source.start + self.offset)

    def read(self, start: int, stop: int) -> torch.Tensor:
        data = torch.empty(stop - start, dtype=torch.uint8, device="cpu")
        buffer = as_buffer(data)
        if self.deflated is not None:
            at = 0
            for chunk in self.chunks():
                low, high = max(start, at), min(stop, at + len(chunk))
                if low < high:
                    buffer[low - start : high - start] = chunk[low - at : high - at]
                at += len(chunk)
                if self.checked and at >= stop:
                    break
        elif stop - start < self.nbytes:
            self.check()
            self.source.read_into(buffer, self.offset + start)
        else:
            self.read_all(buffer)
        if self.swap > 1:
            data[: len(data) // self.swap * self.swap].numpy().view(f"u{self.swap}").byteswap(inplace=True)
        return data

    def read_all(self, buffer: memoryview) -> None:
        """Fill ``buffer`` with the block, which is not compressed, and compare it with its checksum."""
        self._scan(buffer)

    def pieces(self) -> Iterable[bytes | memoryview]:
        return self.chunks() if self.swap == 1 else super().pieces()  # copied through, however large

    def check(self, progress: Progress = silent) -> None:
        """Compare the bytes with the checksum, in constant memory."""
        if self.checked:
            return
        if self.deflated is not None:
            for chunk in self.chunks():
                progress(len(chunk))
        elif self.crc is not None:
            self._scan(None, progress)

    def _scan(self, out: memoryview | None, progress: Progress = silent) -> None:
        """Read every byte, into ``out`` if there is one. Threads share a large block, a span at a time."""
        summing = self.crc is not None and not self.checked
        threads = _THREADS if self.source.concurrent and self.nbytes >= _LARGE else 1
        piece = _PIECE if self.source.concurrent else CHUNK
        span = min(_SPAN, self.nbytes // threads + 1)

        def read_span(start: int) -> tuple[int, int]:
            stop, crc = min(start + span, self.nbytes), 0
            scratch = memoryview(bytearray(min(piece, stop - start) if out is None else 0))
            for at in range(start, stop, piece):
                count = min(piece, stop - at)
                buffer = scratch[:count] if out is None else out[at : at + count]
                self.source.read_into(buffer, self.offset + at)
                crc = crc32(buffer, crc) if summing else 0
            return crc, stop - start

        total = 0
        for crc, count in _map(read_span, range(0, self.nbytes, span), threads):
            total = crc32_combine(total, crc, count) if total else crc
            progress(count)
        if summing:
            self._compare(total)

    def chunks(self) -> Iterator[bytes]:
        """All the bytes in order. The checksum is compared after the last."""
        crc = count = 0
        for chunk in self._raw(self.nbytes) if self.deflated is None else self._inflate(self.deflated):
            crc, count = crc32(chunk, crc), count + len(chunk)
            if count > self.nbytes:
                break
            yield chunk
        if count != self.nbytes:
            raise ChecksumError(self)
        self._compare(crc)

    def _compare(self, crc: int) -> None:
        if self.crc is not None and crc != self.crc:
            raise ChecksumError(self)
        self.checked = True

    def _raw(self, count: int) -> Iterator[bytes]:
        for at in range(0, count, CHUNK):
            yield self.source.read(self.offset + at, min(CHUNK, count - at))

    def _inflate(self, count: int) -> Iterator[bytes]:
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        try:
            for piece in self._raw(count):
                while not inflater.eof and (chunk := inflater.decompress(piece, CHUNK)):
                    piece = inflater.unconsumed_tail
                    yield chunk
        except zlib.error:
            raise ChecksumError(self) from None


def _map(function: Callable[[Any], Result], items: Sequence[Any], threads: int) -> Iterator[Result]:
    """``map`` on threads that end with it, so that none is left for a fork to lose."""
    if threads > 1:
        with ThreadPoolExecutor(threads) as pool:
            try:
                results = pool.map(function, items)
            except RuntimeError:  # Python is exiting, and starts no more threads
                pass
            else:
                yield from results
                return
    yield from map(function, items)


def is_medium(block: Block) -> bool:
    """Whether it is too small to share between threads, but large enough to be a task for one."""
    return isinstance(block, FileBlock) and block.source.concurrent and 4 * _SMALL <= block.nbytes < _LARGE


def read_together(blocks: Iterable[Block], progress: Progress) -> dict[Block, torch.Tensor]:
    """The bytes of the medium ones among the blocks, which are read side by side."""
    chosen, done = list(filter(is_medium, blocks)), {}
    threads = _THREADS if len(chosen) > _THREADS else 1
    for data, block in zip(_map(lambda b: b.read(0, b.nbytes), chosen, threads), chosen, strict=True):
        done[block] = data
        progress(block.nbytes)
    return done


def blocks_by_source(blocks: Iterable[FileBlock]) -> dict[Source, list[FileBlock]]:
    grouped: dict[Source, list[FileBlock]] = {}
    for block in blocks:
        grouped.setdefault(block.source, []).append(block)
    return grouped


class MemoryBlock(Block):
    """A live storage, on any device."""

    __slots__ = ("storage",)

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage, self.nbytes = storage, storage.nbytes()

    def place(self) -> tuple[Hashable, int]:
        return memory_place(self.storage)

    def pieces(self) -> Iterable[bytes | memoryview]:
        storage = self.storage
        if 0 < self.nbytes == storage.nbytes() <= _SMALL and storage.device.type == "cpu":
            return [ctypes.string_at(storage.data_ptr(), self.nbytes)]  # quicker than wrapping it twice
        return super().pieces()

    def read(self, start: int, stop: int) -> torch.Tensor:
        data = storage_bytes(self.storage)
        return (data if stop - start == self.nbytes else data[start:stop]).cpu()

    def freeze(self, buffer: torch.UntypedStorage) -> None:
        self.storage = buffer.copy_(self.storage)


class ComputedBlock(Block):
    """The elements, in row-major order, of the tensor that ``compute`` returns. Nothing is cached."""

    __slots__ = ("compute", "device", "inputs")

    def __init__(
        self, nbytes: int, compute: Callable[[], torch.Tensor], inputs: Sequence[Block] = ()
    ) -> None:
        self.nbytes, self.compute, self.inputs = nbytes, compute, inputs
        self.device = inputs[0].device if inputs else "cpu"

    def stored_in(self) -> Sequence[FileBlock]:
        return [stretch for block in self.inputs for stretch in block.stored_in()]

    def read(self, start: int, stop: int) -> torch.Tensor:
        tensor = self.compute().detach().cpu().contiguous()
        if tensor.nbytes != self.nbytes:
            raise RuntimeError(f"A tensor was announced as {self.nbytes} bytes and has {tensor.nbytes}.")
        if not self.nbytes:
            return torch.empty(0, dtype=torch.uint8, device="cpu")
        return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)[start:stop]

    def freeze(self, buffer: torch.UntypedStorage) -> None:
        copy = storage_bytes(buffer).copy_(self.read(0, self.nbytes))
        self.compute, self.inputs = (lambda: copy), ()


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
