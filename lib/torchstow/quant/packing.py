"""The packed layout: the same bytes on disk, in memory and under every CPU's kernel.

A weight is ``scales[n, g] * (q[n, k] - zeros[n, g])`` with ``g = k // group_size``, where ``q`` is a
signed code of ``bits`` bits. Without zeros the zero is 0, except at 1 bit, where it is -0.5.

The matrix is cut into *blocks* of 16 rows, and each block into *chunks* of 32 columns. A chunk is
stored as ``bits`` *lines* of 64 bytes, so ``codes`` has the shape ``(blocks, chunks, bits * 64)``.
In every line, each row has four consecutive bytes::

    byte    0  1  2  3   4  5  6  7        60 61 62 63
          |   row 0    |   row 1    | ... |   row 15   |
    i       0  1  2  3   0  1  2  3         0  1  2  3

Read one byte position down the chunk's lines, and you have a little-endian string of ``8 * bits``
bits. It holds eight unsigned codes ``u = q + 2 ** (bits - 1)``: code ``j`` starts at bit
``j * bits``, and belongs to column ``4 * j + i`` of the chunk. Each digit below is one bit of code j::

    bits = 4           bits = 3           bits = 1
    line 0  11110000   line 0  22111000   line 0  76543210
    line 1  33332222   line 1  54443332
    line 2  55554444   line 2  77766655
    line 3  77776666

So a shift and a mask turn a line into four consecutive columns of 16 rows, which is the operand of
one AVX-512 VNNI instruction, two AVX2 ones or four NEON ones, and no sum ever crosses lanes. *Wide* codes,
of 9 to 16 bits, lie the same way. They don't fit in a byte, so they are multiplied as floats.

``scales`` and ``zeros`` have the shape ``(blocks, groups, 16)``. Rows and columns are padded to whole
blocks and chunks with zero bytes; no result depends on the padding.
"""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK_ROWS = 16
CHUNK_COLUMNS = 32
LINE_BYTES = 64
#: Weights are worked on in slices of about this many values, which stay in cache and bound memory.
SLICE = 1 << 18


