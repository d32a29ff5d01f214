"""The quantized product on a CUDA GPU, in Triton. The kernels read the packed layout as it lies on disk.

One kernel rotates and rounds the inputs to int8. Then, for a few tokens, ``_stream`` multiplies four codes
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
#: The inputs that one program rounds: whole chunks, and whole blocks of the rotation.
_SPAN = 512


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
    steps = x.new_empty((tokens, chunks), dtype=torch.float32)  # the scale of each chunk of a token
    y = x.new_empty((*x.shape[:-1], rows))

    spans = triton.cdiv(padded, _SPAN)
    _round[(tokens * spans,)](x, input_scales, rounded, steps, columns, chunks, _SPAN, enable_fp_fusion=False)
    group = min(group_size // packing.CHUNK_COLUMNS or chunks, chunks)
    weight = (codes.view(torch.int32), scales, zeros, bias, y, rows, chunks, bits, group)
    if tokens <= FEW_TOKENS:
        stride = min(triton.next_power_of_2(chunks), 32)
        _stream[(blocks * tokens,)](
            rounded.view(torch.int32), steps, tokens, *weight, stride, enable_fp_fusion=True
        )
    else:
        height = 16 if tokens <= 16 else 64
        programs = triton.cdiv(tokens, height) * triton.cdiv(rows, 64)
        _tiles[(programs,)](rounded, steps, tokens, *weight, height, 64, enable_fp_fusion=True)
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
    steps: Pointer,
    COLUMNS: tl.constexpr,
    CHUNKS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """``reference.quantize_activations``, a program for each SPAN inputs of a token."""
    SPANS: tl.constexpr = (CHUNKS * 32 + SPAN - 1) // SPAN
    token, start = (tl.program_id(0) // SPANS).to(tl.int64), tl.program_id(0) % SPANS * SPAN
    at, chunk = start + tl.arange(0, SPAN), start // 32 + tl.arange(0, SPAN // 32)
    values = tl.reshape(_inputs(x + token * COLUMNS, input_scales, at, COLUMNS), (SPAN // 32, 32))
    # A maximum would pass over a NaN, so that counts as infinite.
    largest = tl.max(tl.where(values == values, tl.abs(values), float("inf")), 1)
    step = tl.maximum(tl.div_rn(largest, 127.0), _TINY)
    tl.store(
        steps + token * CHUNKS + chunk, tl.where(step == float("inf"), float("nan"), step), chunk < CHUNKS
    )
    codes = tl.reshape(_nearest(values * tl.div_rn(1.0, step)[:, None]), (SPAN,))
    tl.store(rounded + token * (CHUNKS * 32) + at, codes.to(tl.int8), at < CHUNKS * 32)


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
    steps: Pointer,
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
    STRIDE: tl.constexpr,
) -> None:
    """A program for each token and block of 16 rows. Tiles are [STRIDE chunks, 16 rows]."""
    block, token = (tl.program_id(0) // tokens).to(tl.int64), tl.program_id(0) % tokens
    row = tl.arange(0, 16)[None, :]
    codes += block * (CHUNKS * BITS * 16)
    first_group = block * ((CHUNKS + GROUP - 1) // GROUP)
    total = tl.zeros((STRIDE, 16), tl.float32)
    for start in range(0, CHUNKS, STRIDE):
        chunk = start + tl.arange(0, STRIDE)[:, None]
        wanted = tl.broadcast_to(chunk < CHUNKS, (STRIDE, 16))
        ones = tl.full((STRIDE, 16), 0x01010101, tl.int32)
        products, x_sum = tl.zeros_like(ones), tl.zeros_like(ones)
        for j in tl.static_range(8):
            quad = _quad(codes + chunk * (BITS * 16) + row, wanted, j, BITS)
            x = tl.broadcast_to(
                tl.load(rounded + (token * CHUNKS + chunk) * 8 + j, chunk < CHUNKS, 0), quad.shape
            )
            products, x_sum = _dot4(quad, x, products), _dot4(ones, x, x_sum)
        scale, zero = _grid_of(scales, zeros, (first_group + chunk // GROUP) * 16 + row, wanted, BITS)
        step = tl.load(steps + token * CHUNKS + chunk, chunk < CHUNKS, 0)
        total += scale * step * (products.to(tl.float32) - zero * x_sum)  # the sum of (code - zero) * x
    row = block * 16 + tl.arange(0, 16)
    result = tl.sum(total, 0)
    if bias is not None:
        result += tl.load(bias + row, row < rows, 0).to(tl.float32)
    tl.store(y + token * rows + row, result.to(y.dtype.element_ty), row < rows)


@triton.jit(do_not_specialize=["tokens"])
def _tiles(
    rounded: Pointer,
    steps: Pointer,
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
        x = tl.load(inputs + chunk * 32, real_token, 0).to(tl.float16)
        step = tl.load(steps + token * CHUNKS + chunk, real_token, 0)
        total += scale * step * tl.dot(x, code.to(tl.float16) - zero.to(tl.float16))
    if bias is not None:
        total += tl.load(bias + row, real_row, 0).to(tl.float32)
    tl.store(y + token * rows + row, total.to(y.dtype.element_ty), real_token & real_row)
