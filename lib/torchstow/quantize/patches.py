"""A convolution as a matrix product: each place of its output is the flattened weight times a patch."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_PLACES = 256  # that are taken of each example. Neighbours add little.


def _sampled(places: Sequence[int], device: torch.device) -> tuple[Any, ...]:
    """An index of every example, at some of these places. The same sizes always give the same ones."""
    order = torch.randperm(
        torch.Size(places).numel(), generator=torch.Generator().manual_seed(0), device="cpu"
    )
    return slice(None), *torch.unravel_index(order[:_PLACES].to(device), places)


def outputs(y: Tensor, dimensions: int) -> Tensor:
    """[rows, channels]: the output at the places whose :func:`patches` are taken."""
    y = y.reshape(-1, *y.shape[-dimensions - 1 :]).movedim(1, -1)
    return y[_sampled(y.shape[1:-1], y.device)].flatten(0, 1)


def patches(x: Tensor, kernel: Sequence[int], stride: Any = 1, padding: Any = 0, dilation: Any = 1) -> Tensor:
    """[rows, channels * kernel], for the arguments of ``F.conv1d``, ``conv2d`` or ``conv3d``."""
    dimensions = len(kernel)

    def for_each(setting: Any) -> list[int]:
        return torch.tensor(setting, device="cpu").expand(dimensions).tolist()

    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, for_each(dilation), strict=True)]
    if padding == "same":
        margins = [((span - 1) // 2, span // 2) for span in spans]
    else:
        margins = [(margin, margin) for margin in for_each(0 if padding == "valid" else padding)]
    x = F.pad(x.reshape(-1, *x.shape[-dimensions - 1 :]), [side for pair in margins[::-1] for side in pair])
    for axis, (span, step, gap) in enumerate(zip(spans, for_each(stride), for_each(dilation), strict=True)):
        x = x.unfold(2 + axis, span, step)[..., ::gap]
    x = x.movedim(1, 1 + dimensions)  # [examples, *places, channels, *kernel]
    return x[_sampled(x.shape[1 : 1 + dimensions], x.device)].flatten(0, 1).flatten(1)
