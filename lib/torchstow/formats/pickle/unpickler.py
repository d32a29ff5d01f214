"""The restricted unpickler. It imports nothing, and calls nothing that a file names.

Every name becomes a class that only records how it was called; ``revival`` reads those records
afterwards. The exceptions, for speed, are dense tensors and ``OrderedDict``.
"""

import functools
import io
import pickle
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import torch

from torchstow.errors import UnsupportedError, damaged
from torchstow.formats.pickle.screening import check_arguments, screen
from torchstow.index import limits
from torchstow.index.blocks import FileBlock
from torchstow.index.dtypes import BY_NAME, QUANTIZED, STORAGE_CLASSES
from torchstow.index.nodes import PLAIN, Stored, Traits, geometry

# Given a storage's key and size in bytes, a format says where it is.
Locate = Callable[[str, int], FileBlock]

_OLD_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg", "pathlib._local": "pathlib"}
_STORAGE_DTYPES = {
    **{
        f"{module}.{name}": dtype
        for dtype, name in STORAGE_CLASSES.items()
        for module in ("torch", "torch.cuda")
    },
    "torch.storage.UntypedStorage": torch.uint8,
    "torch.storage._UntypedStorage": torch.uint8,
    "torch.UntypedStorage": torch.uint8,
}


def _refuse_state(self: Any, state: Any) -> NoReturn:
    raise damaged("it tries to set attributes of the reader's own objects")


class Call:
    """What a file did with a name. Each name has a subclass of its own, as NEWOBJ demands a class."""

    __slots__ = ("args", "elements", "pairs", "state")
    name: ClassVar[str]
    args: tuple[Any, ...]
    elements: list[Any]
    pairs: list[tuple[Any, Any]]
    state: Any

    def __new__(cls, /, *args: Any, **kwargs: Any) -> "Call":
        check_arguments(args)
        self = super().__new__(cls)
        self.args = (*args, kwargs) if kwargs else args
        self.state, self.pairs, self.elements = None, [], []
        return self

    def __call__(self, *args: Any) -> "Call":
        return type(self)(self, *args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))

    def extend(self, values: list[Any]) -> None:
        self.elements.extend(values)

    def add(self, value: Any) -> None:
        self.elements.append(value)


class Sealed(functools.partial[Any]):
    """A function of ours that a file may call, but not alter."""

    name: str
    __setstate__ = _refuse_state


class StorageRef:
    """A run of ``count`` elements that begins ``offset`` elements into a block."""

    __slots__ = ("block", "count", "dtype", "offset", "typed")
    __setstate__ = _refuse_state

    def __init__(self, block: FileBlock, dtype: torch.dtype, offset: int, count: int, typed: bool) -> None:
        self.block, self.dtype, self.offset, self.count, self.typed = block, dtype, offset, count, typed


def name_of(node: Any) -> str | None:
    """The name, if the node is a class or function that a file refers to."""
    return getattr(node, "name", None) if isinstance(node, type | Sealed) else None


def _ordered_dict(*args: Any) -> OrderedDict[Any, Any]:
    if not args:
        return OrderedDict()
    (pairs,) = args  # as Python 2 wrote it
    if type(pairs) is not list or not all(type(pair) in (list, tuple) for pair in pairs):
        raise damaged("an OrderedDict is malformed")
    return OrderedDict(pairs)


