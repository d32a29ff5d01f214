"""The notebooks that the built site offers, each in a real Jupyter kernel."""

import ast
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from stowsite import gallery, lessons, rehearsal
from torchstow.lab.exercises import CORRECT, UNANSWERED

pytestmark = [pytest.mark.site, pytest.mark.slow]
ROOT = Path(__file__).parents[2]
COURSE = lessons.read_all(ROOT / "tutorials")
NOTEBOOKS = {name: f"{stem}.ipynb" for name, stem in lessons.download_names(COURSE).items()}
LIGHT = [lesson for lesson in COURSE if lesson.seconds <= lessons.LIGHT_SECONDS]
EXPLAINED = re.compile(r"(Torchstow|Precision)Warning: |^Writing .* failed")  # lessons show these on purpose
each_lesson = pytest.mark.parametrize("lesson", COURSE, ids=lambda lesson: lesson.name)


def notebook_of(lesson, site):
    (path,) = site.glob(f"_downloads/*/{NOTEBOOKS[lesson.name]}")
    return nbformat.read(path, 4)


@each_lesson
def test_notebook_is_the_readers_code_in_clean_markdown(lesson, site):
    notebook = notebook_of(lesson, site)
    nbformat.validate(notebook)
    install, *code = (cell for cell in notebook.cells if cell.cell_type == "code")
    prose = "\n\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    assert "pip install" in install.source
    expected = [ast.unparse(each) for cell in lesson.readers_cells[1:] for each in cell.statements]
    assert [ast.unparse(each) for cell in code for each in ast.parse(cell.source).body] == expected
    assert not re.findall(r":\w+:`|^\s*\.\. |`_\b|(?<!`)``(?!`)|^[=~-]{4,}$", prose, re.MULTILINE)
    assert "**tl;dr" in notebook.cells[0].source
    assert "You will learn" in prose
    assert re.search(r"^## Exercise.*<summary>Solution.*```python", prose, re.MULTILINE | re.DOTALL)
    assert "from torchstow.lab.exercises" in code[-1].source
    assert not code[-1].metadata


def test_the_notebooks_sort_in_the_courses_order_and_no_link_is_broken(site):
    links = {
        path.name: re.findall(r"\]\(([\w.]+\.ipynb)\)", path.read_text())
        for path in sorted(ROOT.glob("source/tutorials/notebooks/*.ipynb"))
    }
    start, *others = sorted(links, key=lambda name: [int(part) for part in name.split("_")[0].split(".")])
    assert links[start] == others == [NOTEBOOKS[lesson.name] for lesson in COURSE]
    assert all(found and set(found) <= links.keys() for found in links.values())


@pytest.mark.parametrize("lesson", LIGHT, ids=lambda lesson: lesson.name)
def test_notebook_survives_a_curious_reader(lesson, site, tmp_path, monkeypatch):
    """The heavy ones have just run in the build, and their notebooks are the same code."""
    if reason := gallery.why_not(lesson.script):  # raises for whatever CI must have
        pytest.skip(f"not run: {reason}")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = notebook_of(lesson, site)
    install, *code = (cell.source for cell in notebook.cells if cell.cell_type == "code")
    assert any("  # try " in cell for cell in code), "the lesson invites no change"
    session = [install, *rehearsal.readers_session(code, lesson.solution)]
    notebook.cells = [nbformat.v4.new_code_cell(cell) for cell in session]
    NotebookClient(
        notebook, timeout=900, startup_timeout=300, resources={"metadata": {"path": tmp_path}}
    ).execute()

    for cell in notebook.cells:
        printed = "".join(output.get("text", "") for output in cell.outputs)
        assert (CORRECT in printed) == (cell.source == lesson.solution), printed
        assert (UNANSWERED in printed) == (cell.source == code[-1]), printed
    outputs = [output for cell in notebook.cells for output in cell.outputs]
    red = [output.text for output in outputs if output.get("name") == "stderr"]
    assert not [text for text in red if not EXPLAINED.search(text)], "the reader sees a red block"
    assert any("image/png" in output.get("data", {}) for output in outputs), "no plot was shown"
    assert {path.name for path in tmp_path.iterdir()} <= {lessons.FILES}, "files lie beside the notebook"


@each_lesson
def test_page_shows_no_path_of_the_checkout(lesson, site):
    page = (site / "tutorials" / f"{lesson.name}.html").read_text()
    assert not [path for path in (f"{ROOT}/", "/site-packages/") if path in page]
