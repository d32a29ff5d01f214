"""Sharded checkpoints as the Hugging Face Hub has them: flat files, and a JSON index of keys to files.

Replacing the index is what replaces the set, so no shard that the index in place names is ever changed.
"""

import json
import os
import re
import secrets
import zlib
from collections import OrderedDict
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from torchstow.errors import DamagedFileError, UnsupportedError
from torchstow.formats import outline
from torchstow.formats.sink import Prepared, Progress, Sink
from torchstow.index import limits
from torchstow.index.blocks import Block
from torchstow.index.nodes import Index, Stored
from torchstow.index.repacking import pack
from torchstow.storage import atomic
from torchstow.storage.source import REFETCH, Source, damaged
from torchstow.text import listing
from torchstow.views.trees import collect

INDEX_SUFFIX = ".index.json"
_OURS = "torchstow"


def index_of(path: Path) -> Path:
    return path.with_name(path.name + INDEX_SUFFIX)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) is not value and found[key] != value:
            raise DamagedFileError(f"It gives {key!r} twice, with different values. Keep the right one.")
    return found


def _parse(source: Source) -> dict[str, Any]:
    limits.check("The size of the index", source.size, limits.MAX_HEADER_BYTES)
    try:
        document = json.loads(source.read(0, source.size), object_pairs_hook=_unique)  # any UTF, any BOM
    except json.JSONDecodeError as error:
        raise DamagedFileError(
            f"It is malformed or truncated JSON ({error.msg}: line {error.lineno}, column {error.colno}). "
            "Correct it there, or download it again."
        ) from None
    if not isinstance(document, dict) or not isinstance(document.get("weight_map"), dict):
        raise UnsupportedError(
            "It is JSON but not a shard index, as it has no 'weight_map'. "
            "Open the folder, or the file that holds the weights."
        )
    return document


def _shard_path(folder: Path, key: str, name: Any) -> Path:
    relative = PurePosixPath(name.replace("\\", "/")) if isinstance(name, str) else PurePosixPath()
    if not relative.parts or relative.is_absolute() or ".." in relative.parts or "\0" in name:
        raise DamagedFileError(
            f"It puts {key!r} in {name!r}, which is not a file inside its folder. Correct the index."
        )
    if not (folder / relative).is_file():
        raise DamagedFileError(
            f"It puts {key!r} in the shard {name!r}, which is missing. Download or copy that shard too."
        )
    return folder / relative


def _forgotten(named: Collection[Path]) -> list[Path]:
    """Files that are numbered as shards of the same set, but that the index never mentions."""
    first = next(iter(named))
    numbered = re.fullmatch(r"(.*-)\d+(-of-\d+.*)", first.name)
    if not numbered:
        return []
    pattern = re.compile(re.escape(numbered[1]) + r"\d+" + re.escape(numbered[2]))
    return sorted(
        path for path in first.parent.iterdir() if pattern.fullmatch(path.name) and path not in named
    )


def _checksum(keys: Any, tree: Any) -> int:
    return zlib.crc32(json.dumps([sorted(keys), tree], sort_keys=True).encode())


def read(source: Source, open_file: Callable[[Path], Index]) -> Index:
    document = _parse(source)
    if not document["weight_map"]:
        raise damaged("the shard index lists no tensors")
    if not os.path.isfile(source.name):
        raise UnsupportedError("It is a shard index, which needs the files beside it. Give its path instead.")
    weight_map, folder = document["weight_map"], Path(source.name).parent
    paths: dict[Any, Path] = {}
    wanted: dict[Path, list[str]] = {}
    for key, name in weight_map.items():
        if not isinstance(name, str) or name not in paths:
            paths[name] = _shard_path(folder, key, name)
        wanted.setdefault(paths[name], []).append(key)
    for path in _forgotten(wanted.keys()):
        with open_file(path) as shard:
            _check_shard(shard, path.name, [], {})
    tensors: dict[str, Any] = {}
    index = Index("sharded", tensors, [source], [])
    with ExitStack() as on_failure:
        for path, keys in wanted.items():
            shard = on_failure.enter_context(open_file(path))
            _check_shard(shard, path.name, keys, tensors)
            tensors.update(shard.tree)
            index.format = f"sharded {shard.format}"
            for field in ("sources", "blocks", "foreign", "notes", "audits", "guards"):
                getattr(index, field).extend(getattr(shard, field))
            index.metadata |= shard.metadata
            if hasattr(shard.tree, "_metadata"):
                index.tree = index.tree if index.tree is not tensors else OrderedDict()
                vars(index.tree).update(vars(shard.tree))
        index.tree.update(tensors)
        index.foreign = sorted(set(index.foreign))
        _restore(index, document, tensors)
        on_failure.pop_all()
    return index


def _check_shard(shard: Index, name: str, keys: list[str], earlier: dict[str, Any]) -> None:
    remedy = f"The index and the shards are from different saves. {REFETCH}"
    held = shard.tree if isinstance(shard.tree, dict) else {}
    if missing := [key for key in keys if key not in held]:
        raise DamagedFileError(
            f"It puts {listing(missing)} in the shard {name!r}, which lacks them. {remedy}"
        )
    listed = set(keys)
    visible = held if shard.listed is None else shard.listed
    if extra := [key for key in held if key in earlier or (key in visible and key not in listed)]:
        raise DamagedFileError(
            f"The shard {name!r} holds {listing(extra)}, but the index disagrees. {remedy}"
        )


