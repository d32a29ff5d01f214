"""Read what a tutorial's script declares: its place in the course, what it needs, and its cells' marks."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sphinx.application import Sphinx
from sphinx.errors import ExtensionError

#: Each track's title and introduction, in the order of the course.
TRACKS = {
    "start": (
        "Start here",
        "Save a model, get it back, resume it, and build on it. No background is needed.",
    ),
    "loading": ("Loading big models", "Open a model without holding it twice, or without holding it at all."),
    "files": ("Safe files", "What a checkpoint holds, and how to survive strangers, crashes and damage."),
    "quantization": ("Quantization", "Store each weight in a few bits, and know what that costs."),
    "shipping": ("Shipping", "Turn a model into a file that runs without your Python code."),
    "machines": ("Many machines", "Save and resume jobs that are too large, or too costly, to stop."),
}
#: The words that may follow ``# %%``. A cell without one is part of the lesson.
MARKS = ("", "helper", "plot", "checks", "checker", "exercise", "solution")
#: A tutorial that declares at most this many seconds is light: the tests run each of its cells twice.
LIGHT_SECONDS = 20


@dataclass(frozen=True)
class Cell:
    """The part of a script from one ``# %%`` line to the next."""

    line: int
    mark: str
    title: str
    source: str

    @property
    def assertions(self) -> list[ast.Assert]:
        return [node for node in ast.walk(ast.parse(self.source)) if isinstance(node, ast.Assert)]


@dataclass(frozen=True)
class Lesson:
    """One tutorial, as its script describes it."""

    script: Path
    title: str
    summary: str
    track: str
    order: int
    seconds: int
    read_first: tuple[str, ...]
    cells: tuple[Cell, ...]

    @property
    def name(self) -> str:
        return self.script.stem

    @property
    def duration(self) -> str:
        minutes = round(self.seconds / 60)
        if self.seconds < 60:
            return f"{self.seconds} seconds"
        return "a minute" if minutes == 1 else f"{minutes} minutes"

    def cell_at(self, line: int) -> Cell:
        return [cell for cell in self.cells if cell.line < line][-1]


def read(script: Path) -> Lesson:
    text = script.read_text(encoding="utf-8")
    heading, summary, *_ = (ast.get_docstring(ast.parse(text)) or "").split("\n\n")
    directive = re.search(r"^\.\. lesson::\n((?: +:.*\n)+)", text, re.MULTILINE)
    options = dict(re.findall(r":([\w-]+): +(.*)", directive[1])) if directive else {}
    if options.get("track") not in TRACKS or not all(
        options.get(name, "").isdecimal() for name in ("order", "seconds")
    ):
        raise ExtensionError(
            f"{script.name}: the docstring needs a `lesson` directive, with whole numbers for :order: and "
            f":seconds:, and a :track: out of {', '.join(TRACKS)}"
        )
    starts = list(re.finditer(r"^# %% *(\w*):? *(.*)", text, re.MULTILINE))
    ends = [*(start.start() for start in starts[1:]), len(text)]
    cells = [
        Cell(text.count("\n", 0, start.start()) + 1, start[1], start[2], text[start.start() : end])
        for start, end in zip(starts, ends, strict=True)
    ]
    return Lesson(
        script,
        title=heading.splitlines()[0],
        summary=" ".join(summary.split()),
        track=options["track"],
        order=int(options["order"]),
        seconds=int(options["seconds"]),
        read_first=tuple(options.get("read-first", "").split()),
        cells=(Cell(0, "", "", text[: starts[0].start()]), *cells),
    )


def course(app: Sphinx) -> list[Lesson]:
    """Every tutorial, in the order in which to read them."""
    folder = Path(app.srcdir, app.config.sphinx_gallery_conf["examples_dirs"])
    lessons = map(read, sorted(folder.glob("*.py")))
    return sorted(lessons, key=lambda lesson: (list(TRACKS).index(lesson.track), lesson.order))


def requirements(script: Path) -> tuple[list[str], str | None]:
    """The packages and the Hub model in the script's ``lab.require`` call."""
    for node in ast.walk(ast.parse(script.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "lab.require":
            try:
                hub = {keyword.arg: ast.literal_eval(keyword.value) for keyword in node.keywords}.get("hub")
                return [ast.literal_eval(argument) for argument in node.args], hub
            except ValueError:
                raise ExtensionError(f"{script.name}: give lab.require literal strings") from None
    return [], None


def to_install(script: Path) -> dict[str, str]:
    """The script's packages: the name that Python imports, and the one that pip knows."""
    return {name: {"llama_cpp": "llama-cpp-python"}.get(name, name) for name in requirements(script)[0]}


def faults(lesson: Lesson) -> Iterator[tuple[int, str]]:
    """Yield the line and a description of each place where the script breaks the course's conventions."""
    for cell in lesson.cells:
        if cell.mark not in MARKS:
            yield cell.line, f"{cell.mark!r} is not a cell's mark: choose from {', '.join(MARKS[1:])}"
        for assertion in cell.assertions:
            line = cell.line + assertion.lineno - 1
            if assertion.msg is None:
                yield line, "an assertion has no message: say what was expected"
            if cell.mark not in ("checks", "checker", "solution"):
                yield line, "an assertion is in the lesson: move it to a `# %% checks` cell"
        if "lab.figure(" in cell.source and cell.mark not in ("plot", "helper", "solution"):
            yield cell.line, "plotting code is in the lesson: move it to a `# %% plot` cell"
