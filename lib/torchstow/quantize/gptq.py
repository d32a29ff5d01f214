"""Error-compensating rounding: choosing codes that keep a layer's outputs rather than its weights.

Columns are rounded one at a time, those with the largest inputs first, and each one's error is taken up
by the columns still to come (GPTQ; Frantar and others, 2022). Before that, the weight is refitted to
undo what it can of the errors that earlier layers have put into its inputs. A rotated weight is not:
those errors are then so small that the refit measured worse.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from torchstow.quant import rotation, rounding
from torchstow.quant.config import IntxConfig
from torchstow.quant.packing import row_slices
from torchstow.quant.rounding import Grid
from torchstow.quant.tensor import IntxTensor, as_matrices

# A language model parks huge values on a few tokens. None counts for more than this many typical ones.
_LOUDEST = 8
# An input that the samples left near zero may not always be. None is taken for less than this of the median.
_QUIETEST = 0.03
# The powers, in an input's scale, of its own size and of its column's; and of the column's alone.
_INPUT_POWER, _COLUMN_POWER, _TABLE_POWER = 0.5, 0.25, 0.5
# Added to the diagonal, as a share of its mean, against overfitting a few thousand tokens.
_DAMPING = 0.05
# For rotated weights, as a share of each input's own entry. Their samples may be on any subject, hence more.
_ROTATED_DAMPING = 0.3
# How much of the correction for earlier layers' errors is applied.
_REFIT = 0.5
_BLOCK = 128


@dataclass(frozen=True)
class Statistics:
    """Sums over a layer's inputs ``x``, and the inputs ``ideal`` that the float model gives it."""

    gram: Tensor  # x.T @ x
    drift: Tensor | None  # (ideal - x).T @ x; not kept for a rotated weight

    @classmethod
    def of(cls, x: Tensor, ideal: Tensor) -> "Statistics":
        gram = x.T @ x
        return cls(gram, torch.zeros_like(gram) if ideal is x else (ideal - x).T @ x)

    @classmethod
    def for_rotation(cls, ideal: Tensor) -> "Statistics":
        """The loudest tokens are turned down, or their few huge values would decide every scale."""
        loudness = ideal.square().sum(1, keepdim=True)
        ceiling = _LOUDEST * loudness[loudness > 0].nanmedian()
        x = ideal * torch.where(loudness > ceiling, ceiling / loudness, 1.0).sqrt()
        return cls(x.T @ x, None)

    @staticmethod
    def nbytes(columns: int) -> int:
        return 2 * 4 * columns * columns

    def __add__(self, other: "Statistics") -> "Statistics":
        drift = None if self.drift is None or other.drift is None else self.drift + other.drift
        return Statistics(self.gram + other.gram, drift)


def input_scales(matrix: Tensor, energy: Tensor | None) -> Tensor:
    """Scales that shrink the large inputs, whose columns of the weight then grow and are rounded more finely.

    Args:
        matrix: The weight, [outputs, inputs].
        energy: The sum of each input's squares. Without it, only the weight's columns are evened out.
    """
    columns = matrix.new_zeros(matrix.shape[1], dtype=torch.float32)
    for rows in row_slices(*matrix.shape):  # each row has scales of its own, so only its shape matters
        columns += torch.nn.functional.normalize(matrix[rows].float(), dim=1).square().sum(0)
    if energy is None:
        return _relative(columns) ** _TABLE_POWER
    return _relative(columns) ** _COLUMN_POWER / _relative(energy) ** _INPUT_POWER


def _relative(squares: Tensor) -> Tensor:
    """Each one's root, beside that of the median one."""
    if not squares.any():
        return torch.ones_like(squares)
    return (squares / squares[squares > 0].median()).sqrt().clamp(_QUIETEST, 1e4)


def quantize(
    weight: Tensor,
    config: IntxConfig,
    transposed: bool,
    flattened: bool,
    statistics: Mapping[int, Statistics],
    *,
    looked_up: bool = False,
) -> IntxTensor:
    """Quantize a float32 weight so as to keep its outputs on the inputs that were seen.

    Args:
        statistics: By the index of the matrix in a stack, or else 0. A matrix without any is just rounded.
        looked_up: Whether it is also an embedding. A lookup needs all its columns alike.
    """
    result = IntxTensor.blank(weight, config, transposed, flattened)
    if not weight.numel():
        return result
    pairs = zip(result.matrices(), as_matrices(weight, transposed, flattened), strict=True)
    for index, (packed, matrix) in enumerate(pairs):
        seen = statistics.get(index)
        if packed.input_scales is not None:
            energy = None if seen is None or looked_up else seen.gram.diagonal()
            packed.input_scales.copy_(input_scales(matrix, energy))
        if seen is None:
            for rows in row_slices(*matrix.shape):
                packed.round_rows(rows, matrix[rows], "weight")
        else:
            _compensate(packed, matrix, seen)
    return result


def _damped(gram: Tensor) -> tuple[Tensor, Tensor]:
    """How large each input is, and the Gram matrix, made safe to invert."""
    energy, gram = gram.diagonal(), gram.double()
    # A few inputs of a language model are thousands of times larger than the rest, hence the median.
    typical = energy.clamp(max=100 * float(energy.median()) or None).mean() if energy.any() else 1.0
    gram.diagonal().mul_(1.001).add_(_DAMPING * typical)
    return energy, gram


def _damped_and_rotated(gram: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """The same, for the inputs that a rotated weight's codes will meet."""
    gram = gram * scales * scales[:, None]
    energy = gram.diagonal()
    energy.add_(_ROTATED_DAMPING * energy + (1e-3 * energy.mean() if energy.any() else 1.0))
    gram = rotation.hadamard(rotation.hadamard(gram.T).T)
    return gram.diagonal(), gram


def _compensate(result: IntxTensor, matrix: Tensor, statistics: Statistics) -> None:
    config, columns, scales = result.config, matrix.shape[1], result.input_scales
    # The CPU inverts the Gram matrix: that takes float64, which some devices lack and most are slow at.
    gram = statistics.gram.cpu()
    energy, gram = _damped(gram) if scales is None else _damped_and_rotated(gram, scales.cpu())
    order = energy.argsort(descending=True, stable=True)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram[order][:, order]))
    spread = torch.linalg.cholesky(inverse, upper=True).float()  # row i: where column i's error goes
    order, spread = order.to(matrix.device), spread.to(matrix.device)
    drift = statistics.drift
    refit = None if drift is None else _REFIT * drift[:, order] @ inverse.float().to(matrix.device)
    restore = order.argsort()
    weights = spread.diagonal().pow(-2)[None, restore]
    importance = rounding.grouped(weights if scales is None else torch.ones_like(weights), config)
    group_of = order // rounding.group_width(columns, config)
    for rows in row_slices(len(matrix), columns, values=1 << 22):
        values = matrix[rows] if scales is None else rotation.rotate_weight(matrix[rows], scales)
        target = values[:, order] if refit is None else values[:, order] + values @ refit
        groups = rounding.grouped(target[:, restore], config)
        grid = Grid(*(part.squeeze(-1) for part in rounding.choose_grid(groups, config, importance)))
        codes = _round_in_turn(target.T.contiguous(), grid, group_of.tolist(), spread, config.bits)
        result.fill_rows(rows, codes[restore].T.to(torch.int8), grid)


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
