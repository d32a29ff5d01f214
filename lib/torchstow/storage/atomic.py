"""Replace a file or a folder so that a crash at any moment leaves the old one or the new one, whole.

Each writer works in a stage of its own, ``.NAME.stow-tmp/<token>/`` beside the target, and holds a lock
there. The system drops the lock when a process dies, so the next save can tell a dead writer's leftovers
from a live writer's work.
"""

import errno
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from torchstow.errors import UnsupportedError
from torchstow.storage import system
from torchstow.storage.locations import Location, PathLike, Url, locate, resolved
from torchstow.storage.system import sync as sync
from torchstow.storage.upload import check_writable, upload

_STAGES, _STAGE_LOCK = ".stow-tmp", ".lock"
_ABANDONED = 24 * 3600  # where there are no locks, work that is this many seconds old is a dead writer's


def _hidden(target: Path, ending: str) -> Path:
    stem = os.fsdecode(os.fsencode(target.name)[:200])  # leaves room under the limit of 255 bytes
    return target.with_name(f".{stem}{ending}")


@contextmanager
def committing(target: Location) -> Iterator[None]:
    """Keep other writers of ``target`` waiting. There is no such lock for a URL."""
    if isinstance(target, Url):
        yield
        return
    with system.locked(_hidden(target, ".stow-lock"), wait=True):
        yield


def _remove_folder(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def _is_abandoned(stage: Path) -> bool:
    work = [entry for entry in stage.rglob("*") if entry.name != _STAGE_LOCK]  # trying the lock is no work
    last_change = max(entry.stat().st_mtime for entry in work or [stage])
    return time.time() - last_change > _ABANDONED


def remove_leftovers(target: Path) -> None:
    """Remove the hidden work of writers that died while they saved to ``target``."""
    stages = _hidden(target, _STAGES)
    with suppress(OSError):
        system.empty_trash(target.parent)
        for stage in [] if stages.is_symlink() else list(stages.iterdir()):
            with suppress(OSError):  # such as that its writer holds the lock
                old = _is_abandoned(stage)
                with system.locked(stage / _STAGE_LOCK, wait=False) as taken:
                    if not (taken or old):
                        continue
                    _remove_folder(stage)
                stage.rmdir()  # NFS and Windows keep the lock's file for as long as it is open
        stages.rmdir()


def unfinished_in(folder: Path) -> set[str]:
    """The names in a folder for which hidden work exists."""
    return {name[1:].removesuffix(_STAGES) for name in os.listdir(folder) if name.endswith(_STAGES)}


@contextmanager
def _removed_after(stage: Path) -> Iterator[Path]:
    process = os.getpid()
    try:
        yield stage
    finally:
        if os.getpid() == process:  # not in a forked child that unwinds
            _remove_folder(stage)


@contextmanager
def _local_stage(target: Path) -> Iterator[Path]:
    remove_leftovers(target)
    stages = _hidden(target, _STAGES)
    while target.parent.is_dir():
        with ExitStack() as cleanup:
            cleanup.callback(remove_leftovers, target)
            stage = cleanup.enter_context(_removed_after(stages / secrets.token_hex(4)))
            with suppress(FileExistsError):
                stages.mkdir()
                with suppress(OSError):  # whoever may save in the folder may work here too
                    shutil.copymode(target.parent, stages)
            try:
                stage.mkdir()
                cleanup.enter_context(system.locked(stage / _STAGE_LOCK, wait=True))
            except FileNotFoundError:
                if stages.is_symlink():
                    raise
                continue  # another writer swept it away before it was locked
            yield stage
            return
    raise FileNotFoundError(errno.ENOENT, "No such folder; create it first", str(target.parent))


@contextmanager
def staging(target: Location) -> Iterator[Path]:
    """A local folder to write in, which is removed afterwards. For a URL it is in ``TMPDIR``."""
    stage = _local_stage(target) if isinstance(target, Path) else _removed_after(Path(tempfile.mkdtemp()))
    try:
        with stage as folder:
            yield folder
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
        system.inherit(path, like)
        sync(path)


def previous(target: Path) -> Path:
    """Where a file or a folder waits while it is replaced, if that takes two steps. Readers look there."""
    return _hidden(target, ".stow-old")


def _keep_beside(new: Path, target: Path, error: OSError) -> UnsupportedError:
    """A finished checkpoint may be hours of work, so it is not thrown away when its name is taken."""
    kept = new.rename(target.with_name(f"new-{secrets.token_hex(2)}-{target.name}"))
    return UnsupportedError(f"{target} can't be replaced: {error.strerror}. The new checkpoint is in {kept}.")


def publish(new: Path, target: Location) -> None:
    """Put a finished file in the place of ``target``, in one step."""
    if isinstance(target, Url):
        upload(new, target)
        new.unlink()
        return
    try:
        system.replace(new, target, aside=previous(target))
    except OSError as error:
        if error.errno == errno.EBUSY:
            raise _keep_beside(new, target, error) from error
        raise


def remove(file: Location) -> None:
    """Remove a file, if there is one. Whoever is reading it, or has mapped it, can go on doing so."""
    if isinstance(file, Url):
        file.unlink()
    else:
        system.remove(file)


def discard(file: Location) -> None:
    """Remove what a failed save had published. If that fails too, the next save removes it."""
    with suppress(Exception):
        remove(file)


def sync_names(folder: Location) -> None:
    """Make the renames in a folder durable."""
    if isinstance(folder, Path):
        sync(folder)


def check_target(target: Location) -> None:
    """Refuse, before anything is written, a file that could not or should not be replaced."""
    if isinstance(target, Url):
        check_writable(target)
        return
    system.check_replaceable(target)
    if not target.exists():
        return
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, "A folder is in the way", str(target))
    if not target.is_file():
        raise UnsupportedError(f"{target} is a device or a pipe, which can't be replaced. Save to a file.")
    if not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "The file is read-only", str(target))


def rehearse(target: Location) -> None:
    """Before minutes of work, fail as replacing a file would: also if its folder is missing or read-only."""
    check_target(target := resolved(target))
    with staging(target):
        pass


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


@contextmanager
def replace_folder(path: PathLike) -> Iterator[Path]:
    """Yield an empty folder; if the block succeeds, it replaces ``path`` and ALL that was in it."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, "A file is in the way", str(target))
    with staging(target) as stage:
        (new := stage / "new").mkdir()
        system.inherit(new, target)
        yield new
        for entry in (*new.rglob("*"), new):
            if not entry.is_symlink():
                sync(entry)
        with committing(target):
            if not target.exists():
                new.rename(target)
            elif not system.swap(new, target):
                _remove_folder(previous(target))
                try:
                    target.rename(previous(target))
                except OSError as error:  # it is a mount point, or on Windows a file in it is open
                    raise _keep_beside(new, target, error) from error
                new.rename(target)
            sync(target.parent)
            _remove_folder(previous(target))
