"""``save_async``: copy the state, and let a thread write the copy."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchstow.checkpoint.save import prepare, warn_of_classes
from torchstow.formats.writer import Write
from torchstow.index.blocks import Block
from torchstow.storage.locations import PathLike, locate
from torchstow.storage.pending import PendingWrite, Target
from torchstow.storage.signals import signals_deferred
from torchstow.tensors.kinds import storage_bytes

if TYPE_CHECKING:
    from torchstow.distributed.save import JointSave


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

    def freeze(self, blocks: Iterable[Block]) -> None:
        """Give each block a copy of its bytes."""
        for block in dict.fromkeys(blocks):
            block.freeze(self.take(block.nbytes))


class Saver:
    """Saves in the background, one at a time and in order, so that there is never more than one copy."""

    def __init__(self) -> None:
        self._process = os.getpid()
        self._buffers = Buffers()
        self._writes: list[PendingWrite] = []  # those that nobody has waited for yet
        self._group: tuple[Any, Any] | None = None  # the default process group, and ours beside it
        self._lock = threading.RLock()

    def group(self) -> Any:
        """A process group of its own, since collectives of two threads in one group would get mixed up."""
        if not (dist.is_available() and dist.is_initialized()):
            return None
        if self._group is None or self._group[0] is not dist.group.WORLD:
            self._group = dist.group.WORLD, dist.new_group(backend="gloo")
        return self._group[1]

    def wait(self) -> None:
        """Return when all has been written. If a write failed and nobody has asked its future, raise that."""
        if self._process != os.getpid():  # a forked child starts afresh
            Saver.__init__(self)
        ended = []
        while writes := self._writes[:]:  # a signal's handler may add one meanwhile, or wait too
            for write in writes:
                write.wait()
            for write in writes:
                with suppress(ValueError):
                    self._writes.remove(write)
            ended += writes
        for error in [write.exception() for write in ended if not write.asked]:
            if error is not None:
                error.add_note("This is the error of an earlier save, which ran in the background.")
                raise error

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._buffers = Buffers()

    def when_idle(self, function: Callable[[], object]) -> None:
        """Call ``function`` now, or when the write that is under way has ended."""
        if self._writes:
            self._writes[-1].add_done_callback(lambda _: function())
        else:
            function()

    @contextmanager
    def turn(self) -> Iterator[Buffers]:
        """A block in which to copy a state and :meth:`start` its write. No other save comes in between."""
        self.wait()  # Ctrl-C may still end this wait
        with signals_deferred(), self._lock:
            self.wait()  # for what another thread or a signal's handler has started meanwhile
            self._buffers.begin()
            yield self._buffers

    def start(self, target: Target, work: Callable[[], None]) -> PendingWrite:
        """Run ``work``, which writes to ``target``, in the background."""
        write = PendingWrite(target, work)
        write.start()
        self._writes.append(write)
        return write

    def save(
        self, obj: Any, path: PathLike | IO[bytes], max_shard_size: int | str | None = None
    ) -> PendingWrite:
        with self.turn() as buffers:
            job = prepare(obj, _absolute(path), max_shard_size, self.group)
            if isinstance(job, Write):
                warn_of_classes(job.lost)
                buffers.freeze(job.blocks)
            else:
                job.start(buffers.copy_of)
            write = self.start(job.target, lambda: _finish(job))
        if not isinstance(job, Write):
            warn_of_classes(job.lost)  # last: a warning that is an error must not leave other ranks waiting
        return write


def _finish(job: "Write | JointSave") -> None:
    job.run()
    if not isinstance(job, Write):
        job.warn()


def _absolute(path: Any) -> Any:
    """The same place, even if the working directory changes before it is written."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        return path
    located = locate(path)
    if not isinstance(located, Path):
        return path
    return str(located.absolute()) + os.sep * os.fspath(path).endswith(("/", os.sep))


_shared = Saver()


def save_async(
    obj: Any, path: PathLike | IO[bytes], *, max_shard_size: int | str | None = None
) -> "Future[None]":
    """:func:`save`, but return as soon as the state is copied, and write it in the background.

    What training does afterwards never reaches the file. The copy takes as much CPU memory as the
    checkpoint is large, and that memory is kept for the next call. A call waits for the write before it to
    end. So does a :func:`save` to the same path, and so does Python's exit, also after Ctrl-C.

    If ``obj`` has DTensors, call this on every rank, and wait for the result before you destroy the process
    group. ``torch.distributed.checkpoint.async_save`` then does the writing.

    Args:
        obj: Any tree of tensors, plain values and objects that have a state dict.
        path: A path, a URL or an open file, whose name chooses the format as for :func:`save`.
        max_shard_size: Split the tensors over files of at most this size, such as ``"5GB"``.

    Returns:
        A future. Its ``result()`` waits until the checkpoint is durable, and raises if the write failed,
        which leaves the old checkpoint whole. If nobody asks the future, the next call raises that error, or
        else the process exits with status 120.

    >>> weights = torch.zeros(3)
    >>> future = stow.save_async({"w": weights}, "run.pt")
    >>> weights += 1
    >>> future.result()
    >>> stow.load("run.pt")
    {'w': tensor([0., 0., 0.])}
    """
    return _shared.save(obj, path, max_shard_size)
