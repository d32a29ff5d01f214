"""What every format is read into and written from: the saved tree, with tensors not yet read."""

import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch

from torchstow.errors import DamagedFileError
from torchstow.index import limits
from torchstow.index.blocks import Block, ChecksumError, ComputedBlock, FileBlock
from torchstow.storage.source import REFETCH, Source, damaged
from torchstow.text import listing
from torchstow.views.layout import View, row_major
from torchstow.views.trees import collect, dotted, walk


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


@dataclass
class Index:
    """An open checkpoint. Use it in ``with``: that closes its files, and names damaged tensors."""

    format: str
    tree: Any
    sources: list[Source]
    blocks: list[FileBlock]  # all tensor data in the files, used or not
    foreign: list[str] = field(default_factory=list)  # names that were not imported
    metadata: dict[str, str] = field(default_factory=dict)  # other programs' safetensors metadata
    notes: list[str] = field(default_factory=list)
    # Checks of what is not tensor data, to be run by whoever reads every byte.
    audits: list[Callable[[], None]] = field(default_factory=list)
    # Checks to be run before any tensor is used.
    guards: list[Callable[[], None]] = field(default_factory=list)
    listed: Collection[str] | None = None  # the keys that other programs see, if not the tree's own
    name: str = ""

    def tensors(self) -> Iterator[tuple[str, Stored | Composite]]:
        return ((dotted(path), node) for path, node in walk(self.tree, is_tensor) if is_tensor(node))

    def names_in(self, blocks: Sequence[FileBlock]) -> list[str]:
        """The tensors whose bytes are in these blocks."""
        wanted = set(blocks)
        return [
            name or "the tensor"
            for name, node in self.tensors()
            if any(wanted.intersection(part.block.stored_in()) for part in collect(node, Stored))
        ]

    def damage(self, blocks: Sequence[FileBlock]) -> DamagedFileError:
        files = ", ".join(dict.fromkeys(block.source.name for block in blocks))
        names = listing(self.names_in(blocks), most=20) or "a storage that no named tensor uses"
        return DamagedFileError(f"{files}: The file is damaged: the checksum fails for {names}. {REFETCH}")

    def close(self) -> None:
        for source in self.sources:
            source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:  # a distributed folder may have to be read further, to name a tensor
            if isinstance(error, ChecksumError) and error.block.source in self.sources:
                raise self.damage([error.block]) from None
        finally:
            self.close()
