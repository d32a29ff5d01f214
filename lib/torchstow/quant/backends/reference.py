"""The quantized ops in plain PyTorch: the oracle for the kernels, and what runs on other devices."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from torchstow.quant import packing, rotation


def dequantize(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, group_size: int, rows: int, columns: int
) -> Tensor:
    """The float32 matrix (rows, columns) that the packed tensors stand for."""
    codes, scales, zeros = packing.unpack(codes, scales, zeros, bits, group_size, rows, columns)
    return _scale(codes, scales, zeros, bits, group_size)


def bands(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, group_size: int, rows: int, columns: int
) -> Iterator[tuple[slice, Tensor]]:
    """That matrix, a run of rows at a time. Unpacking all of it at once takes several times its memory."""
    for band in packing.row_slices(rows, columns, packing.SLICE * (1 if codes.is_cpu else 64)):
        parts = packing.blocks_of(band, codes, scales, zeros)
        yield band, dequantize(*parts, bits, group_size, band.stop - band.start, columns)


def quantize_activations(x: Tensor) -> Tensor:
    """Round each token (the last dimension) to its own asymmetric int8 grid, and return it in float32.

    The arithmetic is torchao's for float32 input, step for step. A token that holds a NaN or an
    infinity becomes all NaN.

    >>> quantize_activations(torch.tensor([-55.0, 0.4, 0.6, 200.0]))
    tensor([-55.,   0.,   1., 200.])
    """
    x = x.float()
    if x.shape[-1] == 0:
        return x
    low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
    scale = ((high - low) / 255).clamp(min=torch.finfo(torch.float32).smallest_normal)
    zero = (-128 - (low / scale).round()).clamp(-128, 127)
    return (((x * (1 / scale)).round() + zero).clamp(-128, 127) - zero) * scale


def linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bias: Tensor | None,
    bits: int,
    group_size: int,
    rows: int,
    columns: int,
    input_scales: Tensor | None = None,
) -> Tensor:
    """``F.linear`` of the rounded activations and the dequantized weight, in float32, cast to x's dtype."""
    weight = dequantize(codes, scales, zeros, bits, group_size, rows, columns)
    check_linear(x, bias, rows, columns)
    packing.check_input_scales(input_scales, columns)
    with torch.autocast(x.device.type, enabled=False):
        inputs = x if input_scales is None else rotation.rotate_inputs(x, input_scales)
        y = F.linear(quantize_activations(inputs), weight, None if bias is None else bias.float())
    return y.to(x.dtype).contiguous()


def embedding(
    indices: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bits: int,
    group_size: int,
    rows: int,
    columns: int,
    input_scales: Tensor | None = None,
) -> Tensor:
    """Float32 rows of the dequantized weight. Only the rows asked for are unpacked."""
    check_embedding(indices)
    packing.check(codes, scales, zeros, bits, group_size, rows, columns)
    packing.check_input_scales(input_scales, columns)
    wanted = indices.flatten().long()
    outside = wanted[(wanted < 0) | (wanted >= rows)]
    if len(outside):
        raise IndexError(f"index {int(outside[0])} is out of range for an embedding of {rows} rows")

    # Gather the wanted rows into blocks of their own, which are a packed weight like any other.
    blocks = -(-len(wanted) // packing.BLOCK_ROWS)
    padded = F.pad(wanted, (0, blocks * packing.BLOCK_ROWS - len(wanted))).view(blocks, packing.BLOCK_ROWS)
    block, row = padded // packing.BLOCK_ROWS, padded % packing.BLOCK_ROWS
    lines = codes.reshape(len(codes), codes.shape[1] * bits, packing.BLOCK_ROWS, 4)
    codes = lines[block, :, row].transpose(1, 2).reshape(blocks, *codes.shape[1:])
    scales = scales[block, :, row].mT
    zeros = None if zeros is None else zeros[block, :, row].mT
    found = dequantize(codes, scales, zeros, bits, group_size, len(wanted), columns)
    if input_scales is not None:
        found = rotation.restore_weight(found, input_scales)
    return found.reshape(*indices.shape, columns)


def check_linear(x: Tensor, bias: Tensor | None, rows: int, columns: int) -> None:
    """Raise ``ValueError`` unless ``x`` and ``bias`` fit a weight of this shape."""
    if not x.is_floating_point():
        raise ValueError(f"the input must be floating point, not {x.dtype}")
    if x.dim() == 0 or x.shape[-1] != columns:
        raise ValueError(f"the input's last dimension must be {columns}, but its shape is {tuple(x.shape)}")
    if bias is not None and (bias.shape != (rows,) or not bias.is_floating_point()):
        found = f"{bias.dtype} of shape {tuple(bias.shape)}"
        raise ValueError(f"bias must be floating point of shape ({rows},), not {found}")


def check_embedding(indices: Tensor) -> None:
    """Raise ``ValueError`` unless ``indices`` can index an embedding."""
    if indices.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"indices must be int32 or int64, not {indices.dtype}")


def _scale(codes: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, group_size: int) -> Tensor:
    columns = codes.shape[1]

    def per_column(per_group: Tensor) -> Tensor:
        if per_group.shape[1] == 1:
            return per_group
        return per_group.repeat_interleave(group_size, dim=1)[:, :columns]

    weight = codes.to(torch.float32, memory_format=torch.contiguous_format)
    if zeros is not None:
        weight -= per_column(zeros)
    elif bits == 1:
        weight += 0.5
    return weight.mul_(per_column(scales))
