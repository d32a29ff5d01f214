"""Choosing scales, zero points and codes. Always in float32, so the result depends on values alone."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchstow.quant.config import IntxConfig

_TINY = torch.finfo(torch.float32).tiny


class Grid(NamedTuple):
    """The values that each group can take: ``scales * (code - zeros)``. Both are float32."""

    scales: Tensor
    zeros: Tensor


def code_range(bits: int) -> tuple[int, int]:
    """The least and the greatest code."""
    return -(1 << (bits - 1)), (1 << (bits - 1)) - 1


def implied_zero(bits: int) -> float:
    """The zero point of a weight that stores none."""
    return -0.5 if bits == 1 else 0.0


def group_width(columns: int, config: IntxConfig) -> int:
    """How many columns the first group holds; never 0."""
    return max(1, min(config.group_size or columns, columns))


def grouped(matrix: Tensor, config: IntxConfig) -> Tensor:
    """[rows, columns] as [rows, groups, width], the last group filled up with zeros."""
    rows, columns = matrix.shape
    width = group_width(columns, config)
    groups = -(-columns // width) if config.group_size else 1
    if groups * width != columns:
        matrix = F.pad(matrix, (0, groups * width - columns))
    return matrix.reshape(rows, groups, width)


def nearest_codes(values: Tensor, grid: Grid, bits: int) -> Tensor:
    """The nearest code to each value, as float32. The grid broadcasts against the values."""
    scales = grid.scales.masked_fill(grid.scales == 0, 1.0)
    return (values / scales).add_(grid.zeros).round_().clamp_(*code_range(bits))


def choose_grid(groups: Tensor, config: IntxConfig, importance: Tensor | None = None) -> Grid:
    """For each of [rows, groups, width], the candidate grid with the least weighted squared error."""
    peak = groups.abs().amax(-1, keepdim=True).clamp_(min=_TINY)
    if importance is None:
        importance = (groups / peak).square_().add_(0.1)
    best, least = None, None
    for grid in _candidates(groups, config):
        error = nearest_codes(groups, grid, config.bits).sub_(grid.zeros).mul_(grid.scales).sub_(groups)
        cost = error.div_(peak).square_().mul_(importance).sum(-1, keepdim=True)
        if best is None or least is None:
            best, least = grid, cost
        else:
            better = cost < least
            best = Grid(*(torch.where(better, new, old) for new, old in zip(grid, best, strict=True)))
            least = torch.where(better, cost, least)
    assert best is not None
    return best


def _candidates(groups: Tensor, config: IntxConfig) -> Iterator[Grid]:
    low, high = code_range(config.bits)
    least = groups.amin(-1, keepdim=True).clamp_(max=0)
    most = groups.amax(-1, keepdim=True).clamp_(min=0)
    zeros = torch.full_like(most, implied_zero(config.bits))

    def stored(scales: Tensor) -> Tensor:
        return scales.to(config.scale_dtype).float()

    if config.zero_point:
        for shrink in (1.0, 0.95, 0.9):
            scales = stored((most / (high - low) - least / (high - low)) * shrink)
            yield Grid(scales, (low - least * shrink / scales.clamp(min=_TINY)).round_().clamp_(low, high))
    elif config.bits == 1:
        yield Grid(stored(2 * groups.abs().mean(-1, keepdim=True)), zeros)
    else:
        for shrink in (1.0, 0.95, 0.9):
            yield Grid(stored(torch.where(most > -least, most, least) / low * shrink), zeros)


def round_rows(matrix: Tensor, config: IntxConfig) -> tuple[Tensor, Grid]:
    """Round float32 [rows, columns] to int8 codes of that shape and a [rows, groups] grid."""
    groups = grouped(matrix, config)
    grid = choose_grid(groups, config)
    codes = nearest_codes(groups, grid, config.bits).flatten(1)[:, : matrix.shape[1]]
    return codes.to(torch.int8), Grid(grid.scales.squeeze(-1), grid.zeros.squeeze(-1))
