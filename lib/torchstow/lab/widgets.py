"""Three things to play with. In Jupyter each has live controls; elsewhere it draws its first picture."""

import functools
import html
import io
import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ipywidgets
import matplotlib.pyplot as plt
import torch
from IPython import get_ipython
from IPython.display import display
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

import torchstow as stow
from torchstow.lab.plots import BLUE, GREY, ORANGE, bars, figure, human
from torchstow.text import inert, listing

#: Takes each control's value by name. Gives the picture, if there is one, and a summary in words.
Draw = Callable[..., tuple[Figure | None, str]]


def panel(draw: Draw, controls: dict[str, Any]) -> ipywidgets.VBox:
    """The controls above a summary and a picture, which follow them."""
    summary, picture = ipywidgets.HTML(), ipywidgets.Image(format="png", layout={"max_width": "750px"})

    def update(change: object = None) -> None:
        fig, text = draw(**{name: control.value for name, control in controls.items()})
        picture.layout.display = "none" if fig is None else ""
        if fig is not None:
            fig.savefig(png := io.BytesIO(), dpi=120)
            plt.close(fig)
            picture.value = png.getvalue()
        # The text can quote names from a file, which must not be read as HTML or by MathJax.
        summary.value = f'<pre style="white-space: pre-wrap; line-height: 1.4">{html.escape(text)}</pre>'

    for control in controls.values():
        control.observe(update, "value")
    update()
    return ipywidgets.VBox([*controls.values(), summary, picture])


def _show(draw: Draw, **controls: Any) -> None:
    for name, control in controls.items():
        control.description = name.replace("_", " ")
    if hasattr(get_ipython(), "kernel"):
        display(panel(draw, controls))
        return
    fig, text = draw(**{name: control.value for name, control in controls.items()})
    if fig is not None:
        names = ", ".join(control.description for control in controls.values())
        fig.supxlabel(f"Interactive in the notebook, with controls for: {names}", color=GREY, size=10)
        plt.show()
    print(text)


def draw_slice(rows: tuple[int, int], columns: tuple[int, int], row_step: int) -> tuple[Figure, str]:
    # Each cell holds its own number, so the saved storage tells which cells are in the file.
    table = torch.arange(12 * 16).view(12, 16)
    view = table[slice(*rows, row_step), slice(*columns)]
    step = f":{row_step}" if row_step > 1 else ""
    text = (
        f"table[{rows[0]}:{rows[1]}{step}, {columns[0]}:{columns[1]}] shows {view.numel()} values, with "
        f"offset {view.storage_offset()} and strides {view.stride()}."
    )
    alt = "Two grids of a table's cells. torch.save writes every cell; stow.save writes only the slice."
    fig, axes = figure(alt, ncols=2, height=3.7, sharey=True)
    savers: dict[str, Callable[..., None]] = {"torch.save": torch.save, "stow.save": stow.save}
    for ax, (name, save) in zip(axes, savers.items(), strict=True):
        with tempfile.TemporaryDirectory() as folder:
            save(view, path := Path(folder, "view.pt"))
            size, storage = path.stat().st_size, torch.load(path).untyped_storage()
        saved = torch.empty(0, dtype=table.dtype).set_(storage)
        cells = torch.isin(table, saved).int() + torch.isin(table, view).int()
        colours = ListedColormap(["#e3e6ea", ORANGE, BLUE])
        ax.pcolormesh(cells, cmap=colours, vmin=0, vmax=2, edgecolors="white", linewidth=1)
        ax.set(title=f"{name}: {len(saved)} values, {size:,} B", xlabel="column", ylim=(12, 0))
        ax.set_xticks(range(0, 17, 4))
        text += f"\n{name} writes {len(saved)} values in a file of {size:,} bytes."
    axes[0].set_ylabel("row")
    keys = {"in the slice": BLUE, "saved but hidden": ORANGE, "not saved": "#e3e6ea"}
    handles = [Patch(color=colour, label=label) for label, colour in keys.items()]
    fig.legend(handles=handles, loc="outside upper center", ncols=3)
    return fig, text


def explore_slices() -> None:
    """Slice a table, and see its storage and its size on disk under ``torch.save`` and ``stow.save``."""
    _show(
        draw_slice,
        rows=ipywidgets.IntRangeSlider(value=(2, 5), max=12),
        columns=ipywidgets.IntRangeSlider(value=(0, 16), max=16),
        row_step=ipywidgets.IntSlider(1, min=1, max=4),
    )


