"""Write a model's frozen weights once for all the checkpoints of a run.

Such a checkpoint is an ordinary index of shards. Each layer's frozen weights are a shard that is named for a
digest of its contents, so a later checkpoint finds it there for as long as they don't change, and never once
they have. One more shard holds the rest of the state::

    step-00000100.pt.index.json
    shards/step-00000100.pt
    shards/frozen-3f9c...e1.pt
"""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from zlib_ng.zlib_ng import crc32

from torchstow.errors import CheckpointError
from torchstow.formats import outline, pt, shards
from torchstow.formats.pickle.pickler import dump
from torchstow.formats.sink import Prepared
from torchstow.formats.sources import open_index
from torchstow.formats.writer import write_file
from torchstow.index.blocks import Block
from torchstow.index.nodes import Composite, Stored
from torchstow.index.repack import pack
from torchstow.storage import atomic
from torchstow.storage.locations import Location, version_of
from torchstow.tensors.trees import KeyPath, collect, dotted, walk
from torchstow.training.record import SHARDS

# Below these, one file that torch.load opens is worth more than the bytes that would be saved.
_LEAST_SHARE = 0.1  # of the checkpoint
_LEAST_BYTES = 16 << 10  # of a layer


def frozen_parameters(state: Any) -> dict[KeyPath, str]:
    """Where each frozen parameter is in the state's checkpoint, and the layer that it belongs to."""
    found: dict[KeyPath, str] = {}
    for path, node in walk(state, lambda node: isinstance(node, nn.Module)):
        if isinstance(node, nn.Module):
            for name, parameter in node.named_parameters(remove_duplicate=False):
                if not parameter.requires_grad:
                    found[*path, name] = dotted((*path, *_layer_of(name)))
        elif isinstance(node, nn.Parameter) and not node.requires_grad:
            found[path] = dotted(path)
    return found


def _layer_of(name: str) -> list[str]:
    """The numbered block that holds a parameter, or else its module.

    >>> _layer_of("layers.7.mlp.up.weight"), _layer_of("model.embed.weight")
    (['layers', '7'], ['model', 'embed'])
    """
    parts = name.split(".")
    return parts[: next((at + 1 for at, part in enumerate(parts) if part.isdecimal()), -1)]


def _flatten(tree: Any, wanted: dict[KeyPath, str]) -> tuple[Any, dict[str, Any], dict[str, str]]:
    """The tree's outline, its values by key, and the layer of each key that is ``wanted``.

    Only the containers that lead to those are opened. Any other value stays whole under one key, where a .pt
    shard can hold all that a single file could.
    """
    above = {path[:depth] for path in wanted for depth in range(len(path))}
    values: dict[Composite, tuple[KeyPath, Any]] = {}

    def opened(node: Any, path: KeyPath) -> Any:
        if path in above and type(node) in (list, tuple):
            return type(node)(opened(child, (*path, at)) for at, child in enumerate(node))
        if path in above and type(node) in (dict, OrderedDict) and all(type(k) in (str, int) for k in node):
            new = type(node)((key, opened(child, (*path, key))) for key, child in node.items())
            for name, child in getattr(node, "__dict__", {}).items():  # a state dict's _metadata
                setattr(new, name, opened(child, (*path, name)))
            return new
        placeholder = Composite("meta", torch.uint8, (), ())  # an outline gives keys to tensors only
        values[placeholder] = path, node
        return placeholder

    description, placeholders, _ = outline.split(opened(tree, ()))
    found = {key: values[placeholder] for key, placeholder in placeholders.items()}
    layers = {key: wanted[path] for key, (path, _) in found.items() if path in wanted}
    return description, {key: value for key, (_, value) in found.items()}, layers


def _blocks_of(tree: Any) -> set[Block]:
    return {node.block for node in collect(tree, Stored)}


def _nbytes(tree: Any) -> int:
    return sum(block.nbytes for block in _blocks_of(tree))


