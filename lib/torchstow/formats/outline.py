"""Any tree of tensors and plain values, as a flat dict of tensors and a JSON description of the rest.

Numbers, strings, None and lists stand for themselves. Anything else is an object of one tag, such as
``{"tuple": [1, 2]}`` or ``{"tensor": "name"}``. A dict's items are ``[key, value]`` pairs, or just the
key where that is also the name of its tensor.
"""

import base64
import math
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from torchstow.errors import UnsupportedError, damaged
from torchstow.formats.pickle.pickler import cannot_hold, refuse_foreign
from torchstow.index.live import settable
from torchstow.index.nodes import BY_NAME, Foreign, class_name, is_tensor
from torchstow.tensors.trees import MAX_DEPTH, KeyPath, dotted, too_deep, walk
from torchstow.text import listing

VERSION = 1
USE_ZIP = "Save to a single .pt file instead, or leave it out (key= picks a subtree)."

_RESERVED = "__metadata__"
_SEQUENCES: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_TAGS = {kind: tag for tag, kind in _SEQUENCES.items()}
_MAPPINGS = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
_SCALARS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "complex": lambda parts: complex(*map(float, parts)),
    "bytes": base64.b64decode,
    "bytearray": lambda text: bytearray(base64.b64decode(text)),
    "dtype": BY_NAME.__getitem__,
    "device": lambda name: torch.device(str(name)),
}


def check_version(version: Any) -> None:
    if type(version) is not int or version < 1:
        raise damaged("the version of its Torchstow metadata is missing, or not a whole number")
    if version > VERSION:
        raise UnsupportedError(
            f"Its Torchstow metadata is format version {version}, and this Torchstow reads versions up to "
            f"{VERSION}. Upgrade Torchstow."
        )


def is_flat(tree: Any) -> bool:
    """Whether the tensors alone say everything."""
    return (
        type(tree) is dict
        and _RESERVED not in tree
        and all(type(key) is str and is_tensor(value) for key, value in tree.items())
    )


def split(tree: Any, where: KeyPath = ()) -> tuple[Any, dict[str, Any], set[str]]:
    """The description, the tensors by name, and the subclasses that are described as their base class.

    ``where`` is only for messages.
    """
    for _ in walk(tree, is_tensor):  # refuses a tree that is too deep or repeats itself too much
        pass
    splitter = _Splitter(where)
    return splitter.encode(tree, ()), splitter.tensors, splitter.lost


class _Splitter:
    def __init__(self, where: KeyPath) -> None:
        self.tensors: dict[str, Any] = {}
        self.lost: set[str] = set()
        self._where = where
        self._above: set[int] = set()

    def encode(self, node: Any, path: KeyPath) -> Any:
        kind = type(node)
        if is_tensor(node):
            name = dotted(path) if path else "tensor"
            while name in self.tensors or name == _RESERVED:  # {"a.b": x, "a": {"b": y}}
                name += f"~{len(self.tensors)}"
            self.tensors[name] = node
            if node.traits.subclass:
                self.lost.add(class_name(node.traits.subclass))
            return {"tensor": name}
        if isinstance(node, float):  # NumPy's float64 is one
            if kind is not float and kind.__module__ != "numpy":
                self.lost.add(class_name(kind))
            return float(node) if math.isfinite(node) else {"float": str(float(node))}
        if node is None or kind in (str, int, bool, torch.torch_version.TorchVersion):
            return node
        if kind in (bytes, bytearray):
            return {kind.__name__: base64.b64encode(node).decode()}
        if kind is complex:
            return {"complex": [repr(node.real), repr(node.imag)]}
        if kind in (torch.dtype, torch.device):
            return {kind.__name__: str(node)}
        if kind is Foreign:
            raise refuse_foreign((*self._where, *path), node)
        if id(node) in self._above:
            raise cannot_hold((*self._where, *path), "a container that holds itself", USE_ZIP)
        self._above.add(id(node))
        encoded = self._container(node, path)
        self._above.remove(id(node))
        return encoded

    def _container(self, node: Any, path: KeyPath) -> Any:
        kind = type(node)
        if kind is list or kind in _TAGS:
            ordered = sorted(node, key=repr) if kind in (set, frozenset) else node
            items = [self.encode(item, (*path, i)) for i, item in enumerate(ordered)]
            return items if kind is list else {_TAGS[kind]: items}
        if not isinstance(node, dict):
            what = f"a {class_name(kind)}, which this format can't hold"
            raise cannot_hold((*self._where, *path), what, USE_ZIP)
        if kind not in _MAPPINGS.values():
            self.lost.add(class_name(kind))
        pairs = []
        for key, value in node.items():
            pair = [self.encode(key, path), self.encode(value, (*path, key))]
            pairs.append(key if type(key) is str and pair[1] == {"tensor": key} else pair)
        if not isinstance(node, OrderedDict):
            return {"counter" if isinstance(node, Counter) else "dict": pairs}
        if kind is OrderedDict and vars(node):
            return {"ordered": pairs, "attributes": self.encode(vars(node), path)}
        return {"ordered": pairs}


def join(description: Any, tensors: dict[str, Any]) -> Any:
    """Undo :func:`split`. Every tensor must have a place."""
    unused = set(tensors)

    def take(name: str) -> Any:
        if name not in tensors:
            raise damaged(f"its metadata lists the tensor {name!r}, which it doesn't hold")
        unused.discard(name)
        return tensors[name]

    tree = _decode(description, take, 0)
    if unused:
        raise damaged(f"its metadata has no place for the tensors {listing(sorted(unused))}")
    return tree


def _decode(node: Any, take: Callable[[str], Any], depth: int) -> Any:
    if not isinstance(node, list | dict):
        return node
    if depth > MAX_DEPTH:
        raise too_deep()
    depth += 1
    if isinstance(node, list):
        return [_decode(item, take, depth) for item in node]
    ((tag, value),) = (item for item in node.items() if item[0] != "attributes")
    if tag == "tensor":
        return take(value)
    if tag in _SCALARS:
        return _SCALARS[tag](value)
    if tag in _SEQUENCES:
        return _SEQUENCES[tag]([_decode(item, take, depth) for item in value])
    mapping = _MAPPINGS[tag]()
    for item in value:
        if type(item) is str:
            mapping[item] = take(item)
        else:
            mapping[_decode(item[0], take, depth)] = _decode(item[1], take, depth)
    if "attributes" in node:
        vars(mapping).update(settable(_decode(node["attributes"], take, depth), OrderedDict))
    return mapping
