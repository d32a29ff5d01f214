"""Fold a tutorial's marked cells, so that the lesson is what a reader sees.

This works on the reStructuredText that sphinx-gallery writes, in which a comment gives each block's line
in the script. Each marked cell goes into a container of the class ``cell-MARK``, which the notebooks read.
"""

import itertools
import re
import textwrap

from stowsite.lessons import Cell, Lesson

TITLES = {
    "plot": "Plotting code",
    "checks": "What this build checked",
    "solution": "Solution",
}
_BLOCK = re.compile(r"^\.\. GENERATED FROM PYTHON SOURCE LINES (\d+)-\d+\n", re.MULTILINE)
_CODE = re.compile(r"^\.\. code-block:: Python\n(?: .*\n|\n)*", re.MULTILINE)


def _inside(directive: str, text: str) -> str:
    return f"\n.. {directive}\n\n{textwrap.indent(text, '   ')}\n"


def _fold(cell: Cell, text: str, was_run: bool) -> str:
    if cell.mark == "trials":
        return ""
    if cell.mark not in (*TITLES, "exercise"):
        return text
    code = _CODE.search(text)
    split = code.end() if code else len(text)
    source, output = text[:split], text[split:]
    if cell.mark == "exercise":
        return _inside("container:: cell-exercise", source)
    title = cell.title or TITLES[cell.mark]
    if cell.mark == "checks" and not was_run:
        title = "Checks, which this build did not run"
    if cell.mark == "solution":
        source, output = text, ""
    folded = _inside(f"container:: fold cell-{cell.mark}", _inside(f"dropdown:: {title}", source))
    return f"{output}\n{folded}" if cell.mark == "plot" else f"{folded}\n{output}"


def fold(lesson: Lesson, page: str, was_run: bool) -> str:
    head, *rest = _BLOCK.split(page)
    blocks = zip(rest[::2], rest[1::2], strict=True)
    cells = itertools.groupby(blocks, lambda block: lesson.cell_at(int(block[0])))
    # An empty comment ends whatever came before, as the comments that were split off did.
    return head + "".join(
        "\n..\n\n" + _fold(cell, "\n..\n\n".join(text for _, text in group), was_run) for cell, group in cells
    )
