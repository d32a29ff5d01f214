"""Balancing and rotating a layer's inputs, so that both they and the weight are easier to round.

A few inputs of a trained layer are far larger than the rest. Each input is multiplied by a scale of its own,
which evens them out, and then blocks of them are mixed by a Hadamard matrix ``H``, which spreads what is left
of an outlier over its whole block. The weight gets the inverse of both, so the product is unchanged::

    x @ W.T  ==  ((x * input_scales) @ H) @ ((W / input_scales) @ H).T

``H`` is block diagonal, symmetric and its own inverse. Its blocks have :data:`BLOCK` columns. A width that
this doesn't divide ends in smaller blocks, one for each binary digit of the remainder.
"""

import math

import torch
from torch import Tensor

#: Part of the file format, and also known to kernels/rotation.h.
BLOCK = 64


def runs(columns: int) -> list[tuple[int, int]]:
    """The length of each run of equal blocks, and the size of its blocks.

    >>> runs(200)
    [(192, 64), (8, 8)]
    """
    whole = [(columns - columns % BLOCK, BLOCK)] if columns >= BLOCK else []
    sizes = (BLOCK >> shift for shift in range(1, BLOCK.bit_length()))
    return whole + [(size, size) for size in sizes if columns & size]


def hadamard(x: Tensor) -> Tensor:
    """``x @ H``, by sums and differences in the kernels' order, so that the two agree to the last bit.

    >>> hadamard(torch.tensor([8.0, 0.0, 0.0, 0.0]))
    tensor([4., 4., 4., 4.])
    """
    if not x.shape[-1]:
        return x
    # With the inputs first, every sum runs over long stretches of memory.
    columns, mixed, start = x.movedim(-1, 0).contiguous(), [], 0
    for length, size in runs(len(columns)):
        run, start = columns[start : start + length], start + length
        for step in range(size.bit_length() - 1):
            first, second = run.unflatten(0, (length >> step + 1, 2, 1 << step)).unbind(1)
            run = torch.stack([first + second, first - second], 1).flatten(0, 2)
        mixed.append(run * (1 / math.sqrt(size)))
    return torch.cat(mixed).movedim(0, -1).contiguous()


def rotate_inputs(x: Tensor, input_scales: Tensor) -> Tensor:
    """What the codes are multiplied by, in float32."""
    return hadamard(x.float() * input_scales)


def rotate_weight(rows: Tensor, input_scales: Tensor) -> Tensor:
    """The values that are rounded to codes."""
    return hadamard(rows / input_scales)


def restore_weight(rows: Tensor, input_scales: Tensor) -> Tensor:
    """Undo :func:`rotate_weight`."""
    return hadamard(rows) * input_scales
