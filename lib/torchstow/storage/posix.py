"""Linux and macOS. ``system`` says what each public function does."""

import ctypes
import errno
import fcntl
import io
import mmap
import os
import re
import stat
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil

from torchstow.errors import UnsupportedError

# Without it Linux refuses a writable private mapping that is larger than memory.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_MAP_FAILED = ctypes.c_void_p(-1).value
_AT_FDCWD = -100
_SWAP = 2  # RENAME_EXCHANGE on Linux, and RENAME_SWAP on macOS
_ACLS = {"system.posix_acl_access", "system.posix_acl_default"}
# By version of cgroups: the folder, the files of the limit and the usage, and the prefix in memory.stat.
_CGROUP_1 = "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
_CGROUP_2 = "sys/fs/cgroup", "memory.max", "memory.current", ""

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def open_to_read(path: Path) -> io.FileIO:
    return io.FileIO(path)


def read_at(file: io.FileIO, count: int, offset: int) -> bytes:
    return os.pread(file.fileno(), count, offset)


def read_into_at(file: io.FileIO, buffer: memoryview, offset: int) -> int:
    return os.preadv(file.fileno(), [buffer], offset)


class _Mapping:
    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, False),
        }
        # Not at exit: a handler that runs after ours may still save these tensors.
        weakref.finalize(self, _libc.munmap, address, size).atexit = False


def map_file(file: io.FileIO, size: int) -> memoryview | None:
    # Python's mmap keeps a descriptor open for each mapping, so a thousand loaded files would use them all
    # up, and torch's can't map a file that is larger than memory.
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _NO_RESERVE
    address = _libc.mmap(None, size, access, flags, file.fileno(), 0)
    return None if address == _MAP_FAILED else np.asarray(_Mapping(address, size)).data


def open_file_limit() -> int:
    limit = os.sysconf("SC_OPEN_MAX")
    return limit if limit > 0 else sys.maxsize


def _is_mount_point(file: Path) -> bool:
    """``os.path.ismount`` misses a single file that is mounted from the same disk, as containers do."""
    try:
        mounts = Path("/proc/self/mountinfo").read_bytes().splitlines()
    except OSError:
        return os.path.ismount(file)
    real = os.fsencode(os.path.realpath(file))
    escaped = re.sub(rb"[ \t\n\\]", lambda match: b"\\%03o" % match[0][0], real)
    return any(line.split(b" ")[4] == escaped for line in mounts)


def check_replaceable(file: Path) -> None:
    if file.is_file() and _is_mount_point(file):
        raise UnsupportedError(
            f"{file} is mounted on its own, as with `docker run -v file:file`, so it can't be replaced in "
            "one step. Mount its folder instead."
        )


def _attribute_names(path: Path) -> set[str]:
    try:
        return set(os.listxattr(path)) if sys.platform == "linux" else set()
    except OSError:
        return set()


def inherit(new: Path, old: Path) -> None:
    try:
        status = old.stat()
    except FileNotFoundError:
        return
    for owner in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):
            os.chown(new, *owner)
    with suppress(OSError):  # FAT and some mounts have no modes
        new.chmod(stat.S_IMODE(status.st_mode))
    # With an ACL, the mode's group bits are only an upper limit. Without it the group would gain them all.
    acls = _attribute_names(old) & {*_ACLS, "system.nfs4_acl"}
    for name in _attribute_names(new) & _ACLS - acls:
        os.removexattr(new, name)
    for name in acls:
        os.setxattr(new, name, os.getxattr(old, name))


def sync(path: Path) -> None:
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
            if sys.platform == "darwin":  # where fsync leaves the data in the drive's own cache
                with suppress(OSError):
                    fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
        finally:
            os.close(fd)
    except OSError as error:  # not every file system can sync a folder
        if not path.is_dir() or error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):
            raise


def replace(new: Path, target: Path, aside: Path) -> None:
    os.replace(new, target)


def swap(first: Path, second: Path) -> bool:
    if sys.platform == "darwin":
        return _libc.renamex_np(bytes(first), bytes(second), _SWAP) == 0
    rename = getattr(_libc, "renameat2", None)  # only glibc has it
    return bool(rename and rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _SWAP) == 0)


def remove(file: Path) -> None:
    file.unlink(missing_ok=True)


def empty_trash(folder: Path) -> None:
    """There is none: the system frees a removed file when its last user has finished."""


_lock_descriptors: set[int] = set()


def _drop_inherited_locks() -> None:
    """A forked child shares its parent's locks. A data loader's worker would keep them after a crash."""
    for fd in _lock_descriptors:
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), fd, inheritable=False)


os.register_at_fork(after_in_child=_drop_inherited_locks)


def _flock(fd: int, wait: bool) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            raise BlockingIOError from None
        return False
    return True


def _still_named(fd: int, file: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(fd), file.stat())
    except FileNotFoundError:
        return False


@contextmanager
def locked(file: Path, wait: bool) -> Iterator[bool]:
    # Not filelock: here it leaves its file behind, in every folder that was ever saved to.
    while True:
        fd = os.open(file, os.O_RDWR | os.O_CREAT, 0o666)  # NFS locks only what is open for writing
        _lock_descriptors.add(fd)
        try:
            taken = _flock(fd, wait)
            # The holder before us removes the file as it leaves. A lock on that file guards nothing.
            if taken and not _still_named(fd, file):
                continue
            try:
                yield taken
            finally:
                with suppress(OSError):
                    if _still_named(fd, file):
                        file.unlink()
            return
        finally:
            _lock_descriptors.discard(fd)
            os.close(fd)


def _cgroup_room(root: Path = Path("/")) -> Iterator[int]:
    """What each memory limit on this process still allows. In a container, psutil sees the whole host."""
    try:
        groups = re.findall(r"^\d+:(memory|):/(.*)", (root / "proc/self/cgroup").read_text("utf-8"), re.M)
    except OSError:
        return
    for controller, group in groups:
        mount, limit, usage, prefix = _CGROUP_1 if controller else _CGROUP_2
        # Every ancestor's limit holds too, and a container sees its own group at the top.
        for level in (Path(group), *Path(group).parents):
            folder = root / mount / level
            with suppress(OSError, ValueError):  # no such group, or a limit of "max"
                room = int((folder / limit).read_bytes()) - int((folder / usage).read_bytes())
                counts = (folder / "memory.stat").read_text("utf-8")
                cache = re.findall(rf"^{prefix}(?:in)?active_file (\d+)", counts, re.M)
                yield room + sum(map(int, cache))


def available_memory() -> int:
    if sys.platform == "darwin":  # it compresses idle memory and adds swap as needed, so little looks free
        return psutil.virtual_memory().total
    return max(0, min([psutil.virtual_memory().available + psutil.swap_memory().free, *_cgroup_room()]))


def trim() -> None:
    # glibc keeps freed pages that lie between live ones, which can double a packed model's memory.
    if malloc_trim := getattr(_libc, "malloc_trim", None):
        malloc_trim(0)
