"""Picking a part of a tree by its key."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from torchstow.errors import KeyMatchError
from torchstow.text import listing
from torchstow.views.trees import children, dotted

Key = str | int | Sequence[str | int]

_MISSING = object()


def pick(tree: Any, key: Key | None) -> Any:
    """The subtree at a key, a dotted path or a sequence of keys; or a flat dict's entries under a prefix.

    >>> pick({"ema": {"model": {"encoder.weight": 1, "head.weight": 2}}}, "ema.model.encoder")
    {'weight': 1}
    """
    if key is None:
        return tree
    path = [key] if isinstance(key, str | int) else list(key)
    for step in path:
        found = _descend(tree, str(step))
        if found is _MISSING:
            names = dict.fromkeys(str(name).partition(".")[0] for name, _ in children(tree) or ())
            raise KeyMatchError(
                f"The checkpoint has nothing under the key {dotted(tuple(path))!r}. "
                f"Pick from {listing(names, most=12) or 'nothing: leave the key out'}."
            )
        tree = found
    return tree


def _descend(node: Any, rest: str) -> Any:
    below = {str(name): child for name, child in children(node) or ()}
    if rest in below:
        return below[rest]
    for name, child in below.items():
        if rest.startswith(name + ".") and (found := _descend(child, rest[len(name) + 1 :])) is not _MISSING:
            return found
    prefix = rest.removesuffix(".") + "."
    entries = {name.removeprefix(prefix): child for name, child in below.items() if name.startswith(prefix)}
    if not entries:
        return _MISSING
    if not isinstance(versions := getattr(node, "_metadata", None), dict):
        return entries
    state = OrderedDict(entries)
    vars(state)["_metadata"] = OrderedDict(
        (name[len(prefix) :], value) for name, value in versions.items() if f"{name}.".startswith(prefix)
    )
    return state
