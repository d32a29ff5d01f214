"""A checkpoint's keys: picking a part by its key, matching them to a model's, and saying how they differ."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from torchstow.errors import KeyMatchError
from torchstow.formats.pickle.modules import WHOLE_MODULE
from torchstow.tensors.trees import children, dotted
from torchstow.text import listing

Key = str | int | Sequence[str | int]
Rename = Callable[[str], str | None] | Mapping[str, str | None]

# What DataParallel, DistributedDataParallel, torch.compile, FSDP and activation checkpointing insert.
_WRAPPERS = frozenset({"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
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


class Matched(NamedTuple):
    """A checkpoint under the model's names."""

    state: OrderedDict[str, Any]  # also keys that the model lacks: its load hooks may know them
    saved_names: dict[str, str]  # for each key of `state`, what the file calls it
    outside: list[str]  # keys beside the prefix that was stripped


class _Reading(NamedTuple):
    """One way to read one subtree."""

    where: str
    tree: Mapping[Any, Any]
    names: dict[str, str]  # saved key -> the same after `rename`
    strip: str
    add: str
    score: tuple[int, int]  # how many names match, and how many of their shapes

    def __str__(self) -> str:
        where, inside = self.where, [name.startswith("module.") for name in self.names]
        if where and any(inside) and not all(inside):  # AveragedModel keeps a count beside the model
            where += ".module"
        steps = [
            f"key={where!r}" if where else "the top level",
            f"without the prefix {self.strip!r}" if self.strip else "",
            f"with the prefix {self.add!r}" if self.add else "",
        ]
        return " ".join(filter(None, steps))


def unwrapped(key: str) -> str:
    """A key without the names that wrappers insert."""
    *path, leaf = key.split(".")
    return ".".join([*(part for part in path if part not in _WRAPPERS), leaf])


def _splits(key: str) -> Iterator[tuple[str, str]]:
    """``a.b.c`` as ('', 'a.b.c'), ('a.', 'b.c') and ('a.b.', 'c')."""
    yield "", key
    yield from ((key[: at + 1], key[at + 1 :]) for at, letter in enumerate(key) if letter == ".")


def _shape(value: object) -> object:
    return value.shape if isinstance(value, Tensor) and not nn.parameter.is_lazy(value) else None


class Matcher:
    """Matches checkpoints to one model, given its state dict."""

    def __init__(self, model: nn.Module, expected: Mapping[str, Any]) -> None:
        self.expected = expected
        self.keys: dict[str, list[str]] = {}
        self.endings: dict[str, list[tuple[str, str]]] = {}
        for key in expected:
            self.keys.setdefault(unwrapped(key), []).append(key)
            for prefix, rest in _splits(unwrapped(key)):
                self.endings.setdefault(rest, []).append((prefix, key))
        # Later entries win, so a wrapper's path leads to the module inside it.
        paths = (f"{name}." if name else "" for name, _ in model.named_modules(remove_duplicate=False))
        self.paths = {unwrapped(path): path for path in paths}

    def match(self, tree: Any, where: str | None, rename: Rename | None) -> Matched:
        """Read ``tree``, or if ``where`` is None whichever of its subtrees fits."""
        subtrees = list(_subtrees(tree, "")) if where is None else [(where, tree)]
        if not subtrees or not isinstance(subtrees[0][1], Mapping):
            raise KeyMatchError(
                f"Found a {type(tree).__name__} where a state dict should be. "
                f"stow.inspect shows what the file holds, and stow.load returns it."
            )
        readings = [r for name, subtree in subtrees for r in self._readings(name, subtree, rename)]
        if not readings:
            # The model's load hooks may yet know these keys.
            name, subtree = max(subtrees, key=lambda pair: len(pair[1]))
            return self._apply(_Reading(name, subtree, _renamed(subtree, rename), "", "", (0, 0)))
        top = max(reading.score for reading in readings)
        best = [reading for reading in readings if reading.score == top]
        if len(best) > 1:
            remedy = "key=" if len({reading.where for reading in best}) > 1 else "rename="
            raise KeyMatchError(
                f"The checkpoint fits the model in {len(best)} ways: "
                f"{'; '.join(map(str, best[:5]))}. Choose one with {remedy}."
            )
        return self._apply(best[0])

    def _readings(self, where: str, tree: Mapping[Any, Any], rename: Rename | None) -> list[_Reading]:
        names = _renamed(tree, rename)
        hits: Counter[tuple[str, str]] = Counter()
        fits: Counter[tuple[str, str]] = Counter()
        for saved, name in names.items():
            name = unwrapped(name)
            options = [((cut, ""), self.keys[rest][0]) for cut, rest in _splits(name) if rest in self.keys]
            options += [(("", prefix), key) for prefix, key in self.endings.get(name, ()) if prefix]
            for way, key in options:
                if isinstance(tree[saved], Tensor) or not isinstance(self.expected[key], Tensor):
                    hits[way] += 1
                    fits[way] += _shape(tree[saved]) == _shape(self.expected[key])
        if hits and hits["", ""] == max(hits.values()):  # keys that match as they are need no other reading
            hits = Counter({("", ""): hits["", ""]})
        return [_Reading(where, tree, names, *way, (count, fits[way])) for way, count in hits.items()]

    def _translate(self, name: str, reading: _Reading) -> str | None:
        plain = unwrapped(name)
        if not plain.startswith(reading.strip):
            return None
        plain = plain.removeprefix(reading.strip)
        if reading.add + plain in self.keys or plain not in self.keys:
            plain = reading.add + plain
        if keys := self.keys.get(plain):
            # There are several only where the model has a submodule of its own called `module`.
            return max(keys, key=lambda key: (f".{name}".endswith(f".{key}"), len(key)))
        prefix, rest = next(pair for pair in reversed(list(_splits(plain))) if pair[0] in self.paths)
        return self.paths[prefix] + rest

    def _apply(self, reading: _Reading) -> Matched:
        matched = Matched(OrderedDict(), {}, [])
        # Each module's version number. Loading writes into these dicts, so they are copied.
        found = getattr(reading.tree, "_metadata", None)
        entries = found.items() if isinstance(found, Mapping) else ()
        saved_versions = {path: dict(entry) for path, entry in entries if isinstance(entry, Mapping)}
        versions = {}
        for path, entry in saved_versions.items():
            if (key := self._translate(f"{path}." if path else "", reading)) is not None:
                versions[key.removesuffix(".")] = entry
        for saved, name in reading.names.items():
            key = self._translate(name, reading)
            if key is None:
                matched.outside.append(saved)
                continue
            if key in matched.state:
                raise KeyMatchError(
                    f"The checkpoint's {matched.saved_names[key]!r} and {saved!r} both stand for the "
                    f"model's {key!r}. Drop one with rename=."
                )
            matched.state[key], matched.saved_names[key] = reading.tree[saved], saved
            if (path := saved.rpartition(".")[0]) in saved_versions:
                versions[key.rpartition(".")[0]] = saved_versions[path]
        vars(matched.state)["_metadata"] = versions
        return matched


