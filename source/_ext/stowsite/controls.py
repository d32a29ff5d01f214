"""Serve the controls of ``torchstow.lab`` in the pages: the ``control`` directive, and their scripts."""

import re
import shutil
from pathlib import Path
from typing import Any

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective
from sphinx.util.typing import ExtensionMetadata

from torchstow import lab
from torchstow.lab import panels

# A plain script and not a module, which a browser would refuse in a site that is opened from the disk.
MOUNTED = """(() => {{
{script}
for (const root of document.querySelectorAll('[data-control="{name}"]')) {{
  root.replaceChildren();
  render(root, JSON.parse(root.dataset.data));
}}
}})();
"""


class ControlDirective(SphinxDirective):
    """Its argument is a function of ``lab``, such as ``explore_slices``."""

    required_arguments = 1

    def run(self) -> list[nodes.Node]:
        return [nodes.raw("", getattr(lab, self.arguments[0])()._repr_html_(), format="html")]


def write_scripts(app: Sphinx) -> None:
    folder = Path(app.outdir, "_static", "controls")
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(panels.FOLDER / "controls.css", folder / "controls.css")
    for name in panels.SCRIPTS:
        text = MOUNTED.format(script=panels.script(name), name=name)
        (folder / f"{name}.js").write_text(text, encoding="utf-8")


def add_scripts(app: Sphinx, page: str, template: str, context: dict[str, Any], doctree: Any) -> None:
    for name in dict.fromkeys(
        re.findall(r'<div class="stow-control" data-control="(\w+)"', context.get("body", ""))
    ):
        app.add_css_file("controls/controls.css")
        app.add_js_file(f"controls/{name}.js", loading_method="defer")


def setup(app: Sphinx) -> ExtensionMetadata:
    app.add_directive("control", ControlDirective)
    app.connect("builder-inited", write_scripts)
    app.connect("html-page-context", add_scripts)
    return {}
