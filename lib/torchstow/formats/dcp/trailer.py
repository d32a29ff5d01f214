"""What we add to a torch.distributed.checkpoint folder, in places where its own reader never looks.

After the pickle in ``.metadata``::

    "torchstow.distributed" | version, u32 | a plain pickle | CRC-32 of all the file before it, u32

That pickle is a dict. Its "outline" is the saved tree with each leaf's flat key in its place, which keeps
what flattening loses: integer keys, tuples, empty dicts, a state dict's versions. Its "seals" give the
last bytes of each rank's file, a digest that the rank appended, so a file from another save is noticed.
"""

import copy
import hashlib
import struct
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from torchstow.errors import REFETCH, DamagedFileError, UnsupportedError, damaged
from torchstow.formats.pickle.pickler import dump
from torchstow.formats.pickle.revival import unpickle
from torchstow.storage import atomic
from torchstow.storage.locations import Location
from torchstow.storage.remote import open_source
from torchstow.storage.source import Source
from torchstow.text import listing

VERSION = 1
_MAGIC = b"torchstow.distributed"
_U32 = struct.Struct("<I")
_SEAL = 16
_DIRECTORY = 1024  # an archive ends in the checksums of its records; a chunk's fit in this


class Trailer(NamedTuple):
    outline: Any
    seals: dict[str, bytes]


def _append(path: Path, data: bytes) -> None:
    with open(path, "ab") as file:
        file.write(data)
    atomic.sync(path)


def seal(path: Path, archives: Iterable[tuple[int, int]]) -> None:
    """End a rank's file in a digest of its archives, which are given by offset and length."""
    digest = hashlib.blake2b(digest_size=_SEAL)
    with open(path, "rb") as file:
        for offset, length in archives:
            file.seek(offset + max(0, length - _DIRECTORY))
            digest.update(file.read(min(length, _DIRECTORY)))
    _append(path, digest.digest())


def _seal_of(source: Source) -> bytes:
    return source.read(max(0, source.size - _SEAL), min(_SEAL, source.size))


def append(metadata: Path, outline: Any, files: Iterable[Location]) -> None:
    """Add the trailer to a finished ``.metadata``, which lists the sealed ``files``."""
    seals = {}
    for file in sorted(files, key=str):
        source = open_source(file)
        try:
            seals[file.name] = _seal_of(source)
        finally:
            source.close()
    body = _MAGIC + _U32.pack(VERSION) + dump({"outline": outline, "seals": seals}).data
    _append(metadata, body + _U32.pack(zlib.crc32(body, zlib.crc32(metadata.read_bytes()))))


def parse(data: bytes, start: int) -> Trailer | None:
    """The trailer of a ``.metadata`` whose pickle ends at ``start``. A stock save has none."""
    if start == len(data):
        return None
    if not data.startswith(_MAGIC, start) or data[-4:] != _U32.pack(zlib.crc32(memoryview(data)[:-4])):
        raise damaged("it fails its checksum")
    (version,) = _U32.unpack_from(data, start + len(_MAGIC))
    if version > VERSION:
        raise UnsupportedError(
            f"It is in {_MAGIC.decode()} format version {version}, and this Torchstow reads versions up to "
            f"{VERSION}. Upgrade Torchstow."
        )
    fields = unpickle(data, start + len(_MAGIC) + _U32.size).tree
    return Trailer(fields["outline"], fields["seals"])


def check_seals(trailer: Trailer, files: dict[str, Source]) -> None:
    if wrong := [name for name, source in files.items() if _seal_of(source) != trailer.seals.get(name)]:
        raise DamagedFileError(
            f"The folder is damaged: {listing(wrong)} is cut short, or comes from another save. {REFETCH}"
        )


def fill(outline: Any, flat: dict[str, Any]) -> Any:
    """The tree that an outline describes."""
    seen: set[int] = set()

    def filled(node: Any) -> Any:
        if type(node) is str:
            return flat[node]
        if node and id(node) in seen:
            raise damaged("the outline of its tree repeats itself")
        seen.add(id(node))
        if isinstance(node, dict):
            new = copy.copy(node)
            new.update({key: filled(child) for key, child in node.items()})
            return new
        if type(node) not in (list, tuple):
            raise damaged("the outline of its tree is malformed")
        return type(node)(map(filled, node))

    return filled(outline)
