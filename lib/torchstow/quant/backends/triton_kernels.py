"""The quantized product on a CUDA GPU, in Triton. The kernels read the packed layout as it lies on disk.

One kernel rotates each token and rounds it to int8. Then, for a few tokens, ``_stream`` multiplies four codes
by four inputs an instruction, as fast as memory delivers them. For many, ``_tiles`` uses the tensor cores.
Both sum each chunk of 32 columns exactly, and scale the sums in float32. Importing this needs Triton.
"""

from typing import TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchstow.quant import packing, rotation

#: Up to this many tokens, each reads the weight for itself.
FEW_TOKENS = 4


# Triton has one type for values and for addresses.
Tile: TypeAlias = tl.tensor
Pointer: TypeAlias = tl.tensor

_STAGES = tl.constexpr(rotation.BLOCK.bit_length() - 1)
_TINY = tl.constexpr(torch.finfo(torch.float32).smallest_normal)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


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
    """``reference.linear``, for tensors that are checked, dense and not empty, and groups of whole chunks."""
    tokens, (blocks, chunks, _) = x.numel() // columns, codes.shape
    padded = chunks * packing.CHUNK_COLUMNS
    rounded = x.new_empty((tokens, padded), dtype=torch.int8)
    grids = x.new_empty((tokens, 2), dtype=torch.float32)  # each token's scale and zero point
    y = x.new_empty((*x.shape[:-1], rows))

    span = min(max(triton.next_power_of_2(padded), rotation.BLOCK), 8192)
    _round[(tokens,)](
        x, input_scales, rounded, grids, columns, padded, span,
        num_warps=max(1, span // 256), enable_fp_fusion=False,
    )  # fmt: skip
    group = min(group_size // packing.CHUNK_COLUMNS or chunks, chunks)
    weight = (codes.view(torch.int32), scales, zeros, bias, y, rows, chunks, bits, group)
    if tokens <= FEW_TOKENS:
        step = min(triton.next_power_of_2(chunks), 32)
        _stream[(blocks * tokens,)](
            rounded.view(torch.int32), grids, tokens, *weight, step, enable_fp_fusion=True
        )
    else:
        height = 16 if tokens <= 16 else 64
        programs = triton.cdiv(tokens, height) * triton.cdiv(rows, 64)
        _tiles[(programs,)](rounded, grids, tokens, *weight, height, 64, enable_fp_fusion=True)
    return y


@triton.jit
def _nearest(x: Tile) -> Tile:
    """Round half to even. Float32 has no bits left for a fraction after this sum."""
    return (x + 12582912.0) - 12582912.0


@triton.jit
def _butterfly(x: Tile, at: Tile, COLUMNS: tl.constexpr, STEP: tl.constexpr) -> Tile:
    """One stage of ``rotation.hadamard``. The small blocks at the end of a row sit out the later stages."""
    first, second = tl.split(tl.permute(tl.reshape(x, (x.shape[0] // (2 * STEP), 2, STEP)), (0, 2, 1)))
    mixed = tl.reshape(tl.permute(tl.join(first + second, first - second), (0, 2, 1)), x.shape)
    return tl.where(at < COLUMNS - COLUMNS % (2 * STEP), mixed, x)


@triton.jit
def _inputs(token: Pointer, input_scales: Pointer | None, at: Tile, COLUMNS: tl.constexpr) -> Tile:
    """Some of a token's values in float32, rotated if the weight is. Those past its end are 0."""
    x = tl.load(token + at, at < COLUMNS, 0).to(tl.float32)
    if input_scales is not None:
        x *= tl.load(input_scales + at, at < COLUMNS, 0)
        norm = tl.full(x.shape, 1, tl.float32)
        for stage in tl.static_range(_STAGES):
            x = _butterfly(x, at, COLUMNS, 1 << stage)
            norm = tl.where(at < COLUMNS - COLUMNS % (2 << stage), (2 << stage) ** -0.5, norm)
        x *= norm
    return x


@triton.jit
def _round(
    x: Pointer,
    input_scales: Pointer | None,
    rounded: Pointer,
    grids: Pointer,
    COLUMNS: tl.constexpr,
    PADDED: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """``reference.quantize_activations``, a program for each token."""
    token = tl.program_id(0).to(tl.int64)
    x, at = x + token * COLUMNS, tl.arange(0, SPAN)
    values = _inputs(x, input_scales, at, COLUMNS)
    low, high = tl.minimum(values, 0), _upper(values)
    for start in range(SPAN, COLUMNS, SPAN):
        more = _inputs(x, input_scales, start + at, COLUMNS)
        low, high = tl.minimum(low, more), tl.maximum(high, _upper(more))
    lowest = tl.min(low)
    scale = tl.maximum(tl.div_rn(tl.max(high) - lowest, 255.0), _TINY)
    zero = tl.minimum(tl.maximum(-128 - _nearest(tl.div_rn(lowest, scale)), -128), 127)
    tl.store(grids + 2 * token, tl.where(scale == float("inf"), float("nan"), scale))
    tl.store(grids + 2 * token + 1, zero)
    for start in range(0, PADDED, SPAN):
        if PADDED > SPAN:
            values = _inputs(x, input_scales, start + at, COLUMNS)
        codes = tl.minimum(tl.maximum(_nearest(values * tl.div_rn(1.0, scale)) + zero, -128), 127)
        tl.store(rounded + token * PADDED + start + at, codes.to(tl.int8), start + at < PADDED)


@triton.jit
def _upper(x: Tile) -> Tile:
    """The bound that each value asks for. A maximum would pass over a NaN, so that asks for infinity."""
    return tl.where(x == x, tl.maximum(x, 0), float("inf"))


@triton.jit
def _dot4(unsigned: Tile, signed: Tile, total: Tile) -> Tile:
    """``total`` plus the four products of the bytes of two words."""
    if _INTERPRETED:  # Triton's interpreter runs no assembly
        for i in tl.static_range(4):
            total += ((unsigned >> 8 * i) & 255) * ((signed << (24 - 8 * i)) >> 24)
        return total
    else:
        arguments = [unsigned, signed, total]
        return tl.inline_asm_elementwise(
            "dp4a.u32.s32 $0, $1, $2, $3;", "=r,r,r,r", arguments, tl.int32, True, 1
        )


@triton.jit
def _quad(lines: Pointer, wanted: Tile, J: tl.constexpr, BITS: tl.constexpr) -> Tile:
    """Code ``J`` of each byte position: columns ``4 * J`` to ``4 * J + 3`` of a chunk, a byte each."""
    LINE: tl.constexpr = J * BITS // 8
    SHIFT: tl.constexpr = J * BITS % 8
    HERE: tl.constexpr = BITS if SHIFT + BITS <= 8 else 8 - SHIFT
    quad = tl.load(lines + 16 * LINE, wanted, 0)
    if BITS < 8:
        quad = (quad >> SHIFT) & (((1 << HERE) - 1) * 0x01010101)
    if HERE < BITS:
        quad |= (tl.load(lines + 16 * LINE + 16, wanted, 0) & (((1 << BITS - HERE) - 1) * 0x01010101)) << HERE
    return quad


@triton.jit
def _grid_of(
    scales: Pointer, zeros: Pointer | None, at: Tile, wanted: Tile, BITS: tl.constexpr
) -> tuple[Tile, Tile]:
    """The scales, and the unsigned code that means zero."""
    scale = tl.load(scales + at, wanted, 0).to(tl.float32)
    if zeros is not None:
        zero = tl.load(zeros + at, wanted, 0).to(tl.float32) + (1 << BITS - 1)
    else:
        zero = tl.full(scale.shape, 0.5 if BITS == 1 else 1 << BITS - 1, tl.float32)
    return scale, zero


@triton.jit(do_not_specialize=["tokens"])
def _stream(
    rounded: Pointer,
    grids: Pointer,
    tokens: Tile,
    codes: Pointer,
    scales: Pointer,
    zeros: Pointer | None,
    bias: Pointer | None,
    y: Pointer,
    rows: Tile,
    CHUNKS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A program for each token and block of 16 rows. Tiles are [STEP chunks, 16 rows]."""
    block, token = (tl.program_id(0) // tokens).to(tl.int64), tl.program_id(0) % tokens
    row = tl.arange(0, 16)[None, :]
    codes += block * (CHUNKS * BITS * 16)
    first_group = block * ((CHUNKS + GROUP - 1) // GROUP)
    x_zero = tl.load(grids + 2 * token + 1).to(tl.int32)
    total = tl.zeros((STEP, 16), tl.float32)
    for start in range(0, CHUNKS, STEP):
        chunk = start + tl.arange(0, STEP)[:, None]
        wanted = tl.broadcast_to(chunk < CHUNKS, (STEP, 16))
        ones = tl.full((STEP, 16), 0x01010101, tl.int32)
        products, code_sum, x_sum = tl.zeros_like(ones), tl.zeros_like(ones), tl.zeros_like(ones)
        for j in tl.static_range(8):
            quad = _quad(codes + chunk * (BITS * 16) + row, wanted, j, BITS)
            x = tl.broadcast_to(
                tl.load(rounded + (token * CHUNKS + chunk) * 8 + j, chunk < CHUNKS, 0), quad.shape
            )
            products, x_sum = _dot4(quad, x, products), _dot4(ones, x, x_sum)
            code_sum = code_sum + quad if BITS <= 5 else _dot4(quad, ones, code_sum)
        if BITS <= 5:  # eight such codes still fit in a byte
            code_sum = _dot4(code_sum, ones, tl.zeros_like(ones))
        scale, zero = _grid_of(scales, zeros, (first_group + chunk // GROUP) * 16 + row, wanted, BITS)
        # The sum of (code - zero) * (x - x_zero), multiplied out. Padding holds x_zero, and so adds nothing.
        total += scale * ((products - x_zero * code_sum).to(tl.float32) - zero * (x_sum - 32 * x_zero))
    row = block * 16 + tl.arange(0, 16)
    result = tl.sum(total, 0) * tl.load(grids + 2 * token)
    if bias is not None:
        result += tl.load(bias + row, row < rows, 0).to(tl.float32)
    tl.store(y + token * rows + row, result.to(y.dtype.element_ty), row < rows)


@triton.jit(do_not_specialize=["tokens"])
def _tiles(
    rounded: Pointer,
    grids: Pointer,
    tokens: Tile,
    codes: Pointer,
    scales: Pointer,
    zeros: Pointer | None,
    bias: Pointer | None,
    y: Pointer,
    rows: Tile,
    CHUNKS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program for each HEIGHT tokens and WIDTH rows. Float16 holds the integers on both sides exactly."""
    stripes = tl.cdiv(tokens, HEIGHT)
    token = (tl.program_id(0) % stripes).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    row = (tl.program_id(0) // stripes).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)[None, :]
    real_token, real_row = token < tokens, row < rows
    j = tl.arange(0, 8)[:, None]
    lines = codes + row // 16 * (CHUNKS * BITS * 16) + j * BITS // 8 * 16 + row % 16  # [8 quads, WIDTH]
    shift = (j * BITS % 8)[:, None, :]
    byte = 8 * tl.arange(0, 4)[None, :, None]
    inputs = rounded + token * (CHUNKS * 32) + tl.arange(0, 32)[None, :]
    x_zero = tl.load(grids + 2 * token + 1, real_token, 0).to(tl.float16)
    first_group = row // 16 * ((CHUNKS + GROUP - 1) // GROUP)
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for chunk in range(CHUNKS):
        here = lines + chunk * (BITS * 16)
        code = (tl.load(here, real_row, 0)[:, None, :] >> byte) & 255  # [8 quads, 4 columns, WIDTH]
        if 8 % BITS:
            spills = real_row & (j * BITS % 8 + BITS > 8)
            code |= ((tl.load(here + 16, spills, 0)[:, None, :] >> byte) & 255) << 8
        code = tl.reshape((code >> shift) & ((1 << BITS) - 1), (32, WIDTH))
        scale, zero = _grid_of(scales, zeros, (first_group + chunk // GROUP) * 16 + row % 16, real_row, BITS)
        x = tl.load(inputs + chunk * 32, real_token, 0).to(tl.float16) - x_zero
        total += scale * tl.dot(x, code.to(tl.float16) - zero.to(tl.float16))
    total *= tl.load(grids + 2 * token, real_token, 0)
    if bias is not None:
        total += tl.load(bias + row, real_row, 0).to(tl.float32)
    tl.store(y + token * rows + row, total.to(y.dtype.element_ty), real_token & real_row)
