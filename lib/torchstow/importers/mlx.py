"""MLX, as mlx-lm writes it.

``weight`` is [outputs, inputs], packed into uint32 along each row. A value is ``scale * code + bias``, with
both for each group. The bias is no whole number of steps, so our layout can't hold it. The other modes have
floats of 4 or 8 bits for codes, a byte for each scale, and no bias.
"""

import torch
from torch import Tensor

from torchstow.importers.codes import by_group, float4, rows_of, scale_values, unpack
from torchstow.importers.layer import Layer, UnknownVariant
from torchstow.index.nodes import Stored
from torchstow.quant.config import COMPUTE_DTYPES

NAME = "MLX"
_WIDTHS = {"affine": (2, 3, 4, 5, 6, 8), "mxfp4": (4,), "nvfp4": (4,), "mxfp8": (8,)}


def read(layer: Layer) -> Stored:
    own = layer.settings.get(layer.prefix.removesuffix("."))
    settings = own if isinstance(own, dict) else layer.settings
    mode, bits, size = settings.get("mode", "affine"), settings["bits"], settings["group_size"]
    if bits not in _WIDTHS.get(mode, ()):
        raise UnknownVariant(f"the mode {mode!r} at {bits!r} bits")
    codes = layer.take("weight", (torch.uint32,))
    *stack, words = codes.shape
    columns = words * 32 // bits
    if type(size) is not int or size < 1 or columns % size or words * 32 % bits:
        raise layer.misfit("weight")
    per_group = (*stack, columns // size)
    scales = layer.take("scales", COMPUTE_DTYPES if mode == "affine" else (torch.uint8,), per_group)
    biases = layer.take("biases", (scales.dtype,), per_group) if mode == "affine" else None

    def decode(rows: slice, codes: Tensor, scales: Tensor, biases: Tensor | None) -> Tensor:
        data, scales = rows_of(codes.view(torch.int32), rows), rows_of(scales, rows)
        if biases is not None:  # in the scales' dtype, so that it is rounded as MLX rounds it
            steps = unpack(data, bits, columns).to(scales.dtype)
            return steps * by_group(steps, scales) + by_group(steps, rows_of(biases, rows))
        values = float4(data, columns) if bits == 4 else data.view(torch.float8_e4m3fn).float()
        scales = scales.view(torch.float8_e4m3fn) if mode == "nvfp4" else scales
        return values * by_group(values, scale_values(scales))

    layout = f"{NAME}{'' if mode == 'affine' else ' ' + mode.upper()}: {bits}-bit, group {size}"
    dtype = scales.dtype if mode == "affine" else torch.bfloat16
    return layer.floats(layout, dtype, (*stack, columns), decode, codes, scales, biases)
