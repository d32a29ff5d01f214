"""Private file mappings that last as long as any tensor points into them.

Python's ``mmap`` keeps a file descriptor open for each mapping, so a thousand loaded files would use them
all up, and torch's own can't map a file that is larger than memory. So this calls the C library.
"""

import ctypes
import functools
import mmap
import sys
import weakref

import numpy as np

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
