"""Choosing scales, zero points and codes. Always in float32, so the result depends on values alone."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchstow.quant import ops
from torchstow.quant.backends import native
from torchstow.quant.config import IntxConfig
from torchstow.quant.packing import code_dtype, row_slices

_TINY = torch.finfo(torch.float32).tiny
_SPARES = 13  # the candidates of `fit_grid`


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


def choose_grid(groups: Tensor, config: IntxConfig) -> Grid:
    """For each of [rows, groups, width], the candidate grid with the least weighted squared error.

    Large weights count most. Plain least squares clips them to serve the many small ones, which gives a
    smaller error in the weights and a larger one in the model's outputs.
    """
    if config.is_wide:  # clipping would cost far more than rounding, so a scale must not be stored too small
        scales = groups.abs().amax(-1, keepdim=True) / code_range(config.bits)[1]
        scales *= 1 + torch.finfo(config.scale_dtype).eps
        return _storable(Grid(scales, torch.zeros_like(scales)), config)
    if groups.is_cpu and native.available_paths():
        found = ops.search_grids(groups, config.bits, config.zero_point, config.positive_scales)
        return _storable(Grid(*found.split(1, -1)), config)
    return _storable(search(groups, config), config)


def _storable(grid: Grid, config: IntxConfig) -> Grid:
    limit = torch.finfo(config.scale_dtype).max
    return Grid(grid.scales.clamp(-limit, limit).to(config.scale_dtype).float(), grid.zeros)


def search(groups: Tensor, config: IntxConfig) -> Grid:
    """Try each candidate, in plain PyTorch. kernels/grid_search.cpp does the same."""
    peak = groups.abs().amax(-1, keepdim=True).clamp_(min=_TINY)
    unit = groups / peak  # so that no square overflows or vanishes
    # With one or two bits, clipping is the lesser evil. Zeros, which pad a group, never count.
    importance = unit.square() if config.bits > 2 else unit.ne(0).float()
    best = Grid(torch.zeros_like(peak), torch.full_like(peak, implied_zero(config.bits)))
    most = torch.zeros_like(peak)
    for grid in _candidates(unit, config):
        scales, gain = _refitted(unit, importance, grid, config.bits)
        better = gain > most * (1 + 1e-6)
        best = Grid(torch.where(better, scales, best.scales), torch.where(better, grid.zeros, best.zeros))
        most = torch.where(better, gain, most)
    return Grid(best.scales * peak, best.zeros)


def fit_grid(group: Tensor, importance: Tensor, config: IntxConfig) -> Grid:
    """The same for one group, [rows, width], whose columns' importance is known. It tries more candidates."""
    if len(slices := list(row_slices(*group.shape))) > 1:  # as each candidate takes a copy
        grids = [fit_grid(group[rows], importance, config) for rows in slices]
        return Grid(*map(torch.cat, zip(*grids, strict=True)))
    peak = group.abs().amax(-1, keepdim=True).clamp_(min=_TINY)
    unit = (group / peak).contiguous()
    # Fine grids gain from scales up to a tenth too large, as some happen to put more values near a code.
    least = min(-0.8, -0.09 * code_range(config.bits)[1])
    spares = torch.linspace(least, 1.6, _SPARES, dtype=unit.dtype, device=unit.device)[:, None, None]
    each = [torch.broadcast_tensors(*grid) for grid in _candidates(unit[None], config, spares)]
    tried = Grid(*map(torch.cat, zip(*each, strict=True)))  # [candidates, rows, 1]
    scales, gain = _refitted(unit, importance, tried, config.bits)
    best = gain.argmax(0, keepdim=True)
    return _storable(Grid(scales.gather(0, best)[0] * peak, tried.zeros.gather(0, best)[0]), config)


def _refitted(unit: Tensor, importance: Tensor, grid: Grid, bits: int) -> tuple[Tensor, Tensor]:
    """Given a grid's codes, the scale of least weighted squares, and the error that it removes."""
    steps = nearest_codes(unit, grid, bits).sub_(grid.zeros)
    overlap = (steps * (importance * unit)).sum(-1, keepdim=True)
    scales = overlap / steps.square_().mul_(importance).sum(-1, keepdim=True).clamp_(min=_TINY)
    return scales, (scales * overlap).clamp_(min=0)


def _candidates(unit: Tensor, config: IntxConfig, spares: Tensor | None = None) -> Iterator[Grid]:
    """Grids that put a group's extremes at, or a little off, the ends of the codes' range.

    ``spares`` are other distances from those ends to try, in codes, and all at once along a first dimension.
    """
    low, high = code_range(config.bits)
    least = unit.amin(-1, keepdim=True).clamp_(max=0)
    most = unit.amax(-1, keepdim=True).clamp_(min=0)
    zeros = torch.full_like(most, implied_zero(config.bits))
    tried = (0.0, -0.5, 0.4, 0.8) if spares is None else (spares,)
    if config.zero_point:
        for spare in tried:
            scales = (most - least).clamp_(min=_TINY) / (high - low + spare)
            middle = (low + high - (most + least) / scales) / 2
            yield Grid(scales, middle.round_().clamp_(low, high))
    elif config.bits == 1:
        yield Grid(torch.ones_like(most), zeros)
    elif config.positive_scales:
        for spare in tried:
            yield Grid(torch.maximum(most / (high + spare), least / (low - spare)), zeros)
    else:
        extreme = torch.where(most > -least, most, least)
        for code in (low, low + 0.5, low + 1, low - 0.4, high) if spares is None else (low - spares, high):
            yield Grid(extreme / code, zeros)


def round_rows(matrix: Tensor, config: IntxConfig) -> tuple[Tensor, Grid]:
    """Round float32 [rows, columns] to signed codes of that shape and a [rows, groups] grid."""
    groups = grouped(matrix, config)
    grid = choose_grid(groups, config)
    codes = nearest_codes(groups, grid, config.bits).flatten(1)[:, : matrix.shape[1]]
    return codes.to(code_dtype(config.bits)), Grid(grid.scales.squeeze(-1), grid.zeros.squeeze(-1))
