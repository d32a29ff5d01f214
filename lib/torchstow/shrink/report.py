"""What ``shrink_`` did, and what it cost."""

import json
from dataclasses import dataclass
from typing import Any

from torchstow.quant.config import IntxConfig, recipe_as_json
from torchstow.quantize.compare import Comparison
from torchstow.quantize.report import QuantizationReport
from torchstow.text import Table, human


@dataclass(frozen=True, repr=False)
class ShrinkReport(QuantizationReport):
    """What :func:`shrink_` did. It prints as a table of the weights, as a :class:`QuantizationReport` does.

    Attributes:
        size: The bytes of the model's file, as :func:`save` writes it.
        original_size: The same before.
        error: As :func:`compare` gives it, on the examples that the search did not fit to.
        agreement: The share of top choices that are the same on those, if the outputs are logits.
        kl: The KL divergence on those, if the outputs are logits.
        recipe: The config of each weight, or ``None``. With ``calibration=examples``, :func:`quantize_` makes
            a model of the same size from it, with no search.
        shares: By name, each weight's estimated share of the damage.
        curve: For other budgets, pairs of a size and the estimated error.
    """

    size: int
    original_size: int
    error: float
    agreement: float | None
    kl: float | None
    recipe: dict[str, IntxConfig | None]
    shares: dict[str, float]
    curve: tuple[tuple[int, float], ...]

    def summary(self) -> str:
        """The table's last line."""
        before, after = (human(size, decimal=True) for size in (self.original_size, self.size))
        if not self.quantized:
            return f"{after}, unchanged"
        measured = Comparison(self.error, self.agreement, self.kl)
        return f"{before} -> {after}. On examples that were held out: {measured}"

    def recipe_json(self) -> str:
        """The recipe as text. :func:`quantize_` takes what ``json.loads`` makes of it."""
        return json.dumps(recipe_as_json(self.recipe), indent=1)

    def plot(self, ax: Any = None) -> Any:
        """Draw size against error: this model as measured, on the curve that other budgets would give.

        Args:
            ax: The matplotlib axes to draw on. By default, those of a new figure.

        Returns:
            The axes.
        """
        import matplotlib.pyplot as plt  # late, as only this needs it
        from matplotlib import ticker

        if not self.curve:
            raise ValueError("Nothing was rounded, so there is no error to draw. Ask for a smaller size.")
        ax = ax or plt.subplots(layout="constrained")[1]
        ax.plot(*zip(*self.curve, strict=True), label="shrink_, estimated for other budgets")
        ax.plot(self.size, self.error, "o", markersize=8, label="shrink_, measured")
        ax.set(xlabel="size of the file", ylabel="error in the outputs", yscale="log")
        ax.xaxis.set_major_formatter(ticker.EngFormatter("B"))
        ax.xaxis.set_major_locator(ticker.MaxNLocator(5))
        ax.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
        ax.yaxis.set_minor_formatter(ticker.NullFormatter())
        ax.legend()
        return ax

    def _table(self) -> Table:
        rows = []
        for layer in self:
            share = f"{self.shares[layer.name]:.1%}" if layer.name in self.shares else ""
            shape = " x ".join(map(str, layer.shape))
            rows.append((" = ".join(layer.names), shape, f"{layer.bytes_after:,}", share, layer.result))
        return Table(("weight", "shape", "bytes", "of damage", "result"), rows, right=("bytes", "of damage"))
