"""Windows, on Linux. Torchstow's own modules see only what Python has there, and files obey its rules.

The rules, from the documentation of CreateFile, MoveFileEx, DeleteFile and FlushFileBuffers:

- Nothing is renamed over a file that is open or mapped, and a mapped file is not deleted or emptied.
- An open file is renamed or deleted only if every handle to it shares deletion, which ``open`` doesn't.
- A folder is not opened, nor renamed while a file in it is open.
- Only a handle that may write is flushed. Symbolic links need a privilege. Some names are reserved.
- Text has CRLF, and its default encoding is not UTF-8.

Only this process's handles are seen.
"""

import builtins
import contextlib
import ctypes
import errno
import fcntl
import io
import mmap
import os
import re
import sys
import types
import warnings
from pathlib import Path

import filelock
import psutil

_SHARES_DELETE = os.O_NOATIME  # marks a handle, and its duplicates
_NO_MODULE = {"fcntl", "resource", "pwd", "grp", "termios", "pty"}
_NO_NAME = {
    "os": r"fork|register_at_fork|p(read|write)v?|(read|write)v|f?ch(own|root)|fchmod|fdatasync|sync|splice"
    r"|sendfile|posix_.*|sched_.*|.*xattr|sysconf|statvfs|mkfifo|killpg|setsid|get(e?[ug]id|pgid)|uname|nice"
    r"|O_(DIRECTORY|DIRECT|CLOEXEC|NOFOLLOW|NONBLOCK|SYNC|TMPFILE)|RWF_.*|POSIX_.*",
    "signal": r"SIG(KILL|HUP|USR[12]|ALRM|PIPE|BUS|CHLD|QUIT|STOP|_BLOCK|_UNBLOCK|_SETMASK)|pthread_.*|alarm"
    r"|setitimer|pause|siginterrupt",
    "mmap": r"MAP_.*|PROT_.*|MADV_.*",
}
_last_error = [0]


def _denied(path):
    return PermissionError(errno.EACCES, "Access is denied", os.fspath(path))


def _handles(path):
    """For each handle to a file, or to one in a folder, whether it shares deletion."""
    if os.path.islink(path):
        return []
    real, found = os.path.realpath(path), []
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if f"{os.readlink(f'/proc/self/fd/{fd}')}/".startswith(f"{real}/"):
                found.append(bool(fcntl.fcntl(int(fd), fcntl.F_GETFL) & _SHARES_DELETE))
    return found


def _is_mapped(path):
    with io.FileIO("/proc/self/maps") as maps:
        return b" " + os.fsencode(os.path.realpath(path)) + b"\n" in maps.read()


def _check_name(path):
    name = os.path.basename(os.fsdecode(path))
    device = name.partition(".")[0].upper() in ("CON", "PRN", "AUX", "NUL", "COM1", "LPT1")
    if device or set(name) & set('<>:"|?*') or name.endswith((".", " ")):
        raise OSError(errno.EINVAL, "Invalid argument", os.fspath(path))


def _renaming(real, overwrites):
    def rename(source, target):
        _check_name(target)
        handles = _handles(source)
        if not all(handles) or (handles and os.path.isdir(source)) or (_is_mapped(source) and not handles):
            raise _denied(source)
        if os.path.lexists(target) and not overwrites:
            raise FileExistsError(errno.EEXIST, "The file already exists", os.fspath(target))
        if os.path.isdir(target) or _handles(target) or _is_mapped(target):
            raise _denied(target)
        real(source, target)

    return rename


