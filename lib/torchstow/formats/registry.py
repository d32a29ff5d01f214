"""The one table of formats: how each is recognised, read, named and written."""

import re
from collections.abc import Callable, Sequence
from typing import IO, Any, NamedTuple

from torchstow.errors import REFETCH, CheckpointError, DamagedFileError, UnsupportedError, damaged, truncated
from torchstow.formats import dcp, gguf, pt, safetensors, shards
from torchstow.formats.guards import collector_paused, reading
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
ZIP = Format(rb"PK(\x03\x04|\x05\x06)", pt.read_zip, (".pt", ".pth", ".bin", ".ckpt"), pt.prepare)
LEGACY = Format(
    rb".{0,20}\x8a\x0a" + re.escape(pt.MAGIC.to_bytes(10, "little")) + rb"|.{0,8}%d" % pt.MAGIC,
    pt.read_legacy,
)
SHARD_INDEX = Format(  # JSON, as editors save it: in any UTF, and perhaps after a comment
    rb"""(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]{0,64}((//|```)[^\n]*\s*)?\{[\s\0]*("|\}|'|/|$)""",
    lambda source: shards.read(source, _read_shard),
)
DISTRIBUTED = Format(None, dcp.read)
GGUF = Format(b"GGUF", gguf.read)  # it holds a whole model, so only `export` writes it

# A safetensors file begins with a length, which may look like any other magic. So it is tried first.
FORMATS = (SAFETENSORS, ZIP, LEGACY, SHARD_INDEX, DISTRIBUTED, GGUF)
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
    if source.location is not None and source.location.name == dcp.METADATA:
        return DISTRIBUTED
    head = source.read(0, min(source.size, 2048))
    for each in FORMATS:
        if each.magic and re.match(each.magic, head, re.DOTALL):
            return each
    raise refusal(head, source.start)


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


# For a file that is no checkpoint: what it is, by its first bytes, and what to do instead.

_UNPACK = "Unpack it, and open the checkpoint inside."
_WEIGHTS = "Look for a .safetensors or .pt file of the same model."

OTHER_FILES: list[tuple[bytes, str]] = [
    (
        rb"version https://git-lfs",
        "a Git LFS pointer, not the weights that it points to. "
        "Run `git lfs pull`, or download the file itself.",
    ),
    (rb"(\.\./)*/?(\.git/)?annex/objects/", "a git-annex pointer. Run `git annex get` on it."),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|meta|script|\?xml|!--)",
        "a web page (HTML or XML), probably a login or error page that came in place of the download. "
        "Download it again from the direct link; on the Hub that has /resolve/, not /blob/.",
    ),
    (rb"\x1f\x8b", f"compressed with gzip. {_UNPACK}"),
    (rb"BZh\d", f"compressed with bzip2. {_UNPACK}"),
    (rb"\xfd7zXZ", f"compressed with xz. {_UNPACK}"),
    (rb"\x28\xb5\x2f\xfd", f"compressed with zstd. {_UNPACK}"),
    (rb"7z\xbc\xaf|Rar!", f"a 7z or RAR archive. {_UNPACK}"),
    (rb"lmgg|tjgg", "in llama.cpp's old GGML format. Look for a .gguf or .safetensors file of the model."),
    (rb"\x89HDF", f"an HDF5 file, such as Keras writes, not a PyTorch checkpoint. {_WEIGHTS}"),
    (rb"\x93NUMPY", "a NumPy array, not a PyTorch checkpoint. Open it with numpy.load."),
    (rb"....ET\d\d", f"an ExecuTorch program, not a PyTorch checkpoint. {_WEIGHTS}"),
    (rb"....(TFL3|PTMF)", f"a flatbuffer for a mobile runtime, not a PyTorch checkpoint. {_WEIGHTS}"),
    (rb"\x08[\x01-\x14][\x12\x3a]", f"probably an ONNX model, not a PyTorch checkpoint. {_WEIGHTS}"),
    (
        rb"(sys_info\0.{248}ustar|\./\./@PaxHeader\0.{1009}sys_info\0)",
        "in the tar format that PyTorch used until early 2017, which Torchstow doesn't read. "
        "Look for a newer copy: torchvision has republished its weights.",
    ),
    (rb".{257}ustar", f"a tar archive. {_UNPACK}"),
    (
        rb"\x80[\x02-\x05]",
        "a plain pickle, not a PyTorch checkpoint, and opening it the usual way would run its code. "
        "Ask its author for a file from torch.save, or for safetensors.",
    ),
    (
        rb"([\x81-\x8f]|\xde..)[\xa1-\xbf\xd9]",
        f"msgpack, such as Flax (JAX) writes, not a PyTorch checkpoint. {_WEIGHTS}",
    ),
    (rb"\x04\0\0\0.\0\0\0\x03\0\0\0V 1", f"a Lua Torch7 file, not a PyTorch checkpoint. {_WEIGHTS}"),
]


def refusal(head: bytes, position: int) -> CheckpointError:
    """Say what a file is that begins with ``head``, which was read at ``position``."""
    if not head and position:
        return UnsupportedError("The open file is at its end, so it reads as empty. Call seek(0) first.")
    if not head:
        return DamagedFileError(f"The file is empty: a save or a download stopped at its start. {REFETCH}")
    if len(head) < 4 or (len(head) < 16 and not head.decode("latin-1").strip().isprintable()):
        return truncated(f"it has only {len(head)} bytes")
    for pattern, verdict in OTHER_FILES:
        if re.match(pattern, head, re.DOTALL):
            return UnsupportedError(f"The file is {verdict}")
    if not head.strip(b"\0"):
        return DamagedFileError(f"The file begins with zeros, as an incomplete download does. {REFETCH}")
    text = head[:80].decode(errors="replace")
    if "".join(text[:-3].split()).isprintable() and "\ufffd" not in text[:-3]:
        return UnsupportedError(f"The file is text, not a PyTorch checkpoint: it begins {text!r}. {REFETCH}")
    return UnsupportedError(
        f"The file is not a PyTorch or safetensors checkpoint, or its start is damaged: it begins "
        f"{head[:12]!r}. {REFETCH}"
    )
