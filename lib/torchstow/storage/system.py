"""What we ask of the operating system: mapping, freeing memory, and permissions."""

import ctypes
import errno
import functools
import mmap
import os
import re
import stat
import sys
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from torchstow.errors import UnsupportedError

# Private file mappings that last as long as any tensor points into them.
#
# Python's `mmap` keeps a file descriptor open for each mapping, so a thousand loaded files would use them
# all up, and torch's own can't map a file that is larger than memory. So this calls the C library.

# Without it Linux refuses a writable private mapping that is larger than memory.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_FAILED = ctypes.c_void_p(-1).value


@functools.cache
def _libc() -> ctypes.CDLL:
    libc, region = ctypes.CDLL(None), (ctypes.c_void_p, ctypes.c_size_t)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [*region, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
    libc.munmap.argtypes = region
    return libc


class _Mapping:
    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, False),
        }
        # Not at exit: a handler that runs after ours may still save these tensors.
        weakref.finalize(self, _libc().munmap, address, size).atexit = False


def map_file(fd: int, size: int) -> memoryview | None:
    """None if the system declines: some network file systems do, and a process has only so many mappings."""
    address = _libc().mmap(
        None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _NO_RESERVE, fd, 0
    )
    if address == _FAILED:
        return None
    return np.asarray(_Mapping(address, size)).data


def _cgroup_room(root: Path = Path("/")) -> Iterator[int]:
    """What each memory limit on this process still allows. In a container, psutil sees the whole host."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers:  # version 2
                mount, limit, usage, prefix = "", "memory.max", "memory.current", ""
            elif "memory" in controllers.split(","):
                mount, limit, usage, prefix = (
                    "memory",
                    "memory.limit_in_bytes",
                    "memory.usage_in_bytes",
                    "total_",
                )
            else:
                continue
            # Every ancestor's limit holds too, and a container sees its own group at the top.
            for level in (own := Path(group.lstrip("/")), *own.parents):
                folder = root / "sys/fs/cgroup" / mount / level
                with suppress(OSError, ValueError):  # no such group, or a limit of "max"
                    room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                    counts = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                    yield room + sum(
                        int(counts.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive")
                    )


def available_memory() -> int:
    """How many more bytes this process can use, counting swap and the cache that the system would drop."""
    return max(0, min([psutil.virtual_memory().available + psutil.swap_memory().free, *_cgroup_room()]))


# Giving freed memory back to the system.


def trim() -> None:
    """glibc keeps freed pages that lie between live ones, which can double a packed model's memory."""
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)


# Who may read and write a file: checked before a save, and passed on to the file that replaces it.

_ACLS = {"system.posix_acl_access", "system.posix_acl_default"}


def _is_mount_point(file: Path) -> bool:
    """``os.path.ismount`` misses a single file that is mounted from the same disk, as containers do."""
    try:
        mounts = Path("/proc/self/mountinfo").read_bytes().splitlines()
    except OSError:
        return os.path.ismount(file)
    escaped = re.sub(
        rb"[ \t\n\\]", lambda match: b"\\%03o" % match[0][0], os.fsencode(os.path.realpath(file))
    )
    return any(line.split(b" ")[4] == escaped for line in mounts)


def mounted_file(target: Path) -> str:
    return (
        f"{target} is mounted on its own, as with `docker run -v file:file`, so it can't be replaced in one "
        "step. Mount its folder instead."
    )


def check_replaceable(target: Path) -> None:
    """Refuse, before anything is written, a file that a rename could not or should not replace."""
    if not target.exists():
        return
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, "A folder is in the way", str(target))
    if not target.is_file():
        raise UnsupportedError(f"{target} is a device or a pipe, which can't be replaced. Save to a file.")
    if not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "The file is read-only", str(target))
    if _is_mount_point(target):
        raise UnsupportedError(mounted_file(target))


def _attribute_names(path: Path) -> set[str]:
    try:
        return set(os.listxattr(path)) if hasattr(os, "listxattr") else set()
    except OSError:
        return set()


def inherit(new: Path, old: Path) -> None:
    """Give ``new`` the mode and access control list, and if allowed the owner, of what it replaces."""
    try:
        status = old.stat()
    except FileNotFoundError:
        return
    for owner in ((-1, status.st_gid), (status.st_uid, -1)) if hasattr(os, "chown") else ():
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