def draw_quantized(
    weight: torch.Tensor, bits: int, group_size: int | None, zero_point: bool
) -> tuple[Figure, str]:
    ladder = {
        n: stow.IntxTensor.from_float(weight, stow.IntxConfig(n, group_size, zero_point)) for n in range(1, 9)
    }
    rounded = {n: tensor.dequantize().float() for n, tensor in ladder.items()}
    exact = weight.detach().float()
    cost = {n: tensor.nbytes * 8 / weight.numel() for n, tensor in ladder.items()}
    error = {n: float(100 * (values - exact).norm() / exact.norm()) for n, values in rounded.items()}

    fig, (left, right) = figure(
        "Left: some weights beside their quantized values. Right: error against bits per weight, which "
        "about halves with each bit, with the chosen setting marked.",
        ncols=2,
    )
    left.plot(exact[0, :48], "o", color=GREY, markersize=5, label="float")
    left.plot(rounded[bits][0, :48], "_", color=BLUE, markersize=7, markeredgewidth=2, label="quantized")
    left.set(title="The start of one row", xlabel="column", ylabel="weight")
    left.margins(y=0.25)
    left.legend(ncols=2, loc="upper center")
    right.semilogy(list(cost.values()), list(error.values()), "o-", color=GREY)
    right.plot(cost[bits], error[bits], "o", color=BLUE, markersize=12)
    right.set(
        title=str(ladder[bits].config), xlabel="bits per weight, scales included", ylabel="RMS error (%)"
    )
    right.yaxis.set_major_formatter("{x:g}")
    return fig, (
        f"{ladder[bits].config}: {human(ladder[bits].nbytes)} in place of {human(weight.nbytes)}, "
        f"{cost[bits]:.2f} bits per weight, with an error of {error[bits]:.1f}%."
    )


def explore_quantization(weight: torch.Tensor | None = None) -> None:
    """Choose bits and a group size, and see the error and the bytes for ``weight``.

    The default matrix is bell-shaped, with a few large columns as in trained models.
    """
    if weight is None:
        weight = 0.02 * torch.randn(128, 512, generator=torch.Generator().manual_seed(0))
        weight[:, 60::97] *= 6
    sizes = [*((str(size), size) for size in (8, 16, 32, 64, 128, 256)), ("per channel", None)]
    _show(
        functools.partial(draw_quantized, weight),
        bits=ipywidgets.IntSlider(4, min=1, max=8),
        group_size=ipywidgets.SelectionSlider(options=sizes, value=32),
        zero_point=ipywidgets.Checkbox(False),
    )


def _advice(report: "stow.Report", path: str) -> list[str]:
    lines = [
        f"To get what was saved:  stow.load({path!r})",
        f"To get a model:  stow.load_model(MyModel, {path!r})",
    ]
    if report.foreign:
        lines.append(f"It names code, which was not run and is not needed: {listing(report.foreign)}.")
    if devices := [device for device in report.devices if device not in ("cpu", "meta")]:
        lines.append(f"It was saved on {listing(devices)}. torch.load would need map_location.")
    gains = [
        f"drop {human(report.wasted_bytes)} that no tensor uses" * (report.wasted_bytes > 0),
        f"make {human(report.copied_bytes)} more of it mappable" * (report.copied_bytes > 0),
        "add checksums" * (not report.checksums),
    ]
    if any(gains):
        lines.append(f"stow.convert would {', and '.join(filter(None, gains))}.")
    return lines


def draw_checkpoint(path: str) -> tuple[Figure | None, str]:
    if not (path := path.strip()):
        return None, "Type the path of a checkpoint file or folder, and press Enter."
    try:
        report = stow.inspect(path)
    except (stow.CheckpointError, OSError) as error:
        return None, str(error)
    text = "\n".join([report.to_text(rows=5), "", *_advice(report, path)])
    sizes: Counter[str] = Counter()
    for info in report.tensors:
        if info.shares is None:
            sizes[re.sub(r"\b\d+\b", "*", info.name) or "the tensor"] += info.nbytes
    if not sizes.total():
        return None, text
    # Matplotlib would read a name's dollar signs as mathematics.
    largest = {inert(name, 44).replace("$", r"\$"): size / 1e6 for name, size in sizes.most_common(7)}
    if len(sizes) > 7:
        largest[f"{len(sizes) - 7} others"] = sum(size for _, size in sizes.most_common()[7:]) / 1e6
    fig, ax = figure("Bar chart of the checkpoint's largest tensors, with numbered layers added together.")
    bars(ax, largest, title="Where the bytes are", xlabel="size (MB)", label=lambda size: human(size * 1e6))
    return fig, text


def explore_checkpoint(path: str | os.PathLike[str] = "") -> None:
    """Type the path of any checkpoint, and see what is in it and how to load it. Nothing in it is run."""
    box = ipywidgets.Text(os.fspath(path), continuous_update=False, layout={"width": "90%"})
    _show(draw_checkpoint, path=box)