class Unpickler(pickle.Unpickler):
    def __init__(self, framed: bytes, locate: Locate | None, big_endian: bool, encoding: str) -> None:
        super().__init__(io.BytesIO(framed), encoding=encoding)
        self._locate, self._big_endian = locate, big_endian
        self._tensors = 0
        self._names: dict[str, Any] = {}
        table: dict[str, Callable[..., Any]] = {
            "collections.OrderedDict": _ordered_dict,
            "builtins.getattr": self._member,
            "torch._utils._rebuild_tensor": self.tensor,
            "torch._utils._rebuild_tensor_v2": self.tensor,
            "torch._utils._rebuild_tensor_v3": self._tensor_v3,
        }
        for name, function in table.items():
            self._names[name] = Sealed(function)
            self._names[name].name = name

    def find_class(self, module: str, name: str) -> Any:
        name = f"{_OLD_MODULES.get(module, module)}.{name}"
        return self._names.get(name) or self._record_class(name, name)

    def _record_class(self, name: str, key: str) -> Any:
        if key not in self._names:
            limits.check("The number of classes that it names", len(self._names), limits.MAX_NAMES)
            self._names[key] = type("Call", (Call,), {"__slots__": (), "name": name})
        return self._names[key]

    def _member(self, *args: Any) -> Any:
        """Old pickle protocols spell a nested class as ``getattr(Outer, "Inner")``. Here it is one name."""
        if len(args) == 2 and (owner := name_of(args[0])) and type(args[1]) is str and len(owner) < 1000:
            return self._record_class(f"{owner}.{args[1][:1000]}", f"{owner}:{args[1][:1000]}")
        return self._record_class("builtins.getattr", "getattr")(*args)

    def persistent_load(self, pid: Any) -> Any:
        if type(pid) is not tuple or self._locate is None:
            raise damaged("it refers to an object outside the file")
        if pid[0] == "module" and name_of(pid[1]):  # before 1.6, a module's class came with its source
            check_arguments(pid)
            return pid[1]
        if len(pid) == 6:
            kind, cls, key, device, count, view = pid
        else:
            (kind, cls, key, device, count), view = pid, None
        if kind != "storage" or type(cls) is not type or type(key) is not str or type(device) is not str:
            raise damaged("a storage is malformed")
        name = cls.name  # type: ignore[attr-defined]
        dtype = _STORAGE_DTYPES.get(name)
        if dtype is None:
            raise UnsupportedError(
                f"It holds a {name!r}, which is no storage type of this torch. Upgrade torch."
            )
        if type(count) is not int or count < 0:
            raise damaged("a storage has an impossible size")
        block = self._locate(key, count * dtype.itemsize)
        block.device = device
        if dtype.itemsize > block.width or self._big_endian:
            self._widen(block, dtype)
        offset = 0
        if view is not None:  # before 0.4, a storage could be a window on another
            check_arguments(pid)
            _, offset, size = view
            if type(offset) is not int or type(size) is not int or not 0 <= offset <= offset + size <= count:
                raise damaged("a storage lies outside the storage that it views")
            count = size
        return StorageRef(block, dtype, offset, count, "Untyped" not in name)

    def _widen(self, block: FileBlock, dtype: torch.dtype) -> None:
        block.width = max(block.width, dtype.itemsize)
        if self._big_endian:
            block.swap = max(block.swap, dtype.itemsize // (2 if dtype.is_complex else 1))

    def tensor(
        self,
        storage: Any,
        offset: Any,
        shape: Any,
        stride: Any,
        requires_grad: Any = False,
        hooks: Any = None,
        signs: Any = None,
    ) -> Stored:
        if type(storage) is not StorageRef or type(offset) is not int or not 0 <= offset < 1 << 59:
            raise damaged("a tensor has no storage, or an impossible offset")
        if type(hooks) is tuple or type(requires_grad) is tuple or type(signs) is tuple:
            raise damaged("a tensor is malformed")
        if type(shape) is not tuple or type(stride) is not tuple:
            shape, stride = _sizes(shape), _sizes(stride)
        shape, stride, reach = geometry(shape, stride)
        if not reach:
            offset = 0
        elif offset + reach > storage.count:
            raise damaged(f"a tensor of shape {shape} lies outside its storage of {storage.count:,} elements")
        self._tensors += 1
        if self._tensors > limits.MAX_TENSORS:
            limits.check("The number of tensors", self._tensors, limits.MAX_TENSORS)
        traits = PLAIN
        if requires_grad or signs:
            signs = signs or {}
            traits = Traits(bool(requires_grad), conj=bool(signs.get("conj")), neg=bool(signs.get("neg")))
        dtype = storage.dtype
        if dtype in QUANTIZED:
            dtype = QUANTIZED[dtype][0]
        return Stored(storage.block, dtype, shape, stride, storage.offset + offset, traits)

    def _tensor_v3(self, storage: Any, *args: Any) -> Stored:
        offset, shape, stride, requires_grad, hooks, name, *signs = args
        dtype = BY_NAME.get(name_of(name) or "")
        if dtype is None:
            raise UnsupportedError(
                f"It holds a dtype, {name_of(name)!r}, that this torch lacks. Upgrade torch."
            )
        if type(storage) is not StorageRef or storage.offset:
            raise damaged("a tensor has no storage")
        self._widen(storage.block, dtype)
        count = storage.count * storage.dtype.itemsize // dtype.itemsize
        typed = StorageRef(storage.block, dtype, 0, count, True)
        return self.tensor(typed, offset, shape, stride, requires_grad, hooks, *signs)


def _sizes(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Call) and value.name == "torch.Size":
        (value,) = value.args
    if type(value) not in (tuple, list):
        raise damaged("a tensor has an impossible shape")
    return tuple(value)


def run(data: bytes, start: int, locate: Locate | None, big_endian: bool) -> tuple[Any, int, Unpickler, str]:
    """Screen and run one pickle. Return its records, its end, the unpickler, and its strings' encoding."""
    framed, end = screen(data, start)
    try:
        unpickler = Unpickler(framed, locate, big_endian, "utf-8")
        return unpickler.load(), end, unpickler, "utf-8"
    except UnicodeDecodeError:  # Python 2 kept a NumPy array's bytes in a str
        unpickler = Unpickler(framed, locate, big_endian, "latin-1")
        return unpickler.load(), end, unpickler, "latin-1"
