"""From a path or an open file to its index."""

import gc
import os
import pickle
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from torchstow.errors import CheckpointError, UnsupportedError
from torchstow.formats import safetensors, shards
from torchstow.formats.dcp import metadata
from torchstow.formats.pickle.screening import IncompleteError
from torchstow.formats.pt import legacy, torchzip
from torchstow.formats.sniffing import sniff
from torchstow.index.blocks import ChecksumError
from torchstow.index.nodes import Index
from torchstow.storage import atomic
from torchstow.storage.source import MissingFileError, PathLike, Source, damaged, truncated
from torchstow.text import listing
from torchstow.views.trees import too_deep

File = PathLike | IO[bytes]

_READERS = {"zip": torchzip.read, "legacy": legacy.read, "safetensors": safetensors.read}
_USUAL_NAMES = ("model.safetensors", "pytorch_model.bin")
_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
# How a parser fails on a header that is not shaped as it should be.
_MALFORMED = (
    *(pickle.UnpicklingError, struct.error, EOFError, ArithmeticError, AttributeError, LookupError),
    *(TypeError, ValueError, RuntimeError, BufferError),
)


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Begin each refusal with the name of the file, the innermost if there are several."""
    try:
        yield
    except CheckpointError as error:
        if not isinstance(error, MissingFileError | ChecksumError) and not hasattr(error, "checkpoint"):
            error.args = (f"{name}: {error}",)
            vars(error)["checkpoint"] = name
        raise


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Also make every failure to parse a :class:`CheckpointError`."""
    with naming(name):
        try:
            yield
        except CheckpointError:
            raise
        except IncompleteError:
            raise truncated("it ends in the middle of a pickle") from None
        except RecursionError:
            raise too_deep() from None
        except _MALFORMED as error:
            raise damaged(
                f"its header is malformed ({type(error).__name__}: {str(error)[:200]!r})"
            ) from error


# Formats that are a whole folder, by the file that marks one. The reader gets that file, open.
FOLDER_READERS: dict[str, Callable[[Source], Index]] = {
    metadata.METADATA: lambda source: metadata.read(source, reading)
}


@contextmanager
def collector_paused() -> Iterator[None]:
    """A header makes many objects and no garbage. Scanning them again and again can double the time."""
    running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()


def _in_folder(folder: Path) -> Path:
    for name in _USUAL_NAMES:
        for path in (folder / name, shards.index_of(folder / name)):
            if path.exists():
                return path
    for name in FOLDER_READERS:
        if (folder / name).exists():
            return folder / name
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    metadata.refuse_parts(names)
    found = [name for name in names if name.endswith(shards.INDEX_SUFFIX)]
    found = found or [name for name in names if name.lower().endswith(_SUFFIXES)]
    if any("-of-0" in name for name in found):
        raise UnsupportedError(
            f"The folder has shards, {listing(found, 2)}, but no index of them. Download or copy the "
            f"*{shards.INDEX_SUFFIX} file too."
        )
    if len(found) == 1:
        return folder / found[0]
    if found:
        raise UnsupportedError(
            f"The folder holds several checkpoints: {listing(found)}. Name the one to open."
        )
    if "data.pkl" in names:
        raise UnsupportedError("The folder is an unzipped checkpoint. Open the file it came from, or zip it.")
    raise UnsupportedError(
        f"The folder holds no checkpoint, only {listing(names) or 'nothing'}. Check the path."
    )


def _resolve(path: Path) -> Path:
    """The file to begin with: a single file comes before an index of the same name."""
    if not path.exists() and path.name:
        others = (shards.index_of(path), atomic.previous(Path(os.path.realpath(path))))
        path = next((other for other in others if other.exists()), path)
    if path.is_dir():
        with reading(str(path)):
            return _in_folder(path)
    if path.suffix == metadata.SUFFIX and path.exists():
        raise UnsupportedError(f"{path}: It is one rank's part of a distributed checkpoint. Open its folder.")
    return path


def _open_file(file: File, *, nested: bool = False) -> Index:
    source = Source(file)
    try:
        with reading(source.name), collector_paused():
            if (name := os.path.basename(source.name)) in FOLDER_READERS and not nested:
                index = FOLDER_READERS[name](source)
            elif (kind := sniff(source)) != "json":
                index = _READERS[kind](source)
            elif nested:
                raise damaged("a shard is JSON, perhaps a server's error message")
            else:
                index = shards.read(source, partial(_open_file, nested=True))
    except BaseException:
        source.close()
        raise
    index.name = source.name
    return index


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def open_index(file: File) -> Index:
    """Read the structure of a checkpoint in any format, and none of its tensor data."""
    if not isinstance(file, str | os.PathLike):
        return _open_file(file)
    for _ in range(100):
        # A set of files is opened one by one. If a save replaced it meanwhile, start again.
        path = _resolve(Path(file).expanduser())
        before = _stamp(path)
        try:
            index = _open_file(path)
        except CheckpointError:
            if _stamp(path) == before:
                raise
            continue
        if len(index.sources) == 1 or _stamp(path) == before:
            return index
        index.close()
    raise CheckpointError(f"{file}: The checkpoint keeps changing. Open it when its writer has finished.")
