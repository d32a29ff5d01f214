"""Writes that a thread has yet to finish. Those to one place keep their order, and none fails unnoticed."""

import atexit
import concurrent.futures.thread  # noqa: F401  (its exit handler must be registered before ours, to run after)
import logging
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import PurePath
from typing import IO, Any

from torchstow.errors import CheckpointError
from torchstow.storage.locations import Location, Url, resolved
from torchstow.text import listing

Target = Location | IO[bytes]

_log = logging.getLogger("torchstow")
_unfinished: list["PendingWrite"] = []  # the oldest first
_failed: list["PendingWrite"] = []  # those that nobody has asked about
_exiting = False


def _address(target: Target) -> tuple[object, ...]:
    """A folder's address is the start of its files'. Case is ignored, as it is on macOS and Windows."""
    if not isinstance(target, PurePath | Url):
        return (id(target),)
    return PurePath((target.path if isinstance(target, Url) else str(resolved(target))).casefold()).parts


class PendingWrite(Future[None]):
    """A future that knows whether anybody has asked how it ended."""

    def __init__(self, target: Target, work: Callable[[], None]) -> None:
        super().__init__()
        self.target, self.address, self.asked = target, _address(target), False
        self.thread = threading.Thread(target=self._run, args=(work,), name="torchstow-save", daemon=False)

    def start(self) -> None:
        self.set_running_or_notify_cancel()
        _unfinished.append(self)
        if _exiting:  # nothing would wait for a thread
            self.thread, work = threading.current_thread(), self.thread
            work.run()
        else:
            try:
                self.thread.start()
            except RuntimeError:  # the system has no thread to spare
                _unfinished.remove(self)
                raise

    def _run(self, work: Callable[[], None]) -> None:
        try:
            wait_for(self.target)
            work()
        except BaseException as error:
            _log.error("Writing %s failed: %r", self.target, error)
            _failed.append(self)
            self.set_exception(error)
        else:
            self.set_result(None)
        finally:
            _unfinished.remove(self)

    def wait(self) -> bool:
        """Return whether it succeeded, once it has ended. That doesn't count as asking.

        ``Thread.join`` would not do: once Ctrl-C has interrupted it, older Pythons take the thread for ended.
        """
        return super().exception() is None

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.asked = True
        with suppress(ValueError):
            _failed.remove(self)
        return error

    def result(self, timeout: float | None = None) -> None:
        if (error := self.exception(timeout)) is not None:
            raise error


def wait_for(target: Target) -> None:
    """Return when the writes that were started earlier to this place, or in or around it, have ended."""
    for write in _unfinished[:]:
        if write.thread is threading.current_thread():
            return
        if all(mine == theirs for mine, theirs in zip(_address(target), write.address, strict=False)):
            write.wait()


def _unreported() -> list[str]:
    given_up = [write for write in _unfinished if not write.done()]
    return [str(write.target) for write in (*given_up, *_failed)]


def _wait_at_exit() -> None:
    global _exiting
    _exiting = True
    try:
        for write in _unfinished[:]:
            write.wait()
    except (KeyboardInterrupt, SystemExit):
        _log.warning("A checkpoint is still being written. Press Ctrl-C again to give it up.")
        for write in _unfinished[:]:
            write.wait()
    if multiprocessing.parent_process() and (names := _unreported()):  # a forked one never reaches atexit
        raise CheckpointError(f"The background save of {listing(names)} failed.")


class _FailingStream:
    """Stands for stderr. If the last flush of that fails, Python exits with status 120.

    An exit handler has no other way to set the status, but for ``os._exit``, which skips all later cleanup.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._stream.flush()
        if sys.is_finalizing():
            raise OSError("A background save failed.")


def _report_at_exit() -> None:
    if names := _unreported():
        _log.error("The background save of %s did not succeed, so the exit status is 120.", listing(names))
        sys.stderr = _FailingStream(sys.stderr)


def _disown() -> None:
    """A forked child has none of its parent's threads, so these writes would never end there."""
    for write in _unfinished:
        Future.__init__(write)  # the parent's thread may have held its lock
        write.set_exception(CheckpointError(f"{write.target} is being written by the parent process."))
    for write in (*_unfinished, *_failed):
        write.asked = True
    _unfinished.clear()
    _failed.clear()


# By the time of atexit, thread pools refuse work, and an upload needs them.
threading._register_atexit(_wait_at_exit)  # type: ignore[attr-defined]
atexit.register(_report_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
