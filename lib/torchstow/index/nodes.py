"""The nodes of a saved tree: tensors that are described but not yet read, and objects that were not run."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from torchstow.errors import damaged
from torchstow.index import limits
from torchstow.index.blocks import Block, ComputedBlock
from torchstow.views.layout import View, row_major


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
