"""Read the unpickler's records into an index's tree: tensors, ordinary values, and placeholders."""

import dataclasses
import datetime
import decimal
import functools
import os
import pathlib
import re
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from torchstow.errors import damaged
from torchstow.formats.pickle import unpickler
from torchstow.formats.pickle.modules import ReadCode, fill_state_dict, is_module
from torchstow.formats.pickle.tensors import REBUILDS, attributes_in, bare_storage, is_old_tensor, old_tensor
from torchstow.formats.pickle.unpickler import Call, Locate, Sealed, StorageRef, name_of
from torchstow.index.live import settable
from torchstow.index.nodes import BY_NAME, Foreign, Stored, is_tensor, with_traits
from torchstow.tensors.trees import ATOMS, MAX_DEPTH, dotted, too_deep, walk

CONSTANTS: dict[str, Any] = {
    **BY_NAME,
    **{f"torch.{name}": value for name, value in vars(torch).items() if isinstance(value, torch.qscheme)},
    "builtins.Ellipsis": ...,
}
LAYOUTS = {str(value): value for value in vars(torch).values() if isinstance(value, torch.layout)}
_FACTORIES: dict[str, type] = {f"builtins.{cls.__name__}": cls for cls in (list, dict, set, int, float, str)}
_FACTORIES |= {"builtins.long": int, "builtins.unicode": str}

Builder = Callable[[Any], Any]


def default_factory(node: Any) -> Any:
    """A defaultdict's factory, if it is a harmless builtin."""
    return _FACTORIES.get(node.name) if isinstance(node, Foreign) and node.args is None else None


def _from(make: Callable[..., Any], *kinds: type) -> Builder:
    def build(node: Any) -> Any:
        if node.state is not None or not all(type(arg) in kinds for arg in node.args):
            raise TypeError
        return make(*node.args)

    return build


def _latin1(text: str, encoding: str) -> bytes:
    if encoding not in ("latin1", "latin-1"):  # looking up any other codec would import it
        raise ValueError
    return text.encode("latin-1")


def _namespace(cls: type) -> Builder:
    def build(node: Any) -> Any:
        value = cls()
        vars(value).update(settable(node.state, cls))
        return value

    return build


def _numpy_dtype(node: Any) -> np.dtype[Any]:
    code, order = node.args[0], node.state[1]
    # Only numbers and text: object arrays hold pointers, and records may.
    if not re.fullmatch(r"[<>|=][biufcSU]\d{1,6}", order + code) or any(node.state[2:5]):
        raise ValueError
    return np.dtype(order + code)


def _numpy_array(data: Any, dtype: Any, shape: Any, order: Any) -> np.ndarray:
    if not isinstance(dtype, np.dtype) or order not in ("C", "F"):
        raise TypeError
    return np.frombuffer(data, dtype).reshape(shape, order=order).copy(order="K")


def builders(encoding: str) -> dict[str, Builder]:
    """The closed table of ordinary values that a pickle may describe.

    Each builder gets a finished :class:`Foreign` and makes the value from checked arguments. None of them
    hands a file's state to ``__setstate__``. If a builder raises, the placeholder stays. ``encoding`` is the
    one that Python 2's byte strings were decoded with.
    """

    def raw(data: Any) -> Any:
        return data.encode(encoding) if type(data) is str else data

    def array(node: Any) -> np.ndarray:
        *_, shape, dtype, fortran, data = node.state
        return _numpy_array(raw(data), dtype, shape, "F" if fortran else "C")

    posix, windows = pathlib.PurePosixPath, pathlib.PureWindowsPath
    table: dict[str, Builder] = {
        "_codecs.encode": _from(_latin1, str),
        "builtins.bytes": _from(bytes),
        "builtins.bytearray": _from(
            lambda *a: bytearray(_latin1(*a)) if len(a) > 1 else bytearray(*a), bytes, str
        ),
        "builtins.set": _from(set, list),
        "builtins.frozenset": _from(frozenset, list),
        "builtins.complex": _from(complex, float, int),
        "builtins.range": _from(range, int),
        "builtins.xrange": _from(range, int),
        "builtins.slice": _from(slice, int, type(None)),
        "collections.Counter": _from(Counter, dict),
        "argparse.Namespace": _namespace(Namespace),
        "types.SimpleNamespace": _namespace(SimpleNamespace),
        "pathlib.PosixPath": _from(pathlib.Path if os.name == "posix" else posix, str),
        "pathlib.WindowsPath": _from(pathlib.Path if os.name == "nt" else windows, str),
        "pathlib.PurePosixPath": _from(posix, str),
        "pathlib.PureWindowsPath": _from(windows, str),
        "datetime.date": _from(datetime.date, bytes),
        "datetime.time": _from(datetime.time, bytes, datetime.timezone),
        "datetime.datetime": _from(datetime.datetime, bytes, datetime.timezone),
        "datetime.timedelta": _from(datetime.timedelta, int),
        "datetime.timezone": _from(datetime.timezone, datetime.timedelta, str),
        "decimal.Decimal": _from(decimal.Decimal, str),
        "torch.Size": _from(torch.Size, tuple, list),
        "torch.device": _from(torch.device, str, int),
        "torch.serialization._get_layout": _from(LAYOUTS.__getitem__, str),
        "torch.torch_version.TorchVersion": _from(str, str),
        "numpy.dtype": _numpy_dtype,
        # TorchScript wraps its lists and dicts to note their static types.
        "torch.jit._pickle.restore_type_tag": lambda node: node.args[0],
    }
    for kind in ("int", "double", "bool", "tensor"):
        table[f"torch.jit._pickle.build_{kind}list"] = _from(list, list)
    for core in ("numpy.core", "numpy._core"):  # NumPy 1 and 2
        table[f"{core}.multiarray._reconstruct"] = array
        table[f"{core}.multiarray.scalar"] = lambda node: _numpy_array(
            raw(node.args[1]), node.args[0], 1, "C"
        )[0]
        table[f"{core}.numeric._frombuffer"] = lambda node: _numpy_array(*node.args)
    return table


