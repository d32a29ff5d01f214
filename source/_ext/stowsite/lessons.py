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
    "quantization": (
        "Making it smaller",
        "Fit a model into the size that you have, and know what that costs. The first two lessons are the "
        "main road, and the rest look inside.",
    ),
    "shipping": ("Shipping", "Turn a model into a file that runs without your Python code."),
    "machines": ("Many machines", "Save and resume jobs that are too large, or too costly, to stop."),
}
#: The words that may follow ``# %%``. A cell without one is part of the lesson.
MARKS = ("", "plot", "checks", "exercise", "solution", "trials")
#: A tutorial that declares at most this many seconds is light: the tests play a reader of its notebook.
LIGHT_SECONDS = 20
#: The folder, beside the notebooks, under which lessons write their files.
FILES = "saved"
#: A line that invites the reader to change its value, such as ``bits = 4  # try 2 or 8``.
_INVITATION = re.compile(r"^(\w+) = .*  # try (.*)$", re.MULTILINE)


@dataclass(frozen=True)
class Cell:
    """The part of a script from one ``# %%`` line to the next."""

    line: int
    mark: str
    title: str
    source: str

    @property
    def statements(self) -> list[ast.stmt]:
        return ast.parse(self.source).body

    @property
    def check_call(self) -> ast.Call | None:
        """The call of an imported check, with which an exercise ends."""
        imports = (each for each in self.statements if isinstance(each, ast.ImportFrom))
        imported = {alias.name for each in imports for alias in each.names}
        match self.statements:
            case [*_, ast.Expr(ast.Call(ast.Name(name), [_, *_]) as call)] if name in imported:
                return call
        return None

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

    @property
    def readers_cells(self) -> list[Cell]:
        """What a download runs. Our checks hold only for our values, and the answer is the reader's."""
        return [cell for cell in self.cells if cell.mark in ("", "plot", "exercise")]

    @property
    def solution(self) -> str:
        return "".join(cell.source for cell in self.cells if cell.mark == "solution")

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
    return read_all(Path(app.config.lessons_folder))


def read_all(folder: Path) -> list[Lesson]:
    lessons = map(read, sorted(folder.glob("*.py")))
    return sorted(lessons, key=lambda lesson: (list(TRACKS).index(lesson.track), lesson.order))


def download_names(course: list[Lesson]) -> dict[str, str]:
    """For each lesson's name, one that sorts in the course's order: ``1.2_resume`` for ``plot_18_resume``."""
    return {
        lesson.name: f"{track}.{place}_{re.sub(r'^plot_([0-9]+_)?', '', lesson.name)}"
        for track, key in enumerate(TRACKS, start=1)
        for place, lesson in enumerate((each for each in course if each.track == key), start=1)
    }


def accept_invitations(code: str, which: int) -> str:
    """The code with other values, where it invites them: the first (0) or the last (-1) that it suggests."""

    def replace(line: re.Match[str]) -> str:
        offer = ast.parse(line[2], mode="eval").body
        values = offer.values if isinstance(offer, ast.BoolOp) else [offer]
        return f"{line[1]} = {ast.unparse(values[which])}"

    return _INVITATION.sub(replace, code)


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
    renamed = {"llama_cpp": "llama-cpp-python", "sklearn": "scikit-learn"}
    return {name: renamed.get(name, name) for name in requirements(script)[0]}


def faults(lesson: Lesson) -> Iterator[tuple[int, str]]:
    """Yield the line and a description of each place where the script breaks the course's conventions."""
    marks = [cell.mark for cell in lesson.cells if cell.mark in ("exercise", "solution", "trials")]
    if marks and marks != ["exercise", "solution", "trials"]:
        yield 1, "an exercise is three cells: `# %% exercise`, `# %% solution` and `# %% trials`"
    for cell in lesson.cells:
        if cell.mark == "exercise" and not cell.check_call:
            yield cell.line, "an exercise must import its check, and end by calling it"
        if cell.source.count("  # try ") != len(_INVITATION.findall(cell.source)):
            yield cell.line, "an invitation must be a whole line, such as `bits = 4  # try 2 or 8`"
        if cell.mark not in MARKS:
            yield cell.line, f"{cell.mark!r} is not a cell's mark: choose from {', '.join(MARKS[1:])}"
        for assertion in cell.assertions:
            line = cell.line + assertion.lineno - 1
            if assertion.msg is None:
                yield line, "an assertion has no message: say what was expected"
            if cell.mark != "checks":
                yield line, "an assertion is in the lesson: move it to a `# %% checks` cell"
        if "lab.figure(" in cell.source and cell.mark not in ("plot", "solution"):
            yield cell.line, "plotting code is in the lesson: move it to a `# %% plot` cell"