def _restore(index: Index, document: dict[str, Any], tensors: dict[str, Any]) -> None:
    # Beside "metadata", not in it, where transformers adds entries of its own and passes them on.
    ours, checksum = document.get(_OURS), document.get(f"{_OURS}.crc32")
    if ours is None and checksum is None:
        return
    if ours is None or checksum is None:
        raise damaged("half of its Torchstow metadata is missing")
    outline.check_version(ours["version"])
    index.tree = outline.join(ours["tree"], tensors)

    def audit() -> None:
        if checksum != _checksum(tensors, ours):
            raise damaged("the shard index fails its checksum")

    index.audits.append(audit)


def divide(tensors: dict[str, Any], most: int) -> list[dict[str, Any]]:
    """Fill shards in order. Tensors that overlap stay together; one that is too large goes alone."""
    shards: list[dict[str, Any]] = [{}]
    homes: dict[Block, dict[str, Any]] = {}
    size = 0
    for name, node in tensors.items():
        blocks = {node.block} if type(node) is Stored else {part.block for part in collect(node, Stored)}
        home = next((homes[block] for block in blocks if block in homes), None)
        if home is None:
            nbytes = sum(block.nbytes for block in blocks)
            if size and size + nbytes > most:
                shards.append({})
                size = 0
            home, size = shards[-1], size + nbytes
        homes.update(dict.fromkeys(blocks, home))
        home[name] = node
    return shards


class ShardedSave:
    """Everything about a sharded save that can be settled, or refused, before a file is touched."""

    def __init__(self, tree: Any, most: int, prepare: Callable[[Any], Prepared]) -> None:
        description, tensors = outline.split(tree)
        self._shards = divide(pack(tensors), most)
        self.files = [prepare(shard) for shard in self._shards]
        self.nbytes = sum(file.nbytes for file in self.files)
        self._ours = {"version": outline.VERSION, "tree": description}
        self._checksum = _checksum(tensors, self._ours)

    def _index(self, names: list[str]) -> bytes:
        weight_map = {
            key: name
            for name, file, shard in zip(names, self.files, self._shards, strict=True)
            for key in file.listed or shard  # a shard of views alone must still be named
        }
        document = {"metadata": {"total_size": self.nbytes}, "weight_map": weight_map}
        # One line each for ours, so that the part people read stays readable.
        ours = f',\n  "{_OURS}": {json.dumps(self._ours)},\n  "{_OURS}.crc32": {self._checksum}\n}}\n'
        return (json.dumps(document, indent=2).removesuffix("\n}") + ours).encode()

    def _commit(self, path: Path, names: list[str], stage: Path) -> None:
        # A link in the index's place is replaced, not followed: shards are found beside the index.
        new = stage / "index"
        new.write_bytes(self._index(names))
        atomic.inherit(new, index_of(path) if index_of(path).exists() else path)
        atomic.sync(new)
        atomic.sync(path.parent)
        os.replace(new, index_of(path))
        atomic.sync(path.parent)

    def write(self, path: Path, progress: Progress | None) -> None:
        folder, count = path.parent, len(self.files)
        stems = [f"{path.stem}-{i:05}-of-{count:05}" for i in range(1, count + 1)]
        final = [stem + path.suffix for stem in stems]
        for target in (path, index_of(path), *(folder / name for name in final)):
            atomic.check_replaceable(target)
        with atomic.staging(path, folder=True) as stage:
            for name, prepared in zip(final, self.files, strict=True):
                with open(stage / name, "wb", buffering=atomic.BUFFER) as file:
                    atomic.inherit(stage / name, index_of(path) if index_of(path).exists() else path)
                    prepared.write(Sink(file, progress))
                atomic.sync(stage / name)
            with atomic.locked(folder):
                names = final
                if any(os.path.lexists(folder / name) for name in final):
                    token = secrets.token_hex(4)
                    names = [f"{stem}.{token}{path.suffix}" for stem in stems]
                for staged, name in zip(final, names, strict=True):
                    os.replace(stage / staged, folder / name)
                self._commit(path, names, stage)
                path.unlink(missing_ok=True)  # a single file of that name would hide the index
                if names != final and _relink(folder, names, final, stage):
                    self._commit(path, names := final, stage)
                remove_shards(path, keep=names)
                atomic.sync(folder)


def _relink(folder: Path, interim: list[str], final: list[str], stage: Path) -> bool:
    """Give the shards their usual names too, now that the old set is out of use."""
    try:
        for old, new in zip(interim, final, strict=True):
            os.link(folder / old, stage / new)
            os.replace(stage / new, folder / new)
    except OSError:  # no hard links here; the interim names serve as well
        return False
    return True


def remove_shards(path: Path, keep: list[str]) -> None:
    """Remove the shards of earlier saves to ``path``."""
    pattern = re.escape(path.stem) + r"-\d{5,}-of-\d{5,}(\.[0-9a-f]{8})?" + re.escape(path.suffix)
    for name in set(filter(re.compile(pattern).fullmatch, os.listdir(path.parent))).difference(keep):
        with suppress(OSError):
            (path.parent / name).unlink()
