"""Decoding what several formats have in common: runs of bits, and floats of 4 and 8 bits."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torchstow.importers.weights import Codes

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def words_for(count: int, bits: int) -> int:
    """How many 32-bit words hold that many codes."""
    return -(-count * bits // 32)


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """Read each row as one little-endian run of bits, and give its first ``count`` codes, as uint8.

    >>> unpack(torch.tensor([[0o7531]], dtype=torch.int32), bits=3, count=4)
    tensor([[1, 3, 5, 7]], dtype=torch.uint8)
    """
    data = words.flatten().contiguous().view(torch.uint8).view(*words.shape[:-1], -1)
    period = bits // math.gcd(bits, 8)  # after this many bytes, a code starts at the beginning of one again
    data = F.pad(data, (0, -data.shape[-1] % period)).unflatten(-1, (-1, period))
    codes = []
    for start in range(0, 8 * period, bits):
        byte, shift = divmod(start, 8)
        codes.append(data[..., byte] >> shift)
        if shift + bits > 8:
            codes[-1] |= data[..., byte + 1] << (8 - shift)
    return torch.stack(codes, -1).flatten(-2)[..., :count] & ((1 << bits) - 1)


def unpack_range(words: Tensor, bits: int, wanted: slice) -> Tensor:
    """Only these codes of each row."""
    first = wanted.start // 32 * 32  # 32 codes fill whole words
    words = words[:, words_for(first, bits) : words_for(wanted.stop, bits)]
    return unpack(words, bits, wanted.stop - first)[:, wanted.start - first :]


def signed(codes: Tensor, bits: int) -> Tensor:
    """Unsigned codes, counted from the middle of their range."""
    return (codes - (1 << (bits - 1))).view(torch.int8)  # wraps around, as intended


def values_of(rows: Codes, group_of: Tensor) -> Tensor:
    """In float32. ``group_of`` has each column's group."""
    steps = rows.codes.float() if rows.zeros is None else rows.codes.float() - rows.zeros[:, group_of]
    return steps * rows.scales.float()[:, group_of]


def float4(words: Tensor, count: int) -> Tensor:
    """E2M1 codes, which NVFP4 and MXFP4 share, as float32. The top bit is the sign."""
    table = torch.tensor([*_E2M1, *(-value for value in _E2M1)], dtype=torch.float32, device=words.device)
    return table[unpack(words, 4, count).int()]


def scale_values(scales: Tensor) -> Tensor:
    """Scales as float32. In the MX formats, a byte stands for a power of two."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def rows_of(tensor: Tensor, rows: slice) -> Tensor:
    """Rows of a matrix, or of a stack whose rows are counted straight through."""
    return tensor.flatten(0, -2)[rows]


def by_group(values: Tensor, scales: Tensor) -> Tensor:
    """Each row's scales, repeated to the width of ``values``."""
    return scales.repeat_interleave(values.shape[-1] // scales.shape[-1], -1)
