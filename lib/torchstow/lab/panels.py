"""Controls that need no kernel. Each is written once, in JavaScript, for pages and notebooks."""

import html
import json
from pathlib import Path
from typing import Any

import torch
from IPython import get_ipython
from IPython.display import display

import torchstow as stow
from torchstow._torch.serialization import safe_mode_names
from torchstow.index import nodes

FOLDER = Path(__file__).with_name("controls")
#: Each control's scripts, after ``common.js``. The last one defines ``render(root, data)``.
SCRIPTS = {
    "views": ["views"],
    "quantization": ["quantization"],
    "memory": ["memory"],
    "packing": ["packing"],
    "inspector": ["pickle", "headers", "inspector"],
}
_MODULE = """
export default {
  render({ model, el }) {
    const root = el.appendChild(element("div", { class: "stow-control" }));
    render(root, model.get("data"));
  },
};
"""


def script(name: str) -> str:
    return "\n".join(
        (FOLDER / f"{part}.js").read_text(encoding="utf-8") for part in ["common", *SCRIPTS[name]]
    )


class Control:
    """A control and its data. As HTML it is a placeholder, which the site's scripts fill in."""

    def __init__(self, name: str, data: dict[str, Any] | None = None) -> None:
        self.name, self.data = name, data or {}

    def __repr__(self) -> str:
        return f"<The {self.name} control. It shows in Jupyter, and on the site.>"

    def _repr_html_(self) -> str:
        data = html.escape(json.dumps(self.data, separators=(",", ":")))
        return (
            f'<div class="stow-control" data-control="{self.name}" data-data="{data}">'
            "<noscript>This control needs JavaScript.</noscript></div>"
        )

    def show(self) -> "Control | None":
        """Display it, in a notebook. Anywhere else, return it."""
        if not hasattr(get_ipython(), "kernel"):
            return self
        import anywidget
        import traitlets

        class Widget(anywidget.AnyWidget):
            _esm = script(self.name) + _MODULE
            _css = (FOLDER / "controls.css").read_text(encoding="utf-8")
            data = traitlets.Dict(self.data).tag(sync=True)

        display(Widget())
        return None


def sample_weights() -> torch.Tensor:
    """16 rows by 256 columns of a trained layer, in float32.

    They are the corner of ``model.layers.10.mlp.up_proj`` in Hugging Face's SmolLM2-135M-Instruct, which is
    under the Apache 2.0 licence.
    """
    return stow.load(FOLDER / "smollm2-sample.safetensors")["weight"].float()


def explore_slices() -> Control | None:
    """Drag two slices over a storage, and see what ``torch.save``, cloning and ``stow.save`` write."""
    return Control("views").show()


def explore_quantization(weight: torch.Tensor | None = None) -> Control | None:
    """Choose bits, a group size, a zero point and an outlier. See the grid, the error and the bytes.

    It shows the first 16 rows and 256 columns of ``weight``, or by default :func:`sample_weights`.
    """
    matrix = sample_weights() if weight is None else weight.detach()
    if matrix.ndim != 2 or not matrix.numel() or not matrix[:16, :256].isfinite().all():
        raise ValueError("Give a matrix of finite values, such as a linear layer's weight.")
    source = "a layer of SmolLM2-135M" if weight is None else "your matrix"
    return Control("quantization", {"weights": matrix[:16, :256].float().tolist(), "source": source}).show()


def explore_memory() -> Control | None:
    """Choose a model's size, a dtype, a way of loading and a number of ranks. See the memory and the file."""
    return Control("memory").show()


def explore_packing() -> Control | None:
    """Choose a width, point at a code, and see its bits."""
    return Control("packing").show()


def explore_file() -> Control | None:
    """Drop a ``.pt`` or safetensors file on it. Only the header is read, in the browser."""
    storages = {f"torch.{name}": dtype for dtype, name in nodes.STORAGE_CLASSES.items()}
    plain = {code: dtype for code, dtype in nodes.SAFETENSORS.items() if code != "F4"}  # half a byte a value
    table = {
        name: (nodes.short_name(d), d.itemsize) for name, d in (nodes.BY_NAME | storages | plain).items()
    }
    return Control("inspector", {"dtypes": table, "allowed": safe_mode_names()}).show()
