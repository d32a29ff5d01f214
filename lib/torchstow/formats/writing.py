"""From an index's tree to files, one block at a time."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torchstow.formats import safetensors, shards
from torchstow.formats.opening import collector_paused
from torchstow.formats.pt import torchzip
from torchstow.formats.sink import Progress, Sink
from torchstow.storage import atomic
from torchstow.storage.source import PathLike
from torchstow.text import parse_size

# Told the total number of bytes, it returns the function to tell of each step.
Meter = Callable[[int], Progress]


def _destination(path: PathLike, sharded: bool) -> tuple[Path, bool]:
    """The single file's name, and whether the caller named a folder for it."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"A save replaces a file as a whole, so it needs a path, not {type(path).__name__}.")
    if not os.fspath(path):
        raise ValueError("The path is empty. Name a file or a folder.")
    target = Path(path).expanduser()
    known = target.suffix.lower() in (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".json")
    if (
        target.is_dir()
        or os.fspath(path).endswith(("/", os.sep))
        or (sharded and not known and not target.exists())
    ):
        return target / "model.safetensors", True
    return target.with_name(target.name.removesuffix(shards.INDEX_SUFFIX)), False


def write(
    tree: Any,
    path: PathLike,
    *,
    max_shard_size: int | str | None = None,
    metadata: dict[str, str] | None = None,
    meter: Meter | None = None,
) -> Path:
    """Write a tree of ``Stored`` tensors compactly and atomically. Return the file, or the shard index."""
    most = None if max_shard_size is None else parse_size(max_shard_size)
    target, in_folder = _destination(path, most is not None)
    module = safetensors if target.suffix.lower() == ".safetensors" else torchzip
    prepare = partial(module.prepare, metadata=metadata)
    with collector_paused():
        sharded = None if most is None else shards.ShardedSave(tree, most, prepare)
        job = sharded if sharded and len(sharded.files) > 1 else prepare(tree)
    if in_folder:
        target.parent.mkdir(parents=True, exist_ok=True)
    progress = meter(job.nbytes) if meter else None
    if isinstance(job, shards.ShardedSave):
        job.write(target, progress)
        return shards.index_of(target)
    with atomic.replace_file(target) as file:
        job.write(Sink(file, progress))
    if os.path.lexists(shards.index_of(target)):  # an earlier, sharded save, which this file now hides
        with atomic.locked(target.parent):
            if target.exists():
                shards.index_of(target).unlink(missing_ok=True)
                shards.remove_shards(target, keep=[])
    return target
