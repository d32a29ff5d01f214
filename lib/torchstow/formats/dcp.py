"""A torch.distributed.checkpoint folder.

``.metadata`` is a pickle that lists each tensor's chunks under a flat key, and says where in the ranks'
``.distcp`` files each lies. A chunk, and each value that is no tensor, is a whole ``torch.save`` archive.
A chunk's archive is opened only when it is needed, so a rank never touches those outside its slice.

Our own saves add a trailer after that pickle, where the stock reader never looks::

    "torchstow.distributed" | version, u32 | a plain pickle | CRC-32 of all the file before it, u32

Its pickle is a dict. "outline" is the saved tree with each leaf's flat key in its place, which keeps what
flattening loses: integer keys, tuples, empty dicts, a state dict's versions. "seals" gives the last bytes of
each rank's file, a digest that the rank appended, so a file from another save is noticed.
"""

import copy
import functools
import hashlib
import itertools
import math
import struct
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torchstow.errors import REFETCH, DamagedFileError, MissingFileError, UnsupportedError, damaged
from torchstow.formats import pt
from torchstow.formats.guards import reading
from torchstow.formats.pickle.pickler import dump
from torchstow.formats.pickle.records import unpickle
from torchstow.formats.relative import inside
from torchstow.index import limits
from torchstow.index.blocks import FileBlock
from torchstow.index.contents import Index
from torchstow.index.nodes import Foreign, Stored, geometry, is_count
from torchstow.index.regions import Box, Chunk, ChunkedBlock
from torchstow.storage import atomic
from torchstow.storage.locations import Location
from torchstow.storage.remote import open_source
from torchstow.storage.source import Source, Window, spare_descriptors
from torchstow.tensors.trees import MAX_DEPTH, too_deep
from torchstow.text import listing

METADATA, SUFFIX = ".metadata", ".distcp"
VERSION = 1
_MAGIC = b"torchstow.distributed"
_U32 = struct.Struct("<I")
SEAL_BYTES = 16
_DIRECTORY = 1024  # an archive ends in the checksums of its records; a chunk's fit in this
_PACKAGE = "torch.distributed."
_MAX_SPLIT_DIMENSIONS = 8


class Trailer(NamedTuple):
    outline: Any
    seals: dict[str, bytes]


def _append(path: Path, data: bytes) -> None:
    with open(path, "ab") as file:
        file.write(data)
    atomic.sync(path)


def seal(path: Path, archives: Iterable[tuple[int, int]]) -> None:
    """End a rank's file in a digest of its archives, which are given by offset and length."""
    digest = hashlib.blake2b(digest_size=SEAL_BYTES)
    with open(path, "rb") as file:
        for offset, length in archives:
            file.seek(offset + max(0, length - _DIRECTORY))
            digest.update(file.read(min(length, _DIRECTORY)))
    _append(path, digest.digest())


def _seal_of(source: Source) -> bytes:
    return source.read(max(0, source.size - SEAL_BYTES), min(SEAL_BYTES, source.size))


def append_trailer(metadata: Path, outline: Any, files: Iterable[Location]) -> None:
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


def _parse_trailer(data: bytes, start: int) -> Trailer | None:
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


def _check_seals(trailer: Trailer, files: dict[str, Source]) -> None:
    if wrong := [name for name, source in files.items() if _seal_of(source) != trailer.seals.get(name)]:
        raise DamagedFileError(
            f"The folder is damaged: {listing(wrong)} is cut short, or comes from another save. {REFETCH}"
        )


def _fill(outline: Any, flat: dict[str, Any]) -> Any:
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


class _Place(NamedTuple):
    file: str
    offset: int
    length: int


class _Later(Sequence[FileBlock]):
    """A list of blocks that is made when it is first looked at."""

    def __init__(self, make: Callable[[], list[FileBlock]]) -> None:
        self._blocks = functools.cache(make)

    def __len__(self) -> int:
        return len(self._blocks())

    def __getitem__(self, position: Any) -> Any:
        return self._blocks()[position]


def refuse_parts(names: Sequence[str]) -> None:
    """Say what a folder is that has ranks' files, and no ``.metadata``."""
    if any(name.endswith(METADATA) for name in names):
        raise UnsupportedError(
            "The folder was saved with use_collectives=False, so each rank's part stands alone. Load it "
            "with torch.distributed.checkpoint on the same ranks, and save it again without that option."
        )
    if parts := [name for name in names if name.endswith(SUFFIX)]:
        raise DamagedFileError(
            f"The folder has the ranks' files, {listing(parts, 2)}, but no {METADATA}. Either the save did "
            "not finish, or a copy left that hidden file out. Copy it too, or use an earlier checkpoint."
        )


