"""Run the code of one page, in order, in a process and a folder of its own."""

import contextlib
import doctest
import faulthandler
import multiprocessing
import os
import re
import sys
import tempfile
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, NamedTuple

FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


class Block(NamedTuple):
    text: str
    is_doctest: bool


class Outcome(NamedTuple):
    failure: str  # a report; empty if the block passed
    session: str = ""  # a doctest's code, with the output that it really gave
    tracebacks: tuple[str, ...] = ()  # of each example that raised as it should, in full


def run_page(blocks: list[Block]) -> list[Outcome]:
    """Run each block.

    Pages change process-wide settings to demonstrate them, and importing a library changes what
    ``torch.load`` allows, so no two pages share a process. The fork server imports torch only once;
    Windows has none.
    """
    context = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
    context.set_forkserver_preload(["torch", "torchstow"])
    with ProcessPoolExecutor(1, mp_context=context) as pool:
        try:
            return pool.submit(_run_here, blocks).result()
        except BrokenProcessPool:
            return [Outcome("the process that ran this page died; its traceback is above")] * len(blocks)


def _run_here(blocks: list[Block]) -> list[Outcome]:
    import torch

    faulthandler.enable()
    torch.manual_seed(0)
    # A warning is part of what a reader sees, so it is part of the output that is checked.
    warnings.simplefilter("ignore")
    warnings.simplefilter("always", UserWarning)
    warnings.showwarning = _print_warning
    # Classes defined on the page must pickle as they would in an interactive session.
    main = sys.modules["__main__"] = type(sys)("__main__")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        return [(_doctest if block.is_doctest else _script)(block.text, vars(main)) for block in blocks]


def _print_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    print(f"{category.__name__}: {message}")


class _Recorder(doctest.OutputChecker):
    """Keeps each example's output, or if it raised, the error's message."""

    def __init__(self) -> None:
        self.outputs: list[str] = []

    def check_output(self, want: str, got: str, optionflags: int) -> bool:
        self.outputs.append(got)
        return super().check_output(want, got, optionflags)


class _Runner(doctest.DocTestRunner):
    """Keeps the whole traceback of each example that raised."""

    tracebacks: tuple[str, ...] = ()

    def report_success(self, out: Any, test: doctest.DocTest, example: doctest.Example, got: str) -> None:
        if example.exc_msg is not None:
            self.tracebacks += (got,)


def _session(examples: list[doctest.Example], outputs: list[str]) -> str:
    lines = []
    for example, output in zip(examples, outputs, strict=True):
        first, *rest = re.sub(r" *# doctest: .*", "", example.source).splitlines()
        lines += [f">>> {first}", *(f"... {line}".rstrip() for line in rest)]
        lines += ["Traceback (most recent call last):"] * (example.exc_msg is not None)
        # Terminal colours, and the folders of this build, mean nothing to a reader.
        output = re.sub(r"\x1b\[\d*m|/\S*/site-packages/", "", output).replace(os.getcwd() + os.sep, "")
        lines += [line.rstrip() for line in output.strip("\n").expandtabs(4).splitlines()]
    return "\n".join(lines)


def _doctest(text: str, namespace: dict[str, Any]) -> Outcome:
    # A traceback through an earlier block's function finds its source by the test's name.
    test = doctest.DocTestParser().get_doctest(text, {}, f"block-{id(text)}", None, 0)
    test.globs = namespace  # get_doctest would copy it
    report: list[str] = []
    runner = _Runner(recorder := _Recorder(), verbose=False, optionflags=FLAGS)
    runner.run(test, out=report.append, clear_globs=False)
    if report or len(recorder.outputs) != len(test.examples):
        return Outcome("".join(report))
    return Outcome("", _session(test.examples, recorder.outputs), runner.tracebacks)


def _script(text: str, namespace: dict[str, Any]) -> Outcome:
    try:
        exec(compile(text, "<page>", "exec"), namespace)
    except (Exception, SystemExit):
        return Outcome(traceback.format_exc())
    return Outcome("")
