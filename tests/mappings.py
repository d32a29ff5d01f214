"""What the kernel says about a tensor's memory, which is independent of the library's own bookkeeping."""

from pathlib import Path


def is_mapped(tensor):
    """Whether the tensor's data lies in a mapping of a file."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _mode, _offset, _device, inode, *_ = line.split()
        start, stop = (int(address, 16) for address in span.split("-"))
        if start <= tensor.data_ptr() < stop:
            return inode != "0"
    return False
