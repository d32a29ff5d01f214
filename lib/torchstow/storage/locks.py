"""Locks that the system drops when their process dies.

A lock is a file of its own, opened for writing. NFS gives an exclusive lock only on such a descriptor, and
on SMB a lock on a data file would block writes through every other descriptor (see flock(2)).
"""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from pathlib import Path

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
