"""Sharded checkpoints as the Hugging Face Hub has them: flat files, and a JSON index of keys to files.

Beside the Hub's fields, an index of ours has ``torchstow`` (the version, the tree's outline, and a
fingerprint of each shard's data) and ``torchstow.crc32``, a checksum of that and of the keys.
"""

import json
import re
import zlib
from collections import OrderedDict
from collections.abc import Callable, Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from torchstow.errors import REFETCH, DamagedFileError, UnsupportedError, damaged
from torchstow.formats import outline
from torchstow.formats.relative import inside
from torchstow.formats.sink import Prepared
from torchstow.index import limits
from torchstow.index.blocks import Block
from torchstow.index.contents import Index
from torchstow.index.nodes import Stored
from torchstow.index.repack import pack
from torchstow.storage.locations import Location, names_in
from torchstow.storage.source import Source, spare_descriptors
from torchstow.tensors.trees import collect
from torchstow.text import listing

_OURS = "torchstow"
_MIXED = f"The index and the shards are from different saves. {REFETCH}"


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


def _shard_path(folder: Location, key: str, name: Any) -> Location:
    if (path := inside(folder, name)) is None:
        raise DamagedFileError(
            f"It puts {key!r} in {name!r}, which is not a file inside its folder. Correct the index."
        )
    if not path.is_file():
        raise DamagedFileError(
            f"It puts {key!r} in the shard {name!r}, which is missing. Download or copy that shard too."
        )
    return path


def _forgotten(named: Collection[Location]) -> list[Location]:
    """Files that are numbered as shards of the same set, but that the index never mentions."""
    first = next(iter(named))
    numbered = re.fullmatch(r"(.*-)\d+(-of-\d+.*)", first.name)
    if not numbered:
        return []
    pattern = re.compile(re.escape(numbered[1]) + r"\d+" + re.escape(numbered[2]))
    siblings = [first.with_name(name) for name in names_in(first.parent) if pattern.fullmatch(name)]
    return [path for path in siblings if path not in named]


def _checksum(keys: Any, tree: Any) -> int:
    return zlib.crc32(json.dumps([sorted(keys), tree], sort_keys=True).encode())


def _fingerprint(keys: Collection[str], checksums: list[int]) -> int:
    """One number for a shard's keys and data. It survives another program's reordering of them."""
    return _checksum(keys, sorted(checksums))


def _keys_by_shard(weight_map: dict[str, Any], folder: Location) -> dict[Location, list[str]]:
    paths: dict[Any, Location] = {}
    wanted: dict[Location, list[str]] = {}
    for key, name in weight_map.items():
        if not isinstance(name, str) or name not in paths:
            paths[name] = _shard_path(folder, key, name)
        wanted.setdefault(paths[name], []).append(key)
    return wanted | {path: [] for path in _forgotten(wanted.keys())}


def read(source: Source, read_shard: Callable[[Location], Index]) -> Index:
    document = _parse(source)
    if not document["weight_map"]:
        raise damaged("the shard index lists no tensors")
    if source.location is None and not Path(source.name).is_file():
        raise UnsupportedError("It is a shard index, which needs the files beside it. Give its path instead.")
    folder = (source.location or Path(source.name)).parent
    index = Index("sharded", {}, [source], [])
    shards: dict[str, Index] = {}
    absent: dict[str, str] = {}  # keys that the index lists and their shard lacks, with that shard's name
    unlisted: dict[str, str] = {}  # the reverse
    with ExitStack() as on_failure:
        for path, keys in _keys_by_shard(document["weight_map"], folder).items():
            shard = shards[str(path)] = on_failure.enter_context(read_shard(path))
            spare_descriptors(shard.sources[0], len(shards))
            if not isinstance(shard.tree, dict):
                raise DamagedFileError(f"The shard {path.name!r} holds no dict of tensors. {_MIXED}")
            if twice := [key for key in shard.tree if key in index.tree]:
                raise _disagreement({}, dict.fromkeys(twice, path.name))
            visible, listed = shard.tree if shard.listed is None else shard.listed, set(keys)
            absent |= {key: path.name for key in keys if key not in shard.tree}
            unlisted |= {key: path.name for key in shard.tree if key in visible and key not in listed}
            _merge(index, shard)
        index.warnings += _index_warnings(absent, unlisted, index.tree)
        _restore(index, document, shards)
        on_failure.pop_all()
    return index


def _merge(index: Index, shard: Index) -> None:
    if hasattr(shard.tree, "_metadata"):
        index.tree = index.tree if isinstance(index.tree, OrderedDict) else OrderedDict(index.tree)
        vars(index.tree).update(vars(shard.tree))
    index.tree.update(shard.tree)
    index.format, index.remedy = f"sharded {shard.format}", shard.remedy
    for field in ("sources", "blocks", "notes", "warnings", "full_checks", "use_checks"):
        getattr(index, field).extend(getattr(shard, field))
    index.foreign = sorted({*index.foreign, *shard.foreign})
    index.metadata |= shard.metadata
    index.simplified |= shard.simplified


