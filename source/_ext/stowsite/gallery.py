"""Decide which tutorials run, reset state between them, and finish their pages.

Every build runs every tutorial. For quick work, the environment variable ``TUTORIALS`` narrows that to
the scripts whose names match a regular expression (``03``, ``none``), or to the ``changed`` ones.
"""

import os
import re
import shutil
import sys
import textwrap
from pathlib import Path
from typing import Any

from sphinx.application import Sphinx
from sphinx.config import Config
from sphinx.errors import ExtensionError
from sphinx.util import logging
from sphinx.util.typing import ExtensionMetadata

from stowsite import course, figures, folds, lessons
from stowsite.environment import TORCH, in_ci, packages_are_due
from stowsite.rehearsal import Rehearsal
from stowsite.repository import binder_url
from torchstow import lab
from torchstow.lab import folders

logger = logging.getLogger(__name__)
not_run: dict[str, str] = {}  # the reason, by the script's stem

# What ExecuTorch logs about the machine as it starts, and the bar of a download. Neither is about the page.
_CHATTER = re.compile(r"^ +(\[cpuinfo_utils\.cpp:|Fetching \d+ files: ).*\n", re.MULTILINE)
_SCRIPT = re.compile(r"/[\w/.-]*/tutorials/plot_\w+\.py:\d+: ")  # where a warning was raised
_SCRATCH = re.compile(r"/[\w/.-]*/torchstow-\w{8}/")  # a folder from lab.scratch(), whose name is noise

scrape_figures = figures.scrape  # the name in conf.py


def why_not(script: Path) -> str | None:
    """Why the script cannot run here. Where CI must run it, the reason is raised instead."""
    packages, hub = lessons.requirements(script)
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
    # sphinx-gallery runs a script in the script's own folder. Lessons write files there, so it gets copies.
    originals, copies = (
        Path(app.srcdir, settings["examples_dirs"]).resolve(),
        Path(app.doctreedir, "tutorials"),
    )
    shutil.rmtree(copies, ignore_errors=True)
    shutil.copytree(originals, copies, ignore=shutil.ignore_patterns(lessons.FILES))
    config.lessons_folder, settings["examples_dirs"] = str(originals), str(copies)
    settings["image_scrapers"] = (*settings["image_scrapers"], f"{__name__}.rehearse")
    not_run.clear()
    chosen = []
    for script in sorted(originals.glob("*.py")):
        left_out = wanted != "changed" and not re.search(wanted, script.stem)
        if reason := "It was left out with the TUTORIALS setting." if left_out else why_not(script):
            not_run[script.stem] = reason
            (generated / f"{script.name}.md5").unlink(missing_ok=True)
            logger.info("%s is not run. %s", script.name, reason)
        else:
            chosen.append(re.escape(script.name))
    settings["filename_pattern"] = rf"[/\\]({'|'.join(chosen)})$"


def rehearse(block: Any, block_vars: dict[str, Any], gallery_conf: dict[str, Any]) -> str:
    """sphinx-gallery calls this after each block of code, as it would to collect figures."""
    lesson = lessons.read(Path(block_vars["src_file"]))
    if "rehearsal" not in block_vars:
        block_vars["rehearsal"] = Rehearsal(lesson, block_vars["example_globals"])
    rehearsal, cell, error = block_vars["rehearsal"], lesson.cell_at(block.lineno), sys.exception()
    for fault in rehearsal.explain(error) if error else rehearsal.after(cell):
        logger.warning("%s:%s: %s", lesson.script.name, cell.line, fault)
    return ""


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
    shutil.rmtree(Path(gallery_conf["examples_dirs"], lessons.FILES), ignore_errors=True)


def _status(app: Sphinx, lesson: lessons.Lesson, download_name: str) -> str:
    """The downloads, and whether this build ran the page."""
    files = {"Notebook": f"notebooks/{download_name}.ipynb", "Script": f"scripts/{download_name}.py"}
    for name in files.values():  # Sphinx wants to see them now, and they are written from the parsed page
        (path := Path(app.srcdir, "tutorials", name)).parent.mkdir(exist_ok=True)
        path.touch()
    links = [f":download:`{kind} <{name}>`" for kind, name in files.items()]
    if app.config.repository:
        links.append(f"`Open in Binder <{binder_url(app.config.repository, files['Notebook'])}>`__")
    top = f".. container:: tutorial-links site-only\n\n   {' '.join(links)}"
    if lesson.name not in not_run:
        return f"{top} Run on torch {TORCH}."
    return (
        f"{top}\n\n.. admonition:: Not run\n   :class: warning site-only\n\n   This page was not run in this "
        f"build (torch {TORCH}), so it has no output and its assertions were not checked. "
        + not_run[lesson.name]
    )


def finish_page(app: Sphinx, docname: str, source: list[str]) -> None:
    """Complete the header, fold the marked cells, and put our ending in place of sphinx-gallery's footer."""
    if not docname.startswith("tutorials/") or not Path(app.srcdir, f"{docname}.py").is_file():
        return
    everything = lessons.course(app)
    (lesson,) = (each for each in everything if docname == f"tutorials/{each.name}")
    for line, fault in lessons.faults(lesson):
        logger.warning(fault, location=f"{lesson.script}:{line}")

    text = re.split(r"\.\. rst-class:: sphx-glr-timing|\.\. _sphx_glr_download_", source[0])[0]
    text = _SCRATCH.sub("", _SCRIPT.sub("", _CHATTER.sub("", text)))
    text = re.sub(r"\.\. only:: html\n\n +\.\. note::\n(?: .*\n|\n)*", "", text, count=1)
    text = folds.fold(lesson, text, was_run=lesson.name not in not_run)
    for pattern, addition in [
        (r"^===+\n", _status(app, lesson, lessons.download_names(everything)[lesson.name])),
        (r"^\.\. lesson::\n(?: .*\n|\n)*", textwrap.indent(course.facts(lesson, everything), "   ")),
    ]:
        if found := re.search(pattern, text, re.MULTILINE):
            text = f"{text[: found.end()]}\n{addition}\n{text[found.end() :]}"
    source[0] = text + course.ending(lesson, everything)


def setup(app: Sphinx) -> ExtensionMetadata:
    app.setup_extension("sphinx_design")
    app.setup_extension("stowsite.course")
    app.add_config_value("lessons_folder", "", "")
    app.connect("config-inited", choose, priority=5)  # before sphinx-gallery reads its settings
    app.connect("source-read", finish_page)
    return {}
