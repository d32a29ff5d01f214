"""What the kernel says about a process's memory, which is independent of the library's own bookkeeping."""

import sys
from pathlib import Path

import pytest


def _mappings():
    if sys.platform != "linux":
        pytest.skip("only Linux lists a process's mappings")
    return Path("/proc/self/maps").read_text(encoding="utf-8", errors="replace").splitlines()


def is_mapped(tensor):
    """Whether the tensor's data lies in a mapping of a file."""
    for line in _mappings():
        span, _mode, _offset, _device, inode, *_ = line.split()
        start, stop = (int(address, 16) for address in span.split("-"))
        if start <= tensor.data_ptr() < stop:
            return inode != "0"
    return False


def maps_a_file_in(folder):
    return any(str(folder) in line for line in _mappings())
