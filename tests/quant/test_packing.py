import hashlib
import itertools

import pytest
import torch

from packed_weights import random_parts
from torchstow.quant import packing

WIDTHS = range(1, 17)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("bits", WIDTHS)
def test_unpack_inverts_pack(bits):
    shapes = [(0, 0), (0, 5), (5, 0), (1, 1), (16, 32), (33, 70)]
    for (rows, columns), group_size, zeros in itertools.product(shapes, [0, 8, 24, 32, 128], [False, True]):
        parts = random_parts(rows, columns, bits, group_size, zeros=zeros)
        packed = packing.pack(*parts, bits, group_size)
        assert (packed[0].shape, packed[1].shape) == packing.packed_shapes(rows, columns, bits, group_size)
        assert all(tensor.is_contiguous() for tensor in packed if tensor is not None)
        unpacked = packing.unpack(*packed, bits, group_size, rows, columns)
        torch.testing.assert_close(unpacked, parts, rtol=0, atol=0)


@pytest.mark.parametrize("bits", WIDTHS)
def test_bytes_are_as_documented(bits):
    q, scales, zeros = random_parts(20, 70, bits, 32, zeros=True)
    codes, packed_scales, packed_zeros = packing.pack(q, scales, zeros, bits, 32)
    for n, k in itertools.product(range(20), range(70)):
        j, i = divmod(k % 32, 4)
        string = int.from_bytes(bytes(codes[n // 16, k // 32, n % 16 * 4 + i :: 64].tolist()), "little")
        assert (string >> j * bits) % 2**bits - 2 ** (bits - 1) == int(q[n, k])
    assert packed_scales[1, 2, 3] == scales[19, 2]
    assert packed_zeros[1, 2, 3] == zeros[19, 2]


def test_layout_is_frozen():
    """Saved files hold these bytes, so this digest may never change."""
    digest = hashlib.sha256()
    for bits in range(1, 9):
        q = (torch.arange(20 * 70) ** 2 // 7 % 2**bits - 2 ** (bits - 1)).to(torch.int8).view(20, 70)
        per_group = torch.arange(20 * 3).view(20, 3)
        for tensor in packing.pack(q, per_group.bfloat16(), per_group.to(torch.int8), bits, 32):
            digest.update(tensor.view(torch.uint8).numpy().tobytes())
    assert digest.hexdigest() == "ec857603b19c0097e6722e0bed4d0e2ca17c33f873aa0437cc672e28a1021a20"


@pytest.mark.parametrize("bits", WIDTHS)
def test_cost_is_half_a_bit_more_than_the_width(bits):
    codes, scales, _ = packing.pack(*random_parts(64, 128, bits, 32), bits, 32)
    assert 8 * (codes.nbytes + scales.nbytes) / (64 * 128) == bits + 0.5


def test_slices_of_rows_pack_separately():
    parts = random_parts(70, 50, 3, 16, zeros=True)
    slices = zip(*(part.split(2 * packing.BLOCK_ROWS) for part in parts), strict=True)
    pieces = zip(*(packing.pack(*rows, 3, 16) for rows in slices), strict=True)
    torch.testing.assert_close([torch.cat(p) for p in pieces], packing.pack(*parts, 3, 16), rtol=0, atol=0)


def test_strided_and_meta_input():
    q, scales, _ = random_parts(40, 64, 5, 32)
    expected = packing.pack(q, scales, None, 5, 32)
    strided = packing.pack(q.T.contiguous().T, scales.T.contiguous().T, None, 5, 32)
    torch.testing.assert_close(strided, expected, rtol=0, atol=0)
    assert packing.pack(q.to("meta"), scales.to("meta"), None, 5, 32)[0].shape == expected[0].shape


@pytest.mark.parametrize("code", [-128, -9, 8, 127])
def test_codes_outside_the_width_are_refused(code):
    with pytest.raises(ValueError, match="4-bit codes must be from -8 to 7"):
        packing.pack(torch.tensor([[code]], dtype=torch.int8), torch.ones(1, 1), None, 4, 32)
