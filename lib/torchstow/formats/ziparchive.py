"""The zip container: where each record lies, and a writer that aligns them.

Mapping a tensor needs the offset of its record's data, aligned. ``zipfile`` neither tells that offset nor
can align one, and speed is not the reason for this module. The tests hold it to ``zipfile``'s answers.
"""

import struct
import zlib
from typing import NamedTuple

from torchstow.errors import UnsupportedError, damaged, truncated
from torchstow.formats.sink import Sink
from torchstow.index import limits
from torchstow.index.blocks import Block, FileBlock
from torchstow.storage.source import Range, Source

ALIGNMENT = 64
LOCAL_MAGIC = b"PK\3\4"
_LOCAL = struct.Struct("<4s5H3I2H")
_LOCAL_LENGTHS = struct.Struct("<4s22x2H")
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_CENTRAL_USED = struct.Struct("<4s4x2H4x3I3H8xI")
_END = struct.Struct("<4s4H2IH")
_END64 = struct.Struct("<4sQ2H2I4Q")
_LOCATOR = struct.Struct("<4sIQI")
_FULL = 0xFFFFFFFF
_UTF8, _EPOCH = 0x800, 0x21  # 1980-01-01: no clock in the file


def _directory(source: Source) -> tuple[int, int]:
    """The offset and size of the central directory."""
    tail_start = max(0, source.size - (1 << 16) - _END.size - _LOCATOR.size)
    tail = source.read(tail_start, source.size - tail_start)
    at = tail.rfind(b"PK\5\6", 0, max(0, len(tail) - _END.size + 4))
    if at < 0:
        raise truncated("the zip directory that should end it is missing")
    size, offset = _END.unpack_from(tail, at)[5:7]
    if at >= _LOCATOR.size and tail.startswith(b"PK\6\7", at - _LOCATOR.size):
        where = _LOCATOR.unpack_from(tail, at - _LOCATOR.size)[2]
        magic, *_, size, offset = _END64.unpack(source.read(where, _END64.size))
        if magic != b"PK\6\6":
            raise damaged("its ZIP64 directory is missing")
    if offset + size > tail_start + at:
        raise damaged("its zip directory lies outside it")
    limits.check("The size of its zip directory", size, limits.MAX_HEADER_BYTES)
    return offset, size


def _widen(extra: bytes, fields: tuple[int, int, int]) -> list[int]:
    """Replace the 32-bit fields that overflowed by their ZIP64 values."""
    at = 0
    while at + 4 <= len(extra):
        tag, length = struct.unpack_from("<2H", extra, at)
        if tag == 1:
            wide = list(struct.unpack_from(f"<{fields.count(_FULL)}Q", extra, at + 4))
            return [wide.pop(0) if value == _FULL else value for value in fields]
        at += 4 + length
    return list(fields)


def _data_offset(source: Source, name: str, header: int, stored: int, end: int) -> int:
    """Where a record's data begins. Only the header in front of it says, and it must lie before ``end``."""
    magic, name_size, extra_size = _LOCAL_LENGTHS.unpack(source.read(min(header, end), _LOCAL.size))
    offset = header + _LOCAL.size + name_size + extra_size
    if magic != LOCAL_MAGIC or offset + stored > end:
        raise damaged(f"its record {name!r} is not where the zip directory says")
    return offset


class _RemoteRecord(FileBlock):
    """A record whose header is fetched with its data, and not in a request of its own while opening."""

    __slots__ = ("_place",)

    def __init__(self, source: Source, nbytes: int, crc: int, place: tuple[str, int, int, int]) -> None:
        super().__init__(source, 0, nbytes, crc)
        self._place = place  # the arguments of _data_offset
        del self.offset

    def __getattr__(self, attribute: str) -> int:
        if attribute != "offset":
            raise AttributeError(attribute)
        self.offset = _data_offset(self.source, *self._place)
        return self.offset

    def extent(self) -> Range:
        name, header, stored, _ = self._place
        return header, _LOCAL.size + len(name) + 2 * ALIGNMENT + stored


