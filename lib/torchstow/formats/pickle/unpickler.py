"""The restricted unpickler. It imports nothing, and calls nothing that a file names.

Every name becomes a class that only records how it was called; ``records.py`` reads those records
afterwards. The exceptions, for speed, are dense tensors and ``OrderedDict``.

That stops a file from running code. It doesn't stop five bytes from making the C unpickler allocate 64 GiB
for its memo, nor a tuple nested a million deep, or doubled a hundred times, from crashing or hanging the
interpreter when it is hashed as a key. So :func:`screen` first looks over the opcodes, and refuses those.
"""

import functools
import io
import pickle
import pickletools
import re
import struct
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import torch

from torchstow.errors import UnsupportedError, damaged
from torchstow.index import limits
from torchstow.index.blocks import FileBlock
from torchstow.index.nodes import BY_NAME, PLAIN, QUANTIZED, STORAGE_CLASSES, Stored, Traits, geometry
from torchstow.tensors.trees import MAX_DEPTH, too_deep

_OPCODES = {ord(op.code): op for op in pickletools.opcodes}
_TUPLES = {"TUPLE", "TUPLE1", "TUPLE2", "TUPLE3"}
_PUTS = {"PUT", "BINPUT", "LONG_BINPUT"}
_GETS = {"GET", "BINGET", "LONG_BINGET"}
_IN_PLACE = {"APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD", "READONLY_BUFFER"}
_MAX_TUPLE_ENTRIES = 10_000_000
_LENGTH = struct.Struct("<I").unpack_from


class IncompleteError(Exception):
    """The bytes end before the pickle does."""


@functools.cache
def _harmless(memo_bytes: int) -> re.Pattern[bytes]:
    """Matches a run of opcodes that need no second look, which is nearly all of a state dict."""
    put = rb"(?:q.|r.{%d}[\0-\x07]\0{%d}|\x94)" % (memo_bytes, 3 - memo_bytes)
    number = rb"(?:K.|M..|J....|G.{8}|[N\x88\x89])"
    short_text = b"|".join(rb"\x%02x\0\0\0.{%d}" % (n, n) for n in range(1, 8))
    choices = [
        put,
        rb"h.|j....",
        rb"%b(?:\x85|%b(?:\x86|%b\x87))?" % (number, number, number),  # a flat tuple, or a number
        rb"\((?:%b{1,64}t)?" % number,
        rb"[t\x85-\x87]%b?[RQ\x81]" % put,  # arguments, which the callee checks with check_arguments
        rb"[)RQ}\]abesu]",
        rb"X(?:%b)" % short_text,
    ]
    return re.compile(rb"(?:%b){0,4096}" % b"|".join(choices), re.DOTALL)


def screen(data: bytes, start: int = 0) -> tuple[bytes, int]:
    """Return the pickle at ``start``, fit for the unpickler, and where it ends."""
    skip = _harmless(2 if len(data) < 1 << 22 else 3).match
    stream, at, size = io.BytesIO(data), start, len(data)
    pieces, nested = [], False
    while True:
        run = skip(data, at)
        at = run.end() if run else at
        if at >= size:
            raise IncompleteError
        if data[at] == 0x58 and at + 5 <= size:  # BINUNICODE: each tensor's key
            at += 5 + _LENGTH(data, at + 1)[0]
            continue
        op = _OPCODES.get(data[at])
        if op is None:
            raise damaged(f"byte {at:,} of its pickle is no opcode")
        stream.seek(at + 1)
        argument = _argument(op, stream, size)
        if op.name in _PUTS and argument > max(size, 1 << 19):
            raise damaged("its pickle numbers more objects than it holds")
        if op.name.startswith("EXT"):  # these reach registered classes without asking find_class
            raise UnsupportedError("Its pickle uses copyreg extension codes. Save it again without them.")
        if op.name == "FRAME":
            # At the end of a frame the unpickler may skip bytes, and so run what was not seen here.
            pieces.append(data[start:at])
            start = stream.tell()
        nested = nested or op.name in _TUPLES
        at = stream.tell()
        if op.name == "STOP":
            break
    body = b"".join([*pieces, data[start:at]])
    if nested:
        _measure_tuples(body)
    return b"\x95" + struct.pack("<Q", len(body)) + body, at  # one frame is also one read


def _argument(op: pickletools.OpcodeInfo, stream: io.BytesIO, size: int) -> Any:
    try:
        return op.arg.reader(stream) if op.arg else None
    except (ValueError, OverflowError) as error:
        if stream.tell() >= size:
            raise IncompleteError from None
        raise damaged(f"its pickle has a malformed {op.name}") from error


def _too_large() -> UnsupportedError:
    return UnsupportedError(
        f"A tuple unfolds past the limit of {_MAX_TUPLE_ENTRIES:,} entries. Store such data as a tensor."
    )


def _measure_tuples(body: bytes) -> None:
    """Follow the unpickler's stack, keeping only each value's (entries, depth) as a tuple."""
    other = (1, 0)
    stack: list[tuple[int, int]] = []
    marks: list[int] = []
    memo: dict[Any, tuple[int, int]] = {}
    for op, argument, _ in pickletools.genops(body):
        name = op.name
        if name in _PUTS or name == "MEMOIZE":
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name in _GETS:
            stack.append(memo[argument])
        elif name == "MARK":
            marks.append(len(stack))
        elif name == "DUP":
            stack.append(stack[-1])
        elif name == "POP" and marks and marks[-1] == len(stack):
            marks.pop()
        elif not op.stack_before:
            stack.extend([other] * len(op.stack_after))
        else:
            if pickletools.markobject in op.stack_before:
                low = marks.pop()
            else:
                low = len(stack) - len(op.stack_before) + (name in _IN_PLACE)
            taken = stack[low:]
            del stack[low:]
            if name in _TUPLES:
                entries, depth = 1 + sum(n for n, _ in taken), 1 + max((d for _, d in taken), default=0)
                if depth > MAX_DEPTH:
                    raise too_deep()
                if entries > _MAX_TUPLE_ENTRIES:
                    raise _too_large()
                stack.append((entries, depth))
            elif name not in _IN_PLACE:
                stack.extend([other] * len(op.stack_after))


def check_arguments(args: tuple[Any, ...]) -> None:
    """Hold a call's arguments to the limits on tuples: the file can fetch them back from the memo."""
    level, entries = [args], 0
    for _ in range(MAX_DEPTH):
        level = [item for outer in level for item in outer if type(item) is tuple]
        if not level:
            return
        entries += sum(map(len, level))
        if entries > _MAX_TUPLE_ENTRIES // 10:
            raise _too_large()
    raise too_deep()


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
