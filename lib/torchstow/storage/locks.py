"""One writer for a folder, for as long as that writer lives.

A disk has locks for this. An object store has none, so there the writer keeps rewriting a small file. A
newcomer who finds that file watches it: if it changes, its writer is alive.
"""

import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from torchstow.errors import CheckpointError
from torchstow.storage import atomic, system
from torchstow.storage.locations import Location

#: Seconds between two signs of life. After three such spans without one, a writer counts as dead.
HEARTBEAT = 5.0


class BusyError(CheckpointError):
    """Another writer has the folder."""

    def __init__(self, folder: Location) -> None:
        super().__init__(
            f"{folder} is in use by another Run, in this process or another. Close that one, give this one "
            "a folder of its own, or pass read_only=True if it only reads."
        )


def _read(file: Location) -> bytes:
    try:
        return file.read_bytes()
    except FileNotFoundError:
        return b""


@contextmanager
def _lease(file: Location) -> Iterator[Callable[[], None]]:
    if seen := _read(file):
        for _ in range(6):
            time.sleep(HEARTBEAT / 2)
            if (now := _read(file)) and now != seen:
                raise BusyError(file.parent)
    token, process, ending = secrets.token_hex(16).encode(), os.getpid(), threading.Event()

    def confirm() -> None:
        if (holder := _read(file)) and not holder.startswith(token):
            raise BusyError(file.parent)

    def sign() -> None:
        atomic.replace_bytes(file, token + b" %d\n" % time.time_ns())

    def keep_signing() -> None:
        while not ending.wait(HEARTBEAT):
            with suppress(Exception):  # the writer's own `confirm` and writes report what is wrong
                confirm()
                sign()

    sign()
    (heart := threading.Thread(target=keep_signing, daemon=True)).start()
    try:
        yield confirm
    finally:
        ending.set()
        if os.getpid() == process:
            heart.join()
            with suppress(Exception):  # a file that is left only makes the next writer wait
                confirm()
                file.unlink()


@contextmanager
def sole_writer(folder: Location) -> Iterator[Callable[[], None]]:
    """Hold a folder, or raise :class:`BusyError`. It yields a function that raises the same if the folder
    has been taken over since, as it can be from a process that was suspended."""
    with ExitStack() as held:
        try:
            locked = isinstance(folder, Path) and held.enter_context(
                system.locked(folder / ".stow-lock", wait=False)
            )
        except BlockingIOError:
            raise BusyError(folder) from None
        yield (lambda: None) if locked else held.enter_context(_lease(folder / ".stow-lease"))
