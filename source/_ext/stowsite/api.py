"""Write one reference page for each name in ``torchstow.__all__``, with the tutorials that use it."""

import inspect
from pathlib import Path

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
        (folder / f"torchstow.{name}.rst").write_text(page)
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
    (folder / "api.inc").write_text("".join(groups))


def setup(app: Sphinx) -> ExtensionMetadata:
    app.connect("builder-inited", write_pages)
    return {}
