"""Controls that need no kernel. Each is written once, in JavaScript, for pages and notebooks."""

import html
import json
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from IPython import get_ipython
from IPython.display import display

import torchstow as stow
from torchstow._torch.serialization import safe_mode_names
from torchstow.formats import gguf, registry
from torchstow.index import nodes
from torchstow.text import listing

FOLDER = Path(__file__).with_name("controls")
#: Each control's scripts, after ``common.js``. The last one defines ``render(root, data)``.
SCRIPTS = {
    "views": ["views"],
    "quantization": ["rounding", "quantization"],
    "floats": ["rounding", "floats"],
    "memory": ["config", "footprint", "memory"],
    "packing": ["packing"],
    "inspector": ["bytes", "pickle", "tree", "zip", "pt", "safetensors", "gguf", "advice", "inspector"],
}
Job = Literal["load", "generate", "lora", "train"]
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


def explore_floats() -> Control | None:
    """Type a number, and see its bits in float32, bfloat16, float16 and FP8, and what it becomes in each."""
    # Releases of torch differ in what they make of a number that is too large for this dtype.
    too_large = torch.tensor(1000.0, device="cpu").to(torch.float8_e4m3fn).float()
    return Control("floats", {"saturates": bool(too_large.isfinite())}).show()


def explore_memory(job: Job = "load") -> Control | None:
    """The memory calculator. Choose a model or paste its ``config.json``, and see whether it will fit.

    Args:
        job: What it starts at: ``"load"``, ``"generate"``, ``"lora"``, or ``"train"`` for all the weights.
    """
    if job not in get_args(Job):
        raise ValueError(f"job must be one of {listing(get_args(Job))}, not {job!r}")
    presets = json.loads((FOLDER / "presets.json").read_text(encoding="utf-8"))
    return Control("memory", {"presets": presets, "job": job, "model": "Llama 3.2 3B"}).show()


def explore_packing() -> Control | None:
    """Choose a width, point at a code, and see its bits."""
    return Control("packing").show()


def explore_file() -> Control | None:
    """The file inspector. Drop a ``.pt``, safetensors or GGUF file on it, and see what it holds.

    The file is read in the browser, which also checks its data against its checksums.
    """
    storages = {f"torch.{name}": dtype for dtype, name in nodes.STORAGE_CLASSES.items()}
    dtypes = nodes.BY_NAME | storages | nodes.SAFETENSORS
    # Of the names that imports add to safe mode's list, these come with torch itself.
    added = [each for each in torch.serialization.get_safe_globals() if not isinstance(each, tuple)]
    nested = [f"{each.__module__}.{each.__qualname__}" for each in added if "torch.nested" in each.__module__]
    tables = {
        "dtypes": {name: (nodes.short_name(dtype), dtype.itemsize) for name, dtype in dtypes.items()},
        "ggufTypes": gguf.TYPES,
        "allowed": [*safe_mode_names(), *nested],
        "otherFiles": [(*_for_javascript(pattern), verdict) for pattern, verdict in registry.OTHER_FILES],
    }
    return Control("inspector", tables).show()


def _for_javascript(pattern: bytes) -> tuple[str, str]:
    """A regular expression's text, and its flags apart from it."""
    text = pattern.decode("latin-1")
    return text.removeprefix("(?i)"), "si" if text.startswith("(?i)") else "s"
