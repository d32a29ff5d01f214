"""The checkpoint widget. In Jupyter it follows a path box; elsewhere it draws its first picture."""

import html
import io
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import ipywidgets
import matplotlib.pyplot as plt
from IPython import get_ipython
from IPython.display import display
from matplotlib.figure import Figure
from torch import Tensor

import torchstow as stow
from torchstow.lab.plots import bars, figure
from torchstow.tensors.trees import KeyPath, dotted, walk
from torchstow.text import human, inert, listing

#: Takes each control's value by name. Gives the picture, if there is one, and a summary in words.
Draw = Callable[..., tuple[Figure | None, str]]
MIB = 1 << 20  # the report that it shows counts in 1024s


def panel(draw: Draw, controls: dict[str, Any]) -> ipywidgets.VBox:
    """The controls above a summary and a picture, which follow them. A button draws them again."""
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
    again = ipywidgets.Button(description="Read again")  # a file can change while its path doesn't
    again.on_click(update)
    update()
    return ipywidgets.VBox([*controls.values(), again, summary, picture])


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


def _is_model(node: Mapping[Any, Any]) -> bool:
    """Whether it is a module's state dict, and not a loader's state, random states or a few scores."""
    entries = {key: value for key, value in node.items() if not str(key).endswith("_extra_state")}
    if not all(isinstance(key, str) and isinstance(value, Tensor) for key, value in entries.items()):
        return False
    floats = {key: value for key, value in entries.items() if value.is_floating_point() or value.is_complex()}
    return any(key.endswith(("weight", "bias")) or value.ndim > 1 for key, value in floats.items())


def _loadable(tree: Any) -> Iterator[tuple[str, KeyPath]]:
    """The "model" and "optimizer" states in a tree, each with its place."""
    inside: KeyPath | None = None
    for place, node in walk(tree, containers=True):
        if not isinstance(node, Mapping) or (inside is not None and place[: len(inside)] == inside):
            continue
        if "param_groups" in node and "state" in node:
            inside = place  # its moments may look like a model's weights
            yield "optimizer", place
        elif _is_model(node):
            # AveragedModel keeps a count beside its copy of the model.
            yield "model", (*place, "module") if "n_averaged" in node else place


def _loading_lines(path: str) -> list[str]:
    """The calls that suit what the file holds."""
    lines = [f"To get what was saved:  stow.load({path!r})"]
    if re.search(r"-\d+-of-\d+", Path(path).name):
        folder = str(Path(path).parent)
        return [*lines, f"It is one shard of a model. Open the folder:  stow.load({folder!r})"]
    for kind, place in _loadable(stow.load(path, device="meta")):
        key = f", key={dotted(place)!r}" if place else ""
        if kind == "model":
            lines.append(f"To get a model:  stow.load_model(MyModel, {path!r}{key})")
        else:
            lines.append(f"To resume an optimizer:  stow.load_optimizer(optimizer, {path!r}{key})")
    return lines


def _advice(report: "stow.Report", path: str) -> list[str]:
    if any(info.kind == "meta" for info in report.tensors):
        return ["Some of its tensors were saved on the meta device, and so have no values to load."]
    try:
        lines = _loading_lines(path)
    except stow.CheckpointError as error:  # it can be described, but its values can't be read
        return [str(error)]
    if report.checksums:
        lines.append(f"Its data has not been checked. To check it:  stow.verify({path!r})")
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
    if not os.path.exists(path):
        path = path.strip().strip("'\"")  # as a file manager copies it
    if not path:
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
    largest = {inert(name, 44).replace("$", r"\$"): size / MIB for name, size in sizes.most_common(7)}
    if len(sizes) > 7:
        largest[f"{len(sizes) - 7} others"] = sum(size for _, size in sizes.most_common()[7:]) / MIB
    if report.wasted_bytes:
        largest["used by no tensor"] = report.wasted_bytes / MIB
    fig, ax = figure("Bar chart of the checkpoint's largest tensors, with numbered layers added together.")
    bars(ax, largest, title="Where the bytes are", xlabel="size (MiB)", label=lambda size: human(size * MIB))
    return fig, text


def explore_checkpoint(path: str | os.PathLike[str] = "") -> None:
    """Type the path of any checkpoint, and see what is in it and how to load it. Nothing in it is run."""
    box = ipywidgets.Text(os.fspath(path), continuous_update=False, layout={"width": "90%"})
    _show(draw_checkpoint, path=box)
