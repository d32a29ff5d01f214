"""How much of this process is in memory, on each system. psutil can't tell mapped files from the rest."""

import ctypes
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torchstow.lab.needs import Unavailable

#: Gives resident bytes: anonymous, of mapped files, and the most that the two together have reached.
Gauge = Callable[[], tuple[int, int, int]]

_SAMPLE_EVERY = 0.001  # seconds
_MAPPING = re.compile(
    r"^[0-9a-f]+-[0-9a-f]+ \S+ \S+ \S+ \S+ *(.*)\n(?:.*\n)*?Rss: +(\d+) kB\n(?:.*\n)*?Anonymous: +(\d+) kB",
    re.MULTILINE,
)
_CODE = re.compile(r"\.so(\.\d+)*( \(deleted\))?$|/python[\d.]*$")


def _linux() -> tuple[int, int, int]:
    """Program code is left out."""
    status, mappings = (
        Path("/proc/self", name).read_text("utf-8", "replace") for name in ("status", "smaps")
    )
    kib = {name: int(value) for name, value in re.findall(r"^(\w+):\s+(\d+) kB", status, re.MULTILINE)}
    files = code = 0
    for name, resident, private in _MAPPING.findall(mappings):
        if _CODE.search(name):
            code += int(resident) - int(private)
        else:
            files += int(resident) - int(private)
    return kib["RssAnon"] * 1024, files * 1024, (kib["VmHWM"] - code) * 1024


def _macos() -> Callable[[], tuple[int, int]]:
    libc = ctypes.CDLL(None)
    task, task_vm_info = ctypes.c_uint.in_dll(libc, "mach_task_self_"), 22

    def read() -> tuple[int, int]:
        info = (ctypes.c_uint64 * 19)()  # struct task_vm_info, whose size is counted in 4-byte words
        if libc.task_info(task, task_vm_info, info, ctypes.byref(ctypes.c_uint(2 * len(info)))):
            raise Unavailable("macOS refused to say how much memory this process uses.")
        internal, external = info[6], info[8]
        return internal, external

    return read


def _windows() -> Callable[[], tuple[int, int]]:
    kernel, this_process = ctypes.WinDLL("kernel32"), ctypes.c_void_p(-1)  # type: ignore[attr-defined]

    def read() -> tuple[int, int]:
        counters = (ctypes.c_uint64 * 12)(96)  # PROCESS_MEMORY_COUNTERS_EX2, which begins with its size
        kernel.K32GetProcessMemoryInfo(this_process, counters, ctypes.sizeof(counters))
        working_set, private_working_set = counters[2], counters[10]
        if not private_working_set:
            raise Unavailable("Measuring memory needs an up-to-date Windows 10 or 11. Run Windows Update.")
        return private_working_set, working_set - private_working_set

    return read


@contextmanager
def _sampled(read: Callable[[], tuple[int, int]]) -> Iterator[Gauge]:
    """Only Linux lets a process restart its high-water mark. Elsewhere a thread looks out for the peak."""
    peak, done = sum(read()), threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(_SAMPLE_EVERY):
            peak = max(peak, sum(read()))

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield lambda: (*read(), peak)
    finally:
        done.set()
        watcher.join()


@contextmanager
def gauge() -> Iterator[Gauge]:
    """A gauge whose peak starts from now."""
    if sys.platform == "linux":
        Path("/proc/self/clear_refs").write_bytes(b"5")
        yield _linux
    else:
        with _sampled(_windows() if sys.platform == "win32" else _macos()) as read:
            yield read
