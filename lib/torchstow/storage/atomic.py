"""Replace a file or a folder so that a crash at any moment leaves the old one or the new one, whole.

Work goes under a hidden name beside the target, which the writer keeps locked. The kernel drops the lock
when a process dies, so the next save can tell a dead writer's leftovers from a live writer's work.
"""

import ctypes
import errno
import os
import re
import secrets
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from torchstow.errors import UnsupportedError
from torchstow.storage.source import PathLike

if sys.platform != "win32":
    import fcntl

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
TEMPORARY_SUFFIX = ".stow-tmp"
BUFFER = 128 << 10


def _lock(fd: int, *, wait: bool) -> bool:
    """Whether the lock was taken. Some network file systems have none."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError:
        return False
    return True


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        yield fd
    finally:
        os.close(fd)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other writers from committing in this folder."""
    with _opened(folder) as fd:
        _lock(fd, wait=True)
        yield


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names."""
    try:
        with _opened(path) as fd:
            os.fsync(fd)
    except OSError as error:
        if not path.is_dir() or error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):
            raise


def _stem(target: Path) -> str:
    return "." + os.fsdecode(os.fsencode(target.name)[:200])  # leaves room under the limit of 255


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def remove_leftovers(target: Path) -> None:
    ours = re.compile(re.escape(_stem(target)) + r"\.[0-9a-f]{8}" + re.escape(TEMPORARY_SUFFIX))
    with suppress(OSError):
        for name in filter(ours.fullmatch, os.listdir(target.parent)):
            with suppress(OSError), _opened(target.parent / name) as fd:
                if _lock(fd, wait=False):
                    _remove(target.parent / name)


def _temporary_name(target: Path) -> Path:
    return target.with_name(f"{_stem(target)}.{secrets.token_hex(4)}{TEMPORARY_SUFFIX}")


@contextmanager
def staging(target: Path, *, folder: bool) -> Iterator[Path]:
    """A new hidden file or folder beside ``target``. Whatever has that name afterwards is removed."""
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such folder; create it first", str(target.parent))
    remove_leftovers(target)
    while True:
        path = _temporary_name(target)
        try:
            if folder:
                path.mkdir()
            else:  # until it takes the old file's mode, nobody else may read it
                path.touch(0o600 if target.exists() else 0o666, exist_ok=False)
            # Another writer can sweep it away between its creation and the lock. Then start again.
            try:
                fd = os.open(path, os.O_RDONLY)
            except FileNotFoundError:
                continue
            try:
                _lock(fd, wait=True)
                if path.exists():
                    yield path
                    return
            finally:
                os.close(fd)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                error.add_note(f"{target} was not changed. Free some space, or save somewhere else.")
            raise
        finally:
            with suppress(OSError):
                _remove(path)


def check_replaceable(target: Path) -> None:
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, "A folder is in the way", str(target))
    if target.exists() and not target.is_file():
        raise UnsupportedError(f"{target} is a device or a pipe, which can't be replaced. Save to a file.")
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "The file is read-only", str(target))


def inherit(new: Path, old: Path) -> None:
    """Give ``new`` the permissions, and if allowed the owner, of what it replaces."""
    with suppress(FileNotFoundError):
        status = old.stat()
        for owner in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.chown(new, *owner)
        with suppress(PermissionError):  # FAT and some mounts have no modes
            new.chmod(stat.S_IMODE(status.st_mode))


@contextmanager
def replace_path(path: PathLike) -> Iterator[Path]:
    """Yield a name to write to; if the block succeeds, that file replaces ``path``. Links are followed."""
    target = Path(os.path.realpath(path))
    check_replaceable(target)
    with staging(target, folder=False) as new:
        yield new
        inherit(new, target)
        sync(new)
        os.replace(new, target)
        sync(target.parent)


@contextmanager
def replace_file(path: PathLike) -> Iterator[BinaryIO]:
    """Like :func:`replace_path`, with the file open."""
    with replace_path(path) as new, open(new, "r+b", buffering=BUFFER) as file:
        yield file


def previous(target: Path) -> Path:
    """Where a folder waits while it is replaced, on systems that can't swap two names at once."""
    return target.with_name(f"{_stem(target)}.stow-old")


def _exchange(a: Path, b: Path) -> bool:
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(rename and rename(_AT_FDCWD, bytes(a), _AT_FDCWD, bytes(b), _RENAME_EXCHANGE) == 0)


@contextmanager
def replace_folder(path: PathLike) -> Iterator[Path]:
    """Yield an empty folder; if the block succeeds, it replaces ``path`` and ALL that was in it."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, "A file is in the way", str(target))
    with staging(target, folder=True) as new:
        yield new
        inherit(new, target)
        for entry in (*new.rglob("*"), new):
            if not entry.is_symlink():
                sync(entry)
        with locked(target.parent):
            if not target.exists():
                new.rename(target)
            elif not _exchange(new, target):
                _remove(previous(target))
                target.rename(previous(target))  # readers look there if the folder is missing
                new.rename(target)
            sync(target.parent)
            _remove(previous(target))