_FROM_TYPE = (
    "torch._tensor._rebuild_from_type",
    "torch._tensor._rebuild_from_type_v2",
    "torch.tensor._rebuild_from_type",
)
_NOT_FOREIGN = {
    "torch.Tensor",
    "torch.nn.parameter.Parameter",
    "torch.nested._internal.nested_tensor.NestedTensor",
}
_BAD_VALUE = (TypeError, ValueError, LookupError, ArithmeticError, AttributeError, RuntimeError)


class Unpickled(NamedTuple):
    tree: Any
    foreign: list[str]  # the names that were not imported
    end: int
    simplified: dict[str, str]  # see ``Index``


def unpickle(
    data: bytes,
    start: int = 0,
    locate: Locate | None = None,
    big_endian: bool = False,
    read_code: ReadCode = lambda path: b"",
) -> Unpickled:
    """Read one pickle without running it. Call this under ``parsing``, which words the errors.

    >>> import pickle, fractions
    >>> unpickle(pickle.dumps({"lr": 0.1, "ratio": fractions.Fraction(1, 3)})).tree
    {'lr': 0.1, 'ratio': <Foreign 'fractions.Fraction', not run>}
    """
    raw, end, reader, encoding = unpickler.run(data, start, locate, big_endian)
    reviver = _Reviver(reader, encoding, functools.cache(read_code))
    tree = reviver.revive(raw, 0)
    vars(reader).clear()  # it refers to itself, and its memo is as large as the header
    return Unpickled(tree, sorted(reviver.foreign), end, _by_key(tree, reviver.simplified))


def _by_key(tree: Any, classes: dict[int, str]) -> dict[str, str]:
    """Turn a table by the ``id`` of a node into one by its dotted key."""
    nodes = walk(tree, is_tensor, containers=True) if classes else ()
    return {dotted(path): classes[id(node)] for path, node in nodes if id(node) in classes}


