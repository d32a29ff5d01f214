"""Decide which tutorials run, reset state between them, and finish their pages.

Every build runs every tutorial. For quick work, the environment variable ``TUTORIALS`` narrows that to
the scripts whose names match a regular expression (``03``, ``none``), or to the ``changed`` ones.
"""

import ast
import os
import re
import shutil
import sys
from pathlib import Path
from typing import Any

from sphinx.application import Sphinx
from sphinx.config import Config
from sphinx.errors import ExtensionError
from sphinx.util import logging
from sphinx.util.typing import ExtensionMetadata
from sphinx_gallery.scrapers import figure_rst

from stowsite.environment import TORCH, in_ci, packages_are_due
from stowsite.repository import binder_url
from torchstow import lab
from torchstow.lab import folders

logger = logging.getLogger(__name__)
not_run: dict[str, str] = {}  # the reason, by the script's stem

# What torchao and ExecuTorch log about the machine as they start, which says nothing about the page.
_CHATTER = re.compile(r"^ +(Failed to load \S+/torchao/|\[cpuinfo_utils\.cpp:).*\n", re.MULTILINE)


def requirements(script: Path) -> tuple[list[str], str | None]:
    """The packages and the Hub model in the script's ``lab.require`` call."""
    for node in ast.walk(ast.parse(script.read_text())):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "lab.require":
            try:
                hub = {keyword.arg: ast.literal_eval(keyword.value) for keyword in node.keywords}.get("hub")
                return [ast.literal_eval(argument) for argument in node.args], hub
            except ValueError:
                raise ExtensionError(f"{script.name}: give lab.require literal strings") from None
    return [], None


def why_not(script: Path) -> str | None:
    """Why the script cannot run here. Where CI must run it, the reason is raised instead."""
    packages, hub = requirements(script)
    if sys.platform != "linux" and "lab.probe(" in script.read_text():
        return "Its memory measurements need Linux."
    for check, is_due in [
        (lambda: lab.require(*packages), packages_are_due),
        (lambda: lab.require(hub=hub), in_ci),
    ]:
        try:
            check()
        except lab.Unavailable as error:
            if is_due():
                raise ExtensionError(f"{script.name} must run in CI. {error}") from error
            return str(error)
    return None


def choose(app: Sphinx, config: Config) -> None:
    wanted = os.environ.get("TUTORIALS", "")
    settings, generated = config.sphinx_gallery_conf, Path(app.srcdir, "tutorials")
    if wanted != "changed":
        # sphinx-gallery's cache knows a script's text, but not the library or the torch that ran it.
        shutil.rmtree(generated, ignore_errors=True)
    not_run.clear()
    chosen = []
    for script in sorted(Path(app.srcdir, settings["examples_dirs"]).glob("*.py")):
        left_out = wanted != "changed" and not re.search(wanted, script.stem)
        if reason := "It was left out with the TUTORIALS setting." if left_out else why_not(script):
            not_run[script.stem] = reason
            (generated / f"{script.name}.md5").unlink(missing_ok=True)
            logger.info("%s is not run. %s", script.name, reason)
        else:
            chosen.append(re.escape(script.name))
    settings["filename_pattern"] = rf"[/\\]({'|'.join(chosen)})$"


_threads: list[int] = []


def reset(gallery_conf: dict[str, Any], fname: str | None) -> None:
    """Tutorials share one process. Give each the state that a new notebook would have."""
    import torch

    if not _threads:
        _threads.append(torch.get_num_threads())
    torch.set_num_threads(_threads[0])
    torch.manual_seed(0)
    torch.set_grad_enabled(True)
    torch.set_default_dtype(torch.float32)
    torch.__future__.set_swap_module_params_on_conversion(False)
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()
    folders.clear()


def scrape_figures(block: Any, block_vars: dict[str, Any], gallery_conf: dict[str, Any]) -> str:
    """Save the open figures, each with the alt text that ``lab.figure`` was given."""
    import matplotlib.pyplot as plt

    rst = ""
    for number, path in zip(plt.get_fignums(), block_vars["image_path_iterator"], strict=False):
        figure = plt.figure(number)
        if not (alt := str(figure.get_label())):
            logger.warning("%s: a figure has no alt text; make it with lab.figure", block_vars["src_file"])
        figure.savefig(path, dpi=160)
        rst += figure_rst([path], gallery_conf["src_dir"], alt)
    plt.close("all")
    return rst


def finish_page(app: Sphinx, docname: str, source: list[str]) -> None:
    """Put the downloads and the page's status at the top, in place of sphinx-gallery's footer."""
    folder, _, stem = docname.partition("/")
    if folder != "tutorials" or not Path(app.srcdir, f"{docname}.py").is_file():
        return
    links = [f":download:`Notebook <{stem}.ipynb>`", f":download:`Script <{stem}.py>`"]
    if app.config.repository:
        links.append(f"`Open in Binder <{binder_url(app.config.repository, docname)}>`__")
    top = f".. container:: tutorial-links site-only\n\n   {' '.join(links)}"
    if stem in not_run:
        top += (
            "\n\n.. admonition:: Not run\n   :class: warning site-only\n\n   This page was not run in this "
            f"build (torch {TORCH}), so it has no output and its assertions were not checked. {not_run[stem]}"
        )
    else:
        top += f" Run on torch {TORCH}."
    text = _CHATTER.sub("", source[0].partition(".. _sphx_glr_download_")[0])
    text = re.sub(r"\.\. only:: html\n\n +\.\. note::\n(?: .*\n|\n)*", "", text, count=1)
    source[0] = re.sub(r"^===+\n", lambda rule: f"{rule[0]}\n{top}\n", text, count=1, flags=re.MULTILINE)


def setup(app: Sphinx) -> ExtensionMetadata:
    app.connect("config-inited", choose, priority=5)  # before sphinx-gallery reads its settings
    app.connect("source-read", finish_page)
    return {}
