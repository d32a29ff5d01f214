"""Write one reference page for each name in ``torchstow.__all__``, with the tutorials that use it."""

import inspect
import re
from pathlib import Path
from typing import Any

from sphinx.application import Sphinx
from sphinx.util.typing import ExtensionMetadata

import torchstow

PAGE = """\
{title}
{rule}

.. currentmodule:: torchstow

.. auto{kind}:: {name}
{options}

.. minigallery:: torchstow.{name}
   :add-heading: Tutorials that use it
   :heading-level: -
"""
GROUP = """\
{title}
{rule}

.. autosummary::
   :signatures: none

{names}

.. toctree::
   :hidden:
   :caption: {title}

{pages}

"""
IMPORTS = {
    "torch": "import torch",
    "nn": "from torch import nn",
    "stow": "import torchstow as stow",
    "lab": "from torchstow import lab",
}
GROUPS = {"function": "Functions", "class": "Classes", "exception": "Errors and warnings"}
OPTIONS = {"function": "", "class": "   :members:", "exception": "   :show-inheritance:"}


def kind_of(name: str) -> str:
    value = getattr(torchstow, name)
    if not inspect.isclass(value):
        return "function"
    return "exception" if issubclass(value, BaseException) else "class"


def write_pages(app: Sphinx) -> None:
    folder = Path(app.srcdir, "generated")
    folder.mkdir(exist_ok=True)
    for old in folder.glob("*.rst"):
        old.unlink()
    kinds = {name: kind_of(name) for name in torchstow.__all__ if not name.startswith("_")}
    for name, kind in kinds.items():
        title = name.replace("_", r"\_")  # a final underscore would make it a link
        page = PAGE.format(name=name, title=title, rule="=" * len(title), kind=kind, options=OPTIONS[kind])
        (folder / f"torchstow.{name}.rst").write_text(page, encoding="utf-8")
    groups = []
    for kind, title in GROUPS.items():
        names = [name for name in kinds if kinds[name] == kind]
        groups.append(
            GROUP.format(
                title=title,
                rule="-" * len(title),
                names="\n".join(f"   {name}" for name in names),
                pages="\n".join(f"   /generated/torchstow.{name}" for name in names),
            )
        )
    (folder / "api.inc").write_text("".join(groups), encoding="utf-8")


def add_imports(app: Sphinx, what: str, name: str, value: Any, options: Any, lines: list[str]) -> None:
    """Begin a page's first example with the imports that the tests supply, so that it runs as pasted."""
    first = next((at for at, line in enumerate(lines) if line.startswith(">>> ")), None)
    if first is None or what not in ("function", "class", "method"):
        return
    code = "\n".join(line for line in lines if line.startswith((">>> ", "... ")))
    imports = [line for word, line in IMPORTS.items() if re.search(rf"(?<![.\w]){word}\.", code)]
    lines[first:first] = [".. rubric:: Example", "", *(f">>> {line}" for line in imports)]


def setup(app: Sphinx) -> ExtensionMetadata:
    app.connect("builder-inited", write_pages)
    app.connect("autodoc-process-docstring", add_imports)
    return {}