def _renamed(tree: Mapping[Any, Any], rename: Rename | None) -> dict[str, str]:
    names = {}
    for saved in tree:
        if not isinstance(saved, str):
            continue
        if isinstance(rename, Mapping):
            name = rename.get(saved, saved)
        else:
            name = saved if rename is None else rename(saved)
        if isinstance(name, str):
            names[saved] = name
        elif name is not None:
            raise TypeError(
                f"rename must give a string, or None to drop a key, but gave {name!r} for {saved!r}"
            )
    return names


def _subtrees(tree: Any, where: str, seen: set[int] | None = None) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    """Every dict in the tree, once, with its dotted path."""
    seen = set() if seen is None else seen
    if not isinstance(tree, Mapping | list | tuple) or id(tree) in seen:
        return
    seen.add(id(tree))
    if isinstance(tree, Mapping):
        yield where, tree
    for key, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        yield from _subtrees(child, f"{where}.{key}" if where else str(key), seen)


def match(
    model: nn.Module, expected: dict[str, Any], tree: Any, key: Key | None, rename: Rename | None
) -> Matched:
    """A checkpoint under the names of ``expected``, the model's state dict, ready for ``load_state_dict``."""
    matched = Matcher(model, expected).match(tree, None if key is None else str(key), rename)
    # A module that was pickled whole has no version number, and a load hook would take that for an old one.
    # torch.load gives such weights the class's current version. So do we, if they have its current keys.
    versions = vars(matched.state)["_metadata"]
    if any(entry.get(WHOLE_MODULE) for entry in versions.values()):
        lacking = [name for name in expected if name not in matched.state]
        for path, entry in getattr(expected, "_metadata", {}).items():
            if not any(name.startswith(f"{path}." if path else "") for name in lacking):
                versions[path] = dict(entry)
    return matched


def differences(missing: list[str], extra: list[str], resized: Mapping[str, str]) -> str:
    """Say which keys only one side has, and which have another shape there."""
    parts = []
    if missing:
        parts.append(f"the checkpoint lacks {len(missing)} of the model's keys ({listing(missing)})")
    if extra:
        parts.append(f"the model lacks {len(extra)} of the checkpoint's keys ({listing(extra)})")
    if shapes := [f"{key!r} ({both})" for key, both in resized.items()]:
        more = " and more" if len(shapes) > 5 else ""
        parts.append(f"{len(shapes)} differ in shape: {', '.join(shapes[:5])}{more}")
    return ", and ".join(parts)


def other_shapes(resized: Mapping[str, str]) -> KeyMatchError:
    lines = [f"\n  size mismatch for {key}: {both}" for key, both in resized.items()]
    more = f"\n  and {len(lines) - 5} more" if len(lines) > 5 else ""
    return KeyMatchError(
        f"The checkpoint does not fit the model:{''.join(lines[:5])}{more}\nBuild the model with the "
        "checkpoint's sizes. Or, for a new head that you will train, pass strict=False."
    )


def other_keys(model: nn.Module, missing: list[str], extra: list[str]) -> KeyMatchError:
    return KeyMatchError(
        f"The keys differ: {differences(missing, extra, {})}. If they only have other names, map them with "
        "rename=. If the model is meant to differ, pass strict=False, and train what is left out."
        + _own_loader(model)
    )


def nothing_matches(model: nn.Module, saved: list[str], resized: Mapping[str, str]) -> KeyMatchError:
    shapes = f" {listing(resized, 3)} differ in shape." if resized else ""
    return KeyMatchError(
        f"No key matches. The checkpoint has {listing(saved, 3) or 'none'}, and the model has "
        f"{listing(model.state_dict(), 3)}.{shapes} Check that they belong together, or map the keys with "
        f"rename=.{_own_loader(model)}"
    )


def _own_loader(model: nn.Module) -> str:
    if not hasattr(model, "from_pretrained"):
        return ""
    return (
        " The model's own from_pretrained may rename or fuse keys, so load such a folder with that. "
        "torchstow.hf can quantize it on the way."
    )
