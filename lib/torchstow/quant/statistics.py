"""What calibration keeps of a layer's inputs, and the input scales that follow from it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchstow.quant.packing import row_slices

# A language model parks huge values on a few tokens. None counts for more than this many typical ones.
_LOUDEST = 8
# An input that the samples left near zero may not always be. None is taken for less than this of the median.
_QUIETEST = 0.03
# The powers, in an input's scale, of its own size and of its column's; and of the column's alone.
_INPUT_POWER, _COLUMN_POWER, _TABLE_POWER = 0.5, 0.25, 0.5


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
