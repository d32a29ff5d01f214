"""Random packed weights, for the tests of the kernels."""

import torch

from torchstow.quant import packing


def random_parts(rows, columns, bits, group_size, *, zeros=False, scale_dtype=torch.bfloat16):
    """Unpacked codes, scales of both signs, and zeros over the whole range of int8."""
    groups = (rows, packing.group_count(columns, group_size))
    codes = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (rows, columns), dtype=torch.int8)
    zero_points = torch.randint(-128, 128, groups, dtype=torch.int8) if zeros else None
    return codes, torch.randn(groups).to(scale_dtype), zero_points


def random_weight(rows, columns, bits=4, group_size=32, **options):
    """The packed tensors and the sizes, as the ops take them: ``op(x, *tensors, bias, *sizes)``."""
    parts = random_parts(rows, columns, bits, group_size, **options)
    return packing.pack(*parts, bits, group_size), (bits, group_size, rows, columns)
