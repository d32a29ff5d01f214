"""Bringing the parts of files that are about to be used into the page cache, several at once. Linux only.

A mapping fetches a little at each page fault, and one request at a time. That leaves a fast disk idle, and a
network disk far more so. This only warms the cache, so whatever goes wrong is left for the real read to find.
"""

import os
import threading
from collections import deque
from contextlib import ExitStack, suppress
from pathlib import Path

from torchstow.storage import system
from torchstow.storage.remote import merged
from torchstow.storage.source import Range

_THREADS = 4
_WORTHWHILE = 32 << 20
_PIPE = 1 << 20


def _is_cached(fd: int, piece: Range) -> bool:
    if not hasattr(os, "RWF_NOWAIT"):  # conda's Python is built without it
        return False
    try:
        return bool(os.preadv(fd, [bytearray(1)], piece[0] + piece[1] // 2, os.RWF_NOWAIT))
    except OSError:  # it isn't, or the file system can't tell
        return False


def _fetch(pieces: deque[tuple[Path, Range]]) -> None:
    """Pass each piece through a pipe to nowhere, which reads it without copying it."""
    import fcntl

    with suppress(OSError, IndexError), ExitStack() as ends, open(os.devnull, "wb") as nowhere:
        outlet, inlet = os.pipe()
        ends.callback(os.close, outlet)
        ends.callback(os.close, inlet)
        fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, _PIPE)
        while True:
            path, (offset, count) = pieces.popleft()
            with open(path, "rb", buffering=0) as file:
                while count and (moved := os.splice(file.fileno(), inlet, min(count, _PIPE), offset)):
                    os.splice(outlet, nowhere.fileno(), moved)
                    offset, count = offset + moved, count - moved


def read_ahead(wanted: dict[Path, list[Range]]) -> list[threading.Thread]:
    """Start fetching these ranges, in order. It stops at a quarter of the free memory, since more could
    push out what has not been used yet."""
    total = sum(count for ranges in wanted.values() for _, count in ranges)
    if total < _WORTHWHILE or not hasattr(os, "splice"):
        return []
    room = system.available_memory() // 4
    cold: deque[tuple[Path, Range]] = deque()
    for path, ranges in wanted.items():
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            for piece in merged(ranges):
                room -= piece[1]
                if room >= 0 and not _is_cached(file.fileno(), piece):
                    cold.append((path.absolute(), piece))
    threads = [
        threading.Thread(target=_fetch, args=(cold,), daemon=True) for _ in range(_THREADS if cold else 0)
    ]
    for thread in threads:
        thread.start()
    return threads
