"""Another library's quantized weight as a node of an index, which is decoded only when it is read.

An importer says how to decode a weight, a band of rows at a time. Writers and casts take it band by band too,
so converting it needs little more memory than its codes.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchstow.errors import damaged
from torchstow.index.blocks import ComputedBlock, as_buffer
from torchstow.index.nodes import Stored
from torchstow.quant import packing, stored
from torchstow.quant.config import IntxConfig
from torchstow.quant.rounding import implied_zero
from torchstow.quant.tensor import IntxTensor
from torchstow.tensors.overlap import row_major


class Codes(NamedTuple):
    """Rows of a weight, whose values are ``scales * (codes - zeros)``."""

    codes: Tensor  # int8 and signed, [rows, columns]
    scales: Tensor  # [rows, groups]
    zeros: Tensor | None = None  # int8, [rows, groups]


class ImportedBlock(ComputedBlock):
    """The elements of the tensors that ``bands`` yields, one after another.

    Attributes:
        layout: What the file's maker calls the way that it is stored.
    """

    def __init__(
        self, layout: str, nbytes: int, bands: Callable[[], Iterable[Tensor]], inputs: Sequence[Stored]
    ) -> None:
        super().__init__(nbytes, partial(_joined, nbytes, bands), [node.block for node in inputs])
        self.layout, self._bands = layout, bands

    def pieces(self) -> Iterator[memoryview]:
        return map(as_buffer, _as_bytes(self.nbytes, self._bands()))


def _as_bytes(nbytes: int, bands: Iterable[Tensor]) -> Iterator[Tensor]:
    count = 0
    for band in bands:
        count += band.nbytes
        if band.numel() and count <= nbytes:
            yield band.contiguous().view(-1).view(torch.uint8)
    if count != nbytes:
        raise RuntimeError(f"A tensor was announced as {nbytes} bytes and has {count}.")


def _joined(nbytes: int, bands: Callable[[], Iterable[Tensor]]) -> Tensor:
    whole, at = torch.empty(nbytes, dtype=torch.uint8, device="cpu"), 0
    for data in _as_bytes(nbytes, bands()):
        whole[at : at + len(data)] = data
        at += len(data)
    return whole


def floats(
    layout: str,
    dtype: torch.dtype,
    shape: Sequence[int],
    inputs: Sequence[Stored],
    bands: Callable[[], Iterable[Tensor]],
) -> Stored:
    """A dense tensor, whose rows ``bands`` decodes from ``inputs``, in order."""
    nbytes = math.prod(shape) * dtype.itemsize
    block = ImportedBlock(layout, nbytes, lambda: (band.to(dtype) for band in bands()), inputs)
    return Stored(block, dtype, tuple(shape), row_major(shape))


def packed(
    layout: str,
    config: IntxConfig,
    dtype: torch.dtype,
    shape: Sequence[int],
    inputs: Sequence[Stored],
    bands: Callable[[], Iterable[Codes]],
) -> dict[str, Any]:
    """The stored form of an :class:`IntxTensor` that has the codes and scales which ``bands`` decodes.

    Each band but a matrix's last has a multiple of 16 rows. The matrices of a stack come one after another.
    """
    # Scales and zero points are small. They wait here from when the codes are read until they are.
    waiting: dict[str, list[Tensor]] = {}

    def codes() -> Iterator[Tensor]:
        scales, zeros = [], []
        for band in bands():
            exact = band.scales.to(config.scale_dtype)
            try:
                parts = packing.pack(band.codes, exact, band.zeros, config.bits, config.group_size or 0)
            except ValueError as error:
                raise damaged(f"a {layout} weight is not what it claims to be ({error})") from None
            scales.append(parts[1])
            if parts[2] is not None:
                zeros.append(parts[2])
            yield parts[0]
        waiting.update(scales=scales, zeros=zeros)

    def beside_codes(field: str) -> list[Tensor]:
        if field not in waiting:
            for _ in codes():
                pass
        return waiting.pop(field)

    def values() -> Iterator[Tensor]:
        for band in bands():
            group = torch.arange(shape[-1], device="cpu") // (config.group_size or shape[-1])
            zeros = implied_zero(config.bits) if band.zeros is None else band.zeros[:, group]
            yield (band.codes.float() - zeros) * band.scales.to(config.scale_dtype)[:, group]

    blank = IntxTensor.blank(torch.empty(tuple(shape), dtype=dtype, device="meta"), config)
    node = stored.encode(blank)
    for field, like in blank.parts().items():
        read = codes if field == "codes" else partial(beside_codes, field)
        node[field] = floats(layout, like.dtype, like.shape, inputs, read)
    node["codes"].block.values = floats(layout, dtype, shape, inputs, values)
    return node


def origin(node: Any) -> ImportedBlock | None:
    """If a weight of an index's tree is imported, the block that says from what."""
    part = node.get("codes") if stored.is_encoded(node) else node
    return part.block if type(part) is Stored and isinstance(part.block, ImportedBlock) else None
