"""The quantized ops in plain PyTorch: the oracle for the kernels, and what runs on other devices."""

import contextlib
import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from torchstow.quant import packing, rotation

#: The most values of a weight that a product holds as floats at a time: 4 MiB of them.
BAND = 1 << 20


def dequantize(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, group_size: int, rows: int, columns: int
) -> Tensor:
    """The float32 matrix (rows, columns) that the packed tensors stand for."""
    codes, scales, zeros = packing.unpack(codes, scales, zeros, bits, group_size, rows, columns)
    floats = codes.to(torch.float32, memory_format=torch.contiguous_format)
    return _scale_(floats, scales, zeros, bits, group_size)


def bands(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, group_size: int, rows: int, columns: int
) -> Iterator[tuple[slice, Tensor]]:
    """That matrix, a run of rows at a time. Unpacking all of it at once takes several times its memory."""
    for band in packing.row_slices(rows, columns, packing.SLICE if codes.is_cpu else BAND):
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
    packing.check(codes, scales, zeros, bits, group_size, rows, columns)
    check_linear(x, bias, rows, columns)
    packing.check_input_scales(input_scales, columns)
    with contextlib.nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False):
        inputs = quantize_activations(x if input_scales is None else rotation.rotate_inputs(x, input_scales))
        shares = _shares(inputs, bits, group_size)
        bands = list(packing.row_slices(rows, shares[0].shape[-1], BAND))
        # Every band uses the same memory. Asking for more would take longer than the product.
        room = inputs.new_empty((bands[0].stop if bands else 0, shares[0].shape[-1]))
        y = x.new_empty((*x.shape[:-1], rows))
        for band in bands:
            parts = packing.blocks_of(band, codes, scales, zeros)
            product = _band_product(shares, *parts, bits, group_size, room[: band.stop - band.start])
            y[..., band] = product if bias is None else product + bias[band].float()
    return y


def _shares(inputs: Tensor, bits: int, group_size: int) -> list[Tensor]:
    """The inputs that each plane of the codes meets, or all of them at once.

    Multiplying by each plane saves putting the planes together. But it cuts each group in as many pieces,
    and pieces of under 16 values are slow to scale.
    """
    count, columns = packing.plane_count(bits), inputs.shape[-1]
    if group_size % (16 * count) or columns % (4 * count):
        return [inputs]
    quads = inputs.unflatten(-1, (columns // (4 * count), count, 4))
    return [share.flatten(-2) for share in quads.unbind(-2)]


def _band_product(
    shares: list[Tensor],
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bits: int,
    group_size: int,
    room: Tensor,
) -> Tensor:
    """The shares times one band of the weight. ``room`` holds each plane's floats in turn."""
    rows, columns = room.shape
    planes = packing.planes(codes, bits) if len(shares) > 1 else [packing.whole(codes, bits)]
    scales = packing.by_row(scales, rows).float()
    zeros = None if zeros is None else packing.by_row(zeros, rows).float()
    products = (
        F.linear(
            share, _scale_(room.copy_(plane[:rows, :columns]), scales, zeros, bits, group_size // len(shares))
        )
        for share, plane in zip(shares, planes, strict=True)
    )
    return functools.reduce(torch.add, products)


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
    if not wanted.is_cpu:
        # Looking at the indices would wait for the device. So it checks them, as for a float embedding.
        wanted = F.embedding(wanted, torch.arange(rows, device=wanted.device)[:, None])[:, 0]
    elif len(outside := wanted[(wanted < 0) | (wanted >= rows)]):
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


def _scale_(codes: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, group_size: int) -> Tensor:
    """Turn codes that are floats already into the weights that they stand for, in place."""
    rows, columns = codes.shape
    width = min(group_size or columns, columns)
    whole = columns // width if width else 0
    # First the whole groups, and then the last one if it is partial.
    for first, count, size in ((0, whole, width), (whole, 1, columns - whole * width)):
        if size:
            groups = codes.narrow(1, first * width, count * size).view(rows, count, size)
            if zeros is not None:
                groups.sub_(zeros.narrow(1, first, count)[..., None].float())
            elif bits == 1:
                groups.add_(0.5)
            groups.mul_(scales.narrow(1, first, count)[..., None].float())
    return codes
