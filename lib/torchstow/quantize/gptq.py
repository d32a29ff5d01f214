"""Error-compensating rounding: choosing codes that keep the model's outputs rather than its weights.

Columns are rounded one at a time, those with the largest inputs first, and each one's error is taken up by
the columns still to come (GPTQ; Frantar and others, 2022). Rows are rounded in a few turns, and each turn's
error is taken up by the rows still to come, as far as the rest of the model can't tell them apart (YAQA;
Tseng and others, 2025). The result is kept only if it beats plain rounding on inputs that were held back.
"""

from collections.abc import Iterator, Mapping
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from torchstow.quant import rotation, rounding
from torchstow.quant.config import IntxConfig
from torchstow.quant.packing import row_slices
from torchstow.quant.rounding import Grid
from torchstow.quant.tensor import IntxTensor
from torchstow.quantize.statistics import InputStatistics, Statistics, typical

# No column is taken for less than this of the median one. Nor is an input: it may not always be so quiet.
_SMALLEST_COLUMN, _QUIETEST_INPUT = 0.03, 0.3
_INPUT_POWER, _COLUMN_POWER = 0.25, 0.5  # in an input's scale, those of its own size and of its column's
_TURNS, _TURN_ROWS = 8, 24  # at most so many turns, of at least so many rows
_BLOCK = 64


def input_scales(matrix: Tensor, energy: Tensor | None) -> Tensor:
    """Scales that shrink the large inputs, whose columns of the weight then grow and are rounded more finely.

    Args:
        matrix: The weight, [outputs, inputs].
        energy: The sum of each input's squares. Without it, only the weight's columns are evened out.
    """
    columns = matrix.new_zeros(matrix.shape[1], dtype=torch.float32)
    for rows in row_slices(*matrix.shape):  # each row has scales of its own, so only its shape matters
        columns += F.normalize(matrix[rows].float(), dim=1).square().sum(0)
    scales = _relative(columns, _SMALLEST_COLUMN) ** _COLUMN_POWER
    return scales if energy is None else scales / _relative(energy, _QUIETEST_INPUT) ** _INPUT_POWER


def _relative(squares: Tensor, least: float) -> Tensor:
    """Each one's root, beside that of the median one."""
    if not squares.any():
        return torch.ones_like(squares)
    return (squares / typical(squares)).sqrt().clamp(least, 1e4)


def quantize(
    weight: Tensor,
    config: IntxConfig,
    transposed: bool,
    flattened: bool,
    statistics: Mapping[int, Statistics],
    *,
    looked_up: bool = False,
) -> IntxTensor:
    """Quantize a float32 weight so as to keep the model's outputs on inputs like those that were seen.

    Args:
        statistics: By the index of the matrix in a stack, or else 0. A matrix without any is just rounded.
        looked_up: Whether it is also an embedding. A lookup needs all its columns alike.
    """
    result = IntxTensor.blank(weight, config, transposed, flattened)
    if not weight.numel():
        return result
    for index, (packed, matrix) in enumerate(result.beside(weight)):
        if packed.input_scales is not None:
            packed.input_scales.copy_(input_scales(matrix, None))
        for rows in row_slices(*matrix.shape):
            packed.round_rows(rows, matrix[rows], "weight")
        if (seen := statistics.get(index)) is None or not seen.inputs.is_known:
            continue
        fitted = IntxTensor.blank(matrix, config)
        if fitted.input_scales is not None:
            fitted.input_scales.copy_(input_scales(matrix, None if looked_up else seen.inputs.energy))
        _compensate(fitted, matrix, seen)
        if _damage(fitted, matrix, seen) <= _damage(packed, matrix, seen):
            for name, part in fitted.parts().items():
                getattr(packed, name).copy_(part)
    return result


def _damage(packed: IntxTensor, matrix: Tensor, statistics: Statistics) -> float:
    """What the rounding does to the model's outputs, on the inputs that were held back."""
    x = torch.cat(statistics.inputs.held_back)
    changes = (x @ (packed.dequantize_rows(rows) - matrix[rows]).T for rows in row_slices(*matrix.shape))
    if statistics.outputs is None:
        return sum(float(change.square().sum()) for change in changes)
    change = statistics.outputs.in_bands(torch.cat(list(changes), 1))
    return float((change @ statistics.outputs.damped() * change).sum())


