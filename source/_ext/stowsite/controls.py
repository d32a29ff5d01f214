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
    """Its argument is a function of ``lab``, such as ``explore_slices``. A second one is passed to it."""

    required_arguments = 1
    optional_arguments = 1

    def run(self) -> list[nodes.Node]:
        function, *arguments = self.arguments
        return [as_node(getattr(lab, function)(*arguments))]


def as_node(control: panels.Control) -> nodes.Node:
    return nodes.raw("", control._repr_html_(), format="html")


def _folder(app: Sphinx) -> Path:
    folder = Path(app.outdir, "_static", "controls")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def write_script(app: Sphinx, name: str, script: str) -> None:
    (_folder(app) / f"{name}.js").write_text(MOUNTED.format(script=script, name=name), encoding="utf-8")


def write_scripts(app: Sphinx) -> None:
    shutil.copyfile(panels.FOLDER / "controls.css", _folder(app) / "controls.css")
    for name in panels.SCRIPTS:
        write_script(app, name, panels.script(name))


def add_scripts(app: Sphinx, page: str, template: str, context: dict[str, Any], doctree: Any) -> None:
    for name in dict.fromkeys(
        re.findall(r'<div class="stow-control" data-control="(\w+)"', context.get("body", ""))
    ):
        app.add_css_file("controls/controls.css")
        app.add_js_file(f"controls/{name}.js", loading_method="defer")


def setup(app: Sphinx) -> ExtensionMetadata:
    app.setup_extension("stowsite.language_model")
    app.add_directive("control", ControlDirective)
    app.connect("builder-inited", write_scripts)
    app.connect("html-page-context", add_scripts)
    return {}
