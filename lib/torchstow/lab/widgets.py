"""The checkpoint widget. In Jupyter it follows a path box; elsewhere it draws its first picture."""

import html
import io
import os
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ipywidgets
import matplotlib.pyplot as plt
from IPython import get_ipython
from IPython.display import display
from matplotlib.figure import Figure

import torchstow as stow
from torchstow.checkpoint import parameters
from torchstow.lab.plots import bars, figure, human
from torchstow.text import inert, listing

#: Takes each control's value by name. Gives the picture, if there is one, and a summary in words.
Draw = Callable[..., tuple[Figure | None, str]]


def panel(draw: Draw, controls: dict[str, Any]) -> ipywidgets.VBox:
    """The controls above a summary and a picture, which follow them."""
    summary, picture = ipywidgets.HTML(), ipywidgets.Image(format="png", layout={"max_width": "750px"})

    def update(change: object = None) -> None:
        try:
            fig, text = draw(**{name: control.value for name, control in controls.items()})
        except Exception as error:  # Jupyter would only log it, and leave the last result on show
            fig, text = None, f"{type(error).__name__}: {error}"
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
        plt.show()
    print(text)


def _loading_lines(report: "stow.Report", path: str) -> list[str]:
    """The calls that suit what the file holds."""
    lines = [f"To get what was saved:  stow.load({path!r})"]
    if re.search(r"-\d+-of-\d+", Path(path).name):
        return [
            *lines,
            f"It is one shard of a model. Open the folder:  stow.load({str(Path(path).parent)!r})",
        ]
    names = [info.name for info in report.tensors if parameters.KEY not in info.name]  # without gradients
    optimizers = dict.fromkeys(
        m[1] for name in names if (m := re.fullmatch(r"(?:(.*)\.)?state\.\d+\.\w+", name))
    )
    for key in optimizers:
        lines.append(f"To resume an optimizer:  stow.load_optimizer(optimizer, {path!r}{_key(key)})")
    # Top-level parts with the same keys, such as a model and its running average, would both fit a model.
    parts: dict[str, set[str]] = {}
    for name in names:
        if not re.fullmatch(r"(.*\.)?state\.\d+\.\w+", name) and name:
            parts.setdefault(name.partition(".")[0], set()).add(name.partition(".")[2])
    tree = stow.load(path, device="meta")
    nested = [
        key
        for key in parts
        if isinstance(tree, dict) and isinstance(tree.get(key), dict) and "codes" not in parts[key]
    ]
    keys: list[str | None] = [*nested] if len(nested) > 1 else [None] * bool(parts)
    return lines + [f"To get a model:  stow.load_model(MyModel, {path!r}{_key(key)})" for key in keys]


def _key(key: str | None) -> str:
    return "" if key is None else f", key={key!r}"


def _advice(report: "stow.Report", path: str) -> list[str]:
    lines = _loading_lines(report, path)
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
    if not (
        path := path.strip().strip("'\"") if not os.path.exists(path) else path
    ):  # as a file manager copies it
        return None, "Type the path of a checkpoint file or folder, and press Enter."
    try:
        report = stow.inspect(path)
        advice = _advice(report, path)
    except (stow.CheckpointError, OSError) as error:
        return None, str(error)
    text = "\n".join([report.to_text(rows=5), "", *advice])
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
    if report.wasted_bytes:
        largest["used by no tensor"] = report.wasted_bytes / 1e6
    fig, ax = figure("Bar chart of the checkpoint's largest tensors, with numbered layers added together.")
    bars(ax, largest, title="Where the bytes are", xlabel="size (MB)", label=lambda size: human(size * 1e6))
    return fig, text


def explore_checkpoint(path: str | os.PathLike[str] = "") -> None:
    """Type the path of any checkpoint, and see what is in it and how to load it. Nothing in it is run."""
    box = ipywidgets.Text(os.fspath(path), continuous_update=False, layout={"width": "90%"})
    _show(draw_checkpoint, path=box)
