"""Try a lesson as its readers will: without its folds, with wrong answers, and with values of their own.

The site's build does the first two during its own run of each lesson, and the tests do the third in Jupyter.
For a quick look without either, run ``python -m stowsite.rehearsal [--invited] SCRIPT``.
"""

import argparse
import ast
import contextlib
import io
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from stowsite import lessons
from stowsite.lessons import Cell, Lesson
from torchstow.lab.exercises import CORRECT, UNANSWERED, WrongAnswer

#: For each fold, the folds whose names it may use. A notebook has the plots, and none of the others.
_SEES = {"plot": {"plot"}, "checks": {"plot", "checks"}, "trials": {"trials"}}


class Rehearsal:
    """Follows one run of a lesson, and keeps from each cell the names that a reader would not have."""

    def __init__(self, lesson: Lesson, namespace: dict[str, Any]) -> None:
        self.cells = [cell for cell in lesson.cells[1:] if cell.statements]
        self.namespace = namespace
        self.before: dict[str, Any] = {}
        self.folded: dict[str, tuple[str, Any]] = {}  # by name: the fold that last bound it, and its value

    def after(self, cell: Cell) -> list[str]:
        """Call this when a cell has run. It returns the faults that were found, and prepares for the next."""
        for name, value in self.namespace.items():
            is_new = name not in self.before or self.before[name] is not value
            if is_new and cell.mark in _SEES and not name.startswith("__"):
                self.folded[name] = cell.mark, value
            elif is_new:
                self.folded.pop(name, None)
        faults = list(self._try_answers(cell)) if cell.mark in ("exercise", "solution", "trials") else []
        following = next((each.mark for each in self.cells if each.line > cell.line), "")
        for name, (mark, value) in self.folded.items():
            if mark in _SEES.get(following, ()):
                self.namespace[name] = value
            else:
                self.namespace.pop(name, None)
        self.before = dict(self.namespace)
        return faults

    def explain(self, error: BaseException | None) -> list[str]:
        """Why a cell failed, if it was for want of a fold."""
        if isinstance(error, NameError) and error.name in self.folded:
            return [
                f"{error.name!r} comes from a `{self.folded[error.name][0]}` fold, which a reader may skip"
            ]
        return []

    def _try_answers(self, cell: Cell) -> Iterator[str]:
        (call,) = (each.check_call for each in self.cells if each.mark == "exercise")
        if call is None:
            return  # `lessons.faults` reports it

        def value(node: ast.expr) -> Any:
            return eval(ast.unparse(node), self.namespace)

        check, answers = value(call.func), [value(argument) for argument in call.args]
        from_lesson = {str(keyword.arg): value(keyword.value) for keyword in call.keywords}

        trials: list[tuple[Any, str]]  # the answers to give, and what the check must then say
        if cell.mark == "trials":
            declared = {name: value for name, (mark, value) in self.folded.items() if mark == "trials"}
            listed = [(answer, hint) for hint, answer in declared.get("wrong", {}).items()]
            if not listed:
                yield "the trials need `wrong`, a dict from the words of a hint to an answer that gets it"
            listed += [(answer, CORRECT) for answer in declared.get("right", [])]
            trials = [(answer if len(answers) > 1 else [answer], words) for answer, words in listed]
        elif cell.mark == "solution":  # which its cell has checked once already
            trials = [(answers, CORRECT)]
        elif callable(answers[0]):
            trials = [(answers, UNANSWERED), ([_raises], "reader's own"), ([_returns_nothing], "Not yet.")]
        else:
            trials = [(answers, UNANSWERED), *(([junk] * len(answers), "Not yet.") for junk in (None, "?"))]
        for given, expected in trials:
            said = _verdict(check, given, from_lesson)
            if expected not in said or (cell.mark == "trials" and (CORRECT in said) != (expected == CORRECT)):
                yield f"given {list(given)}, the check must say {expected!r}, and said: {said}"


def _raises(*args: Any) -> None:
    raise LookupError("the reader's own mistake")


def _returns_nothing(*args: Any) -> None:
    pass


def _verdict(check: Callable[..., None], answers: Any, from_lesson: dict[str, Any]) -> str:
    """What a reader is told. If a traceback would show the check's source, only that."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            check(*answers, **from_lesson)
        except Exception as error:
            if f", in {check.__name__}\n" in "".join(traceback.format_exception(error)):
                return "a traceback through the check, which gives the answer away"
            return f"Not yet. {error}" if isinstance(error, WrongAnswer) else str(error)
    return printed.getvalue()


def readers_session(cells: list[str], solution: str) -> list[str]:
    """What a curious reader runs, given a notebook's code, whose last cell is the exercise.

    They run each cell, and run it again with the first value that it invites. They go back to try the second
    values. At last they run the first cell again. After each round they paste the solution.
    """
    session = [code for cell in cells for code in (cell, lessons.accept_invitations(cell, 0))] + [solution]
    first, second = ([lessons.accept_invitations(cell, which) for cell in cells] for which in (0, -1))
    if changed := [number for number in range(len(cells)) if first[number] != second[number]]:
        session += [*second[changed[0] :], solution]
    return [*session, second[0], cells[-1], solution]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("script", type=lambda name: Path(name).resolve())
    parser.add_argument("--invited", action="store_true", help="run it with the other values that it invites")
    arguments = parser.parse_args()
    lesson = lessons.read(arguments.script)
    faults = list(lessons.faults(lesson))
    namespace = vars(module := type(sys)("__main__"))
    sys.modules["__main__"] = module  # so that the lesson's classes pickle as they do in a notebook
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        if arguments.invited:
            cells = [cell.source for cell in lesson.readers_cells[1:] if cell.statements]
            for number, code in enumerate(readers_session(cells, lesson.solution)):
                (file := Path(folder, f"cell-{number}.py")).write_text(
                    code, encoding="utf-8"
                )  # for tracebacks
                exec(compile(code, file, "exec"), namespace)
        else:
            rehearsal = Rehearsal(lesson, namespace)
            for cell in rehearsal.cells:
                try:
                    exec(compile("\n" * (cell.line - 1) + cell.source, lesson.script, "exec"), namespace)
                except NameError as error:
                    error.add_note("".join(rehearsal.explain(error)))
                    raise
                faults += [(cell.line, fault) for fault in rehearsal.after(cell)]
    for line, fault in faults:
        print(f"{lesson.script}:{line}: {fault}", file=sys.stderr)
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
