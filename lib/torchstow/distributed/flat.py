"""A rank's tree as the flat dict that torch.distributed.checkpoint saves, and what that leaves out.

Each rank has its own state of some objects, such as a random generator or a data loader. Where those differ,
all are saved, in the place of the one::

    {"torchstow.ranks": version, "count": how many ranks there were, "states": {rank: its state}}
"""

import copy
import tempfile
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from zlib_ng.zlib_ng import crc32

from torchstow._torch.dtensors import is_dtensor, local, spread_like
from torchstow.distributed.collectives import box_of, rank_and_count, together
from torchstow.errors import UnsupportedError, damaged
from torchstow.formats import pt
from torchstow.formats.pickle.pickler import cannot_hold
from torchstow.formats.sink import Sink
from torchstow.index.blocks import as_buffer
from torchstow.index.live import Describer
from torchstow.index.nodes import class_name
from torchstow.index.regions import Box
from torchstow.tensors.kinds import is_dense
from torchstow.tensors.trees import ATOMS, MAX_DEPTH, KeyPath, dotted, map_tree, too_deep, walk
from torchstow.text import listing

MARK, VERSION = "torchstow.ranks", 1
_SAMPLE = 4096  # elements of a shard that are enough to tell it from another tensor's


class Entry(NamedTuple):
    """What the first rank needs to know of a leaf on another."""

    kind: tuple[Any, ...]  # dtype and shape; empty for a value that is no tensor
    sharded: bool
    tied_to: str  # the first key that has this very tensor
    digest: tuple[Any, int] | None = None  # which part, and a checksum, if another rank may offer it too


@dataclass
class Summary:
    """A rank's tree without its data."""

    outline: Any
    paths: dict[str, KeyPath]
    entries: dict[str, Entry]


def _is_branch(node: Any) -> bool:
    """Whether a node's children get keys. It is the stock rule, so that stock code finds the same keys,
    except that the stock rule would pickle one rank's shard of a DTensor in a tuple."""
    if isinstance(node, list):
        return any(isinstance(item, torch.Tensor) or _is_branch(item) for item in node)
    return isinstance(node, dict) or (isinstance(node, tuple) and any(is_dtensor(x) for _, x in walk(node)))


def _archive(path: KeyPath, value: Any, lost: set[str]) -> bytes:
    """A value as a checkpoint of its own. The classes that a load won't give back are added to ``lost``."""
    described = Describer().map(value)
    try:
        job = pt.prepare(described)
    except UnsupportedError:
        pt.prepare({dotted(path): described})  # the same refusal, with the value's name in it
        raise
    lost |= job.lost
    with tempfile.SpooledTemporaryFile() as file:
        job.write(Sink(file))  # type: ignore[arg-type]
        file.seek(0)
        return file.read()


def _checksum(tensor: torch.Tensor) -> int:
    flat = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
    return crc32(as_buffer(flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)))


