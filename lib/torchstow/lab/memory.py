"""Measure what a function costs in memory, in a process that has done nothing else.

Measuring in place misleads: the allocator reuses what earlier work freed. Starting Python and importing
torch for every measurement is slow, so on Linux one idle server does that once and forks a child for each.
Windows can't fork, and on macOS it isn't safe.
"""

import atexit
import contextlib
import gc
import inspect
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import cloudpickle

from torchstow.lab import resident
from torchstow.storage import system


@dataclass(frozen=True)
class Reading:
    """Growth since the function started, in bytes."""

    anonymous: int
    """Memory that belongs to this process alone, and that the system cannot drop."""
    file_backed: int
    """Resident pages of mapped files, which the system can drop and share. Linux leaves out program code."""
    peak: int
    """The most that the two together ever reached. On Windows and macOS, a very brief peak is missed."""
    seconds: float
    """Time spent in the function so far."""


@dataclass(frozen=True)
class Usage(Reading):
    """The last reading of a :func:`probe`, and what the function reported."""

    steps: dict[Any, Reading] = field(default_factory=dict, repr=False)
    """For a generator function, the reading at each ``yield label``."""
    result: Any = None
    """What ``report`` returned."""


def probe(
    work: Callable[..., Any],
    *args: Any,
    setup: Callable[[], Any] | None = None,
    report: Callable[[Any], Any] | None = None,
) -> Usage:
    """Run ``work(*args)`` in a fresh process and return how much its memory grew.

    What ``work`` returns is kept alive for the last reading, and then passed to ``report``, whose value
    comes back as ``result``. If ``work`` is a generator function, each ``yield label`` takes a reading
    too. Not counted: ``setup()``, and the globals and imports that ``work`` refers to, which are copied
    to the process first.

    Raises:
        RuntimeError: with the traceback if the function fails, or the signal if its process is killed.
    """
    request = cloudpickle.dumps((work, args, setup, report)), os.getcwd(), sys.path, dict(os.environ)
    status, answer = _in_forked_process(request) if sys.platform == "linux" else _in_new_process(request)
    if status < 0:
        cause = signal.strsignal(-status)
        raise RuntimeError(f"The probed function was killed by signal {-status}: {cause}.")
    if status != 0:
        detail = answer.decode(errors="replace")
        raise RuntimeError(f"The probed function ended with status {status}.\n{detail}")
    return pickle.loads(answer)


def _in_new_process(request: tuple[Any, ...]) -> tuple[int, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        (answer := Path(folder, "answer")).touch()
        program = f"from {__name__} import _run_once; _run_once()"
        child = subprocess.run([sys.executable, "-c", program, answer], input=pickle.dumps(request))
        return child.returncode, answer.read_bytes()


def _run_once() -> NoReturn:
    _run_child(sys.argv[1], *pickle.load(sys.stdin.buffer))


_server: subprocess.Popen[bytes] | None = None


def _in_forked_process(request: tuple[Any, ...]) -> tuple[int, bytes]:
    global _server
    if _server is None or _server.poll() is not None:
        command = [sys.executable, "-c", f"from {__name__} import _serve; _serve()"]
        # In a session of its own, or Jupyter's interrupt would end it just as the next call begins.
        _server = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
    assert _server.stdin
    assert _server.stdout
    try:
        pickle.dump(request, _server.stdin)
        _server.stdin.flush()
        return pickle.load(_server.stdout)
    except BaseException:  # after an interrupt, the next call would read this call's answer
        _stop()
        raise


@atexit.register
def _stop() -> None:
    global _server
    if _server is not None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(_server.pid, signal.SIGKILL)  # and the function that it is running
        _server.communicate()
        _server = None


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a probed function prints must stay out of the answers
    gc.collect()
    gc.freeze()
    while True:
        try:
            request = pickle.load(sys.stdin.buffer)
        except (EOFError, KeyboardInterrupt):
            return
        read_end, write_end = os.pipe()
        child = os.fork()
        if child == 0:
            _run_child(write_end, *request)
        os.close(write_end)
        with os.fdopen(read_end, "rb") as pipe:
            answer = pipe.read()
        pickle.dump((os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), answer), answers)
        answers.flush()


def _run_child(
    answer_to: int | str, job: bytes, cwd: str, path: list[str], environ: dict[str, str]
) -> NoReturn:
    status = 1
    try:
        try:
            os.chdir(cwd)
            sys.path[:] = path
            os.environ.clear()
            os.environ.update(environ)
            answer, status = cloudpickle.dumps(_measure(*pickle.loads(job))), 0
        except BaseException:
            answer = traceback.format_exc().encode()
        with open(answer_to, "wb") as file:
            file.write(answer)
        sys.stdout.flush()
    finally:
        os._exit(status)  # never return into the server's loop


def _measure(
    work: Callable[..., Any],
    args: tuple[Any, ...],
    setup: Callable[[], Any] | None,
    report: Callable[[Any], Any] | None,
) -> Usage:
    if setup is not None:
        setup()
    gc.collect()
    system.trim()  # free pages that the allocator still holds would be reused without showing up as growth
    steps, seconds = {}, 0.0
    with resident.gauge() as gauge:
        anonymous, files, _ = gauge()

        def read() -> Reading:
            anonymous_now, files_now, highest = gauge()
            grown = anonymous_now - anonymous, files_now - files
            return Reading(*grown, max(highest - anonymous - files, sum(grown)), seconds)

        started = time.perf_counter()
        value = work(*args)
        if inspect.isgenerator(value):
            generator = value
            try:
                while True:
                    label = next(generator)
                    seconds += time.perf_counter() - started
                    steps[label] = read()
                    started = time.perf_counter()
            except StopIteration as stop:
                value = stop.value
        seconds += time.perf_counter() - started
        last = read()
    return Usage(**vars(last), steps=steps, result=report(value) if report else None)
