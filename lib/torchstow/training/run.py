"""``Run``: a folder of a training run's checkpoints."""

import math
import operator
import os
import weakref
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import EllipsisType
from typing import Any, Literal, Self, TypeVar

import torch
import torch.distributed as dist

from torchstow.checkpoint import loaders
from torchstow.checkpoint.reader import open_checkpoint
from torchstow.checkpoint.save import has_dtensors, joint_save, tree_to_save, warn_of_classes
from torchstow.distributed.collectives import rank_and_count, together
from torchstow.errors import CheckpointError, DamagedFileError, MissingFileError, UnsupportedError, warn
from torchstow.formats.destinations import destination
from torchstow.formats.writer import Write
from torchstow.storage import atomic, locks
from torchstow.storage.locations import PathLike, as_argument, locate
from torchstow.tensors.trees import dotted
from torchstow.text import listing
from torchstow.training import frozen
from torchstow.training.background import Buffers, Saver
from torchstow.training.divergence import Divergence, DivergenceCheck
from torchstow.training.record import FILE, FOLDER, INDEX, SINGLE, Entry, Record, check_policy, is_whole
from torchstow.training.restore import restore_with

T = TypeVar("T")


class Run:
    """A folder of a training run's checkpoints, which keeps the newest and the best.

    An old checkpoint is deleted only once a newer one is durable, and nothing is deleted that the run did not
    write. If training diverges, the last checkpoint with finite weights is kept too. The folder remembers
    ``keep_last``, ``keep_best`` and ``mode``: whichever you leave out stays as it was.

    Each checkpoint is an ordinary file that ``torch.load`` opens, named for its step. If much of the state is
    frozen, as under LoRA, it is an index of shards instead, and those weights are written only once.

    In a distributed job, make it and call its methods on every rank. Each checkpoint is then a
    ``torch.distributed.checkpoint`` folder, with each rank's own random state and data loader.

    Args:
        folder: A path or a URL. It is created if need be.
        keep_last: How many of the newest checkpoints to keep, or None for all. A new folder keeps 3.
        keep_best: How many of the best to keep as well. A new folder keeps 1.
        mode: ``"min"`` if the lowest score is best, as in a new folder, or ``"max"`` if the highest is.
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
        keep_last: int | EllipsisType | None = ...,
        keep_best: int | EllipsisType = ...,
        *,
        mode: Literal["min", "max"] | None = None,
        read_only: bool = False,
        all_ranks: bool = True,
    ) -> None:
        last = keep_last if keep_last is None or keep_last is ... else operator.index(keep_last)
        best = keep_best if keep_best is ... else operator.index(keep_best)
        check_policy(None if last is ... else last, 0 if best is ... else best, mode or "min")
        located = locate(folder)
        self._folder = located.absolute() if isinstance(located, Path) else located
        self._writes, self._process = not read_only, os.getpid()
        self._saver = Saver()
        self._groups = [self._saver.group()] if all_ranks and rank_and_count()[1] > 1 else []
        self._own: Record | None = None  # only in the one process that writes the record
        self._step = 0  # the last that was saved or restored
        self._intact_shards: dict[str, Hashable] = {}
        held = ExitStack()
        self._release = weakref.finalize(self, _release, held, self._process)
        try:
            self._on_first(lambda: self._open(held, last, best, mode))
        except BaseException:
            self._release()
            raise

    def _open(self, held: ExitStack, keep_last: Any, keep_best: Any, mode: str | None) -> None:
        if not self._writes:
            if not self._folder.is_dir():
                raise MissingFileError(2, "No such run", str(self._folder))
            return
        if isinstance(self._folder, Path):
            self._folder.mkdir(parents=True, exist_ok=True)
        atomic.check_target(self._folder / FILE)
        self._confirm_hold = held.enter_context(locks.sole_writer(self._folder))
        record = Record(self._folder)
        if mode not in (None, record.mode) and record.best():
            raise ValueError(
                f"The scores in {self._folder} were saved with mode={record.mode!r}. With {mode!r} its best "
                "checkpoint would be deleted. Keep the mode, or use another folder."
            )
        record.take_over(
            record.keep_last if keep_last is ... else keep_last,
            record.keep_best if keep_best is ... else keep_best,
            mode or record.mode,
        )
        self._own, self._step = record, next((entry.step for entry in reversed(record.sound)), 0)

    def _on_first(self, work: Callable[[], T]) -> T:
        """The first rank works, and all get its result or its error."""
        result: list[Any] = [None]
        with together(self._groups):
            if not (self._groups and dist.get_rank()):
                result = [work()]
        for group in self._groups:
            dist.broadcast_object_list(result, src=0, group=group)
        return result[0]

    def _record(self) -> Record:
        """The writer's own. Anybody else, a forked child too, reads the folder as it is now."""
        self.wait()
        return self._own if self._own and self._process == os.getpid() else Record(self._folder)

    @property
    def steps(self) -> list[int]:
        """The steps that have a checkpoint, in rising order. It waits for a save that is under way."""
        return sorted({entry.step for entry in self._record().sound})

    @property
    def scores(self) -> dict[int, float]:
        """The score of each of those that has one."""
        record = self._record()
        return {e.step: e.score for e in record.sound if e.score is not None and record.at(e.step) is e}

    @property
    def best(self) -> int | None:
        """The step with the best score, or None if none has one."""
        entry = self._record().best()
        return entry.step if entry else None

    def path(self, step: int) -> Path | str:
        """Where a step's checkpoint is, for :func:`load`, :func:`load_model` or :func:`convert`."""
        return as_argument(self._folder / self._entry(self._record(), step).name)

    def _entry(self, record: Record, step: int | None) -> Entry:
        if step is None:
            raise CheckpointError(
                f"The step is None, which is what run.best gives when, as in {self._folder}, no checkpoint "
                "has a score. Save with score=, or name a step. To restore the newest, leave the step out."
            )
        if (entry := record.at(step)) is None:
            steps = listing(map(str, sorted({entry.step for entry in record.sound}, reverse=True)), 10)
            raise CheckpointError(
                f"{self._folder} has no checkpoint of step {step!r}. It has {steps or 'none'}."
            )
        return entry

    def restore(self, state: Any, step: int | EllipsisType | None = ...) -> int:
        """:func:`restore` the newest checkpoint, and return its step. If there has never been one, return 0.

        A checkpoint that is damaged, or whose weights have diverged, is passed over with a warning. If all
        are damaged, that is an error.

        Args:
            state: The dict of what to fill.
            step: Restore this one instead, such as ``run.best``. If that is None because no checkpoint has a
                score, it is refused.
        """
        loaders.watch_all(state)  # also for a new run, whose first epoch a later save must be able to resume
        self.wait()
        entries = self._on_first(lambda: self._candidates(step))
        faults: dict[str, str] = {}
        while entry := next((entry for entry in entries if entry.name not in faults), None):
            try:
                restore_with(state, as_argument(self._folder / entry.name), self._groups)
            except CheckpointError as error:
                if fresh := self._on_first(partial(self._instead_of, entry, entries, step)):
                    entries = fresh
                    continue
                if step not in (None, ...) or not self._is_damage(error, entry):
                    raise
                faults[entry.name] = str(error)
                self._mark(entry, damaged=True)
                continue
            self._mark(entry, damaged=False)
            self._step = entry.step
            self._warn_of_later(entry, entries, faults)
            return entry.step
        if faults:
            raise DamagedFileError(
                f"None of the checkpoints in {self._folder} can be read. To start from the beginning, use "
                "another folder, or delete this one.\n  " + "\n  ".join(faults.values())
            )
        return 0

    def _candidates(self, step: int | EllipsisType | None) -> list[Entry]:
        record = self._record()
        if step is ... or (step is None and record.best()):
            return record.to_resume_from()
        return [self._entry(record, step)]

    def _instead_of(self, entry: Entry, entries: list[Entry], step: Any) -> list[Entry]:
        """What to try next if the writer has pruned ``entry`` under this reader. Nothing if it hasn't."""
        if is_whole(self._folder / entry.name):
            return []
        fresh = self._candidates(step)
        return fresh if {each.name for each in fresh} - {each.name for each in entries} else []

    def _is_damage(self, error: CheckpointError, entry: Entry) -> bool:
        """Whether the fault is the file's. If it is the state's, an older checkpoint is no remedy."""
        if not isinstance(error, UnsupportedError):
            return isinstance(error, DamagedFileError | MissingFileError)
        try:
            with open_checkpoint(as_argument(self._folder / entry.name)):
                return False
        except CheckpointError as refusal:  # as of a file that a crash left full of zeros
            return "Upgrade" not in str(refusal)

    def _mark(self, entry: Entry, *, damaged: bool) -> None:
        if self._own:
            self._own.mark(entry.name, damaged=damaged)
        if damaged:
            self._intact_shards.clear()

    def _warn_of_later(self, resumed: Entry, entries: list[Entry], faults: dict[str, str]) -> None:
        if faults:
            causes = " ".join(faults.values())
            warn(f"Resuming from step {resumed.step}, as the later ones can't be read. {causes}")
        if diverged := [e.step for e in entries if e.order > resumed.order and e.name not in faults]:
            warn(
                f"Resuming from step {resumed.step}, as training diverged after it: the model or optimizer "
                f"of step {diverged[0]} holds NaN or infinities. To restore that anyway, pass step=."
            )
        elif resumed.divergence == Divergence.NAN and len(entries) > 1:
            warn(f"Step {resumed.step} holds NaN, and so does every other checkpoint in {self._folder}.")

    def save(self, step: int, state: Any, score: Any = None) -> None:
        """Copy ``state`` and return. It is written in the background, as by :func:`save_async`.

        If that write fails, the run's next call raises its error.

        Args:
            step: A whole number that names the checkpoint, and that :meth:`restore` returns. It must not be
                less than the last that was saved or restored.
            state: Any tree of tensors, plain values and objects that have a state dict.
            score: A number that says how good it is, such as a validation loss. NaN counts as no score. An
                infinity that nothing could beat is refused.
        """
        if not (self._writes and self._release.alive):
            raise ValueError("This Run is closed or read-only. To save, make another for the folder.")
        if self._process != os.getpid():
            raise CheckpointError(
                f"{self._folder} belongs to the process that this one was forked from. Save there, or make "
                "a Run with another folder here."
            )
        if (step := operator.index(step)) < 0:
            raise ValueError(f"A step is 0 or more, not {step}.")
        number = None if score is None else float(score.detach() if hasattr(score, "detach") else score)
        with self._saver.turn() as buffers:
            self._on_first(lambda: self._check(step, number))
            jointly = self._groups or has_dtensors(state)
            lost = (self._save_jointly if jointly else self._save_alone)(step, state, number, buffers)
            self._step = step
        warn_of_classes(lost)  # last: a warning that is an error must not leave other ranks waiting

    def _check(self, step: int, score: float | None) -> None:
        assert self._own
        if score == (-math.inf if self._own.mode == "min" else math.inf):
            raise ValueError(
                f"With mode={self._own.mode!r}, a score of {score} would be the best for ever. Check how it "
                "is computed. If there is no score yet, pass None."
            )
        if step < self._step:
            raise CheckpointError(
                f"{self._folder} has reached step {self._step}, and saving step {step} would push its "
                "checkpoints out. Count on from the step that run.restore returns. To go back on purpose, "
                "restore an earlier step; to start again, use another folder."
            )

    def _announce(self, entry: Entry) -> None:
        if self._own:
            self._confirm_hold()
            self._own.announce(entry)

    def _save_alone(self, step: int, state: Any, score: float | None, buffers: Buffers) -> set[str]:
        record, tree, check = self._own, tree_to_save(state), DivergenceCheck(state)
        assert record
        shared = frozen.plan(tree, frozen.frozen_parameters(state))
        entry = Entry(record.free_name(step, INDEX if shared else SINGLE), score)
        file = self._folder / entry.name
        job = shared or Write(tree, destination(as_argument(file)))
        of_views, copies = check.split(tree, job.blocks)
        buffers.freeze(job.blocks)

        def announce(shards: list[str]) -> None:
            entry.shards, entry.divergence = shards, max(of_views, check.of(copies))
            self._announce(entry)

        def write() -> None:
            if isinstance(job, Write):
                announce([])
                job.run(last_check=self._confirm_hold)
            else:
                job.run(file, self._intact_shards, announce, self._confirm_hold)
            record.confirm(entry)

        self._saver.start(file, write)
        return job.lost

    def _save_jointly(self, step: int, state: Any, score: float | None, buffers: Buffers) -> set[str]:
        def begin() -> tuple[Entry, str | None]:
            assert self._own
            self._announce(entry := Entry(self._own.free_name(step, FOLDER), score))
            return entry, next(reversed(self._own.entries), None)

        (entry, newest), check = self._on_first(begin), DivergenceCheck(state)
        job = joint_save(state, as_argument(self._folder / entry.name), None, self._saver.group())
        job.share(
            set(map(dotted, frozen.frozen_parameters(state))), self._folder / newest if newest else None
        )
        job.start(buffers.copy_of)

        def last_check() -> None:
            with together(self._groups):
                worst = torch.tensor(int(check.of(job.tensors())), device="cpu")
            for group in self._groups:
                dist.all_reduce(worst, dist.ReduceOp.MAX, group=group)
            entry.divergence = Divergence(int(worst))
            self._announce(entry)

        def write() -> None:
            job.run(last_check)
            with together(self._groups):
                if self._own:
                    self._own.confirm(entry)
            job.warn()

        self._saver.start(job.target, write)
        return job.lost

    def wait(self) -> None:
        """Return when the last save is durable. If it failed, raise its error."""
        self._saver.wait()

    def close(self) -> None:
        """:meth:`wait`, and leave the folder to the next writer. Leaving a ``with`` block does this."""
        try:
            self._saver.close()
        finally:
            self._writes = False
            self._saver.when_idle(self._let_go)  # after Ctrl-C, the write goes on and still needs the folder

    def _let_go(self) -> None:
        self._own = None
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Run({str(self._folder)!r})"


def _release(held: ExitStack, process: int) -> None:
    if process == os.getpid():  # a forked child leaves its parent's lock alone
        held.close()
