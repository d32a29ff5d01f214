"""``save_async``: copy the state, and let a thread write the copy."""

import concurrent.futures.thread  # noqa: F401  (its own handler must be registered first, to run later)
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import IO, Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchstow.checkpoint.save import prepare, warn_of_classes
from torchstow.distributed.collectives import together
from torchstow.formats.writer import Write
from torchstow.storage.locations import PathLike, locate
from torchstow.tensors.kinds import storage_bytes


def before_exit(function: Callable[[], None]) -> None:
    """By the time of ``atexit``, thread pools refuse work, and an upload needs them."""
    threading._register_atexit(function)  # type: ignore[attr-defined]


class Buffers:
    """Each save reuses the buffers of the one before. Fresh memory would be several times as slow to fill,
    since the system provides it a page at a time."""

    def __init__(self) -> None:
        self._taken: list[torch.UntypedStorage] = []
        self._free: dict[int, list[torch.UntypedStorage]] = {}

    def begin(self) -> None:
        """The last save is done with its buffers. Those that it had no use for are let go."""
        self._free = {}
        while self._taken:
            buffer = self._taken.pop()
            self._free.setdefault(buffer.nbytes(), []).append(buffer)

    def take(self, nbytes: int) -> torch.UntypedStorage:
        free = self._free.get(nbytes)
        self._taken.append(free.pop() if free else torch.UntypedStorage(nbytes, device="cpu"))
        return self._taken[-1]

    def copy_of(self, tensor: Tensor) -> Tensor:
        if not tensor.numel():
            return torch.empty_like(tensor, device="cpu")
        copy = storage_bytes(self.take(tensor.nbytes)).view(tensor.dtype).view(tensor.shape)
        return copy.copy_(tensor)


_THREAD = "torchstow-save"
_log = logging.getLogger("torchstow")


def _nothing() -> None:
    pass


class Saver:
    """Saves in the background, one at a time and in order, so that there is never more than one copy."""

    def __init__(self) -> None:
        self._buffers = Buffers()
        self._thread: threading.Thread | None = None
        self._group: tuple[Any, Any] | None = None  # the default process group, and ours beside it
        self._turn = threading.RLock()

    def group(self) -> Any:
        """A process group of its own, since collectives of two threads in one group would get mixed up."""
        if not dist.is_initialized():
            return None
        if self._group is None or self._group[0] is not dist.group.WORLD:
            self._group = dist.group.WORLD, dist.new_group(backend="gloo")
        return self._group[1]

    def wait(self) -> None:
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()

    def close(self) -> None:
        self.wait()
        self._buffers = Buffers()

    def then(self, work: Callable[[], None], about: object) -> "Future[None]":
        """Run ``work`` in the background, after whatever is under way."""
        future: Future[None] = Future()
        future.set_running_or_notify_cancel()

        def run(before: threading.Thread | None) -> None:
            if before is not None:
                before.join()
            try:
                work()
            except BaseException as error:
                _log.error("Writing %s failed: %r", about, error)  # in case nobody asks the future
                future.set_exception(error)
            else:
                future.set_result(None)

        with self._turn:
            self._thread = threading.Thread(target=run, args=(self._thread,), name=_THREAD, daemon=False)
            self._thread.start()
        return future

    def save(
        self,
        obj: Any,
        path: PathLike | IO[bytes],
        max_shard_size: int | str | None = None,
        *,
        jointly: bool = False,
        last_check: Callable[[], None] = _nothing,
        afterwards: Callable[[], None] = _nothing,
    ) -> "Future[None]":
        """The two functions run in the background: just before the checkpoint appears, and once it has."""
        with self._turn:
            self.wait()
            job = prepare(obj, _anchored(path), max_shard_size, self.group, jointly=jointly)
            self._buffers.begin()
            if isinstance(job, Write):
                warn_of_classes(job.lost)
                for block in dict.fromkeys(job.blocks):
                    block.freeze(self._buffers.take(block.nbytes))
            else:
                job.start(self._buffers.copy_of)

            def write() -> None:
                if isinstance(job, Write):
                    job.run(last_check=last_check)
                    afterwards()
                    return
                job.finish(last_check)
                with together([self.group()]):
                    afterwards()
                job.warn()

            future = self.then(write, locate(path) if isinstance(path, str | os.PathLike) else path)
        if not isinstance(job, Write):
            warn_of_classes(job.lost)
        return future


def _anchored(path: Any) -> Any:
    """The same place, even if the working directory changes before it is written."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        return path
    located = locate(path)
    if not isinstance(located, Path):
        return path
    return str(located.absolute()) + os.sep * os.fspath(path).endswith(("/", os.sep))


def _wait_for_all() -> None:
    for thread in threading.enumerate():
        if thread.name == _THREAD:
            thread.join()


_shared = Saver()
before_exit(_wait_for_all)


def save_async(
    obj: Any, path: PathLike | IO[bytes], *, max_shard_size: int | str | None = None
) -> "Future[None]":
    """:func:`save`, but return as soon as the state is copied, and write it in the background.

    What training does afterwards never reaches the file. The copy takes as much CPU memory as the
    checkpoint is large, and that memory is kept for the next call. A call waits for the write before it to
    end, and so does a normal exit.

    If ``obj`` has DTensors, call this on every rank, and wait for the result before you destroy the process
    group. ``torch.distributed.checkpoint.async_save`` then does the writing.

    Args:
        obj: Any tree of tensors, plain values and objects that have a state dict.
        path: A path, a URL or an open file, whose name chooses the format as for :func:`save`.
        max_shard_size: Split the tensors over files of at most this size, such as ``"5GB"``.

    Returns:
        A future. Its ``result()`` waits until the checkpoint is durable, and raises if the write failed,
        which leaves the old checkpoint whole. A failure is also logged.

    >>> weights = torch.zeros(3)
    >>> future = stow.save_async({"w": weights}, "run.pt")
    >>> weights += 1
    >>> future.result()
    >>> stow.load("run.pt")
    {'w': tensor([0., 0., 0.])}
    """
    return _shared.save(obj, path, max_shard_size)
