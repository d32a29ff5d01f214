"""compressed-tensors, which llm-compressor writes and vLLM reads.

``weight_packed`` is [outputs, inputs], packed along each row: integers into int32, and 4-bit floats into
bytes. Unpacked integers and 8-bit floats are under ``weight``. ``weight_scale`` is [outputs, groups]. The
config gives layers their schemes by pattern, but a layer's shapes tell which it has, with no pattern run.
"""

from typing import Any

import torch
from torch import Tensor

from torchstow.importers import fp8
from torchstow.importers.codes import (
    FLOAT8,
    by_group,
    float4,
    rows_of,
    scale_values,
    signed,
    unpack,
    unpack_range,
    values_of,
    words_for,
)
from torchstow.importers.layer import Grid, Layer, UnknownVariant
from torchstow.importers.weights import Codes
from torchstow.index.live import read_tensor
from torchstow.index.nodes import Stored
from torchstow.quant.config import COMPUTE_DTYPES

NAME = "compressed-tensors"
_FORMATS = (
    *(None, "dense", "mixed-precision", "pack-quantized", "int-quantized", "naive-quantized"),
    *("float-quantized", "mxfp8-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"),
)


def read(layer: Layer) -> Any:
    groups = list((layer.settings.get("config_groups") or {}).values())
    _refuse_variants(layer.settings, groups)
    schemes = [group["weights"] for group in groups if group.get("weights")]
    blocks = [scheme.get("block_structure") for scheme in schemes]
    blocks += [(1, size) for scheme in schemes if (size := scheme.get("group_size") or 0) > 0]
    dtype = layer.tree[layer.prefix + layer.leaf].dtype
    if dtype in FLOAT8:
        return fp8.read(layer, blocks)
    if dtype == torch.uint8:
        return _float4(layer)
    return _integers(layer, [scheme for scheme in schemes if scheme.get("type", "int") == "int"], blocks)


def _refuse_variants(settings: dict[str, Any], groups: list[dict[str, Any]]) -> None:
    for each in (settings, *groups):
        if each.get("format") not in _FORMATS:
            raise UnknownVariant(f"the format {each['format']!r}")
    if (sparse := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise UnknownVariant(f"the sparse format {sparse!r}")
    for transform in ((settings.get("transform_config") or {}).get("config_groups") or {}).values():
        # One that is applied to weights alone is in them already.
        if any(not use["location"].startswith("weight_") for use in transform["apply"]):
            raise UnknownVariant(f"a {transform['type']!r} transform of the activations")


def _integers(layer: Layer, schemes: list[dict[str, Any]], blocks: list[Any]) -> Any:
    widths = sorted({scheme["num_bits"] for scheme in schemes} & set(range(1, 9)))
    if is_packed := layer.leaf == "weight_packed":
        codes = layer.take("weight_packed", (torch.int32,))
        shape = read_tensor(
            layer.take("weight_shape", (torch.int64, torch.int32), [len(codes.shape)])
        ).tolist()
        widths = [bits for bits in widths if (*shape[:-1], words_for(shape[-1], bits)) == codes.shape]
    else:
        codes = layer.take("weight", (torch.int8,))
        shape, widths = list(codes.shape), widths[-1:]
    if len(widths) != 1:
        raise layer.misfit(layer.leaf)
    bits, (height, columns) = widths[0], shape[-2:]
    scales = layer.take("weight_scale", COMPUTE_DTYPES)
    tiles = fp8.Tiles(layer, "weight_scale", shape, blocks)
    zeros = g_idx = None
    # Asymmetric schemes were once saved without their zero points, and then can't be decoded.
    if layer.has("weight_zero_point") or not any(scheme.get("symmetric", True) for scheme in schemes):
        zeros = layer.take("weight_zero_point", (torch.int8, torch.int32))
        if zeros.dtype == torch.int8:  # packed ones run down each column
            layer.take("weight_zero_point", (torch.int8,), scales.shape)
        else:
            layer.take("weight_zero_point", (torch.int32,), (words_for(height, bits), scales.shape[-1]))
    if layer.has("weight_g_idx"):  # act-order, which older releases wrote
        g_idx = layer.take("weight_g_idx", (torch.int32, torch.int64), [columns])

    def decode(rows: slice, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Codes:
        if zeros is not None and zeros.dtype == torch.int32:
            zeros = signed(unpack_range(zeros.T, bits, rows), bits).T
        elif zeros is not None:
            zeros = tiles.for_rows(zeros, rows)
        codes = rows_of(codes, rows)
        codes = signed(unpack(codes, bits, columns), bits) if is_packed else codes
        return Codes(codes, tiles.for_rows(scales, rows), zeros)

    def decode_scattered(rows: slice, g_idx: Tensor, *parts: Any) -> Tensor:
        return values_of(decode(rows, *parts), layer.groups_in(g_idx, -(-columns // tiles.width)))

    grid = Grid(bits, tiles.width if tiles.width < columns else 0, zeros is not None, scales.dtype)
    if g_idx is None:
        return layer.integers(NAME, grid, scales.dtype, shape, decode, codes, scales, zeros)
    layout = f"{NAME}: {grid}, act-order"
    return layer.floats(layout, scales.dtype, shape, decode_scattered, g_idx, codes, scales, zeros)


def _float4(layer: Layer) -> Stored:
    """NVFP4 has a float8 scale for 16 weights, over one for the tensor. MXFP4 has a power of two for 32."""
    codes = layer.take("weight_packed", (torch.uint8,), (None, None))
    height, columns = codes.shape[0], 2 * codes.shape[1]
    overall = None
    if layer.has("weight_global_scale"):
        name, size, dtype = "NVFP4", 16, torch.float8_e4m3fn
        overall = layer.take("weight_global_scale", (torch.float32,), [1])
    else:
        name, size, dtype = "MXFP4", 32, torch.uint8
    scales = layer.take("weight_scale", (dtype,), (height, -(-columns // size)))
    if columns % size:
        raise layer.misfit("weight_packed")

    def decode(rows: slice, codes: Tensor, scales: Tensor, overall: Tensor | None) -> Tensor:
        values, steps = float4(codes[rows], columns), scale_values(scales[rows])
        return values * by_group(values, steps if overall is None else steps / overall)

    layout = f"{name}: 4-bit, group {size}"
    return layer.floats(layout, torch.bfloat16, (height, columns), decode, codes, scales, overall)