class Flattened:
    """``leaves`` holds tensors, and every other value as the bytes that are to be written."""

    def __init__(self, tree: Any, world_size: int) -> None:
        self.leaves: dict[str, torch.Tensor | bytes] = {}
        self._paths: dict[str, KeyPath] = {}
        self._entries: dict[str, Entry] = {}  # without their digests
        self._boxes: dict[str, Box] = {}  # of the shards that a rank outside their mesh may offer too
        self.lost: set[str] = set()  # the classes that a load won't give back
        self._world_size = world_size
        self._first: dict[Any, str] = {}
        self._tree = self._outline(tree, ())

    def freeze(self, copy_of: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Put copies in the place of the tensors, so that training can go on."""
        for key, leaf in self.leaves.items():
            if (first := self._entries[key].tied_to) != key:
                self.leaves[key] = self.leaves[first]
            elif isinstance(leaf, torch.Tensor):
                copied = copy_of(local(leaf))
                self.leaves[key] = spread_like(leaf, copied) if is_dtensor(leaf) else copied

    def summary(self) -> Summary:
        """It reads every tensor that is not sharded, to tell whether the ranks agree on it."""
        entries = {key: entry._replace(digest=self._digest(key)) for key, entry in self._entries.items()}
        return Summary(self._tree, self._paths, entries)

    def _digest(self, key: str) -> tuple[Any, int] | None:
        leaf = self.leaves[key]
        if isinstance(leaf, bytes):
            return None, crc32(leaf)
        if not is_dtensor(leaf):
            return None, _checksum(leaf)
        if key not in self._boxes:
            return None
        return self._boxes[key], _checksum(local(leaf).flatten()[:: local(leaf).numel() // _SAMPLE + 1])

    def _outline(self, node: Any, path: KeyPath) -> Any:
        if len(path) > MAX_DEPTH:
            raise too_deep()
        if not _is_branch(node):
            return self._leaf(node, path or ("tensor",))
        if type(node) not in (dict, OrderedDict, list, tuple):
            self.lost.add(class_name(type(node)))
        if not isinstance(node, dict):
            items = [self._outline(item, (*path, i if path else str(i))) for i, item in enumerate(node)]
            return items if isinstance(node, list) else tuple(items)
        outline: Any = OrderedDict() if isinstance(node, OrderedDict) else {}
        if isinstance(versions := getattr(node, "_metadata", None), dict) and type(outline) is OrderedDict:
            vars(outline)["_metadata"] = versions
        for key, child in node.items():
            if any(type(part) not in ATOMS for _, part in walk(key)):
                raise cannot_hold(path, f"a dict with a {type(key).__name__} as a key", "Use strings.")
            outline[key] = self._outline(child, (*path, str(key)))
        return outline

    def _leaf(self, node: Any, path: KeyPath) -> str:
        key = dotted(path)
        if key in self.leaves:
            raise cannot_hold(path, "the name of two values, once keys are joined by dots", "Rename one.")
        self._paths[key] = path
        if is_dtensor(node) or (isinstance(node, torch.Tensor) and is_dense(node)):
            self.leaves[key], self._entries[key] = node.detach(), self._entry(key, node)
        else:
            self.leaves[key], self._entries[key] = _archive(path, node, self.lost), Entry((), False, key)
        return key

    def _entry(self, key: str, tensor: Any) -> Entry:
        held, sharded = local(tensor), is_dtensor(tensor)
        if not is_dense(held):
            what = "on the meta device" if held.is_meta else f"a DTensor of {type(held).__name__} shards"
            raise cannot_hold((key,), what, "Load or initialise it as a plain tensor first.")
        kind = tensor.dtype, tuple(tensor.shape)
        layout = held.untyped_storage(), held.storage_offset(), held.stride(), held.is_conj(), held.is_neg()
        spread = None
        if sharded:
            spread, box = (tensor.device_mesh, tuple(tensor.placements)), box_of(key, tensor)
            if tensor.device_mesh.size() < self._world_size and held.numel():
                self._boxes[key] = box
        return Entry(kind, sharded, self._first.setdefault((kind, layout, spread), key))


class Agreed(NamedTuple):
    """All ranks' trees as one."""

    outline: Any
    ties: dict[str, str]  # the keys that need no data of their own, and whose data they share
    unequal: list[str]  # plain tensors and values that differ between the ranks


def _merge(mine: Any, theirs: Any, path: KeyPath = ()) -> Any:
    if isinstance(mine, dict) and isinstance(theirs, dict):
        merged = copy.copy(mine)
        for key, child in theirs.items():
            merged[key] = _merge(mine[key], child, (*path, key)) if key in mine else child
        if hasattr(theirs, "_metadata") and hasattr(mine, "_metadata"):
            vars(merged)["_metadata"] = OrderedDict(vars(theirs)["_metadata"]) | vars(mine)["_metadata"]
        return merged
    if type(mine) is type(theirs) and type(mine) is not str and len(mine) == len(theirs):
        pairs = enumerate(zip(mine, theirs, strict=True))
        return type(mine)(_merge(a, b, (*path, i)) for i, (a, b) in pairs)
    if mine != theirs:
        raise _conflict([dotted(path)])
    return mine


def _conflict(keys: list[str]) -> UnsupportedError:
    return UnsupportedError(
        f"The ranks hold different things under {listing(keys)}, and a checkpoint has one of each key. Put "
        "the rank or the pipeline stage in the key. For an optimizer, get_optimizer_state_dict in "
        "torch.distributed.checkpoint.state_dict gives each state its parameter's name."
    )


def agree(summaries: list[Summary]) -> Agreed:
    """Join the ranks' trees. They need not have the same keys, but a key must mean one thing."""
    outline = summaries[0].outline
    offers: dict[str, list[Entry]] = {}
    for summary in summaries:
        outline = _merge(outline, summary.outline)
        for key, entry in summary.entries.items():
            offers.setdefault(key, []).append(entry)
    conflicts, unequal, ties = [], [], {}
    for key, entries in offers.items():
        digests = {entry.digest for entry in entries if entry.digest is not None}
        differ = len(digests) > len({part for part, _ in digests})
        if len({(e.kind, e.sharded) for e in entries}) > 1 or (differ and entries[0].sharded):
            conflicts.append(key)
        elif differ:
            unequal.append(key)
        first = entries[0].tied_to
        if first != key and all(e.tied_to == first for e in entries) and len(offers[first]) == len(entries):
            ties[key] = first
    if conflicts:
        raise _conflict(conflicts)
    return Agreed(outline, ties, unequal)


@dataclass(eq=False)
class Own:
    """Stands, in a tree that is to be saved, around a state that may be this rank's own."""

    state: Any
    always: bool  # even if all ranks have the same, it is no use to another number of them


def _is_own(node: Any) -> bool:
    return type(node) is Own


def separate(tree: Any, group: Any) -> Any:
    """The tree without :class:`Own`. Called on every rank, to find which of those states differ."""
    rank, count = rank_and_count()
    with together([group]):
        marked = {dotted(path): node for path, node in walk(tree, _is_own) if _is_own(node)}
        mine = {name: Flattened({name: own.state}, count).summary().entries for name, own in marked.items()}
    everyones: list[Any] = [None] * count
    dist.all_gather_object(everyones, mine, group=group)
    replacements = {
        id(own): {MARK: VERSION, "count": count, "states": {rank: own.state}}
        if own.always or any(theirs.get(name, mine[name]) != mine[name] for theirs in everyones)
        else own.state
        for name, own in marked.items()
    }
    return map_tree(tree, lambda node: replacements.get(id(node), node))


def is_per_rank(node: Any) -> bool:
    return type(node) is dict and MARK in node


def own_part(node: dict[str, Any]) -> Any:
    """This rank's state, or None if another number of ranks saved them."""
    if type(node[MARK]) is not int or not isinstance(node.get("states"), dict):
        raise damaged("the ranks' own states are malformed")
    if node[MARK] > VERSION:
        raise UnsupportedError(
            f"The ranks' own states are in {MARK} format version {node[MARK]}, and this Torchstow reads "
            f"versions up to {VERSION}. Upgrade Torchstow."
        )
    rank, count = rank_and_count()
    return node["states"].get(rank) if node.get("count") == count else None
