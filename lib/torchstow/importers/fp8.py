"""8-bit floats with a scale for each tensor, row or block.

DeepSeek and transformers call the scales ``weight_scale_inv``, and others ``weight_scale``. Both multiply.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchstow.importers.codes import FLOAT8, rows_of, scale_values
from torchstow.importers.layer import Layer
from torchstow.index.nodes import Stored
from torchstow.quant.config import COMPUTE_DTYPES

NAME = "FP8"
_USUAL_BLOCKS = ((128, 128), (1, 32))  # DeepSeek's, and MXFP8's


def read(layer: Layer, blocks: Iterable[Any] = ()) -> Stored:
    """``blocks`` are the sizes of block that a config names in some other way than the usual one."""
    weight = layer.take(layer.leaf, FLOAT8)
    leaf = next(filter(layer.has, [f"{layer.leaf}_scale"]), f"{layer.leaf}_scale_inv")
    scales = layer.take(leaf, (*COMPUTE_DTYPES, torch.uint8, torch.float8_e8m0fnu))
    tiles = Tiles(
        layer, leaf, weight.shape, [*blocks, layer.settings.get("weight_block_size"), *_USUAL_BLOCKS]
    )

    def decode(rows: slice, weight: Tensor, scales: Tensor) -> Tensor:
        per_column = scale_values(tiles.for_rows(scales, rows)).repeat_interleave(tiles.width, 1)
        return rows_of(weight, rows).float() * per_column[:, : weight.shape[-1]]

    dtype = scales.dtype if scales.dtype in COMPUTE_DTYPES else torch.bfloat16
    return layer.floats(f"{NAME}: {tiles}", dtype, weight.shape, decode, weight, scales)


class Tiles:
    """The rectangles of a weight that each have one scale. Those at its edges may be cut short."""

    def __init__(self, layer: Layer, leaf: str, shape: Sequence[int], blocks: Iterable[Any]) -> None:
        """A tile is the whole, a row or one of ``blocks``: the first that fits the scales under ``leaf``."""
        *stack, self._rows, self._columns = shape
        sizes = layer.tree[layer.prefix + leaf].shape
        if math.prod(sizes) == math.prod(stack):
            sizes = (*stack, 1, 1)
        elif sizes == (*stack, self._rows):
            sizes = (*sizes, 1)
        if sizes[:-2] != tuple(stack) or len(sizes) < 2:
            raise layer.misfit(leaf)
        self._down, self._across = sizes[-2:]
        for height, width in filter(None, [(self._rows, self._columns), (1, self._columns), *blocks]):
            if (-(-self._rows // height), -(-self._columns // width)) == (self._down, self._across):
                self.height, self.width = min(height, self._rows), min(width, self._columns)
                return
        raise layer.misfit(leaf)

    def for_rows(self, scales: Tensor, rows: slice) -> Tensor:
        """For each of these rows, the scales of the tiles that it crosses."""
        index = torch.arange(rows.start, rows.stop, device=scales.device)
        tile = index // self._rows * self._down + index % self._rows // self.height
        as_bytes = scales.reshape(-1, self._across).contiguous().view(torch.uint8)  # any dtype can be indexed
        return as_bytes[tile].view(scales.dtype)

    def __str__(self) -> str:
        if self._across == 1 and (self._down == 1 or self.height == 1):
            return "per tensor" if self._down == 1 else "per channel"
        return f"group {self.width}" if self.height == 1 else f"blocks of {self.height} x {self.width}"
