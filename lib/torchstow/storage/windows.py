"""Windows. ``system`` says what each public function does.

Windows won't rename over a file that is open, nor delete one that is mapped. It does let either be renamed,
if it was opened with ``FILE_SHARE_DELETE``, which Python's ``open`` does not ask for. So readers open files
in that way, and a writer moves a file that is in use out of the way.
"""

import ctypes
import errno
import io
import mmap
import msvcrt
import os
import re
import secrets
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes.wintypes import DWORD, HANDLE, LPCWSTR, LPDWORD, LPVOID
from pathlib import Path

import filelock
import psutil

from torchstow.errors import UnsupportedError

assert sys.platform == "win32"

_GENERIC_READ = 0x80000000
_SHARE_READ_WRITE_DELETE = 1 | 2 | 4
_OPEN_EXISTING = 3
_INVALID_HANDLE = HANDLE(-1).value
_DACL_SECURITY_INFORMATION = 4
_RESERVED = re.compile(
    r'(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[1-9¹²³]) *(\..*)?|.*[<>:"|?*\x00-\x1f].*|.*[ .]',
    re.I | re.S,
)
_TRASH = ".stow-trash"
_PAUSES = (0.01, 0.03, 0.1, 0.3, 0.6, 1.0)  # seconds; virus scanners and indexers hold new files briefly

_kernel, _security = ctypes.WinDLL("kernel32", use_last_error=True), ctypes.WinDLL("advapi32")
_kernel.CreateFileW.restype = HANDLE
_kernel.CreateFileW.argtypes = [LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE]
_security.GetFileSecurityW.argtypes = [LPCWSTR, DWORD, LPVOID, DWORD, LPDWORD]
_security.SetFileSecurityW.argtypes = [LPCWSTR, DWORD, LPVOID]
_seeking = threading.RLock()  # there is no pread


def _open_shared(path: str, flags: int) -> int:
    handle = _kernel.CreateFileW(path, _GENERIC_READ, _SHARE_READ_WRITE_DELETE, None, _OPEN_EXISTING, 0, None)
    if handle == _INVALID_HANDLE:
        error = ctypes.WinError(ctypes.get_last_error())
        error.filename = path
        raise error
    return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)


def open_to_read(path: Path) -> io.FileIO:
    return io.FileIO(str(path), opener=_open_shared)


def read_at(file: io.FileIO, count: int, offset: int) -> bytes:
    with _seeking:
        file.seek(offset)
        return file.read(count)


def read_into_at(file: io.FileIO, buffer: memoryview, offset: int) -> int:
    with _seeking:
        file.seek(offset)
        return file.readinto(buffer)


def map_file(file: io.FileIO, size: int) -> memoryview | None:
    try:
        return memoryview(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY))
    except (OSError, ValueError):  # memory and the page file have no room for a copy, or the file shrank
        return None


def open_file_limit() -> int:
    return 8192  # the C runtime's


def check_replaceable(file: Path) -> None:
    if _RESERVED.fullmatch(file.name):
        raise UnsupportedError(
            f"Windows does not allow a file called {file.name!r}. Choose a name that is not a device's, such "
            'as CON or AUX, has none of <>:"|?* and does not end in a dot or a space.'
        )


def inherit(new: Path, old: Path) -> None:
    # Both calls fail on a file system without access lists, and the first if there is no old file.
    descriptor, what = ctypes.create_string_buffer(1 << 17), _DACL_SECURITY_INFORMATION
    if _security.GetFileSecurityW(str(old), what, descriptor, len(descriptor), ctypes.byref(DWORD())):
        _security.SetFileSecurityW(str(new), what, descriptor)


def sync(path: Path) -> None:
    # Only what is open for writing can be flushed, and a folder can't be opened.
    if path.is_file() and os.access(path, os.W_OK):
        with open(path, "r+b") as file:
            os.fsync(file.fileno())


def _patiently(step: Callable[[], None], file: Path) -> None:
    for pause in (*_PAUSES, 0):
        with suppress(PermissionError, FileExistsError):  # the second, in a race with another writer
            return step()
        time.sleep(pause)
    raise OSError(
        errno.EBUSY,
        "Windows won't change a file that is in use, or that you may not change. Close the program that has "
        "it open, or delete the tensors that torch.load(mmap=True) or safetensors gave from it",
        str(file),
    )


def replace(new: Path, target: Path, aside: Path) -> None:
    def step() -> None:
        try:
            os.replace(new, target)
        except PermissionError:
            if not target.is_file():
                raise
            remove(aside)
            try:
                os.rename(target, aside)
                os.replace(new, target)
            finally:
                if not target.exists():
                    os.rename(aside, target)

    _patiently(step, target)
    with suppress(OSError):
        remove(aside)


def swap(first: Path, second: Path) -> bool:
    return False


def remove(file: Path) -> None:
    def step() -> None:
        while os.path.lexists(file):
            with suppress(FileNotFoundError, FileExistsError):  # another program is tidying up too
                trash.mkdir(exist_ok=True)
                file.rename(trash / secrets.token_hex(4))

    if file.is_dir() and not file.is_symlink():
        raise IsADirectoryError(errno.EISDIR, "A folder is in the way", str(file))
    # By way of the trash, since a deleted file that is still open can keep its name.
    trash = file.with_name(_TRASH)
    try:
        _patiently(step, file)
    finally:
        empty_trash(file.parent)


def empty_trash(folder: Path) -> None:
    with suppress(OSError):
        for file in (folder / _TRASH).iterdir():
            with suppress(OSError):  # it is still mapped
                file.unlink()
        (folder / _TRASH).rmdir()


@contextmanager
def locked(file: Path, wait: bool) -> Iterator[bool]:
    lock = filelock.FileLock(file, thread_local=False)
    try:
        lock.acquire(blocking=wait)
    except filelock.Timeout:
        raise BlockingIOError from None
    try:
        yield True
    finally:
        lock.release()


def available_memory() -> int:
    try:
        swap = psutil.swap_memory().free
    except (OSError, RuntimeError):  # performance counters are switched off
        swap = 0
    return psutil.virtual_memory().available + swap


def trim() -> None:
    """The heap does this by itself."""
