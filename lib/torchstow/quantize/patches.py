"""A sample of a convolution's windows, and its outputs there, as the rows of a matrix product."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchstow.quant.windows import windows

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


def patches(x: Tensor, kernel: Sequence[int], *settings: Any, **named: Any) -> Tensor:
    """[rows, channels * kernel], for the arguments of :func:`windows`."""
    x = windows(x, kernel, *settings, **named)
    return x[_sampled(x.shape[1 : 1 + len(kernel)], x.device)].flatten(0, 1).flatten(1)