def _fields(node: Any, cls: str) -> Any:
    if type(node) is not Foreign or not (node.name.startswith(_PACKAGE) and node.name.endswith(f".{cls}")):
        raise damaged(f"it is not torch.distributed.checkpoint's metadata: a {cls} is missing")
    return node.state


def _places(storage: dict[Any, Any]) -> dict[tuple[str, tuple[int, ...] | None], _Place]:
    limits.check("The number of chunks", len(storage), limits.MAX_TENSORS)
    places = {}
    for index, info in storage.items():
        index, info = _fields(index, "MetadataIndex"), _fields(info, "_StorageInfo")
        if info.get("transform_descriptors"):
            raise UnsupportedError(
                "Its chunks are compressed or otherwise transformed. Load it with "
                "torch.distributed.checkpoint, and save it again without _extensions."
            )
        place = _Place(info["relative_path"], info["offset"], info["length"])
        if not (is_count(place.offset) and is_count(place.length)):
            raise damaged("a chunk has an impossible place")
        offsets = index.get("offset")
        places[index["fqn"], None if offsets is None else tuple(offsets)] = place
    return places


def tiles(shape: tuple[int, ...], boxes: list[Box]) -> bool:
    """Whether boxes cover a tensor with no gap and no overlap.

    They do exactly if their corners, counted with alternating signs, cancel down to the tensor's own.

    >>> tiles((4,), [Box((0,), (3,)), Box((3,), (1,))]), tiles((4,), [Box((0,), (2,)), Box((1,), (2,))])
    (True, False)
    """
    split = [d for d, n in enumerate(shape) if any((box.offsets[d], box.sizes[d]) != (0, n) for box in boxes)]
    limits.check("The number of dimensions that a tensor is split along", len(split), _MAX_SPLIT_DIMENSIONS)
    corners: Counter[tuple[int, ...]] = Counter()
    for weight, box in ((-1, Box.whole(shape)), *((1, box) for box in boxes)):
        for far in itertools.product((0, 1), repeat=len(split)):
            corner = tuple(box.offsets[d] + box.sizes[d] * end for d, end in zip(split, far, strict=True))
            corners[corner] += weight * (-1) ** sum(far)
    return not math.prod(shape) * any(corners.values())


class _Folder:
    def __init__(self, metadata: Source, storage: dict[Any, Any]) -> None:
        blocks: Any = _Later(self._all_blocks)
        self.index = Index("distributed", None, [metadata], blocks, full_checks=[self._check_archives])
        self.files: dict[str, Source] = {}
        self.tensors: dict[Any, Stored] = {}  # keys whose chunks lie in the same places are tied
        self._folder = (metadata.location or Path(metadata.name)).parent
        self._places = _places(storage)
        self._archives: dict[_Place, tuple[str, Index]] = {}

    def open_files(self) -> None:
        """All at once, so that a save that replaces the folder can't mix two checkpoints."""
        for name, offset, length in self._places.values():
            if name not in self.files:
                self.files[name] = self._open(name)
                self.index.sources.append(self.files[name])
                spare_descriptors(self.files[name], len(self.files))
            if offset + length > self.files[name].size:
                with reading(self.files[name].name):
                    self.files[name].require(offset, length)

    def _open(self, name: str) -> Source:
        if (file := inside(self._folder, name)) is None:
            raise damaged(f"it refers to {name!r}, which is outside its folder")
        with suppress(MissingFileError):
            if file.is_file():
                return open_source(file)
        raise DamagedFileError(
            f"The folder lacks {name!r}. If the ranks saved to disks of their own, copy all their files "
            f"into one folder. Otherwise: {REFETCH}"
        )

    @contextmanager
    def _inside(self, key: str, place: _Place) -> Iterator[None]:
        with reading(f"{self.files[place.file].name}, in {key!r}"):
            yield

    def _archive(self, key: str, place: _Place) -> Index:
        if place not in self._archives:
            file = self.files[place.file]
            with self._inside(key, place):
                window = Window(file, place.offset, place.length)
                if window.read(0, 4) != b"PK\3\4":
                    raise damaged("a chunk is not the torch.save archive that it should be")
                archive = pt.read_zip(window)
                for block in archive.blocks:
                    block.source, block.offset = file, block.offset + place.offset
            self._archives[place] = key, archive
        return self._archives[place][1]

    def _chunk(self, key: str, place: _Place, dtype: torch.dtype, shape: tuple[int, ...]) -> Stored:
        node = self._archive(key, place).tree
        if type(node) is not Stored or (node.dtype, node.shape) != (dtype, shape):
            with self._inside(key, place):
                raise damaged(f"a chunk is not the {dtype} tensor of shape {shape} that {METADATA} lists")
        return node

    def _all_blocks(self) -> list[FileBlock]:
        for node in self.tensors.values():
            node.block.stored_in()
        return [block for _, archive in self._archives.values() for block in archive.blocks]

    def _check_archives(self) -> None:
        self._all_blocks()
        for place, (key, archive) in self._archives.items():
            with self._inside(key, place):
                for check in archive.full_checks:
                    check()

    def _place(self, key: str, offsets: tuple[int, ...] | None) -> _Place:
        if (key, offsets) not in self._places:
            raise damaged(f"it doesn't say where {key!r} is stored")
        return self._places[key, offsets]

    def leaf(self, key: str, entry: Any) -> Any:
        if type(entry) is Foreign and entry.name.endswith(".BytesStorageMetadata"):
            archive = self._archive(key, self._place(key, None))
            self.index.foreign += [name for name in archive.foreign if name not in self.index.foreign]
            self.index.simplified |= {
                f"{key}.{at}".rstrip("."): cls for at, cls in archive.simplified.items()
            }
            return archive.tree
        entry = _fields(entry, "TensorStorageMetadata")
        properties = _fields(entry["properties"], "TensorProperties")
        dtype = properties["dtype"] if type(properties) is dict else properties[0]  # a dict before 2.3
        if not isinstance(dtype, torch.dtype):
            raise UnsupportedError(f"{key!r} has a dtype that this torch lacks. Upgrade torch.")
        shape, stride, _ = geometry(tuple(entry["size"]))
        chunks = [_fields(chunk, "ChunkStorageMetadata") for chunk in entry["chunks"]]
        boxes = [Box(tuple(chunk["offsets"]), tuple(chunk["sizes"])) for chunk in chunks]
        boxes = [box for box in boxes if all(box.sizes)]
        sound = all(len(part) == len(shape) and all(map(is_count, part)) for box in boxes for part in box)
        if not sound or not tiles(shape, boxes):
            raise damaged(f"the chunks of {key!r} leave gaps or overlap")
        placed = tuple((box, self._place(key, box.offsets)) for box in boxes)
        identity = dtype, shape, placed or key
        if identity not in self.tensors:
            parts = [Chunk(b, functools.partial(self._chunk, key, p, dtype, b.sizes)) for b, p in placed]
            self.tensors[identity] = Stored(ChunkedBlock(dtype, shape, parts), dtype, shape, stride)
        return Stored(self.tensors[identity].block, dtype, shape, stride)


