"""Replace a file or a folder so that a crash at any moment leaves the old one or the new one, whole.

Work goes into a hidden folder beside the target, in which the writer holds a lock. The system drops the lock
when a process dies, so the next save can tell a dead writer's leftovers from a live writer's work.
"""

import ctypes
import errno
import os
import re
import secrets
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from torchstow.errors import UnsupportedError
from torchstow.storage import locks, remote
from torchstow.storage.locations import Location, PathLike, Url, locate, resolved
from torchstow.storage.locks import Lock
from torchstow.storage.system import check_replaceable, inherit, mounted_file

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_STAGE_SUFFIX, _STAGE_LOCK = ".stow-tmp", ".lock"
_ABANDONED = 24 * 3600  # where there are no locks, work that is this many seconds old is a dead writer's


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    folder = path.is_dir()
    try:
        fd = os.open(path, os.O_RDWR if sys.platform == "win32" and not folder else os.O_RDONLY)
        try:
            os.fsync(fd)
            if full_sync := getattr(locks.fcntl, "F_FULLFSYNC", None):
                with suppress(OSError):  # on macOS, fsync leaves the data in the drive's own cache
                    locks.fcntl.fcntl(fd, full_sync)
        finally:
            os.close(fd)
    except OSError as error:
        if not folder or error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):
            raise


def _hidden(target: Path, ending: str) -> Path:
    stem = os.fsdecode(os.fsencode(target.name)[:200])  # leaves room under the limit of 255 bytes
    return target.with_name(f".{stem}{ending}")


@contextmanager
def committing(target: Location) -> Iterator[None]:
    """Keep other writers of ``target`` waiting. There is no such lock for a URL."""
    if isinstance(target, Url):
        yield
        return
    lock = _hidden(target, ".stow-lock")
    with locks.locked(lock) as outcome:
        yield
    if outcome is Lock.UNAVAILABLE:
        lock.unlink(missing_ok=True)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _is_abandoned(work: Path) -> bool:
    last_change = max(entry.stat().st_mtime for entry in (work, *work.rglob("*")))
    return time.time() - last_change > _ABANDONED


def remove_leftovers(target: Path) -> None:
    """Remove the hidden work of writers that died while they saved to ``target``."""
    ours = re.compile(re.escape(_hidden(target, ".").name) + "[0-9a-f]{8}" + re.escape(_STAGE_SUFFIX))
    with suppress(OSError):
        for name in filter(ours.fullmatch, os.listdir(target.parent)):
            work = target.with_name(name)
            with suppress(OSError):
                old = _is_abandoned(work)
                # The first release worked in a single file, which was its own lock.
                with locks.locked(work / _STAGE_LOCK if work.is_dir() else work, wait=False) as outcome:
                    dead = outcome is Lock.TAKEN or (outcome is Lock.UNAVAILABLE and old)
                    if dead:
                        _remove(work)
                if dead:
                    _remove(work)  # NFS and Windows keep a file for as long as it is open


@contextmanager
def _local_stage(target: Path) -> Iterator[Path]:
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such folder; create it first", str(target.parent))
    remove_leftovers(target)
    while True:
        stage = _hidden(target, f".{secrets.token_hex(4)}{_STAGE_SUFFIX}")
        stage.mkdir()
        with ExitStack() as cleanup:
            cleanup.callback(_remove, stage)
            try:
                cleanup.enter_context(locks.locked(stage / _STAGE_LOCK))
            except FileNotFoundError:  # another writer swept it away before it was locked
                continue
            yield stage
            return


@contextmanager
def staging(target: Location) -> Iterator[Path]:
    """A local folder to write in, which is removed afterwards. For a URL it is in ``TMPDIR``."""
    try:
        with tempfile.TemporaryDirectory() if isinstance(target, Url) else _local_stage(target) as stage:
            yield Path(stage)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            other = "set TMPDIR to a larger disk" if isinstance(target, Url) else "save somewhere else"
            error.add_note(f"{target} was not changed. Free some space, or {other}.")
        raise


def new_file(path: Path, like: Location) -> Path:
    """Create an empty file that only those may read who may read ``like``, if that exists."""
    path.touch(0o600 if isinstance(like, Path) and like.exists() else 0o666, exist_ok=False)
    return path


def finish_file(path: Path, like: Location) -> None:
    """Make a written file ready for :func:`publish`: durable, and with the permissions of ``like``."""
    if isinstance(like, Path):
        inherit(path, like)
        sync(path)


def publish(new: Path, target: Location) -> None:
    """Put a finished file in the place of ``target``, in one step."""
    if isinstance(target, Url):
        remote.upload(new, target)
        new.unlink()
        return
    try:
        os.replace(new, target)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        kept = target.with_name(f"new-{secrets.token_hex(2)}-{target.name}")
        os.rename(new, kept)
        raise UnsupportedError(f"{mounted_file(target)} The new checkpoint is in {kept}.") from error


def discard(file: Location) -> None:
    """Remove what a failed save had published. If that fails too, the next save removes it."""
    with suppress(Exception):
        file.unlink(missing_ok=True)


def sync_names(folder: Location) -> None:
    """Make the renames in a folder durable."""
    if isinstance(folder, Path):
        sync(folder)


def check_target(target: Location) -> None:
    if isinstance(target, Url):
        remote.check_writable(target)
    else:
        check_replaceable(target)


@contextmanager
def replace_path(path: PathLike | Url) -> Iterator[Path]:
    """Yield a local name to write to. If the block succeeds, that file replaces ``path``, links followed."""
    target = resolved(locate(path))
    check_target(target)
    with staging(target) as stage:
        new = new_file(stage / "new", like=target)
        yield new
        finish_file(new, like=target)
        publish(new, target)
        sync_names(target.parent)


def replace_bytes(path: Location, data: bytes) -> None:
    with replace_path(path) as new:
        new.write_bytes(data)


def unfinished_in(folder: Path) -> set[str]:
    """The names in a folder for which hidden work exists."""
    work = re.compile(r"\.(.*)\.[0-9a-f]{8}" + re.escape(_STAGE_SUFFIX))
    return {found[1] for found in map(work.fullmatch, os.listdir(folder)) if found}


def previous(target: Path) -> Path:
    """Where a folder waits while it is replaced, on systems that can't swap two names at once."""
    return _hidden(target, ".stow-old")


def _exchange(a: Path, b: Path) -> bool:
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return bool(rename and rename(_AT_FDCWD, bytes(a), _AT_FDCWD, bytes(b), _RENAME_EXCHANGE) == 0)


@contextmanager
def replace_folder(path: PathLike) -> Iterator[Path]:
    """Yield an empty folder; if the block succeeds, it replaces ``path`` and ALL that was in it."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, "A file is in the way", str(target))
    with staging(target) as stage:
        (new := stage / "new").mkdir()
        inherit(new, target)
        yield new
        for entry in (*new.rglob("*"), new):
            if not entry.is_symlink():
                sync(entry)
        with committing(target):
            if not target.exists():
                new.rename(target)
            elif not _exchange(new, target):
                _remove(previous(target))
                target.rename(previous(target))  # readers look there if the folder is missing
                new.rename(target)
            sync(target.parent)
            _remove(previous(target))