def records(source: Source) -> dict[str, FileBlock]:
    """Every record by name. They are known to lie inside the file, and not to overlap."""
    start, size = _directory(source)
    directory = source.read(start, size)
    found: dict[str, FileBlock] = {}
    extents, at, inflated = [], 0, 0
    while at < size:
        magic, flags, method, crc, stored, nbytes, name_size, extra_size, comment_size, header = (
            _CENTRAL_USED.unpack_from(directory, at)
        )
        if magic != b"PK\1\2":
            raise damaged("its zip directory is malformed")
        at += _CENTRAL.size + name_size
        name = directory[at - name_size : at].decode(errors="replace")
        if _FULL in (nbytes, stored, header):
            nbytes, stored, header = _widen(directory[at : at + extra_size], (nbytes, stored, header))
        at += extra_size + comment_size
        if flags & 1 or method not in (0, 8):
            how = "encrypted" if flags & 1 else f"compressed by zip method {method}"
            raise UnsupportedError(
                f"Its record {name!r} is {how}. Unzip it, and zip it again with deflate or none."
            )
        if header + stored > start or (not method and stored != nbytes):
            raise damaged(f"its record {name!r} is not where the zip directory says")
        if name in found:
            raise damaged(f"it has two records named {name!r}")
        block: FileBlock
        if source.remote:
            offset, block = (
                header + _LOCAL.size,
                _RemoteRecord(source, nbytes, crc, (name, header, stored, start)),
            )
        else:
            offset = _data_offset(source, name, header, stored, start)
            block = FileBlock(source, offset, nbytes, crc)
        found[name] = block
        if method:
            block.deflated = stored
            inflated += nbytes
        extents.append((header, offset + stored))
    extents.sort()
    if any(before[1] > after[0] for before, after in zip(extents, extents[1:], strict=False)):  # noqa: RUF007
        raise damaged("its zip records overlap")
    allowed = max(limits.FREE_INFLATED_BYTES, limits.MAX_INFLATION * source.size)
    limits.check("Its decompressed size", inflated, allowed)
    return found


class _Entry(NamedTuple):
    name: bytes
    crc: int
    nbytes: int
    header: int


class Writer:
    """Writes uncompressed records whose data is aligned, so that tensors can be mapped."""

    def __init__(self, sink: Sink) -> None:
        self._sink, self._file = sink, sink.file
        self._entries: list[_Entry] = []
        self._at = 0

    def add(self, name: str, data: bytes | Block) -> None:
        encoded, header = name.encode(), self._at
        nbytes = len(data) if isinstance(data, bytes) else data.nbytes
        small = min(nbytes, _FULL)
        extra = struct.pack("<2H2Q", 1, 16, nbytes, nbytes) if small == _FULL else b""
        padding = -(header + _LOCAL.size + len(encoded) + len(extra) + 4) % ALIGNMENT
        extra += b"FB" + struct.pack("<H", padding) + bytes(padding)
        # The checksum follows the data, in a descriptor (flag 8), so that each byte is visited once.
        version = 45 if small == _FULL else 20
        fields = (version, _UTF8 | 8, 0, 0, _EPOCH, 0, small, small, len(encoded), len(extra))
        self._at += self._file.write(_LOCAL.pack(LOCAL_MAGIC, *fields) + encoded + extra) + nbytes
        if isinstance(data, bytes):
            crc = zlib.crc32(data)
            self._file.write(data)
        else:
            crc = self._sink.write_block(data)
        descriptor = struct.pack("<4sI2Q" if small == _FULL else "<4s3I", b"PK\7\x08", crc, nbytes, nbytes)
        self._at += self._file.write(descriptor)
        self._entries.append(_Entry(encoded, crc, nbytes, header))

    def finish(self) -> None:
        start = self._at
        for name, crc, nbytes, header in self._entries:
            wide = [value for value in (nbytes, nbytes, header) if value >= _FULL]
            extra = struct.pack(f"<2H{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""
            small, version = min(nbytes, _FULL), 45 if wide else 20
            fields = (version, version, _UTF8 | 8, 0, 0, _EPOCH, crc, small, small, len(name), len(extra))
            entry = _CENTRAL.pack(b"PK\1\2", *fields, 0, 0, 0, 0, min(header, _FULL))
            self._at += self._file.write(entry + name + extra)
        count, size = len(self._entries), self._at - start
        self._file.write(_END64.pack(b"PK\6\6", _END64.size - 12, 45, 45, 0, 0, count, count, size, start))
        self._file.write(_LOCATOR.pack(b"PK\6\7", 0, self._at, 1))
        few = min(count, 0xFFFF)
        self._file.write(_END.pack(b"PK\5\6", 0, 0, few, few, min(size, _FULL), min(start, _FULL), 0))
