"""PyTorch's own files: the zip format since 1.6, TorchScript archives, and the format before them.

The first two are a zip of one pickle and a record for each storage.
"""

import struct
from collections.abc import Sequence
from functools import partial
from typing import Any

from torchstow.errors import DamagedFileError, UnsupportedError, damaged
from torchstow.formats import ziparchive
from torchstow.formats.pickle.pickler import dump
from torchstow.formats.pickle.records import Unpickled, unpickle
from torchstow.formats.pickle.unpickler import IncompleteError
from torchstow.formats.sink import Prepared, Sink
from torchstow.index import limits
from torchstow.index.blocks import ChecksumError, FileBlock
from torchstow.index.contents import Index
from torchstow.index.nodes import is_tensor
from torchstow.storage.source import Source
from torchstow.tensors.trees import dotted, walk
from torchstow.text import listing

_NEWEST_VERSION = 10  # of the archive; TorchScript raised it when an operator's meaning changed


def _not_a_checkpoint(names: list[str]) -> UnsupportedError:
    names = [name for name in names if not name.endswith("/") and not name.startswith("__MACOSX/")]
    if any(name.endswith(("/archive_format", "serialized_exported_program.json")) for name in names):
        return UnsupportedError(
            "It is a torch.export program, not a checkpoint. Save its state_dict instead."
        )
    if any(name.endswith("/.data/extern_modules") for name in names):
        return UnsupportedError("It is a torch.package archive. Ask its author for a state dict.")
    if names and all(name.endswith(".npy") for name in names):
        return UnsupportedError(
            "It is a NumPy .npz archive, not a PyTorch checkpoint. Open it with numpy.load."
        )
    if any(name.endswith("/data/0") for name in names):
        return UnsupportedError("It looks like a checkpoint but has no data.pkl. Download or copy it again.")
    likely = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")
    names.sort(key=lambda name: not name.endswith(likely))
    return UnsupportedError(
        f"It is an ordinary zip archive, holding {listing(names) or 'nothing'}. "
        "Unzip it, and open the checkpoint inside."
    )


def _check_record(name: str, block: FileBlock) -> None:
    try:
        block.check()
    except ChecksumError:
        raise damaged(f"its record {name!r} fails its checksum") from None


def _contents(name: str, block: FileBlock) -> bytes:
    limits.check(f"The size of {name!r}", block.nbytes, limits.MAX_HEADER_BYTES)
    if block.deflated is not None:
        allowed = max(limits.FREE_INFLATED_HEADER_BYTES, limits.MAX_INFLATION * block.deflated)
        limits.check(f"The decompressed size of {name!r}", block.nbytes, allowed)
    try:
        return b"".join(block.chunks())
    except ChecksumError:
        raise damaged(f"its record {name!r} fails its checksum") from None


def _refuse_blank(blocks: list[FileBlock]) -> None:
    if not any(chunk.strip(b"\0") for block in blocks for chunk in block.chunks()):
        raise DamagedFileError(
            "It was written under torch.serialization.skip_data and never filled in: it has room for "
            "its tensors but no values. Save it again without skip_data."
        )


def read_zip(source: Source) -> Index:
    records = ziparchive.records(source)
    # Zipping a folder again may add a level above, or drop the one that torch made.
    pickles = [
        name for name in records if name.endswith("data.pkl") and name.rpartition("/")[2] == "data.pkl"
    ]
    if not pickles:
        raise _not_a_checkpoint(list(records))
    main = min(pickles, key=lambda name: name.count("/"))
    if sum(name.count("/") == main.count("/") for name in pickles) > 1:
        raise UnsupportedError(f"It holds several checkpoints, {listing(pickles)}. Zip each on its own.")
    prefix = main.removesuffix("data.pkl")
    if records[main].crc == 0:  # torch.serialization.set_crc32_options(False)
        for block in records.values():
            block.crc = None

    def small(name: str, default: bytes) -> bytes:
        return _contents(name, records[prefix + name]).strip() if prefix + name in records else default

    version, order = small(".data/version", small("version", b"3")), small("byteorder", b"little")
    if not version.isdigit() or order not in (b"little", b"big"):
        raise damaged("its version or byte order is malformed")
    if int(version) > _NEWEST_VERSION:
        raise UnsupportedError(
            f"Its archive version, {int(version)}, is newer than we know. Upgrade Torchstow."
        )

    used: set[FileBlock] = set()

    def load(name: str) -> Unpickled:
        folder = f"{prefix}{name}/"

        def locate(key: str, nbytes: int) -> FileBlock:
            block = records.get(folder + key)
            if block is None or block.nbytes < nbytes:
                raise damaged(f"its record {folder + key!r} is missing or too short")
            used.add(block)
            return block

        data = _contents(f"{name}.pkl", records[f"{prefix}{name}.pkl"])
        return unpickle(data, 0, locate, order == b"big", lambda path: small(f"code/{path}", b""))

    tree, foreign, _, simplified = load("data")
    scripted = f"{prefix}constants.pkl" in records
    if scripted and isinstance(tree, dict):  # tracing and freezing move weights here
        for (number, *path), value in walk(load("constants").tree, is_tensor):
            if is_tensor(value):  # also inside a list, or a quantized layer's packed weights
                tree[dotted((f"CONSTANTS.c{number}", *path))] = value

    folders = (f"{prefix}data/", f"{prefix}constants/")
    index = Index("torchscript" if scripted else "zip", tree, [source], [], foreign, simplified)
    for name, block in records.items():
        # A file for mobile has its constants a second time, as *.storage, for its bytecode.
        if (
            name.startswith(folders)
            and not name.endswith("/")
            and (block in used or not name.endswith(".storage"))
        ):
            index.blocks.append(block)
        else:
            index.full_checks.append(partial(_check_record, name, block))
    filled = [block for block in index.blocks if block.nbytes]
    if filled and all(block.crc == 0 for block in filled):
        for block in filled:
            block.crc = None
        index.notes.append("Written under skip_data: its tensors are blank unless they were filled in later.")
        index.use_checks.append(partial(_refuse_blank, filled))
    return index


def prepare(tree: Any, metadata: dict[str, str] | None = None, quantized: Sequence[str] = ()) -> Prepared:
    """The zip format has no place for ``metadata``, and keeps a quantized weight under its own key."""
    pickled, blocks, lost = dump(tree)
    limits.check("The size of the header", len(pickled), limits.MAX_HEADER_BYTES)
    limits.check("The number of tensors", len(blocks), limits.MAX_TENSORS)

    def write(sink: Sink) -> None:
        archive = ziparchive.Writer(sink)  # a fixed prefix: the bytes don't depend on the file's name
        archive.add("archive/data.pkl", pickled)
        archive.add("archive/byteorder", b"little")
        for key, block in enumerate(blocks):
            archive.add(f"archive/data/{key}", block)
        archive.add("archive/version", b"3\n")
        archive.finish()

    return Prepared(list(blocks), write, list(tree) if isinstance(tree, dict) else [], lost)


# PyTorch's format before 1.6: five pickles, then each storage as a count and its elements.

MAGIC = 0x1950A86A20F9469CFC6C
_VERSION = 1001


def read_legacy(source: Source) -> Index:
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