def _disagreement(absent: dict[str, str], unlisted: dict[str, str]) -> DamagedFileError:
    if absent:
        shard = next(iter(absent.values()))
        keys = listing(key for key in absent if absent[key] == shard)
        return DamagedFileError(f"It puts {keys} in the shard {shard!r}, which lacks them. {_MIXED}")
    shard = next(iter(unlisted.values()))
    return DamagedFileError(
        f"The shard {shard!r} holds {listing(unlisted)}, but the index disagrees. {_MIXED}"
    )


def _index_warnings(absent: dict[str, str], unlisted: dict[str, str], held: Collection[str]) -> list[str]:
    """Writers disagree on whether an index lists a tied key. Keys that moved or were renamed are damage."""
    if absent and (unlisted or any(key in held for key in absent)):
        raise _disagreement(absent, unlisted)
    if absent:
        return [
            f"Its index lists {listing(absent)}, which no shard holds, so the result lacks them. That is "
            "harmless for a key that the model ties to another. Otherwise, download or copy it again."
        ]
    return [f"Its index omits {listing(unlisted)}, which the shards hold. They were read too."] * bool(
        unlisted
    )


def _restore(index: Index, document: dict[str, Any], shards: dict[str, Index]) -> None:
    # Beside "metadata", not in it, where transformers adds entries of its own and passes them on.
    ours, checksum = document.get(_OURS), document.get(f"{_OURS}.crc32")
    if ours is None and checksum is None:
        return
    if ours is None or checksum is None:
        raise damaged("half of its Torchstow metadata is missing")
    outline.check_version(ours["version"])
    on_purpose = f"If it was edited on purpose, delete the index's two {_OURS!r} entries."
    if checksum != _checksum(index.tree, ours):
        raise DamagedFileError(
            f"The file is damaged: the shard index, or the shards' keys, fail its checksum. "
            f"{REFETCH} {on_purpose}"
        )
    for name, shard in shards.items() if "shards" in ours else ():  # the first release wrote none
        checksums: list[Any] = [block.crc for block in shard.blocks]
        if None not in checksums and _fingerprint(shard.tree, checksums) not in ours["shards"]:
            raise DamagedFileError(f"The shard {name} is not the one that was saved. {_MIXED} {on_purpose}")
    index.tree = outline.join(ours["tree"], index.tree)


def divide(tensors: dict[str, Any], most: int | None) -> list[dict[str, Any]]:
    """Fill shards in order. Tensors that overlap stay together; one that is too large goes alone."""
    shards: list[dict[str, Any]] = [{}]
    homes: dict[Block, dict[str, Any]] = {}
    size = 0
    for name, node in tensors.items():
        blocks = {node.block} if type(node) is Stored else {part.block for part in collect(node, Stored)}
        home = next((homes[block] for block in blocks if block in homes), None)
        if home is None:
            nbytes = sum(block.nbytes for block in blocks)
            if most and size and size + nbytes > most:
                shards.append({})
                size = 0
            home, size = shards[-1], size + nbytes
        homes.update(dict.fromkeys(blocks, home))
        home[name] = node
    return shards


class ShardPlan:
    """Everything about a sharded save that can be settled, or refused, before a file is touched."""

    def __init__(self, tree: Any, most: int | None, prepare: Callable[[Any], Prepared]) -> None:
        self._outline, self._tensors, lost = outline.split(tree)
        self._shards = divide(pack(self._tensors), most)
        self.files = [prepare(shard) for shard in self._shards]
        self.blocks = [block for file in self.files for block in file.blocks]
        self.nbytes = sum(file.nbytes for file in self.files)
        self.lost = lost.union(*(file.lost for file in self.files))
        if not self._tensors and most is None:
            raise UnsupportedError("There are no tensors for an index to list. Save to a single file.")

    def index(self, names: list[str], checksums: list[list[int]]) -> bytes:
        """The index of the shards, once they are written under these names, with these blocks' checksums."""
        shards = [
            Shard(name, list(shard), file.listed or list(shard), sums)  # one of views alone must be named too
            for name, file, shard, sums in zip(names, self.files, self._shards, checksums, strict=True)
        ]
        return index_of(self._outline, shards, self.nbytes)


class Shard(NamedTuple):
    """What an index says of a shard that has been written."""

    name: str
    keys: list[str]
    listed: list[str]  # those of the keys that other programs will find in it
    checksums: list[int]  # of its blocks


def index_of(description: Any, shards: list[Shard], nbytes: int) -> bytes:
    """The index of a tree with this outline."""
    weight_map = {key: shard.name for shard in shards for key in shard.listed}
    document = {"metadata": {"total_size": nbytes}, "weight_map": weight_map}
    fingerprints = [_fingerprint(shard.keys, shard.checksums) for shard in shards]
    ours = {"version": outline.VERSION, "tree": description, "shards": fingerprints}
    checksum = _checksum([key for shard in shards for key in shard.keys], ours)
    # One line each for ours, so that the part people read stays readable.
    tail = f',\n  "{_OURS}": {json.dumps(ours)},\n  "{_OURS}.crc32": {checksum}\n}}\n'
    return (json.dumps(document, indent=2).removesuffix("\n}") + tail).encode()
