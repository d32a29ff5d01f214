"""PyTorch's format before 1.6: five pickles, then each storage as a count and its elements."""

import struct
from typing import Any

from torchstow.errors import damaged
from torchstow.formats.pickle.revival import unpickle
from torchstow.formats.pickle.screening import IncompleteError
from torchstow.index import limits
from torchstow.index.blocks import FileBlock
from torchstow.index.contents import Index
from torchstow.storage.source import Source

MAGIC = 0x1950A86A20F9469CFC6C
_VERSION = 1001


def read(source: Source) -> Index:
    # Nothing says where the pickles end, so read ever more until they do.
    count = 1 << 18
    while True:
        try:
            return _parse(source, source.read(0, min(count, source.size, limits.MAX_HEADER_BYTES)))
        except IncompleteError:
            if count >= source.size:
                raise
            limits.check("The size of its header", count + 1, limits.MAX_HEADER_BYTES)
            count *= 8


def _parse(source: Source, head: bytes) -> Index:
    blocks: dict[str, FileBlock] = {}

    def locate(key: str, nbytes: int) -> FileBlock:
        if key not in blocks:
            blocks[key] = FileBlock(source, 0, nbytes)
        if blocks[key].nbytes != nbytes:
            raise damaged("a storage has two sizes")
        return blocks[key]

    at = 0
    preamble: list[Any] = []
    for _ in ("magic", "version", "system"):  # the data is little-endian whatever the system was
        value, _names, at, _simplified = unpickle(head, at)
        preamble.append(value)
    if preamble[:2] != [MAGIC, _VERSION]:
        raise damaged("its magic number or version is wrong")
    tree, foreign, at, simplified = unpickle(head, at, locate)
    keys, _names, at, _simplified = unpickle(head, at)
    if type(keys) is not list or sorted(keys) != sorted(blocks):
        raise damaged("its list of storages doesn't match its tensors")
    for key in keys:
        block = blocks[key]
        source.require(at + 8, block.nbytes)
        (count,) = struct.unpack("<q", source.read(at, 8))
        if block.nbytes not in (count * block.width, count):  # an untyped storage counts bytes
            raise damaged("a storage's size doesn't match its tensors")
        block.offset = at + 8
        at = block.offset + block.nbytes
    return Index("legacy", tree, [source], list(blocks.values()), foreign, simplified)
