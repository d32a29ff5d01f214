"""What rounding needs to know about one matrix: what it is given, and which of its outputs' errors matter.

Both are sums over a few thousand rows, and so are partly noise. Each is damped towards knowing nothing, and
the more so, the fewer rows it has seen.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# A language model parks huge values on a few tokens. In an input's energy, a row counts for at most so many
# typical ones. In the Gram matrix it counts fully, up to what float32 can add the others to.
_LOUDEST, _LOUDEST_IN_GRAM = 8, 1e4
_HELD_BACK_SHARE, _HELD_BACK_MOST = 1 / 8, 256
_LEAST_ROWS = 16


def typical(values: Tensor) -> Tensor:
    """The median of those above zero, along the last dimension, which is kept. 1 if there are none."""
    ordered = values.sort(descending=True).values
    middle = ordered.gather(-1, (ordered > 0).sum(-1, keepdim=True) // 2)
    return middle.masked_fill(middle <= 0, 1.0)


class InputStatistics:
    """Sums over the rows ``x`` that a matrix is multiplied by. The last few are held back, to check with."""

    def __init__(self, columns: int, total_rows: int, device: torch.device) -> None:
        self.gram = torch.zeros(columns, columns, dtype=torch.float32, device=device)  # x.T @ x
        self.energy = self.gram.new_zeros(columns)  # its diagonal, with the loudest rows turned down
        self.held_back = [self.gram.new_zeros(0, columns)]
        held_back = min(max(1, int(total_rows * _HELD_BACK_SHARE)), _HELD_BACK_MOST)
        self._wanted, self._count = total_rows - held_back, 0

    @staticmethod
    def nbytes(columns: int) -> int:
        return 4 * columns * (columns + _HELD_BACK_MOST)

    @property
    def is_known(self) -> bool:
        """Whether there were enough rows to fit to, and to check the fit with."""
        return self._count >= _LEAST_ROWS and bool(self.energy.any())

    def add(self, x: Tensor, weights: Tensor) -> None:
        """Rows of float32, each with how much it matters."""
        squares = x.square()
        loudness = squares.sum(1)
        usual = typical(loudness * weights)
        x = x * weights.minimum(_LOUDEST_IN_GRAM * usual / loudness).sqrt()[:, None]
        count = min(len(x), self._wanted - self._count)
        self.gram.addmm_(x[:count].T, x[:count])
        self.energy += weights.minimum(_LOUDEST * usual / loudness)[:count] @ squares[:count]
        self.held_back.append(x[count:].clone())
        self._count += count

    def damped(self) -> Tensor:
        """The Gram matrix, safe to invert. An input that was always zero still counts for something."""
        doubt = 0.1 + 0.6 * len(self.gram) / self._count
        rounding_error = 1e-4 * self.gram.diagonal()
        return self.gram + torch.diag(doubt * (self.energy + typical(self.energy)) + rounding_error)


class OutputStatistics:
    """Sums over the gradients ``g`` at a matrix's outputs. To save memory, ``g.T @ g`` is kept in bands."""

    def __init__(self, rows: int, band: int, device: torch.device) -> None:
        self.gram = torch.zeros(self.shape(rows, band), dtype=torch.float32, device=device)
        self._count = 0

    @staticmethod
    def shape(rows: int, band: int) -> tuple[int, int, int]:
        """A matrix that is not much taller than a band is kept whole."""
        band = rows if 2 * rows <= 3 * band else band
        return -(-rows // band), band, band

    @property
    def is_known(self) -> bool:
        """Whether there were enough gradients to tell outputs apart."""
        return self._count >= 2 * self.gram.shape[1] and bool(self.gram.isfinite().all())

    def in_bands(self, values: Tensor) -> Tensor:
        """[any, outputs] as [bands, any, outputs of a band], filled up with zeros."""
        bands, band, _ = self.gram.shape
        return F.pad(values, (0, bands * band - values.shape[1])).unflatten(1, (bands, band)).transpose(0, 1)

    def add(self, g: Tensor, loudness: Tensor) -> None:
        """Rows of float32, with their sums of squares. A few rows are far larger, and are turned down."""
        g = self.in_bands(g * loudness.masked_fill(loudness == 0, 1.0).pow(-0.25)[:, None])
        self.gram.baddbmm_(g.mT, g)
        self._count += int(loudness.count_nonzero())

    def damped(self) -> Tensor:
        energy = self.gram.diagonal(0, 1, 2)
        doubt = 0.2 + self.gram.shape[1] / self._count
        return self.gram + torch.diag_embed(doubt * (energy + 0.25 * typical(energy.flatten())))


class Statistics(NamedTuple):
    inputs: InputStatistics
    outputs: OutputStatistics | None
