"""Write what a reader downloads: each tutorial's notebook, from its parsed page, and its script.

sphinx-gallery converts prose with regular expressions, which leaves roles, tables and directives in the
notebook as raw reStructuredText. Its own notebooks go unused.
"""

from pathlib import Path

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.util.typing import ExtensionMetadata

from stowsite import lessons
from stowsite.lessons import TRACKS, Lesson
from stowsite.prose import START, Markdown
from stowsite.repository import install_cell

KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}
WELCOME = """\
# Torchstow: the course

Open a lesson, and run its cells from the top with Shift+Enter. Change whatever you like, and run a cell
again. A comment such as `# try 2 or 8` suggests where to begin.

Lessons write their files under `saved`, which you can delete at any time. Plotting code is collapsed to one
line, and a click opens it. Each lesson ends with an exercise, and a check that gives hints."""


def _write(path: Path, cells: list[nbformat.NotebookNode]) -> None:
    for number, cell in enumerate(cells):
        cell.id = f"cell-{number}"  # random by default, which would change the file on every build
    nbformat.write(new_notebook(cells=cells, metadata={"kernelspec": KERNEL}), path)


def _collapsed(code: str) -> nbformat.NotebookNode:
    """JupyterLab shows only the first line of such a cell, and Colab only a title."""
    return new_code_cell(code, metadata={"jupyter": {"source_hidden": True}, "cellView": "form"})


def _cells(env: BuildEnvironment, lesson: Lesson, notebooks: dict[str, str]) -> list[nbformat.NotebookNode]:
    docname = f"tutorials/{lesson.name}"
    cells: list[nbformat.NotebookNode] = []
    for text, is_code, folded_as in Markdown(env, docname, notebooks).pieces(env.get_doctree(docname)):
        if is_code:
            cells.append(_collapsed(f"# {folded_as}\n{text}") if folded_as else new_code_cell(text))
        elif cells and cells[-1].cell_type == "markdown" and not text.startswith("## "):
            cells[-1].source += f"\n\n{text}"
        else:
            cells.append(new_markdown_cell(text))
    cells.insert(1, _collapsed(install_cell(env.config.repository, lessons.to_install(lesson.script))))
    return cells


def write_notebooks(app: Sphinx, env: BuildEnvironment) -> None:
    folder, course = Path(app.srcdir, "tutorials", "notebooks"), lessons.course(app)
    names = lessons.download_names(course)
    notebooks = {name: f"{stem}.ipynb" for name, stem in names.items()}
    for lesson in course:
        _write(folder / notebooks[lesson.name], _cells(env, lesson, notebooks))
        script = "".join(cell.source for cell in lesson.readers_cells).rstrip() + "\n"
        (folder.with_name("scripts") / f"{names[lesson.name]}.py").write_text(script, encoding="utf-8")
    cells = [new_markdown_cell(WELCOME)]
    for key, (title, introduction) in TRACKS.items():
        links = [
            f"1. [{lesson.title}]({notebooks[lesson.name]}): {lesson.summary.replace('``', '`')} "
            f"*About {lesson.duration}.*"
            for lesson in course
            if lesson.track == key
        ]
        cells += [new_markdown_cell("\n".join([f"## {title}", "", introduction, "", *links]))] * bool(links)
    _write(folder / START, cells)


def setup(app: Sphinx) -> ExtensionMetadata:
    app.connect("env-updated", write_notebooks)
    return {}
