"""The quantized ops in plain PyTorch: the oracle for the kernels, and what runs on other devices."""

import contextlib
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


def activation_steps(x: Tensor) -> Tensor:
    """The int8 step of each value. In a token (the last dimension), each 32 in a row share one."""
    columns = x.shape[-1]
    groups = F.pad(x.float().abs(), (0, -columns % packing.CHUNK_COLUMNS))
    groups = groups.unflatten(-1, (groups.shape[-1] // packing.CHUNK_COLUMNS, packing.CHUNK_COLUMNS))
    steps = (groups.amax(-1, keepdim=True) / 127).clamp(min=torch.finfo(torch.float32).smallest_normal)
    return steps.expand_as(groups).flatten(-2)[..., :columns]


def quantize_activations(x: Tensor) -> Tensor:
    """Round to int8 codes from -127 to 127, and return what those stand for in float32.

    A large value costs only its own group of 32 their precision. A NaN or an infinity makes them all NaN.

    >>> quantize_activations(torch.tensor([-55.0, 0.4, 0.6, 127.0]))
    tensor([-55.,   0.,   1., 127.])
    """
    steps = activation_steps(x)
    return (x.float() * (1 / steps)).round() * steps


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
        is_one = inputs.numel() == columns > 0 and rows > 0
        if is_one and 8 % bits == 0 and group_size % packing.CHUNK_COLUMNS == 0:
            y = _one_token(inputs.flatten(), codes, scales, zeros, bits, group_size)[:rows]
        else:
            y = _many_tokens(inputs, codes, scales, zeros, bits, group_size, rows)
        y = y.view(*x.shape[:-1], rows)
        return (y if bias is None else y + bias.float()).to(x.dtype)


# Both products reuse their first band's memory. Asking for more would take longer than the arithmetic.


def _many_tokens(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, group_size: int, rows: int
) -> Tensor:
    """Unpack a band of rows, and multiply by it."""
    y, columns, room = x.new_empty((*x.shape[:-1], rows)), x.shape[-1], None
    for band in packing.row_slices(rows, columns, BAND):
        height = band.stop - band.start
        parts = packing.blocks_of(band, codes, scales, zeros)
        signed, row_scales, row_zeros = packing.unpack(*parts, bits, group_size, height, columns)
        room = x.new_empty((height, columns)) if room is None else room
        floats = _scale_(room[:height].copy_(signed), row_scales, row_zeros, bits, group_size)
        y[..., band] = F.linear(x, floats)
    return y


def _one_token(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, group_size: int
) -> Tensor:
    """Lay the inputs out as the codes lie, so that no code has to move, and scale only each chunk's sum.

    That halves the time. A code is masked and left where it is in its byte, so its input is shifted instead.
    """
    (blocks, chunks, _), per_byte = codes.shape, 8 // bits
    x = F.pad(x, (0, chunks * packing.CHUNK_COLUMNS - len(x))).view(chunks, bits, per_byte, 4)
    lined_up = [x[:, :, j].repeat(1, 1, packing.BLOCK_ROWS) / 2 ** (j * bits) for j in range(per_byte)]
    chunk_sums = x.sum((1, 2, 3))[:, None]
    row_of_byte = torch.eye(packing.BLOCK_ROWS, dtype=x.dtype, device=x.device).repeat_interleave(4, 0)
    group_of_chunk = torch.arange(chunks, device=x.device) // (group_size // packing.CHUNK_COLUMNS or chunks)

    step = min(blocks, max(1, BAND // (chunks * packing.BLOCK_ROWS * packing.CHUNK_COLUMNS)))
    shape = (step, chunks, bits, packing.LINE_BYTES)
    rooms, results = (codes.new_empty(shape), x.new_empty(shape), x.new_empty(shape)), []
    for start in range(0, blocks, step):
        band = slice(start, start + step)
        lines = codes[band].unflatten(2, shape[2:])
        masked, floats, products = (room[: len(lines)] for room in rooms)
        for j, inputs in enumerate(lined_up):
            torch.bitwise_and(lines, (2**bits - 1) << j * bits, out=masked)
            if j == 0:
                products.copy_(masked).mul_(inputs)
            else:
                products.addcmul_(floats.copy_(masked), inputs)
        # The unsigned code that means zero.
        middle = 0.5 if bits == 1 and zeros is None else 2 ** (bits - 1)
        zero = middle if zeros is None else zeros[band].float().index_select(1, group_of_chunk) + middle
        sums = products.sum(2) @ row_of_byte - zero * chunk_sums  # (blocks, chunks, rows of a block)
        results.append(sums.mul_(scales[band].index_select(1, group_of_chunk)).sum(1))
    return torch.cat(results).flatten()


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
