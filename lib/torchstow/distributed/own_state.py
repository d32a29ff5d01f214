"""State of which each rank has its own, such as a random generator's or a data loader's.

Where the ranks' states differ, all are saved, in the place of the one::

    {"torchstow.ranks": version, "count": how many ranks there were, "states": {rank: its state}}
"""

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from torchstow.distributed.collectives import rank_and_count, together
from torchstow.distributed.flattening import Flattened
from torchstow.errors import UnsupportedError, damaged
from torchstow.views.trees import dotted, map_tree, walk

MARK, VERSION = "torchstow.ranks", 1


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
