"""What a path means to a writer, and what a write there may replace or delete. Only this module decides.

A write replaces the checkpoint that has its name: the single file, or the index and its shards. It leaves
every other file alone, and also the source of a conversion, unless that is what the target names.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from torchstow.errors import CheckpointError, UnsupportedError, warn
from torchstow.formats import names, registry, sources
from torchstow.index.contents import Index
from torchstow.storage import atomic
from torchstow.storage.locations import Location, PathLike, Url, exists_now, locate, names_in, resolved
from torchstow.text import listing

_HUB_CACHE = re.compile(r"/(models|datasets|spaces)--[^/]+/(blobs|snapshots)/")
_MERGE = "Save to a folder, and merge that in one process with torchstow.convert."
_FILE_SUFFIXES = (*registry.SUFFIXES, ".pkl", ".pickle", ".tar", ".zip")
_RANKS_FILE = re.compile(r"(__\d+)?\.metadata(\.tmp)?|__\d+_\d+(_[0-9a-f]{8})?\.distcp")


@dataclass(frozen=True)
class Destination:
    """Where one process writes a checkpoint."""

    file: Location  # if it is a single file
    index: Location  # if it has shards
    format: registry.Format
    named_index: bool  # then it gets one, even for a single shard
    named_folder: bool  # which is created if need be
    protected: frozenset[Location] = frozenset()  # a conversion's source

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
                atomic.remove(file)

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


def destination(path: PathLike, *, sharded: bool = False) -> Destination:
    """Decide what ``path`` names."""
    target = _located(path)
    named_folder = target.is_dir() or os.fspath(path).endswith(("/", os.sep))
    return _destination(target, named_folder or (sharded and _could_be_folder(target)), names.USUAL[0])


def _could_be_folder(target: Location) -> bool:
    """Whether a name is free, and not a file's. A dot alone says nothing, as in ``Qwen2.5-0.5B``."""
    if names.single_name(target.name) or target.exists():
        return False
    registry.format_for(str(target), target.suffix)  # refuses another format's suffix
    return target.suffix.lower() not in registry.SUFFIXES


def _destination(target: Location, named_folder: bool, usual_name: str) -> Destination:
    if isinstance(target, Url):
        atomic.check_target(target)
    single = None if named_folder else names.single_name(target.name)
    file = target / usual_name if named_folder else target.with_name(single) if single else target
    index = target if single else file.with_name(names.index_names(file.name)[0])
    written = registry.format_for(str(file), file.suffix)
    return Destination(file, index, written, single is not None, named_folder)


def conversion_destination(
    path: PathLike, source: Index, source_path: object, *, sharded: bool, whole_model: bool
) -> Destination:
    """The same for a conversion of the open ``source``, which the caller named ``source_path``.

    A ``whole_model`` has a config too, so it goes to a folder unless ``path`` is plainly a file's name.
    """
    target, to = _located(path), destination(path, sharded=sharded)
    files = [each.location for each in source.sources if each.location]
    if whole_model and (to.named_folder or not _names_a_file(target)):
        if target.is_file():
            raise UnsupportedError(f"{target} is a file, and a model needs a folder. Choose another name.")
        to = _destination(target, True, (names.family_of(files[0].name) or names.USUAL)[0])
    if not _in_place(target, files, source_path):
        to = replace(to, protected=frozenset(map(resolved, files)))
    _refuse_part_of_shards(to)
    if not any(resolved(file.parent) == resolved(to.folder) for file in files):
        _refuse_second_checkpoint(to)
    return to


def _names_a_file(target: Location) -> bool:
    return bool(names.single_name(target.name)) or target.suffix.lower() in _FILE_SUFFIXES


def _in_place(target: Location, files: list[Location], source_path: object) -> bool:
    """Whether the caller named the source itself as the target."""
    if isinstance(source_path, str | os.PathLike) and resolved(locate(source_path)) == resolved(target):
        return True
    try:
        return bool(files) and target.exists() and resolved(sources.find(target)[0]) == resolved(files[0])
    except CheckpointError:
        return False


def _refuse_part_of_shards(to: Destination) -> None:
    """A shard is only a part of its checkpoint. It must not replace the whole, or change behind its index."""
    if names.is_shard(to.file.name):
        indexes = {name: names.single_name(name) for name in names_in(to.folder)}
        wholes = [
            name for name, single in indexes.items() if single and names.is_shard_of(single, to.file.name)
        ]
    elif any(names.is_shard_of(to.file.name, file.name) for file in to.protected):
        replaced = to.superseded([])
        shares_folder = any(file.parent == resolved(to.folder) for file in to.protected)
        wholes = [file.name for file in replaced if shares_folder and file != to.file]
    else:
        return
    if wholes:
        raise UnsupportedError(
            f"Writing {to.file} would break the sharded checkpoint that is there ({listing(wholes, 3)}). To "
            "convert all of it, name its folder as the source. For one shard, choose another target."
        )


def _refuse_second_checkpoint(to: Destination) -> None:
    """Loaders pick a folder's weights by their name, so a second file under a usual name may hide the new."""
    if names.family_of(to.file.name) is None:
        return
    present = [name for name in names_in(to.folder) if names.family_of(name)]
    if others := [name for name in present if (names.single_name(name) or name) != to.file.name]:
        if all(names.family_of(name) == names.ADAPTER for name in others) and to.file.name in names.USUAL:
            return  # it is applied to the model, and hides nothing
        raise UnsupportedError(
            f"{to.folder} already holds {listing(others)}, which a loader may take instead of the new "
            f"{to.file.name!r}. Convert into a new folder, or delete the old weights first."
        )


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
