"""What the importers of Hub checkpoints share: one quantized layer's tensors, checked as they are taken."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchstow.errors import DamagedFileError, damaged
from torchstow.importers import weights
from torchstow.importers.codes import values_of
from torchstow.index.live import read_tensor
from torchstow.index.nodes import Stored, short_name
from torchstow.quant.config import IntxConfig
from torchstow.quant.packing import row_slices

#: From a run of rows, and the layer's tensors in the order that they were given, to those rows.
Decode = Callable[..., Any]


class UnknownVariant(Exception):
    """The weights are in a variant of their format that we can't decode. The message names it."""


class Grid(NamedTuple):
    """How integer codes stand for values. A ``group_size`` below 1 means one scale for each row."""

    bits: int
    group_size: int
    zero_point: bool
    scale_dtype: torch.dtype

    def __str__(self) -> str:
        grouping = f"group {self.group_size}" if self.group_size > 0 else "per channel"
        return f"{self.bits}-bit, {grouping}{', zero points' * self.zero_point}"


@dataclass
class Layer:
    """A quantized layer in a checkpoint. Only shapes and dtypes are looked at until its weight is read.

    Attributes:
        prefix: What its tensors' keys begin with, such as ``"mlp.up_proj."``.
        leaf: The rest of the key of its codes, such as ``"qweight"``.
        settings: The ``quantization_config`` of its model.
        model_dtype: The dtype of the model's float weights, if it has any.
        taken: The tensors that its weight is made from, by key.
    """

    tree: Mapping[str, Any]
    prefix: str
    leaf: str
    settings: dict[str, Any]
    model_dtype: torch.dtype | None
    taken: dict[str, Stored] = field(default_factory=dict)

    def has(self, leaf: str) -> bool:
        return self.prefix + leaf in self.tree

    def take(
        self, leaf: str, dtypes: Collection[torch.dtype], shape: Sequence[int | None] | None = None
    ) -> Stored:
        """One of its tensors. In ``shape``, None stands for any size."""
        key = self.prefix + leaf
        if type(node := self.tree.get(key)) is not Stored:
            raise damaged(f"{key!r} is missing, and {self.prefix + self.leaf!r} means nothing without it")
        if node.dtype not in dtypes:
            raise UnknownVariant(f"{key!r} in {short_name(node.dtype)}")
        if not 0 < math.prod(node.shape) * node.dtype.itemsize <= node.view.span:  # empty, or expanded
            raise self.misfit(leaf)
        if shape is not None and (
            len(shape) != len(node.shape)
            or any(wanted not in (None, size) for wanted, size in zip(shape, node.shape, strict=True))
        ):
            raise self.misfit(leaf)
        self.taken[key] = node
        return node

    def misfit(self, leaf: str) -> DamagedFileError:
        key = self.prefix + leaf
        return damaged(
            f"{key!r} has the shape {list(self.tree[key].shape)}, which doesn't fit the layer's other "
            "tensors, or the config beside the file"
        )

    def contradicts(self, claim: str, remedy: str) -> DamagedFileError:
        return DamagedFileError(
            f"Its config says {claim}, which is untrue of {self.prefix + self.leaf!r}. {remedy}"
        )

    def groups_in(self, g_idx: Tensor, groups: int) -> Tensor:
        """Each input's group, as act-order records it."""
        if g_idx.min() < 0 or g_idx.max() >= groups:
            raise damaged(f"{self.prefix + self.leaf!r} has inputs in groups that don't exist")
        return g_idx

    def floats(
        self, layout: str, dtype: torch.dtype, shape: Sequence[int], decode: Decode, *parts: Stored | None
    ) -> Stored:
        """The weight as floats, which ``decode`` gives. The rows of a stack are counted straight through.

        ``dtype`` is the one that its maker decodes to. The model's own comes first, so that the model runs.
        """
        bands = partial(_bands, shape, decode, parts)
        return weights.floats(layout, self.model_dtype or dtype, shape, list(self.taken.values()), bands)

    def integers(
        self,
        layout: str,
        grid: Grid,
        dtype: torch.dtype,
        shape: Sequence[int],
        decode: Decode,
        *parts: Stored | None,
    ) -> Any:
        """The weight whose :class:`Codes` ``decode`` gives: packed if our layout holds it, or else floats."""
        bits, group_size, zero_point, scale_dtype = grid
        columns = shape[-1]
        size = group_size if 0 < group_size < columns else None
        if len(shape) > 2 or (size and size % 8):

            def as_floats(rows: slice, *tensors: Tensor) -> Tensor:
                return values_of(
                    decode(rows, *tensors), torch.arange(columns, device="cpu") // (size or columns)
                )

            return self.floats(f"{layout}: {grid}", dtype, shape, as_floats, *parts)
        # Its makers leave the activations in float, or round them in a way of their own.
        exact = torch.bfloat16 if scale_dtype == torch.bfloat16 else torch.float32
        config = IntxConfig(bits, size, zero_point, scale_dtype=exact, weight_only=True)
        bands, inputs = partial(_bands, shape, decode, parts), list(self.taken.values())
        return weights.packed(layout, config, self.model_dtype or dtype, shape, inputs, bands)


def _bands(shape: Sequence[int], decode: Decode, parts: Sequence[Stored | None]) -> Iterator[Any]:
    tensors = [None if part is None else read_tensor(part) for part in parts]
    for rows in row_slices(math.prod(shape[:-1]), shape[-1]):
        yield decode(rows, *tensors)
