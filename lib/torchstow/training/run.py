"""``Run``."""

import math
import operator
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import torch.distributed as dist

from torchstow.checkpoint.reader import open_checkpoint
from torchstow.checkpoint.saving import has_dtensors
from torchstow.distributed.collectives import rank_and_count, together
from torchstow.errors import (
    CheckpointError,
    DamagedFileError,
    MissingFileError,
    UnsupportedError,
    warn,
)
from torchstow.storage import atomic, leases
from torchstow.storage.locations import PathLike, locate
from torchstow.training.background import Saver
from torchstow.training.ledger import FILE, Entry, Ledger, name_for
from torchstow.training.restoring import restore_with

T = TypeVar("T")


class Run:
    """A folder of a training run's checkpoints, which keeps the newest and the best.

    Each is an ordinary file that ``torch.load`` opens, named for its step. An old one is deleted only once
    a newer one is durable, and nothing is deleted that the run did not write.

    In a distributed job, make it and call its methods on every rank. Each checkpoint is then a
    ``torch.distributed.checkpoint`` folder, with each rank's own random state and data loader.

    Args:
        folder: A path or a URL. It is created if need be.
        keep_last: How many of the newest checkpoints to keep, or None for all.
        keep_best: How many of the best to keep as well.
        mode: ``"min"`` if the lowest score is best, ``"max"`` if the highest is. By default it is what the
            folder was begun with, and ``"min"`` for a new one.
        read_only: Only look and restore, which is allowed while another process is saving.
        all_ranks: If false, this process uses the run alone, as under ``if rank == 0``.

    Raises:
        CheckpointError: Another ``Run`` is writing to the folder.

    >>> state = {"model": nn.Linear(2, 2)}
    >>> with stow.Run("checkpoints", keep_last=2) as run:
    ...     for step in range(run.restore(state) + 1, 6):
    ...         run.save(step, state, score=abs(step - 2))
    >>> run.steps, run.best
    ([2, 4, 5], 2)
    """

    def __init__(
        self,
        folder: PathLike,
        keep_last: int | None = 3,
        keep_best: int = 1,
        *,
        mode: Literal["min", "max"] | None = None,
        read_only: bool = False,
        all_ranks: bool = True,
    ) -> None:
        if (keep_last is not None and operator.index(keep_last) < 1) or operator.index(keep_best) < 0:
            raise ValueError("keep_last must be at least 1, or None to keep all, and keep_best at least 0.")
        if mode not in ("min", "max", None):
            raise ValueError(f"mode is 'min' or 'max', for the score that is best, and not {mode!r}.")
        located = locate(folder)
        self._folder = located.absolute() if isinstance(located, Path) else located
        self._keep, self._writes = (keep_last, keep_best), not read_only
        self._saver = Saver()
        self._groups = [self._saver.group()] if all_ranks and rank_and_count()[1] > 1 else []
        self._pending: Future[None] | None = None
        self._own: Ledger | None = None  # only in the one process that writes the record
        self._restored = False
        held = ExitStack()
        self._release = weakref.finalize(self, held.close)
        try:
            self._on_first(lambda: self._open(held, mode))
        except BaseException:
            self._release()
            raise

    def _open(self, held: ExitStack, mode: str | None) -> None:
        if not self._writes:
            if not self._folder.is_dir():
                raise MissingFileError(2, "No such run", str(self._folder))
            return
        if isinstance(self._folder, Path):
            self._folder.mkdir(parents=True, exist_ok=True)
        atomic.check_target(self._folder / FILE)
        self._confirm_hold = held.enter_context(leases.sole_writer(self._folder))
        self._own = ledger = Ledger(self._folder)
        if mode not in (None, ledger.mode) and ledger.ranked():
            raise ValueError(
                f"The scores in {self._folder} were saved with mode={ledger.mode!r}. With {mode!r} its best "
                "checkpoint would be deleted. Keep the mode, or use another folder."
            )
        ledger.mode = mode or ledger.mode
        ledger.tidy()

    def _on_first(self, work: Callable[[], T]) -> T:
        """The first rank works, and all get its result or its error."""
        result: list[Any] = [None]
        with together(self._groups):
            if not (self._groups and dist.get_rank()):
                result = [work()]
        for group in self._groups:
            dist.broadcast_object_list(result, src=0, group=group)
        return result[0]

    def _ledger(self) -> Ledger:
        self.wait()
        return self._own or Ledger(self._folder)

    def _place(self, name: str) -> Path | str:
        return self._folder / name if isinstance(self._folder, Path) else str(self._folder / name)

    @property
    def steps(self) -> list[int]:
        """The steps that have a checkpoint, in rising order. It waits for a save that is under way."""
        return sorted({entry.step for entry in self._ledger().sound})

    @property
    def scores(self) -> dict[int, float]:
        """The score of each of those that has one."""
        return {entry.step: entry.score for entry in self._ledger().sound if entry.score is not None}

    @property
    def best(self) -> int | None:
        """The step with the best score, or None if none has one."""
        return next((entry.step for entry in self._ledger().ranked()), None)

    def path(self, step: int) -> Path | str:
        """Where a step's checkpoint is, for :func:`load_model` or :func:`convert`."""
        return self._place(self._entry(step).name)

    def _entry(self, step: int) -> Entry:
        for entry in reversed(self._ledger().sound):
            if entry.step == step:
                return entry
        raise CheckpointError(f"{self._folder} has no checkpoint of step {step!r}, only of {self.steps}.")

    def restore(self, state: Any, step: int | None = None) -> int:
        """:func:`restore` the newest checkpoint, and return its step. If there has never been one, return 0.

        A damaged checkpoint is passed over with a warning, and if all are damaged, that is an error.

        Args:
            state: The dict of what to fill.
            step: Restore this one instead, such as ``run.best``.
        """
        self.wait()
        entries = self._on_first(lambda: self._ledger().entries if step is None else [self._entry(step)])
        faults: list[str] = []
        for entry in reversed(entries):
            try:
                restore_with(state, self._place(entry.name), self._groups)
            except CheckpointError as error:
                if step is not None or not self._is_damage(error, entry):
                    raise
                entry.damaged = True  # on the first rank, this is the ledger's own entry
                faults.append(str(error))
                continue
            entry.damaged, self._restored = False, True
            if faults:
                warn(f"Resuming from step {entry.step}, as the later ones can't be read. {' '.join(faults)}")
            return entry.step
        if faults:
            raise DamagedFileError(
                f"None of the checkpoints in {self._folder} can be read. To start from the beginning, use "
                "another folder, or delete this one.\n  " + "\n  ".join(faults)
            )
        return 0

    def _is_damage(self, error: CheckpointError, entry: Entry) -> bool:
        """Whether the fault is the file's. If it is the state's, an older checkpoint is no remedy."""
        if not isinstance(error, UnsupportedError):
            return isinstance(error, DamagedFileError | MissingFileError)
        try:
            with open_checkpoint(self._place(entry.name)):
                return False
        except CheckpointError as refusal:  # as of a file that a crash left full of zeros
            return "Upgrade" not in str(refusal)

    def save(self, step: int, state: Any, score: Any = None) -> None:
        """Copy ``state`` and return. It is written in the background, as by :func:`save_async`.

        If that write fails, the run's next call raises its error.

        Args:
            step: A whole number that names the checkpoint. :meth:`restore` returns it.
            state: Any tree of tensors, plain values and objects that have a state dict.
            score: A number that says how good it is, such as a validation loss. NaN is never best.
        """
        if not (self._writes and self._release.alive):
            raise ValueError("This Run is closed or read-only. To save, make another for the folder.")
        self.wait()
        if operator.index(step) < 0:
            raise ValueError(f"A step is 0 or more, not {step}.")
        number = math.nan if score is None else float(score.detach() if hasattr(score, "detach") else score)
        jointly = bool(self._groups) or has_dtensors(state)
        entry = Entry(name_for(int(step), by_ranks=jointly), None if math.isnan(number) else number)
        self._on_first(lambda: self._refuse_loss(entry))

        def announce() -> None:
            if self._own:
                self._confirm_hold()
                self._own.announce(entry)

        def confirm() -> None:
            if self._own:
                self._own.confirm(entry, *self._keep)

        self._pending = self._saver.save(
            state, self._place(entry.name), jointly=jointly, last_check=announce, afterwards=confirm
        )

    def _refuse_loss(self, new: Entry) -> None:
        ledger = self._ledger()
        known = any(entry.name == new.name for entry in ledger.entries) and new.name not in ledger.others
        if not known and isinstance(self._folder, Path) and (self._folder / new.name).is_file():
            ledger.others.add(new.name)  # it was put there since the run was opened
        if new.name in ledger.others:
            raise CheckpointError(
                f"{self._place(new.name)} was not written by this run, which never replaces such a file. "
                "Move it away, or save under another step."
            )
        if not self._restored and ledger.sound and new.step < ledger.sound[-1].step:
            raise CheckpointError(
                f"{self._folder} has reached step {ledger.sound[-1].step}, and saving step {new.step} would "
                "push its checkpoints out. Call run.restore first, or start again in another folder."
            )

    def wait(self) -> None:
        """Return when the last save is durable. If it failed, raise its error."""
        self._saver.wait()
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def close(self) -> None:
        """:meth:`wait`, and leave the folder to the next writer. Leaving a ``with`` block does this."""
        try:
            self.wait()
        finally:
            self._saver.close()
            self._release()
            self._own = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Run({str(self._folder)!r})"