def _compensate(result: IntxTensor, matrix: Tensor, statistics: Statistics) -> None:
    scales = result.input_scales
    round_rows = _RowRounder(result.config, statistics.inputs, scales)

    def as_rounded(rows: Tensor) -> Tensor:
        return rows if scales is None else rotation.rotate_weight(rows, scales)

    if statistics.outputs is None or len(matrix) < 2 * _TURN_ROWS:
        for rows in row_slices(len(matrix), matrix.shape[1], values=1 << 22):
            result.fill_rows(rows, *round_rows(as_rounded(matrix[rows]))[:2])
        return
    bands = statistics.outputs.in_bands(as_rounded(matrix).T).mT  # [bands, rows, columns]
    gram = statistics.outputs.damped()
    # The rows that matter most go first, so that the most rows are left to take up their errors.
    order = (gram.diagonal(0, 1, 2) * bands.square().sum(2)).argsort(descending=True, stable=True)
    each = torch.arange(len(bands), device=bands.device)[:, None]
    bands, gram = bands[each, order], gram[each[..., None], order[..., None], order[:, None]]
    turns = _in_turns(bands, _spread(gram), round_rows, min(_TURNS, len(matrix) // _TURN_ROWS))
    codes, *grid = (
        torch.cat(parts, 1)[each, order.argsort()].flatten(0, 1)[: len(matrix)]
        for parts in zip(*turns, strict=True)
    )
    result.fill_rows(slice(0, len(matrix)), codes, Grid(*grid))


def _in_turns(bands: Tensor, spread: Tensor, round_rows: "_RowRounder", turns: int) -> Iterator[list[Tensor]]:
    """The codes, scales and zeros of a few rows of each band at a time. ``bands`` is used up."""
    height = bands.shape[1]
    step = -(-height // turns)
    for start in range(0, height, step):
        now, later = slice(start, start + step), slice(start + step, None)
        wanted = bands[:, now].flatten(0, 1)
        codes, grid, values = round_rows(wanted)
        shares = torch.linalg.solve_triangular(spread[:, now, now], spread[:, now, later], upper=True)
        bands[:, later] -= shares.mT @ (wanted - values).unflatten(0, (len(bands), -1))
        yield [part.unflatten(0, (len(bands), -1)) for part in (codes, *grid)]


def _spread(gram: Tensor) -> Tensor:
    """The upper Cholesky factor of a Gram matrix's inverse. Row i says where the error of item i goes."""
    # On the CPU: it takes float64, which some devices lack and most are slow at.
    factor = torch.linalg.cholesky(gram.cpu().double().flip(-2, -1)).flip(-2, -1)
    identity = torch.eye(gram.shape[-1], dtype=factor.dtype, device="cpu")
    return torch.linalg.solve_triangular(factor, identity, upper=True).float().contiguous().to(gram.device)


class _RowRounder:
    """Rounds any rows of one weight: a group at a time, and in each group a column at a time."""

    def __init__(self, config: IntxConfig, inputs: InputStatistics, input_scales: Tensor | None) -> None:
        gram, device = inputs.damped().cpu(), inputs.gram.device
        if input_scales is not None:  # the codes will meet scaled and rotated inputs
            gram = gram.double() * input_scales.cpu() * input_scales.cpu()[:, None]
            gram = rotation.hadamard(rotation.hadamard(gram).T)
        energy, width = gram.diagonal(), rounding.group_width(len(gram), config)
        groups = rounding.grouped(energy[None], config)[0].amax(1).argsort(descending=True, stable=True)
        members = energy.split(width)
        order = torch.cat([g * width + members[g].argsort(descending=True, stable=True) for g in groups])
        spread = _spread(gram[order][:, order]).to(device)
        self._config, self._order, self._restore = config, order.to(device), order.argsort().to(device)
        self._widths, self._restore_groups = [len(members[g]) for g in groups], groups.argsort().to(device)
        self._spread = spread / spread.diagonal()[:, None]
        self._importance = (spread.diagonal().min() / spread.diagonal()).square()  # that none can take up

    def __call__(self, rows: Tensor) -> tuple[Tensor, Grid, Tensor]:
        """The int8 codes, their grid, and the values that they stand for."""
        columns = rows.T[self._order].contiguous()
        codes, values, grids = torch.empty_like(columns), torch.empty_like(columns), []
        for start, stop in pairwise([0, *accumulate(self._widths)]):
            # Only now, as the earlier groups' errors have moved these values.
            grid = rounding.fit_grid(columns[start:stop].T, self._importance[start:stop], self._config)
            grids.append(grid)
            scales, zeros = (part[:, 0] for part in grid)
            for first in range(start, stop, _BLOCK):
                self._round_block(columns, codes, slice(first, min(first + _BLOCK, stop)), scales, zeros)
            values[start:stop] = (codes[start:stop] - zeros) * scales
        grid = Grid(*(torch.cat(parts, 1)[:, self._restore_groups] for parts in zip(*grids, strict=True)))
        return codes[self._restore].T.to(torch.int8), grid, values[self._restore].T

    def _round_block(self, columns: Tensor, codes: Tensor, now: slice, scales: Tensor, zeros: Tensor) -> None:
        """Fill some of [columns, rows] of codes. Their errors reach the later columns in one product."""
        low, high = rounding.code_range(self._config.bits)
        divisors = scales.masked_fill(scales == 0, 1.0)
        block = columns[now].addcmul_(zeros, scales)  # so that a value is just its code times its scale
        for column, code, shares in zip(block, codes[now], self._spread[now, now].triu(1), strict=True):
            torch.div(column, divisors, out=code).round_().clamp_(low, high)
            error = column.addcmul_(code, scales, value=-1).clone()
            block.addr_(shares, error, alpha=-1)
        columns[now.stop :].addmm_(self._spread[now, now.stop :].T, block, alpha=-1)
