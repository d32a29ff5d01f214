"""bitsandbytes: NF4 and FP4, and the 8 bits of LLM.int8().

A 4-bit weight is flat, with two codes in a byte and the first in its high half. A code picks one of the 16
values in ``quant_map``, and each block of the flat weight has a scale in ``absmax``. Nested scales are
themselves stored in that way, at 8 bits. The shape and the block size are JSON, in a tensor of bytes.
"""

import json
import math
from typing import Any

import torch
from torch import Tensor

from torchstow.importers.layer import Grid, Layer, UnknownVariant
from torchstow.importers.weights import Codes
from torchstow.index.live import read_tensor
from torchstow.index.nodes import BY_NAME, Stored, geometry
from torchstow.quant.config import COMPUTE_DTYPES

NAME = "bitsandbytes"
STATE = "quant_state.bitsandbytes__"
_LONGEST_STATE = 4096
_FLOAT32 = (torch.float32,)


def read(layer: Layer) -> Any:
    if layer.has("SCB") or layer.tree[layer.prefix + layer.leaf].dtype == torch.int8:
        return _int8(layer)
    kind = "fp4" if layer.has(f"weight.{STATE}fp4") else "nf4"
    text = layer.take(f"weight.{STATE}{kind}", (torch.uint8,), [None])
    if text.shape[0] > _LONGEST_STATE:
        raise layer.misfit(f"weight.{STATE}{kind}")
    state = json.loads(bytes(read_tensor(text).tolist()))
    shape, size, dtype = (
        geometry(tuple(state["shape"]))[0],
        state["blocksize"],
        BY_NAME[f"torch.{state['dtype']}"],
    )
    count = math.prod(shape)
    codes = layer.take("weight", (torch.uint8, *COMPUTE_DTYPES))  # FSDP wants them disguised as floats
    if math.prod(codes.shape) * codes.dtype.itemsize != -(-count // 2) or dtype not in COMPUTE_DTYPES:
        raise layer.misfit("weight")
    blocks = _blocks(layer, count, size)
    table = layer.take("weight.quant_map", _FLOAT32, [16])
    nested: list[Stored] = []
    if "nested_blocksize" in state:
        outer, offset = state["nested_blocksize"], float(state["nested_offset"])
        nested.append(layer.take("weight.nested_quant_map", _FLOAT32, [256]))
        nested.append(layer.take("weight.nested_absmax", _FLOAT32, [_blocks(layer, blocks, outer)]))
    absmax = layer.take("weight.absmax", (torch.uint8,) if nested else _FLOAT32, [blocks])

    def decode(rows: slice, codes: Tensor, table: Tensor, absmax: Tensor, *nested: Tensor) -> Tensor:
        start, stop = rows.start * shape[-1], rows.stop * shape[-1]  # the first is even
        data = codes.flatten().view(torch.uint8)[start // 2 : -(-stop // 2)]
        values = table[torch.stack([data >> 4, data & 15], 1).flatten()[: stop - start].int()]
        block = torch.arange(start, stop, device=data.device) // size
        if not nested:
            return values * absmax[block]
        return values * (nested[0][absmax[block].int()] * nested[1][block // outer] + offset)

    layout = f"{kind.upper()}: 4-bit, group {size}{', nested scales' * bool(nested)}"
    return layer.floats(layout, dtype, shape, decode, codes, table, absmax, *nested)


def _blocks(layer: Layer, count: int, size: Any) -> int:
    if type(size) is not int or not 0 < size < 1 << 31:
        raise layer.misfit("weight")
    return -(-count // size)


def _int8(layer: Layer) -> Any:
    """``SCB`` has each row's largest value, which the code 127 stands for."""
    codes = layer.take("weight", (torch.int8,), (None, None))
    largest = layer.take("SCB", COMPUTE_DTYPES, codes.shape[:1])
    if layer.has("weight_format") and read_tensor(layer.take("weight_format", (torch.uint8,), ())).item():
        raise UnknownVariant("rows that are tiled for one kind of GPU")

    def decode(rows: slice, codes: Tensor, largest: Tensor) -> Codes:
        return Codes(codes[rows], largest[rows, None].float() / 127)

    grid = Grid(8, 0, False, torch.float32)
    return layer.integers(NAME, grid, torch.float32, codes.shape, decode, codes, largest)
