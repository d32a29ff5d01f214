"""Measure what a function costs in memory, in a process that has done nothing else.

Measuring in place misleads: the allocator reuses what earlier work freed. Starting Python and importing
torch for every measurement is slow, so one idle server does that once and forks a child for each.
"""

import atexit
import contextlib
import ctypes
import gc
import inspect
import os
import pickle
import re
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import cloudpickle

from torchstow.lab.needs import Unavailable


@dataclass(frozen=True)
class Reading:
    """Growth since the function started, in bytes."""

    anonymous: int
    """Memory that belongs to this process alone, and that the system cannot drop."""
    file_backed: int
    """Resident pages of mapped files, program code aside. The system can drop and share these."""
    peak: int
    """The most that the two together ever reached."""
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
    """Run ``work(*args)`` in a fresh process and return how much its memory grew. Linux only.

    What ``work`` returns is kept alive for the last reading, and then passed to ``report``, whose value
    comes back as ``result``. If ``work`` is a generator function, each ``yield label`` takes a reading
    too. Not counted: ``setup()``, and the globals and imports that ``work`` refers to, which are copied
    to the process first.

    Raises:
        RuntimeError: with the traceback if the function fails, or the signal if its process is killed.
    """
    global _server
    if sys.platform != "linux":
        raise Unavailable("The memory probe reads /proc, so it needs Linux.")
    job = cloudpickle.dumps((work, args, setup, report))
    if _server is None or _server.poll() is not None:
        command = [sys.executable, "-c", f"from {__name__} import _serve; _serve()"]
        # In a session of its own, or Jupyter's interrupt would end it just as the next call begins.
        _server = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
    assert _server.stdin
    assert _server.stdout
    try:
        pickle.dump((job, os.getcwd(), sys.path, dict(os.environ)), _server.stdin)
        _server.stdin.flush()
        status, answer = pickle.load(_server.stdout)
    except BaseException:  # after an interrupt, the next call would read this call's answer
        _stop()
        raise
    if status < 0:
        cause = signal.strsignal(-status)
        raise RuntimeError(f"The probed function was killed by signal {-status}: {cause}.")
    if status != 0:
        detail = answer.decode(errors="replace")
        raise RuntimeError(f"The probed function ended with status {status}.\n{detail}")
    return pickle.loads(answer)


_server: subprocess.Popen[bytes] | None = None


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


def _run_child(pipe: int, job: bytes, cwd: str, path: list[str], environ: dict[str, str]) -> NoReturn:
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
        with os.fdopen(pipe, "wb") as file:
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
    # Free pages that glibc still holds would be reused without showing up as growth.
    getattr(ctypes.CDLL(None), "malloc_trim", lambda pad: 0)(0)
    Path("/proc/self/clear_refs").write_text("5")  # restart the high-water mark from here
    anonymous, files, _, _ = _resident()
    seconds = 0.0

    def read() -> Reading:
        anonymous_now, files_now, code_now, highest = _resident()
        grown = anonymous_now - anonymous, files_now - files
        return Reading(*grown, max(highest - code_now - anonymous - files, sum(grown)), seconds)

    steps = {}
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
    return Usage(**vars(read()), steps=steps, result=report(value) if report else None)


_MAPPING = re.compile(
    r"^[0-9a-f]+-[0-9a-f]+ \S+ \S+ \S+ \S+ *(.*)\n(?:.*\n)*?Rss: +(\d+) kB\n(?:.*\n)*?Anonymous: +(\d+) kB",
    re.MULTILINE,
)
_CODE = re.compile(r"\.so(\.\d+)*( \(deleted\))?$|/python[\d.]*$")


def _resident() -> tuple[int, int, int, int]:
    """Resident bytes: anonymous, of data files, of program code, and the high-water mark of all three."""
    status = Path("/proc/self/status").read_text(errors="replace")
    kib = {name: int(value) for name, value in re.findall(r"^(\w+):\s+(\d+) kB", status, re.MULTILINE)}
    files = code = 0
    for name, resident, private in _MAPPING.findall(Path("/proc/self/smaps").read_text(errors="replace")):
        if _CODE.search(name):
            code += int(resident) - int(private)
        else:
            files += int(resident) - int(private)
    return kib["RssAnon"] * 1024, files * 1024, code * 1024, kib["VmHWM"] * 1024
