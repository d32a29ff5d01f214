"""What a path means to a reader: which file to begin with, which others that one hides, and its index."""

import os
from pathlib import Path
from typing import IO

from torchstow.errors import CheckpointError, UnsupportedError, naming
from torchstow.formats import dcp, gguf, names, registry
from torchstow.index.blocks import FileBlock
from torchstow.index.contents import Index
from torchstow.index.nodes import Stored
from torchstow.storage import atomic, pending
from torchstow.storage.locations import (
    Location,
    PathLike,
    Url,
    exists_now,
    locate,
    modified,
    names_in,
    resolved,
    version_of,
)
from torchstow.text import listing

File = PathLike | IO[bytes]

_SAMPLE = 256  # bytes of each tensor that are compared, to tell two saves apart


def _spellings(folder: Location, single: str) -> list[Location]:
    return [folder / name for name in (single, *names.index_names(single))]


def usual_checkpoints(folder: Location) -> list[Location]:
    """The checkpoints that a folder holds under the usual names. The first is the one that it stands for."""
    found = [file for single in names.USUAL for file in _spellings(folder, single) if file.exists()]
    if (distributed := folder / dcp.METADATA).exists():
        newest = not found or modified(distributed) > modified(found[0])
        found.insert(0 if newest else len(found), distributed)
    return found


def _only_checkpoint(folder: Location) -> Location:
    present = [name for name in names_in(folder) if not name.startswith(".")]
    dcp.refuse_parts(present)
    # A trainer leaves its own state beside an adapter.
    for single in (*names.ADAPTER, *names.DIFFUSION):
        if usual := [file for file in _spellings(folder, single) if file.name in present]:
            return usual[0]
    found = [name for name in present if names.single_name(name)]
    found = found or [name for name in present if name.lower().endswith(registry.SUFFIXES)]
    if any("-of-0" in name for name in found):
        raise UnsupportedError(
            f"The folder has shards, {listing(found, 2)}, but no index of them. Download or copy the "
            "*.index.json file too."
        )
    found = found or [name for name in present if gguf.names_a_model(name)]
    if len(found) == 1:
        return folder / found[0]
    if found:
        raise UnsupportedError(
            f"The folder holds several checkpoints: {listing(found)}. Name the one to open."
        )
    if "data.pkl" in present:
        raise UnsupportedError("The folder is an unzipped checkpoint. Open the file it came from, or zip it.")
    raise UnsupportedError(
        f"The folder holds no checkpoint, only {listing(present) or 'nothing'}. Check the path."
    )


def find(path: Location) -> list[Location]:
    """The file that ``path`` stands for, followed by the others that it might have stood for."""
    if not path.exists() and path.name:
        others = _spellings(path.parent, path.name)[1:]
        if isinstance(real := resolved(path), Path):
            others.append(atomic.previous(real))
        path = next((other for other in others if exists_now(other)), path)
    if path.is_dir():
        with naming(str(path)):
            return usual_checkpoints(path) or [_only_checkpoint(path)]
    if path.suffix == dcp.SUFFIX and path.exists():
        raise UnsupportedError(f"{path}: It is one rank's part of a distributed checkpoint. Open its folder.")
    return [path]


def _samples(index: Index) -> dict[str, tuple[object, bytes]]:
    """Each tensor's layout and first bytes."""
    samples: dict[str, tuple[object, bytes]] = {}
    for name, node in index.tensors():
        if type(node) is Stored and isinstance(block := node.block, FileBlock) and block.mappable:
            data = block.source.read(block.offset + node.view.start, min(node.view.span, _SAMPLE))
            samples[name] = (node.dtype, node.stride), data
    return samples


def _looks_the_same(first: Location, second: Location) -> bool:
    """Whether two files seem to hold one model in two formats, as many folders on the Hub do."""
    formats = {(names.single_name(file.name) or file.name) for file in (first, second)}
    if formats != set(names.USUAL):
        return False
    if not isinstance(first, Path):  # it would take a request for each tensor
        return True
    try:
        with registry.read_file(first) as one, registry.read_file(second) as two:
            a, b = _samples(one), _samples(two)
    except (CheckpointError, OSError):  # such as a Git LFS pointer that was never pulled
        return True
    return all(a[name] == b[name] for name in a if name in b and a[name][0] == b[name][0])


def hiding(found: list[Location]) -> str | None:
    """The warning for what :func:`find` found, if the first hides a different checkpoint."""
    first, *rest = found
    if not (hidden := [other.name for other in rest if not _looks_the_same(first, other)]):
        return None
    message = (
        f"The folder {first.parent} holds different checkpoints: {first.name!r} and {listing(hidden)}. "
        f"Opening the folder gives {first.name!r}. Open one by its own name, or move the other away."
    )
    if any(file.name == dcp.METADATA for file in found):
        message += f" ({dcp.METADATA!r} is that of the ranks' *{dcp.SUFFIX} files.)"
    return message


def _again(location: Location) -> Location:
    return location.again() if isinstance(location, Url) else location


def open_index(file: File | Url) -> Index:
    """Read the structure of a checkpoint in any format, and none of its tensor data."""
    if not isinstance(file, str | os.PathLike | Url):
        return registry.read_file(file)
    path = locate(file)
    pending.wait_for(path)  # a background save of this process may be writing it
    for _ in range(100):
        # A set of files is opened one by one. If a save replaced it meanwhile, start again.
        first, *_ = found = find(_again(path))
        before = version_of(first)
        try:
            index = registry.read_file(first)
        except CheckpointError:
            if version_of(_again(first)) == before:
                raise
            continue
        if len(index.sources) == 1 or version_of(_again(first)) == before:
            index.warnings.extend(filter(None, [hiding(found)]))
            return index
        index.close()
    raise CheckpointError(f"{path}: The checkpoint keeps changing. Open it when its writer has finished.")