class _List(dict[int, Any]):
    """A list whose items arrive in any order."""


def _nest(flat: dict[str, Any], paths: Any) -> Any:
    """The tree as the stock planner recorded it: its keys are strings, and an integer is a list's index."""
    root: dict[Any, Any] = {}
    branches = {id(root)}
    for key in dict.fromkeys([*(key for key in paths if key in flat), *flat]):
        path, node = tuple(paths.get(key, (key,))), root
        if len(path) > MAX_DEPTH:
            raise too_deep()
        for step, following in itertools.pairwise(path):
            if step not in node:
                node[step] = _List() if type(following) is int else {}
                branches.add(id(node[step]))
            node = node[step]
            if id(node) not in branches:
                break
        if id(node) not in branches or path[-1] in node:
            raise damaged(f"{key!r} has the place of another key in its tree")
        node[path[-1]] = flat[key]

    def finish(node: Any) -> Any:
        if id(node) not in branches:
            return node
        if type(node) is not _List:
            return {key: finish(child) for key, child in node.items()}
        # The planner drops empty dicts, and nothing else.
        limits.check("The number of empty places in a list", max(node) - len(node), 1000)
        return [finish(node[i]) if i in node else {} for i in range(max(node) + 1)]

    return finish(root)


def read(source: Source) -> Index:
    limits.check(f"The size of {METADATA}", source.size, limits.MAX_HEADER_BYTES)
    data = source.read(0, source.size)
    pickled, _, end, _simplified = unpickle(data)
    ours = _parse_trailer(data, end)
    metadata = _fields(pickled, "Metadata")
    if type(metadata.get("storage_data")) is not dict:
        raise UnsupportedError(
            "It was written by another storage writer than PyTorch's FileSystemWriter. Load it with the "
            "program that saved it, and save it with torchstow.save."
        )
    folder = _Folder(source, metadata["storage_data"])
    try:
        folder.open_files()
        if ours is not None:
            _check_seals(ours, folder.files)
        flat = {key: folder.leaf(key, entry) for key, entry in metadata["state_dict_metadata"].items()}
        if sum(n.block.nbytes for n in folder.tensors.values()) > sum(f.size for f in folder.files.values()):
            raise damaged("its tensors are larger than its files")
        paths = metadata.get("planner_data")
        if ours is not None:
            folder.index.tree = _fill(ours.outline, flat)
        else:
            folder.index.tree = _nest(flat, paths if type(paths) is dict else {})
    except BaseException:
        folder.index.close()
        raise
    return folder.index
