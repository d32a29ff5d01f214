"""Locks that the system drops when their process dies, and the one writer of a folder."""

import errno
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from pathlib import Path

from torchstow.errors import CheckpointError
from torchstow.storage import atomic
from torchstow.storage.locations import Location

# Locks that the system drops when their process dies.
#
# A lock is a file of its own, opened for writing. NFS gives an exclusive lock only on such a descriptor, and
# on SMB a lock on a data file would block writes through every other descriptor (see flock(2)).

try:
    import fcntl
except ImportError:  # Windows
    fcntl = None  # type: ignore[assignment]


class Lock(Enum):
    """How an attempt to lock went."""

    TAKEN = "taken"
    BUSY = "held by another"
    UNAVAILABLE = "this system or file system has no locks"


_open: set[int] = set()  # the descriptors of the lock files that this process has open


def _let_go() -> None:
    """A forked child shares its parent's locks. A data loader's worker would keep them after a crash."""
    for fd in _open:
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), fd, inheritable=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go)


def _flock(fd: int, wait: bool) -> Lock:
    if fcntl is None:
        return Lock.UNAVAILABLE
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError as error:
        return Lock.BUSY if error.errno in (errno.EAGAIN, errno.EACCES) else Lock.UNAVAILABLE
    return Lock.TAKEN


def _still_named(fd: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(fd), path.stat())
    except FileNotFoundError:
        return False


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[Lock]:
    """Hold the lock file at ``path`` for the block. It is created, and if it was taken, removed after."""
    while True:
        fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        _open.add(fd)
        try:
            outcome = _flock(fd, wait)
            # The holder before us removes the file as it leaves. A lock on that file guards nothing.
            if outcome is Lock.TAKEN and not _still_named(fd, path):
                continue
            try:
                yield outcome
            finally:
                if outcome is Lock.TAKEN and _still_named(fd, path):
                    with suppress(OSError):
                        path.unlink()
            return
        finally:
            _open.discard(fd)
            os.close(fd)


# One writer for a folder, for as long as that writer lives.
#
# A disk has locks for this. An object store has none, so there the writer keeps rewriting a small file. A
# newcomer who finds that file watches it: if it changes, its writer is alive.

#: Seconds between two signs of life. After three such spans without one, a writer counts as dead.
HEARTBEAT = 5.0


class BusyError(CheckpointError):
    """Another writer has the folder."""

    def __init__(self, folder: Location) -> None:
        super().__init__(
            f"{folder} is in use by another Run, in this process or another. Close that one, give this one "
            "a folder of its own, or pass read_only=True if it only reads."
        )


def _read(file: Location) -> bytes:
    try:
        return file.read_bytes()
    except FileNotFoundError:
        return b""


@contextmanager
def _lease(file: Location) -> Iterator[Callable[[], None]]:
    if seen := _read(file):
        for _ in range(6):
            time.sleep(HEARTBEAT / 2)
            if (now := _read(file)) and now != seen:
                raise BusyError(file.parent)
    token, process, ending = secrets.token_hex(16).encode(), os.getpid(), threading.Event()

    def confirm() -> None:
        if (holder := _read(file)) and not holder.startswith(token):
            raise BusyError(file.parent)

    def sign() -> None:
        atomic.replace_bytes(file, token + b" %d\n" % time.time_ns())

    def keep_signing() -> None:
        while not ending.wait(HEARTBEAT):
            with suppress(Exception):  # the writer's own `confirm` and writes report what is wrong
                confirm()
                sign()

    sign()
    (heart := threading.Thread(target=keep_signing, daemon=True)).start()
    try:
        yield confirm
    finally:
        ending.set()
        if os.getpid() == process:
            heart.join()
            with suppress(Exception):  # a file that is left only makes the next writer wait
                confirm()
                file.unlink()


@contextmanager
def sole_writer(folder: Location) -> Iterator[Callable[[], None]]:
    """Hold a folder, or raise :class:`BusyError`. It yields a function that raises the same if the folder
    has been taken over since, as it can be from a process that was suspended."""
    if isinstance(folder, Path):
        with locked(folder / ".stow-lock", wait=False) as outcome:
            if outcome is Lock.BUSY:
                raise BusyError(folder)
            if outcome is Lock.TAKEN:
                yield lambda: None
                return
    with _lease(folder / ".stow-lease") as confirm:
        yield confirm
