"""Run the code of one page, in order, in a process and a folder of its own."""

import contextlib
import doctest
import faulthandler
import multiprocessing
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


def run_page(blocks: list[Block]) -> list[str]:
    """Return a failure report for each block; an empty one means that it passed.

    Pages change process-wide settings to demonstrate them, and importing a library changes what
    ``torch.load`` allows, so no two pages share a process. The fork server imports torch only once.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torchstow"])
    with ProcessPoolExecutor(1, mp_context=context) as pool:
        try:
            return pool.submit(_run_here, blocks).result()
        except BrokenProcessPool:
            return ["the process that ran this page died; its traceback is above"] * len(blocks)


def _run_here(blocks: list[Block]) -> list[str]:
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


def _doctest(text: str, namespace: dict[str, Any]) -> str:
    # A traceback through an earlier block's function finds its source by the test's name.
    test = doctest.DocTestParser().get_doctest(text, {}, f"block-{id(text)}", None, 0)
    test.globs = namespace  # get_doctest would copy it
    report: list[str] = []
    doctest.DocTestRunner(verbose=False, optionflags=FLAGS).run(test, out=report.append, clear_globs=False)
    return "".join(report)


def _script(text: str, namespace: dict[str, Any]) -> str:
    try:
        exec(compile(text, "<page>", "exec"), namespace)
    except (Exception, SystemExit):
        return traceback.format_exc()
    return ""
