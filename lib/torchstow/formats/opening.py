"""From a path, a URL or an open file to its index."""

import os
from typing import IO

from torchstow.errors import CheckpointError
from torchstow.formats import finding, registry
from torchstow.index.contents import Index
from torchstow.storage.locations import Location, PathLike, Url, locate, version_of

File = PathLike | IO[bytes]


def _again(location: Location) -> Location:
    return location.again() if isinstance(location, Url) else location


def open_index(file: File | Url) -> Index:
    """Read the structure of a checkpoint in any format, and none of its tensor data."""
    if not isinstance(file, str | os.PathLike | Url):
        return registry.read_file(file)
    path = locate(file)
    for _ in range(100):
        # A set of files is opened one by one. If a save replaced it meanwhile, start again.
        first, *_ = found = finding.find(_again(path))
        before = version_of(first)
        try:
            index = registry.read_file(first)
        except CheckpointError:
            if version_of(_again(first)) == before:
                raise
            continue
        if len(index.sources) == 1 or version_of(_again(first)) == before:
            index.warnings.extend(filter(None, [finding.hiding(found)]))
            return index
        index.close()
    raise CheckpointError(f"{path}: The checkpoint keeps changing. Open it when its writer has finished.")
