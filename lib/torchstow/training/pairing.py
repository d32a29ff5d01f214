"""Which part of a checkpoint belongs to each object of a training state. Nothing is read or changed."""

import enum
from collections import deque
from typing import Any, NamedTuple

from torch import Tensor

from torchstow.checkpoint.encoding import is_stateful
from torchstow.checkpoint.generators import is_generator
from torchstow.distributed import own_state
from torchstow.errors import KeyMatchError
from torchstow.text import listing
from torchstow.views.trees import KeyPath, children, dotted, walk


class Pair(NamedTuple):
    name: str
    live: Any
    saved: Any  # with stand-ins for its tensors
    holder: Any = None  # for a plain value, the container that has it
    key: Any = None


def is_object(node: Any) -> bool:
    """Whether a node is filled through methods of its own."""
    return is_generator(node) or (is_stateful(node) and not isinstance(node, Tensor))


def classes_in(tree: Any) -> set[type]:
    """The dataclasses, enums and namedtuples that the caller's own state uses, and so may be rebuilt."""
    nodes = (node for _, node in walk(tree, is_object, containers=True) if not is_object(node))
    return {
        type(node)
        for node in nodes
        if isinstance(node, enum.Enum)
        or any(hasattr(type(node), n) for n in ("__dataclass_fields__", "_fields"))
    }


def _is_filled(node: Any) -> bool:
    """An empty tensor is a placeholder, which is replaced."""
    return is_object(node) or (isinstance(node, Tensor) and node.numel() > 0)


def _is_bound(tree: Any) -> bool:
    """Whether other code depends on the very objects in a tree, so that they can't be replaced."""
    return any(is_object(n) or getattr(n, "requires_grad", False) is True for _, n in walk(tree, is_object))


class Pairing:
    def __init__(self, live: Any, saved: Any) -> None:
        self.objects: list[Pair] = []
        self.tensors: list[Pair] = []
        self.plain: list[Pair] = []
        self.unused: list[str] = []  # in the checkpoint alone
        self.of_other_ranks: list[str] = []  # saved for each of another number of ranks
        self._pair(live, saved, (), None)

    def _pair(self, live: Any, saved: Any, path: KeyPath, holder: Any) -> None:
        pair = Pair(dotted(path), live, saved, holder, path[-1] if path else None)
        if own_state.is_per_rank(saved):
            if (own := own_state.own_part(saved)) is None:
                self.of_other_ranks.append(pair.name)
            else:
                self._pair(live, own, path, holder)
        elif is_object(live):
            if not any(live is other.live for other in self.objects):
                self.objects.append(pair)
        elif _is_filled(live) and (isinstance(saved, Tensor) or _is_bound(live)):
            self.tensors.append(pair)
        elif not path or (self._has_parts_to_fill(live, saved) and not isinstance(live, Tensor)):
            self._pair_children(pair, path)
        else:
            self.plain.append(pair)

    @staticmethod
    def _has_parts_to_fill(live: Any, saved: Any) -> bool:
        if _is_bound(live):
            return True
        if not any(_is_filled(node) for _, node in walk(live, is_object)) or children(saved) is None:
            return False
        return not isinstance(live, list | deque | tuple) or len(live) == len(list(children(saved) or ()))

    def _pair_children(self, pair: Pair, path: KeyPath) -> None:
        own, theirs = dict(children(pair.live) or ()), dict(children(pair.saved) or ())
        # A stock distributed save turns every key into a string.
        keys = {key: key if key in theirs else str(key) for key in own}
        if missing := [dotted((*path, key)) for key in own if keys[key] not in theirs]:
            present = listing(dotted((*path, key)) for key in theirs) or "a value"
            raise KeyMatchError(
                f"It has no {listing(missing)}, only {present}. Use the names that it was saved with, and "
                "leave out whatever is new since."
            )
        for key, child in own.items():
            self._pair(child, theirs[keys[key]], (*path, key), pair.live)
        for key in [key for key in theirs if key not in keys.values()]:
            if path and isinstance(pair.live, dict) and not _is_bound(pair.live):  # a record that has grown
                self.plain.append(Pair(dotted((*path, key)), None, theirs[key], pair.live, key))
            else:
                self.unused.append(dotted((*path, key)))
