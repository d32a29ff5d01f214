"""The closed table of ordinary values that a pickle may describe.

Each builder gets a finished :class:`Foreign` and makes the value from checked arguments. None of them
hands a file's state to ``__setstate__``. If a builder raises, the placeholder stays.
"""

import datetime
import decimal
import os
import pathlib
import re
from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from torchstow.index.dtypes import BY_NAME
from torchstow.index.live import settable
from torchstow.index.nodes import Foreign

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
    """``encoding`` is the one that Python 2's byte strings were decoded with."""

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
