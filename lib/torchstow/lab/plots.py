"""The one plot style. Figures are drawn on white; the site's dark mode inverts their lightness."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
from cycler import cycler
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from torchstow import text

# After Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
BLUE = "#0072b2"  # Torchstow, or the right way
ORANGE = "#e08a00"  # the stock recipe
GREEN = "#009e73"
RED = "#d1495b"
PURPLE = "#9a6bc4"
GREY = "#8d96a0"  # baselines and context
INK = "#222832"

STYLE: dict[Any, Any] = {
    "axes.axisbelow": True,
    "axes.edgecolor": GREY,
    "axes.facecolor": "white",
    "axes.grid": True,
    "axes.labelcolor": INK,
    "axes.prop_cycle": cycler(color=[BLUE, ORANGE, GREEN, RED, PURPLE, GREY]),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 12,
    "axes.titleweight": "bold",
    "figure.facecolor": "white",
    "font.size": 11,
    "grid.color": "#e3e6ea",
    "legend.fontsize": 10,
    "legend.frameon": False,
    "lines.linewidth": 2,
    "text.color": INK,
    "xtick.color": INK,
    "ytick.color": INK,
}


def figure(
    alt: str, *, nrows: int = 1, ncols: int = 1, height: float = 3.4, **subplots: Any
) -> tuple[Figure, Any]:
    """Return ``plt.subplots(nrows, ncols)`` in the house style, ``height`` inches tall.

    ``alt`` says what the figure shows to a reader who cannot see it; it becomes the image's alt text.
    """
    plt.rcParams.update(STYLE)
    fig, axes = plt.subplots(nrows, ncols, figsize=(7.5, height), layout="constrained", **subplots)
    fig.set_label(" ".join(alt.split()))
    return fig, axes


def human(count: float) -> str:
    """Format a number of bytes in decimal units.

    >>> lab.human(20), lab.human(1_577), lab.human(269_000_000)
    ('20 B', '1.6 kB', '269 MB')
    """
    return text.human(count, decimal=True)


def bars(
    ax: Axes,
    values: Mapping[str, float],
    *,
    xlabel: str,
    title: str = "",
    colors: str | Sequence[str] = BLUE,
    label: Callable[[float], str] = "{:,.3g}".format,
    log: bool = False,
) -> None:
    """Draw one horizontal bar per item, top down, with ``label(value)`` at its end."""
    drawn = ax.barh(list(values), list(values.values()), color=colors, height=0.62, log=log)
    ax.bar_label(drawn, [label(value) for value in values.values()], padding=4, fontsize=10)
    ax.set(xlabel=xlabel, title=title)
    ax.margins(x=0.2)
    ax.yaxis.set_inverted(True)  # invert_yaxis would undo itself where two charts share the axis
    ax.grid(axis="y", visible=False)
    ax.tick_params(axis="y", length=0)
