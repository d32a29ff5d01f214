"""What a path means to a writer, and what a write there may replace or delete. Only this module decides.

A write replaces the checkpoint that has its name: the single file, or the index and its shards. It leaves
every other file alone, and also the source of a conversion, unless that is what the target names.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torchstow.errors import CheckpointError, UnsupportedError, warn
from torchstow.formats import names, registry, sources
from torchstow.index.contents import Index
from torchstow.storage import atomic
from torchstow.storage.locations import Location, PathLike, Url, exists_now, locate, names_in, resolved

_HUB_CACHE = re.compile(r"/(models|datasets|spaces)--[^/]+/(blobs|snapshots)/")
_MERGE = "Save to a folder, and merge that in one process with torchstow.convert."
_RANKS_FILE = re.compile(r"(__\d+)?\.metadata(\.tmp)?|__\d+_\d+(_[0-9a-f]{8})?\.distcp")


@dataclass(frozen=True)
class Destination:
    """Where one process writes a checkpoint."""

    file: Location  # if it is a single file
    index: Location  # if it has shards
    format: registry.Format
    named_index: bool  # then it gets one, even for a single shard
    named_folder: bool  # which is created if need be
    protected: frozenset[Location]  # a conversion's source

    @property
    def folder(self) -> Location:
        return self.file.parent

    def check(self, files: Iterable[Location]) -> None:
        """Refuse, before anything is written, if one of these files can't or mustn't be replaced."""
        for file in files:
            _refuse_cache(file)
            if resolved(file) in self.protected:
                raise UnsupportedError(
                    f"Writing {file} would replace a part of the source. Choose another name or folder; or, "
                    "to convert in place, give the same path as source and target."
                )
            atomic.check_target(resolved(file))
        if self.named_folder and isinstance(self.folder, Path):
            self.folder.mkdir(parents=True, exist_ok=True)

    def superseded(self, written: list[str]) -> list[Location]:
        """The files of an earlier save under this name, in the order in which to remove them."""
        spellings = (self.file.name, *names.index_names(self.file.name))
        heads = [name for name in spellings if name not in written and exists_now(self.folder / name)]
        if written == [self.file.name] and not heads:
            return []
        shards = [
            n for n in names_in(self.folder) if names.is_shard_of(self.file.name, n) and n not in written
        ]
        files = [self.folder / name for name in (*heads, *shards)]
        return [file for file in files if resolved(file) not in self.protected]

    def remove_superseded(self, written: list[str]) -> None:
        for file in self.superseded(written):
            with suppress(OSError):  # if it then hides the new one, ``warn_of_others`` says so
                file.unlink(missing_ok=True)

    def warn_of_others(self) -> None:
        if self.file.name in names.USUAL:
            warn_of_others(self.folder)


def warn_of_others(folder: Location) -> None:
    """After a write: say so if the folder now holds two checkpoints, of which one hides the other."""
    with suppress(FileNotFoundError):  # another writer is at work
        if (found := sources.usual_checkpoints(folder)) and (message := sources.hiding(found)):
            warn(message)


def _refuse_cache(path: Location) -> None:
    spellings = (path.absolute(), resolved(path)) if isinstance(path, Path) else ()
    if any(_HUB_CACHE.search(f"{Path(str(each)).as_posix()}/") for each in spellings):
        raise UnsupportedError(
            f"{path} is in the Hugging Face cache, or links into it. Other revisions and programs share "
            "those files, so they are never changed. Write to a folder of your own."
        )


def _located(path: PathLike) -> Location:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"Expected a path or a URL to write to, not {type(path).__name__}.")
    if not os.fspath(path):
        raise ValueError("The path is empty. Name a file or a folder.")
    return locate(path)


def _in_place(target: Location, source: Index, source_path: object) -> bool:
    """Whether the caller named the source itself as the target."""
    if isinstance(source_path, str | os.PathLike) and resolved(locate(source_path)) == resolved(target):
        return True
    try:
        opened = source.sources[0].location
        return (
            opened is not None and target.exists() and resolved(sources.find(target)[0]) == resolved(opened)
        )
    except CheckpointError:
        return False


def destination(
    path: PathLike, *, sharded: bool = False, source: Index | None = None, source_path: object = None
) -> Destination:
    """Decide what ``path`` names. A conversion gives the open ``source`` and the caller's name for it."""
    target = _located(path)
    if isinstance(target, Url):
        atomic.check_target(target)
    protected: frozenset[Location] = frozenset()
    if source is not None and not _in_place(target, source, source_path):
        protected = frozenset(resolved(each.location) for each in source.sources if each.location)
    single = names.single_name(target.name)
    named_folder = target.is_dir() or os.fspath(path).endswith(("/", os.sep))
    if sharded and not (named_folder or single or target.exists()):
        registry.format_for(str(target), target.suffix)  # refuses another format's suffix
        named_folder = target.suffix.lower() not in registry.SUFFIXES
    if named_folder:
        file, single = target / names.USUAL[0], None
    else:
        file = target.with_name(single) if single else target
    index = target if single else file.with_name(names.index_names(file.name)[0])
    written = registry.format_for(str(file), file.suffix)
    return Destination(file, index, written, single is not None, named_folder, protected)


def folder_for_ranks(path: PathLike, max_shard_size: int | str | None) -> Location:
    """The folder that a save of DTensors replaces."""
    target = _located(path)
    if max_shard_size is not None:
        raise ValueError(f"With DTensors each rank writes one file, whatever max_shard_size is. {_MERGE}")
    _refuse_cache(target)
    folder = resolved(target)
    if isinstance(folder, Url):
        atomic.check_target(folder)
    if not folder.is_dir():
        registry.format_for(str(target), folder.suffix)  # refuses another format's suffix
        if folder.suffix.lower() in (".safetensors", ".pt", ".pth", ".bin"):
            raise UnsupportedError(f"{target} names one file, but no rank holds a whole DTensor. {_MERGE}")
    if isinstance(folder, Path) and (os.path.ismount(folder) or Path.cwd().is_relative_to(folder)):
        raise UnsupportedError(
            f"{target} is the working directory, holds it, or is a mount point, so it can't be replaced as a "
            "whole. Save to a folder inside it."
        )
    return folder


def is_from_ranks(name: str) -> bool:
    """Whether a save of DTensors replaces this file of its folder. It keeps all others."""
    return _RANKS_FILE.fullmatch(name) is not None