def row_slices(rows: int, columns: int, values: int = SLICE) -> Iterator[slice]:
    """Cut a matrix into runs of whole row blocks, each of about ``values`` values."""
    step = max(1, values // max(1, columns) // BLOCK_ROWS) * BLOCK_ROWS
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def blocks_of(
    rows: slice, codes: Tensor, scales: Tensor, zeros: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Views of the packed tensors, for a run of rows that starts at a block boundary."""
    blocks = slice(rows.start // BLOCK_ROWS, -(-rows.stop // BLOCK_ROWS))
    return codes[blocks], scales[blocks], None if zeros is None else zeros[blocks]


def group_count(columns: int, group_size: int) -> int:
    """Scales per row. A ``group_size`` of 0 means one per row, and the last group may be partial."""
    return -(-columns // group_size) if group_size else 1


def code_dtype(bits: int) -> torch.dtype:
    """The dtype of unpacked codes."""
    return torch.int8 if bits <= 8 else torch.int16


def packed_shapes(
    rows: int, columns: int, bits: int, group_size: int
) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
    """The shapes of the packed codes and of the packed scales, which the zeros share.

    >>> packed_shapes(40, 100, bits=3, group_size=64)
    ((3, 4, 192), (3, 2, 16))
    """
    if not 1 <= bits <= 16:
        raise ValueError(f"bits must be from 1 to 16, not {bits}")
    if group_size < 0 or group_size % 8:
        raise ValueError(f"group_size must be a multiple of 8, or 0 for per channel, not {group_size}")
    if rows < 0 or columns < 0:
        raise ValueError(f"rows and columns must not be negative, but are {rows} and {columns}")
    blocks, chunks = -(-rows // BLOCK_ROWS), -(-columns // CHUNK_COLUMNS)
    return (blocks, chunks, bits * LINE_BYTES), (blocks, group_count(columns, group_size), BLOCK_ROWS)


def check(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, group_size: int, rows: int, columns: int
) -> None:
    """Raise ``ValueError`` unless these are the packed tensors of a ``rows`` by ``columns`` weight."""
    codes_shape, scales_shape = packed_shapes(rows, columns, bits, group_size)
    _expect("codes", codes, codes_shape, torch.uint8)
    _expect("scales", scales, scales_shape, torch.bfloat16, torch.float32)
    _expect("zeros", zeros, scales_shape, torch.int8)


def check_input_scales(input_scales: Tensor | None, columns: int) -> None:
    """Raise ``ValueError`` unless a rotated weight has a scale for each input."""
    _expect("input_scales", input_scales, (columns,), torch.float32)


def pack(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, group_size: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Pack signed ``codes`` (rows, columns) with their ``scales`` and ``zeros`` (rows, groups).

    Packing slices of a multiple of ``BLOCK_ROWS`` rows and concatenating gives the same result.

    >>> q = torch.tensor([[-8, 0, 0, 0, 7]], dtype=torch.int8)
    >>> packed, scales, _ = pack(q, torch.ones(1, 1), None, bits=4, group_size=32)
    >>> hex(packed[0, 0, 0]), packed.shape, scales.shape  # columns 4 and 0 share the first byte
    ('0xf0', torch.Size([1, 1, 256]), torch.Size([1, 1, 16]))
    """
    rows, columns = codes.shape
    shape, (blocks, groups, _) = packed_shapes(rows, columns, bits, group_size)
    _expect("codes", codes, (rows, columns), code_dtype(bits))
    _expect("scales", scales, (rows, groups), torch.bfloat16, torch.float32)
    _expect("zeros", zeros, (rows, groups), torch.int8)
    chunks, offset = shape[1], 1 << (bits - 1)
    if codes.numel() and not codes.is_meta and not -offset <= int(codes.min()) <= int(codes.max()) < offset:
        raise ValueError(f"{bits}-bit codes must be from {-offset} to {offset - 1}; clamp them first")

    lines = codes.new_zeros((blocks, chunks, bits, BLOCK_ROWS, 4), dtype=torch.uint8)
    padded = lines.new_zeros((blocks * BLOCK_ROWS, chunks * CHUNK_COLUMNS))
    unsigned = codes.view(torch.uint8) + offset if bits <= 8 else codes.int() + offset  # a byte wraps around
    for first, count in _bytes_of_a_code(bits):
        padded[:rows, :columns] = unsigned if bits <= 8 else unsigned >> first & 0xFF
        for j, quad in enumerate(_permute_quads(padded.view(blocks, BLOCK_ROWS, chunks, 8, 4), (3, 0, 2, 1))):
            line, shift = divmod(j * bits + first, 8)
            lines[:, :, line] |= quad << shift
            if shift + count > 8:
                lines[:, :, line + 1] |= quad >> (8 - shift)
    return lines.view(shape), _interleave(scales), None if zeros is None else _interleave(zeros)


def unpack(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, group_size: int, rows: int, columns: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The inverse of :func:`pack`: signed codes (rows, columns), and scales and zeros (rows, groups)."""
    check(codes, scales, zeros, bits, group_size, rows, columns)
    blocks, chunks, _ = codes.shape
    # Shifting and moving words of four bytes is much faster than doing so byte by byte.
    words = (codes.clone() if codes.storage_offset() % 4 else codes).flatten().contiguous().view(torch.int32)
    repeats = math.gcd(bits, 8)  # how often in a chunk a code starts at the beginning of a line
    lines = words.view(blocks, chunks * repeats, bits // repeats, BLOCK_ROWS)

    def field(first: int, count: int) -> Tensor:
        """Those bits of each code, as bytes."""
        quads = []
        for j in range(8 // repeats):
            line, shift = divmod(j * bits + first, 8)
            here = min(count, 8 - shift)  # how many of them are in this line
            quads.append((lines[:, :, line] >> shift if shift else lines[:, :, line]) & _low_bits(here))
            if here < count:
                quads[-1] |= (lines[:, :, line + 1] & _low_bits(count - here)) << here
        values = torch.stack(quads, 2).flatten(1, 2).mT.flatten().view(torch.uint8)
        return values.view(blocks * BLOCK_ROWS, chunks * CHUNK_COLUMNS)

    *low, high = (field(*each) for each in _bytes_of_a_code(bits))
    signed = high.sub_(1 << (bits - 1) % 8).view(torch.int8)
    if low:
        signed = signed.short() * 256 + low[0]
    scales, zeros = _deinterleave(scales, rows), None if zeros is None else _deinterleave(zeros, rows)
    return signed[:rows, :columns], scales, zeros


def _bytes_of_a_code(bits: int) -> list[tuple[int, int]]:
    """For each byte that a code needs, the lowest first: its first bit, and how many it has."""
    return [(first, min(8, bits - first)) for first in range(0, bits, 8)]


def _low_bits(count: int) -> int:
    """The mask that keeps the lowest ``count`` bits of each byte in a word."""
    return -1 if count == 8 else ((1 << count) - 1) * 0x01010101


def _expect(name: str, tensor: Tensor | None, shape: tuple[int, ...], *dtypes: torch.dtype) -> None:
    if tensor is not None and (tensor.dtype not in dtypes or tensor.shape != shape):
        raise ValueError(
            f"{name} must be {' or '.join(map(str, dtypes))} of shape {shape}, "
            f"but are {tensor.dtype} of shape {tuple(tensor.shape)}"
        )


def _permute_quads(quads: Tensor, order: tuple[int, ...]) -> Tensor:
    """Permute all but the last dimension, of 4 bytes. Moving words is much faster than moving bytes."""
    words = quads.flatten().view(torch.int32).view(quads.shape[:-1]).permute(order)
    return words.contiguous().view(words.numel()).view(torch.uint8).view(*words.shape, 4)


def _interleave(per_group: Tensor) -> Tensor:
    rows, groups = per_group.shape
    blocks = -(-rows // BLOCK_ROWS)
    padded = F.pad(per_group.detach(), (0, 0, 0, blocks * BLOCK_ROWS - rows))
    return padded.reshape(blocks, BLOCK_ROWS, groups).mT.clone(memory_format=torch.contiguous_format)


def _deinterleave(packed: Tensor, rows: int) -> Tensor:
    return packed.mT.flatten(0, 1)[:rows].contiguous()
