"""The one table of formats: how each is recognised, read, named and written."""

import re
from collections.abc import Callable, Sequence
from typing import IO, Any, NamedTuple

from torchstow.errors import UnsupportedError, damaged
from torchstow.formats import safetensors, shards, sniffing
from torchstow.formats.dcp import metadata
from torchstow.formats.parsing import collector_paused, reading
from torchstow.formats.pt import legacy, torchzip
from torchstow.formats.sink import Prepared
from torchstow.index.contents import Index
from torchstow.storage.locations import Location
from torchstow.storage.remote import open_source
from torchstow.storage.source import Source


class Format(NamedTuple):
    magic: bytes | None  # a pattern for a file's first bytes; None if it is known by its name
    read: Callable[[Source], Index]
    suffixes: tuple[str, ...] = ()
    # From a tree, metadata and the keys of quantized weights. None if one process can't write it.
    prepare: Callable[[Any, dict[str, str] | None, Sequence[str]], Prepared] | None = None


def _read_shard(location: Location) -> Index:
    return read_file(location, shard=True)


SAFETENSORS = Format(rb'....\0{4}\s*\{\s*("|\}|$)', safetensors.read, (".safetensors",), safetensors.prepare)
ZIP = Format(rb"PK(\x03\x04|\x05\x06)", torchzip.read, (".pt", ".pth", ".bin", ".ckpt"), torchzip.prepare)
LEGACY = Format(
    rb".{0,20}\x8a\x0a" + re.escape(legacy.MAGIC.to_bytes(10, "little")) + rb"|.{0,8}%d" % legacy.MAGIC,
    legacy.read,
)
SHARD_INDEX = Format(  # JSON, as editors save it: in any UTF, and perhaps after a comment
    rb"""(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]{0,64}((//|```)[^\n]*\s*)?\{[\s\0]*("|\}|'|/|$)""",
    lambda source: shards.read(source, _read_shard),
)
DISTRIBUTED = Format(None, metadata.read)

# A safetensors file begins with a length, which may look like any other magic. So it is tried first.
FORMATS = (SAFETENSORS, ZIP, LEGACY, SHARD_INDEX, DISTRIBUTED)
SUFFIXES = tuple(suffix for each in FORMATS for suffix in each.suffixes)

# Names that promise another format, and what to do instead. Any other name gets a zip, as from torch.save.
_EXPORT = "To ship a model to another runtime, use torchstow.export."
_OTHER_SUFFIXES = {
    **dict.fromkeys((".pt2", ".pte", ".ptl", ".onnx", ".gguf", ".ggml", ".tflite", ".engine"), _EXPORT),
    **dict.fromkeys((".mlmodel", ".mlpackage", ".torchscript", ".pb", ".ort"), _EXPORT),
    **dict.fromkeys((".h5", ".hdf5", ".keras", ".npy", ".npz", ".msgpack", ".mat", ".parquet"), ""),
    **dict.fromkeys((".json", ".jsonl", ".yaml", ".yml", ".csv", ".txt", ".distcp"), ""),
    **dict.fromkeys((".gz", ".tgz", ".bz2", ".xz", ".zst", ".7z"), "Compress it afterwards, if you must."),
}


def format_for(name: str, suffix: str) -> Format:
    """The format that a file's name promises."""
    suffix = suffix.lower()
    if suffix in _OTHER_SUFFIXES:
        raise UnsupportedError(
            f"{name} would be taken for a {suffix} file, and a checkpoint is none. Name it .safetensors or "
            f".pt. {_OTHER_SUFFIXES[suffix]}".rstrip()
        )
    return next((each for each in FORMATS if suffix in each.suffixes), ZIP)


def sniff(source: Source) -> Format:
    """A file's format, by its content. If it has none of ours, the refusal says what it is."""
    if source.location is not None and source.location.name == metadata.METADATA:
        return DISTRIBUTED
    head = source.read(0, min(source.size, 2048))
    for each in FORMATS:
        if each.magic and re.match(each.magic, head, re.DOTALL):
            return each
    raise sniffing.refusal(head, source.start)


def read_file(file: Location | IO[bytes], *, shard: bool = False) -> Index:
    """Open one file, and whatever others it lists, and read their structure."""
    source = open_source(file)
    try:
        with reading(source.name), collector_paused():
            found = sniff(source)
            if shard and found in (SHARD_INDEX, DISTRIBUTED):
                raise damaged("a shard is JSON, perhaps a server's error message")
            index = found.read(source)
    except BaseException:
        source.close()
        raise
    index.name = source.name
    return index