def _follow_the_rules():
    real = types.SimpleNamespace(**vars(os), text=io.open)

    def unlink(path, *, dir_fd=None):
        full = path if dir_fd is None else f"/proc/self/fd/{dir_fd}/{path}"
        if not all(_handles(full)) or _is_mapped(full):
            raise _denied(path)
        real.unlink(path, dir_fd=dir_fd)

    def fsync(fd):
        if not fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE:
            raise OSError(errno.EBADF, "Bad file descriptor")
        real.fsync(fd)

    def symlink(*args, **options):
        raise OSError(errno.EINVAL, "A required privilege is not held by the client")

    def open_file(file, mode="r", buffering=-1, encoding=None, errors=None, newline=None, *rest, **options):
        if not isinstance(file, int) and set(mode) & set("wxa"):
            _check_name(file)
            if "w" in mode and _is_mapped(file):
                raise OSError(errno.EINVAL, "Invalid argument", os.fspath(file))
            newline = "\r\n" if newline is None and "b" not in mode else newline
        encoding = encoding if "b" in mode else io.text_encoding(encoding)
        return real.text(file, mode, buffering, encoding, errors, newline, *rest, **options)

    os.rename, os.replace = _renaming(os.rename, False), _renaming(os.replace, True)
    os.unlink = os.remove = unlink
    os.fsync, os.symlink = fsync, symlink
    builtins.open = io.open = open_file
    warnings.filterwarnings("ignore", category=EncodingWarning)
    warnings.filterwarnings("error", category=EncodingWarning, module="torchstow")


def _open_descriptor(path, flags, mode=0o777):
    if os.path.isdir(path):
        raise _denied(path)
    assert flags & 0x8000, "without os.O_BINARY, a descriptor translates line endings"
    return os.open(path, flags & ~0x8000, mode)


def _create_file(path, access, share, security, disposition, flags, template):
    assert (type(path), access, disposition) == (str, 0x80000000, 3)
    try:
        return os.open(path, os.O_RDONLY | (_SHARES_DELETE if share & 4 else 0))
    except OSError as error:
        _last_error[0] = error.errno
        return ctypes.c_void_p(-1).value


def _get_security(path, what, descriptor, size, needed):
    """A file's mode stands for its access list."""
    if os.path.exists(path):
        descriptor.value = b"%d" % os.stat(path).st_mode
    return os.path.exists(path)


def _memory_counters(process, counters, size):
    assert counters[0] == size == 96
    memory = psutil.Process().memory_info()
    counters[2], counters[10] = memory.rss, memory.rss - memory.shared


def _library(name, **options):
    assert name in ("kernel32", "advapi32"), name
    return types.SimpleNamespace(
        CreateFileW=_create_file,
        K32GetProcessMemoryInfo=_memory_counters,
        GetFileSecurityW=_get_security,
        SetFileSecurityW=lambda path, what, descriptor: os.chmod(path, int(descriptor.value) & 0o777),
    )


def _no_c_library(name, *args, **options):
    raise TypeError("CDLL needs a name") if name is None else FileNotFoundError(f"Could not find {name}")


class _FileLock(filelock.FileLock):
    """filelock's class for Windows also tries to delete its file."""

    def release(self, force=False):
        held = self.is_locked
        super().release(force)
        if held:
            with contextlib.suppress(OSError):
                Path(self.lock_file).unlink()


class _Module:
    """A module as Torchstow sees it."""

    def __init__(self, real, **changed):
        vars(self).update(changed, _real=real)

    def __getattr__(self, name):
        if re.fullmatch(_NO_NAME.get(self._real.__name__, ""), name):
            raise AttributeError(f"module {self._real.__name__!r} has no attribute {name!r} on Windows")
        return getattr(self._real, name)


def start():
    import signal

    import torch  # noqa: F401  (it really is on Linux)

    seen = {
        "sys": _Module(sys, platform="win32"),
        "os": _Module(os, name="nt", open=_open_descriptor, O_BINARY=0x8000, O_NOINHERIT=0x80),
        "signal": _Module(signal),
        "mmap": _Module(mmap),
        "filelock": _Module(filelock, FileLock=_FileLock),
        "msvcrt": types.SimpleNamespace(open_osfhandle=lambda handle, flags: handle),
        "ctypes": _Module(
            ctypes,
            CDLL=type("CDLL", (), {"__init__": lambda self, *args, **options: _no_c_library(*args)}),
            WinDLL=_library,
            get_last_error=lambda: _last_error[0],
            WinError=lambda code: OSError(code, os.strerror(code)),
        ),
    }
    real_import = builtins.__import__

    def importing(name, globals=None, locals=None, fromlist=(), level=0):
        if (globals or {}).get("__name__", "").startswith("torchstow") and not level:
            if name in _NO_MODULE:
                raise ModuleNotFoundError(f"No module named {name!r} on Windows")
            if name in seen:
                return seen[name]
        return real_import(name, globals, locals, fromlist, level)

    builtins.__import__ = importing
    _follow_the_rules()
