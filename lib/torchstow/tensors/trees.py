"""Walking and rebuilding a checkpoint's tree.

torch's pytree can't serve: it forgets a state dict's ``_metadata``, duplicates what is referred to
twice, and never returns from a cycle.
"""

import copy
import dataclasses
from argparse import Namespace
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

from torchstow.errors import UnsupportedError

KeyPath = tuple[Any, ...]

ATOMS = frozenset({str, int, float, bool, bytes, type(None)})
MAX_DEPTH = 200
# A few bytes can describe a tree with 2**100 paths, by naming each level twice.
MAX_REPEATS = 2_000_000


def too_deep() -> UnsupportedError:
    return UnsupportedError(f"The tree is nested past the limit of {MAX_DEPTH} levels. Flatten it.")


def dotted(path: KeyPath) -> str:
    """The name of a place in a tree.

    >>> dotted(("layers", 0, "weight"))
    'layers.0.weight'
    """
    return ".".join(map(str, path))


def _fields(node: Any) -> dict[str, Any] | None:
    if isinstance(node, Namespace | SimpleNamespace):
        return vars(node)
    if hasattr(type(node), "__dataclass_fields__"):
        return {f.name: getattr(node, f.name) for f in dataclasses.fields(node) if hasattr(node, f.name)}
    return None


def children(node: Any) -> Iterable[tuple[Any, Any]] | None:
    """A container's keys and values, or None for a leaf."""
    if isinstance(node, dict):
        return node.items()
    if isinstance(node, (list, tuple, deque)):
        return enumerate(node)
    fields = _fields(node)
    return None if fields is None else fields.items()


def walk(
    tree: Any, stop: Callable[[Any], bool] = lambda node: False, *, containers: bool = False
) -> Iterator[tuple[KeyPath, Any]]:
    """Yield every leaf, and every node that ``stop`` picks, with each path that leads to it.

    With ``containers``, each container is yielded too, before what it holds.

    >>> list(walk({"a": [1, 2], "b": None}))
    [(('a', 0), 1), (('a', 1), 2), (('b',), None)]
    """
    top = None if stop(tree) else children(tree)
    if top is None or containers:
        yield (), tree
    if top is None:
        return
    stack: list[tuple[KeyPath, Any, Iterator[tuple[Any, Any]], bool]] = [((), tree, iter(top), False)]
    above, seen, repeats = {id(tree)}, {id(tree)}, 0
    while stack:
        path, parent, rest, repeated = stack[-1]
        for key, node in rest:
            repeats += repeated
            if repeats > MAX_REPEATS:
                raise UnsupportedError(
                    f"The tree repeats its own branches past the limit of {MAX_REPEATS:,} entries. "
                    "Store each branch under one key."
                )
            below = None if type(node) in ATOMS or stop(node) else children(node)
            if below is None or containers:
                yield (*path, key), node
            if below is not None and id(node) not in above:
                if len(stack) >= MAX_DEPTH:
                    raise too_deep()
                stack.append(((*path, key), node, iter(below), id(node) in seen))
                above.add(id(node))
                seen.add(id(node))
                break
        else:
            stack.pop()
            above.remove(id(parent))


class Mapper:
    """Copies trees. A node that is met twice, in one call or in several, is mapped once.

    ``visit`` sees each node on the way down, and returns it or its replacement, which is not entered.
    ``leave`` sees each copied container on the way up. Strings, numbers and None are seen by neither.
    """

    def __init__(self, visit: Callable[[Any], Any], leave: Callable[[Any], Any] | None = None) -> None:
        self._visit, self._leave = visit, leave
        self._done: dict[int, Any] = {}
        self._alive: list[Any] = []  # an id is unique only while its object lives

    def map(self, node: Any, depth: int = 0) -> Any:
        if type(node) in ATOMS:
            return node
        if id(node) in self._done:
            return self._done[id(node)]
        self._alive.append(node)
        new = self._visit(node)
        if new is node:
            new = self._copy(node, depth + 1)
            if self._leave and new is not node:
                new = self._leave(new)
        self._done[id(node)] = new
        return new

    def _member(self, node: Any, depth: int) -> Any:
        """A key, or an item of a set."""
        new = self.map(node, depth)
        if not isinstance(new, Hashable):
            raise UnsupportedError(
                f"A {type(node).__name__} is saved as a dict, which can't be a key or in a set. Use a list."
            )
        return new

    def _copy(self, node: Any, depth: int) -> Any:
        if children(node) is None and type(node) not in (set, frozenset):
            return node
        if depth > MAX_DEPTH:
            raise too_deep()
        kind, each = type(node), self.map
        if kind in (set, frozenset):
            return kind([self._member(item, depth) for item in node])
        if isinstance(node, tuple):
            values = [each(value, depth) for value in node]
            if id(node) in self._done:  # reached again, through a list inside it
                return self._done[id(node)]
            if all(new is old for new, old in zip(values, node, strict=True)):
                return node
            return kind._make(values) if hasattr(kind, "_make") else kind(values)
        plain = kind in (dict, OrderedDict)
        new = self._done[id(node)] = kind() if plain else copy.copy(node)
        if isinstance(node, dict):
            for key, value in node.items():
                new_key = key if type(key) in ATOMS else self._member(key, depth)
                if new_key is not key and not plain:
                    del new[key]
                new[new_key] = each(value, depth)
            if kind is OrderedDict:
                for name, value in vars(node).items():
                    vars(new)[name] = each(value, depth)
        elif isinstance(node, list | deque):
            for position, value in enumerate(node):
                new[position] = each(value, depth)
        else:
            for name, value in (_fields(node) or {}).items():
                object.__setattr__(new, name, each(value, depth))  # also for frozen dataclasses
        return new


def map_tree(tree: Any, visit: Callable[[Any], Any], leave: Callable[[Any], Any] | None = None) -> Any:
    """Copy a tree once with a :class:`Mapper`."""
    return Mapper(visit, leave).map(tree)


def select(tree: Any, wanted: Callable[[Any], bool]) -> list[Any]:
    """Each distinct wanted node that :func:`map_tree` would meet, in order."""
    found = []

    def note(node: Any) -> Any:
        if wanted(node):
            found.append(node)
            return None
        return node

    map_tree(tree, note)
    return found


def collect(tree: Any, kind: Any) -> list[Any]:
    """Each distinct instance of ``kind``."""
    return select(tree, lambda node: isinstance(node, kind))
