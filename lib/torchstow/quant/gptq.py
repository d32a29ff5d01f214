"""Error-compensating rounding: choosing codes that keep a layer's outputs rather than its weights.

Columns are rounded one at a time, those with the largest inputs first, and each one's error is taken up
by the columns still to come (GPTQ; Frantar and others, 2022). Before that, the weight is refitted to
undo what it can of the errors that earlier layers have put into its inputs.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchstow.quant import rounding
from torchstow.quant.config import IntxConfig
from torchstow.quant.rounding import Grid
from torchstow.quant.tensor import IntxTensor, row_slices

# Added to the diagonal, as a share of its mean, against overfitting a few thousand tokens.
_DAMPING = 0.05
# How much of the correction for earlier layers' errors is applied.
_REFIT = 0.5
_BLOCK = 128


@dataclass(frozen=True)
class Statistics:
    """Sums over a layer's inputs ``x``, and the inputs ``ideal`` that the float model gives it."""

    gram: Tensor  # x.T @ x
    drift: Tensor  # (ideal - x).T @ x

    @classmethod
    def of(cls, x: Tensor, ideal: Tensor) -> "Statistics":
        gram = x.T @ x
        return cls(gram, torch.zeros_like(gram) if ideal is x else (ideal - x).T @ x)

    @staticmethod
    def nbytes(columns: int) -> int:
        return 2 * 4 * columns * columns

    def __add__(self, other: "Statistics") -> "Statistics":
        return Statistics(self.gram + other.gram, self.drift + other.drift)


def quantize(weight: Tensor, config: IntxConfig, transposed: bool, statistics: Statistics) -> IntxTensor:
    """Quantize a float32 weight so as to keep its outputs on the inputs that were seen."""
    result = IntxTensor.blank(weight, config, transposed)
    if not weight.numel():
        return result
    matrix = weight.T if transposed else weight
    columns = matrix.shape[1]
    energy = statistics.gram.diagonal()
    # A few inputs of a language model are thousands of times larger than the rest, hence the median.
    typical = energy.clamp(max=100 * float(energy.median()) or None).mean() if energy.any() else 1.0
    order = energy.argsort(descending=True, stable=True)
    gram = statistics.gram[order][:, order].double()
    gram.diagonal().mul_(1.001).add_(_DAMPING * typical)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))
    spread = torch.linalg.cholesky(inverse, upper=True).float()  # row i: where column i's error goes
    refit = _REFIT * statistics.drift[:, order] @ inverse.float()
    restore = order.argsort()
    importance = rounding.grouped(spread.diagonal().pow(-2)[None, restore], config)
    group_of = order // rounding.group_width(columns, config)
    for rows in row_slices(len(matrix), columns, values=1 << 22):
        target = matrix[rows][:, order] + matrix[rows] @ refit
        groups = rounding.grouped(target[:, restore], config)
        grid = Grid(*(part.squeeze(-1) for part in rounding.choose_grid(groups, config, importance)))
        codes = _round_in_turn(target.T.contiguous(), grid, group_of.tolist(), spread, config.bits)
        result.fill_rows(rows, codes[restore].T.to(torch.int8), grid)
    return result


def _round_in_turn(columns: Tensor, grid: Grid, group_of: list[int], spread: Tensor, bits: int) -> Tensor:
    """Codes for [columns, rows], which is used up. Errors leave a block of columns in one product."""
    grids = [Grid(*pair) for pair in zip(grid.scales.T.contiguous(), grid.zeros.T.contiguous(), strict=True)]
    spread = spread / spread.diagonal()[:, None]
    codes = torch.empty_like(columns)
    for start in range(0, len(columns), _BLOCK):
        stop = min(start + _BLOCK, len(columns))
        for i in range(start, stop):
            own = grids[group_of[i]]
            codes[i] = code = rounding.nearest_codes(columns[i], own, bits)
            error = columns[i].addcmul_(code.sub_(own.zeros), own.scales, value=-1)
            columns[i + 1 : stop].addr_(spread[i, i + 1 : stop], error, alpha=-1)
        columns[stop:].addmm_(spread[start:stop, stop:].T, columns[start:stop], alpha=-1)
    return codes
