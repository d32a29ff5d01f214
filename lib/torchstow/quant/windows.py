"""A convolution as a matrix product: each place of its output is the flattened weight times a window."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor


def windows(x: Tensor, kernel: Sequence[int], stride: Any = 1, padding: Any = 0, dilation: Any = 1) -> Tensor:
    """[examples, *places, channels, *kernel], for the arguments of ``F.conv1d``, ``conv2d`` or ``conv3d``.

    >>> windows(torch.ones(2, 8, 7, 7), kernel=(3, 3), stride=2, padding=1).shape
    torch.Size([2, 4, 4, 8, 3, 3])
    """
    dimensions = len(kernel)

    def for_each(setting: Any) -> list[int]:
        values = list(setting) if isinstance(setting, Sequence) else [setting]
        return values * dimensions if len(values) == 1 else values

    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, for_each(dilation), strict=True)]
    if padding == "same":
        margins = [((span - 1) // 2, span // 2) for span in spans]
    else:
        margins = [(margin, margin) for margin in for_each(0 if padding == "valid" else padding)]
    x = x if x.ndim > dimensions + 1 else x[None]
    if any(sides := [side for pair in margins[::-1] for side in pair]):
        x = F.pad(x, sides)
    for axis, (span, step, gap) in enumerate(zip(spans, for_each(stride), for_each(dilation), strict=True)):
        x = x.unfold(2 + axis, span, step)
        x = x if gap == 1 else x[..., ::gap]
    return x.movedim(1, 1 + dimensions)
