"""The notebooks that the built site offers, each in a real Jupyter kernel."""

import ast
import copy
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from stowsite import gallery, lessons

pytestmark = [pytest.mark.site, pytest.mark.slow]
SCRIPTS = sorted((Path(__file__).parents[2] / "tutorials").glob("*.py"))
LIGHT = [script for script in SCRIPTS if lessons.read(script).seconds <= lessons.LIGHT_SECONDS]
each_script = pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)


def notebook_of(script, site):
    (path,) = site.glob(f"_downloads/*/{script.stem}.ipynb")
    return nbformat.read(path, 4)


@each_script
def test_notebook_is_the_whole_script_in_clean_markdown(script, site):
    notebook = notebook_of(script, site)
    nbformat.validate(notebook)
    install, *code = (cell.source for cell in notebook.cells if cell.cell_type == "code")
    prose = "\n\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    assert "pip install" in install
    statements = ast.parse(script.read_text()).body[1:]  # after the docstring
    assert list(map(ast.unparse, ast.parse("\n".join(code)).body)) == list(map(ast.unparse, statements))
    assert not re.findall(r":\w+:`|^\s*\.\. |`_\b|(?<!`)``(?!`)|^[=~-]{4,}$", prose, re.MULTILINE)
    assert "**tl;dr" in notebook.cells[0].source
    assert "You will learn" in prose
    assert re.search(r"^## Exercise.*<summary>Solution", prose, re.MULTILINE | re.DOTALL)
    *_, answer, solution = (cell for cell in notebook.cells if cell.cell_type == "code")
    assert "check(" in answer.source
    assert not answer.metadata
    assert solution.metadata.jupyter.source_hidden


def test_the_start_notebook_links_to_every_lesson_and_no_link_is_broken(site):
    folder = Path(__file__).parents[2] / "source" / "tutorials"
    links = {
        path.name: set(re.findall(r"\]\((\w+\.ipynb)\)", path.read_text())) for path in folder.glob("*.ipynb")
    }
    assert links["00_start.ipynb"] == {f"{script.stem}.ipynb" for script in SCRIPTS}
    assert all(found and found <= links.keys() for found in links.values())


@pytest.mark.parametrize("script", LIGHT, ids=lambda script: script.stem)
def test_notebook_runs_with_each_cell_twice(script, site, tmp_path, monkeypatch):
    """The heavy ones have just run in the build, and their notebooks are the same code."""
    if reason := gallery.why_not(script):  # raises for whatever CI must have
        pytest.skip(f"not run: {reason}")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = notebook_of(script, site)
    notebook.cells = [copy.deepcopy(cell) for cell in notebook.cells for _ in range(2)]
    for number, cell in enumerate(notebook.cells):
        cell.id = f"cell-{number}"
    NotebookClient(
        notebook, timeout=900, startup_timeout=300, resources={"metadata": {"path": tmp_path}}
    ).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs), "no plot was shown"
    assert not list(tmp_path.iterdir()), "files were left beside the notebook"


@each_script
def test_page_shows_no_path_of_the_checkout(script, site):
    page = (site / "tutorials" / f"{script.stem}.html").read_text()
    assert not [path for path in (f"{script.parent}/", "/site-packages/") if path in page]