class _Reviver:
    def __init__(self, reader: unpickler.Unpickler, encoding: str, read_code: ReadCode) -> None:
        self.foreign: dict[str, int] = {}  # how many placeholders have each name
        self.simplified: dict[int, str] = {}  # the class that each such node had, by the node's id
        self._reader, self._read_code = reader, read_code
        self._builders = builders(encoding)
        self._done: dict[int, Any] = {}
        self._alive: list[Any] = []

    def _count(self, name: str, change: int = 1) -> None:
        self.foreign[name] = self.foreign.get(name, 0) + change
        if self.foreign[name] <= 0:
            del self.foreign[name]

    def _simplify(self, node: Any, name: str) -> Any:
        self._count(name)
        self.simplified[id(node)] = name
        return node

    def _absorb(self, *nodes: Any) -> None:
        """These names were arguments of something that was understood, so nothing of them remains."""
        for node in nodes:
            if isinstance(node, Foreign) and node.args is None:
                self._count(node.name, -1)

    def revive(self, node: Any, depth: int) -> Any:
        kind = type(node)
        if kind in ATOMS or kind is Stored or kind is bytearray:
            return node
        if name := name_of(node):
            if name in CONSTANTS:
                return CONSTANTS[name]
            self._count(name)
            return Foreign(name)
        if id(node) in self._done:
            return self._done[id(node)]
        if depth >= MAX_DEPTH:
            raise too_deep()
        self._alive.append(node)
        depth += 1
        new: Any
        if kind is dict or kind is OrderedDict:
            # The file may have shadowed ``items`` on its OrderedDict, so go through the class.
            new = self._fill(node, kind(), kind.items(node), getattr(node, "__dict__", None), depth)
        elif kind is list:
            new = self._done[id(node)] = []
            new.extend([self.revive(item, depth) for item in node])
        elif kind in (tuple, set, frozenset):
            new = kind([self.revive(item, depth) for item in node])
            new = self._done.get(id(node), new)  # reached again, through a list inside it
        elif kind is StorageRef:
            new = bare_storage(node)
        elif kind is memoryview:
            new = bytes(node)
        else:
            new = self._call(node, depth)
        self._done[id(node)] = new
        return new

    def _fill(self, node: Any, new: Any, pairs: Any, attributes: Any, depth: int) -> Any:
        self._done[id(node)] = new
        for key, value in pairs:
            new[key if type(key) is str else self.revive(key, depth)] = (
                value if type(value) is Stored else self.revive(value, depth)
            )
        for name, value in settable(attributes, OrderedDict).items():
            vars(new)[name] = self.revive(value, depth)
        return new

    def _call(self, node: Call, depth: int) -> Any:
        name, args = node.name, node.args
        new: Any
        if name in ("copyreg._reconstructor", "copyreg.__newobj__") and args and name_of(args[0]):
            name, args = args[0].name, args[2 if name.endswith("reconstructor") else 1 :]
        if name in _FROM_TYPE:
            return self._subclass(node, depth)
        if name in REBUILDS:
            return REBUILDS[name](self._reader, lambda part: self.revive(part, depth), *args)
        if is_old_tensor(node):
            return old_tensor(self._reader, lambda part: self.revive(part, depth), node)
        if is_module(node):
            new = self._done[id(node)] = OrderedDict()
            fill_state_dict(new, node, lambda part: self.revive(part, depth), self._count, self._read_code)
            return new
        if name == "collections.defaultdict":
            factory = self.revive(args[0], depth) if args else None
            if default_factory(factory):
                self._absorb(factory)
            return self._fill(node, defaultdict(default_factory(factory)), node.pairs, None, depth)
        if name == "collections.deque":
            new = self._done[id(node)] = deque(maxlen=args[1] if len(args) > 1 else None)
            first = args[0] if args and type(args[0]) is list else []
            new.extend([self.revive(item, depth) for item in (*first, *node.elements)])
            return new
        if node.pairs:  # a subclass of dict: its items are ordinary, whatever its class
            attributes = settable(node.state, OrderedDict)
            new = self._fill(node, OrderedDict() if attributes else {}, node.pairs, attributes, depth)
            return self._simplify(new, name)
        if node.elements:
            return self._simplify(self.revive(node.elements, depth), name)

        new = self._done[id(node)] = Foreign(name)
        new.args, new.state = self.revive(args, depth - 1), self.revive(node.state, depth - 1)
        if name in self._builders:
            try:
                value = self._builders[name](new)
            except _BAD_VALUE:
                pass
            else:
                self._absorb(*new.args)
                return value
        self._count(name)
        return new

    def _subclass(self, node: Call, depth: int) -> Any:
        """A tensor with attributes, or of a subclass. One that only wraps others stays a placeholder."""
        function, cls, args, state = node.args
        name = name_of(cls)
        if not name or not name_of(function) or type(args) is not tuple:
            raise damaged("a tensor subclass is malformed")
        if name not in _NOT_FOREIGN:
            self._count(name)
        if isinstance(function, Sealed) or function.name in REBUILDS:
            tensor = self.revive(function(*args), depth)
            if not is_tensor(tensor):
                raise damaged("a tensor subclass is malformed")
            if getattr(tensor, "kind", None) == "jagged":
                return tensor
            attributes = attributes_in(self.revive(state, depth))
            tensor = with_traits(tensor, dataclasses.replace(tensor.traits, attributes=attributes))
            if name not in _NOT_FOREIGN:
                self.simplified[id(tensor)] = name
            return tensor
        new = self._done[id(node)] = Foreign(name)
        new.args = self.revive(args[1:] if args and args[0] is cls else args, depth)
        new.state = self.revive(state, depth)
        return new