def _divide(values: dict[str, Any], layers: dict[str, str]) -> list[dict[str, Any]]:
    """The shards of frozen weights. Tensors that share memory stay in one file, so that they still will."""
    blocks = {key: _blocks_of(value) for key, value in values.items()}
    trained = {block for key in values if key not in layers for block in blocks[key]}
    homes: dict[Block, str] = {}
    by_layer: dict[str, dict[str, Any]] = {}
    for key, layer in layers.items():
        if not blocks[key] & trained:
            home = next((homes[block] for block in blocks[key] if block in homes), layer)
            homes.update(dict.fromkeys(blocks[key], home))
            by_layer.setdefault(home, {})[key] = values[key]
    return [shard for shard in by_layer.values() if _nbytes(shard) >= _LEAST_BYTES]


def plan(tree: Any, frozen: dict[KeyPath, str]) -> "SharedWrite | None":
    """The write of a described tree; None if too little of it is frozen."""
    if not frozen:
        return None
    description, values, layers = _flatten(pack(tree), frozen)
    shared = _divide(values, layers)
    if not shared or _nbytes(shared) < _LEAST_SHARE * _nbytes(values):
        return None
    taken = {key for shard in shared for key in shard}
    return SharedWrite(description, {key: values[key] for key in values if key not in taken}, shared)


def _digest(header: bytes, job: Prepared) -> tuple[str, list[int]]:
    """A shard's name, and the checksums that its blocks will have.

    Only the bytes can tell whether a weight has changed: a write through ``.data`` leaves no other trace.
    """
    digest, checksums = hashlib.sha256(header), []
    for block in job.blocks:
        checksum = 0
        for piece in block.pieces():
            digest.update(piece)
            checksum = crc32(piece, checksum)
        checksums.append(checksum)
    return f"{SHARDS}/frozen-{digest.hexdigest()[:32]}.pt", checksums


def _is_intact(file: Location, checksums: list[int]) -> bool:
    try:
        with open_index(file) as index:
            index.sources[0].expect(block.extent() for block in index.blocks)
            for check in (*index.full_checks, *(block.check for block in index.blocks)):
                check()
            return [block.crc for block in index.blocks] == checksums
    except CheckpointError:
        return False


class SharedWrite:
    """The write of a checkpoint whose frozen weights may be in the folder already."""

    def __init__(self, description: Any, rest: dict[str, Any], shared: list[dict[str, Any]]) -> None:
        self._description, self._keys = description, [list(shard) for shard in (rest, *shared)]
        self._rest = pt.prepare(rest)
        self._shared = [(dump(shard).data, pt.prepare(shard)) for shard in shared]
        jobs = [self._rest, *(job for _, job in self._shared)]
        self.blocks = [block for job in jobs for block in job.blocks]
        self.lost = {name for job in jobs for name in job.lost}

    def run(
        self,
        index: Location,
        intact: dict[str, Hashable],
        announce: Callable[[list[str]], None],
        last_check: Callable[[], None],
    ) -> None:
        """Write the shards that are missing, and then the index.

        Args:
            index: The index's path, in the run's folder.
            intact: The version of each shard that this process has written or checked. It is kept up to date.
            announce: Is told the names of all the shards, before any is written.
            last_check: If it raises, the index is not written.
        """
        folder, digests = index.parent, [_digest(*shard) for shard in self._shared]
        names = [f"{SHARDS}/{index.name.removesuffix('.index.json')}", *(name for name, _ in digests)]
        announce(names)
        if isinstance(folder, Path) and not (folder / SHARDS).is_dir():
            (folder / SHARDS).mkdir()
            atomic.sync_names(folder)
        known = intact.copy()
        intact.clear()
        for (name, checksums), (_, job) in zip(digests, self._shared, strict=True):
            version = version_of(folder / name)
            if version is None or not (version == known.get(name) or _is_intact(folder / name, checksums)):
                write_file(job, folder / name)  # this also mends the older checkpoints that use it
                version = version_of(folder / name)
            intact[name] = version
        sums = [write_file(self._rest, folder / names[0]), *(checksums for _, checksums in digests)]
        listed = [shards.Shard(*shard) for shard in zip(names, self._keys, self._keys, sums, strict=True)]
        last_check()
        nbytes = sum(block.nbytes for block in self.blocks)
        atomic.replace_bytes(index, shards.index_of(self._description, listed, nbytes))
