"""The nodes of a saved tree: tensors that are described but not yet read, and objects that were not run."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch

from torchstow.errors import damaged
from torchstow.index import limits
from torchstow.index.blocks import Block, ComputedBlock
from torchstow.tensors.overlap import View, row_major

# What the formats call each dtype.

BY_NAME = {f"torch.{name}": value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}

_Value = TypeVar("_Value")


def _known(table: dict[str, _Value]) -> dict[torch.dtype, _Value]:
    """A table by dtype, of those dtypes that this torch has: it means to remove the quantized ones."""
    return {BY_NAME[f"torch.{name}"]: value for name, value in table.items() if f"torch.{name}" in BY_NAME}


# Newer dtypes have no storage class: a file gives them an untyped storage and names the dtype.
STORAGE_CLASSES = _known(
    {
        "float64": "DoubleStorage",
        "float32": "FloatStorage",
        "float16": "HalfStorage",
        "bfloat16": "BFloat16Storage",
        "int64": "LongStorage",
        "int32": "IntStorage",
        "int16": "ShortStorage",
        "int8": "CharStorage",
        "uint8": "ByteStorage",
        "bool": "BoolStorage",
        "complex128": "ComplexDoubleStorage",
        "complex64": "ComplexFloatStorage",
        "qint8": "QInt8Storage",
        "qint32": "QInt32Storage",
        "quint8": "QUInt8Storage",
        "quint4x2": "QUInt4x2Storage",
        "quint2x4": "QUInt2x4Storage",
    }
)

# PyTorch's own quantized dtypes: the integer that holds them, and how many values it holds.
QUANTIZED = _known(
    {
        "qint8": (torch.int8, 1),
        "quint8": (torch.uint8, 1),
        "qint32": (torch.int32, 1),
        "quint4x2": (torch.uint8, 2),
        "quint2x4": (torch.uint8, 4),
    }
)

SAFETENSORS = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F4": torch.float4_e2m1fn_x2,  # the file counts values, torch counts pairs
}


def short_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


# The nodes of a saved tree: tensors that are described but not yet read, and objects that were not run.


@dataclass(eq=False, repr=False)
class Foreign:
    """Stands in for an object whose class or function a file names. Nothing was imported or called.

    Attributes:
        name: The dotted name in the file.
        args: What it would have been called with; None if the file only refers to it.
        state: What the result would have been given, usually its attributes as a dict.
    """

    name: str
    args: tuple[Any, ...] | None = None
    state: Any = None

    def __repr__(self) -> str:
        return f"<Foreign {self.name!r}, not run>"


@dataclass(frozen=True)
class Traits:
    """What a tensor carries besides its values."""

    requires_grad: bool = False
    parameter: bool = False
    conj: bool = False
    neg: bool = False
    attributes: dict[str, Any] | None = None
    subclass: type | None = None  # only ever from a live tensor, never from a file


PLAIN = Traits()

#: The key that marks a dict as one quantized weight. ``quant.stored`` has the rest of that form.
QUANTIZED_MARKER = "torchstow.intx"


class Stored:
    """A dense tensor: strides over a block. Tensors that share a storage share the block."""

    __slots__ = ("block", "dtype", "offset", "shape", "stride", "traits")

    def __init__(
        self,
        block: Block,
        dtype: torch.dtype,
        shape: tuple[int, ...],
        stride: tuple[int, ...],
        offset: int = 0,
        traits: Traits = PLAIN,
    ) -> None:
        self.block, self.dtype, self.shape, self.stride = block, dtype, shape, stride
        self.offset, self.traits = offset, traits  # the offset counts elements

    @classmethod
    def lazy(
        cls,
        dtype: torch.dtype,
        shape: Sequence[int],
        compute: Callable[[], torch.Tensor],
        inputs: Sequence[Block] = (),
    ) -> Self:
        """A tensor that ``compute`` makes, from the blocks ``inputs``, when it is loaded or written."""
        block = ComputedBlock(math.prod(shape) * dtype.itemsize, compute, inputs)
        return cls(block, dtype, tuple(shape), row_major(shape))

    @property
    def view(self) -> View:
        return View(self.offset * self.dtype.itemsize, self.shape, self.stride, self.dtype.itemsize)

    @property
    def identity(self) -> tuple[Any, ...]:
        """Equal for tied tensors."""
        return self.block, self.dtype, self.view, self.traits.conj, self.traits.neg

    def __setstate__(self, state: Any) -> None:
        raise damaged("it tries to set a tensor's internals")

    def __repr__(self) -> str:
        return f"<Stored {self.dtype} {self.shape}>"


@dataclass(eq=False)
class Composite:
    """A tensor that is built from dense ones: see ``composites.py`` for the kinds and their parts."""

    kind: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    parts: tuple[Any, ...]
    traits: Traits = PLAIN


def class_name(cls: type) -> str:
    """What a pickle, and so a :class:`Foreign`, calls a class."""
    return f"{cls.__module__}.{cls.__qualname__}"


def is_tensor(node: Any) -> bool:
    return type(node) is Stored or type(node) is Composite


def with_traits(node: Stored | Composite, traits: Traits) -> Any:
    if isinstance(node, Stored):
        return Stored(node.block, node.dtype, node.shape, node.stride, node.offset, traits)
    return Composite(node.kind, node.dtype, node.shape, node.parts, traits)


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 63


@functools.lru_cache(maxsize=1024)
def geometry(shape: Any, stride: Any = None) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    """Check a file's shape and strides. Return them, and how many elements of storage they reach over."""
    limits.check("A tensor's number of dimensions", len(shape), limits.MAX_DIMENSIONS)
    if not all(map(is_count, shape)) or math.prod(n for n in shape if n) >= 1 << 59:
        raise damaged("a tensor has an impossible shape")
    if stride is None:
        stride = row_major(shape)
    if len(stride) != len(shape) or not all(is_count(step) and step < 1 << 59 for step in stride):
        raise damaged("a tensor has impossible strides")
    return tuple(shape), tuple(stride), View(0, tuple(shape), tuple(stride), 1).span
