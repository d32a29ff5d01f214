"""``Run``."""

import json
import math
import operator
import re
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import torch.distributed as dist

from torchstow.checkpoint.reader import open_checkpoint
from torchstow.checkpoint.save import has_dtensors
from torchstow.distributed.collectives import rank_and_count, together
from torchstow.errors import (
    CheckpointError,
    DamagedFileError,
    MissingFileError,
    UnsupportedError,
    warn,
)
from torchstow.formats.dcp import METADATA
from torchstow.formats.destinations import is_from_ranks
from torchstow.storage import atomic, locks
from torchstow.storage.locations import Location, PathLike, exists_now, locate, names_in
from torchstow.training.background import Saver
from torchstow.training.restore import restore_with

# What a run's folder holds: its checkpoints, their scores, and which of them the run may delete.
#
# `run.json` lists the checkpoints that a run wrote, in the order in which it wrote them. One that is about
# to appear or to go is listed apart, so that whenever the process dies, the next one knows what is its own.

FILE, MARK, VERSION = "run.json", "torchstow.run", 1
_NAME = re.compile(r"step-([0-9]+)(\.pt)?")


def name_for(step: int, *, by_ranks: bool) -> str:
    return f"step-{step:08}" + ("" if by_ranks else ".pt")


@dataclass
class Entry:
    name: str
    score: float | None = None
    damaged: bool = False

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.name) or not isinstance(self.score, int | float | None):
            raise ValueError(f"{self.name!r} is no checkpoint of a run")

    @property
    def step(self) -> int:
        return int(self.name.removeprefix("step-").removesuffix(".pt"))


class Ledger:
    """Making one reads the folder, and changes nothing."""

    def __init__(self, folder: Location) -> None:
        self.folder, self.mode = folder, "min"
        self.entries: list[Entry] = []  # the newest is last
        self._coming: list[Entry] = []
        self._going: list[Entry] = []
        #: Checkpoints that somebody else put here. They are restored from, and never deleted.
        self.others: set[str] = set()
        self._read()
        for entry in self._coming:
            whole = folder / entry.name if entry.name.endswith(".pt") else folder / entry.name / METADATA
            self._add(entry) if exists_now(whole) else self._going.append(entry)
        self._coming = []
        present = [name for name in names_in(folder) if _NAME.fullmatch(name) and self._holds_data(name)]
        for entry in self.entries:
            entry.damaged |= entry.name not in present
        self.others = set(present) - {entry.name for entry in (*self.entries, *self._going)}
        for other in map(Entry, self.others):
            later = (at for at, entry in enumerate(self.entries) if entry.step > other.step)
            self.entries.insert(next(later, len(self.entries)), other)

    def _holds_data(self, name: str) -> bool:
        return name.endswith(".pt") or any(map(is_from_ranks, names_in(self.folder / name)))

    def _read(self) -> None:
        try:
            record = json.loads((self.folder / FILE).read_bytes())
            if record[MARK] <= VERSION:
                lists = [[Entry(**each) for each in record[key]] for key in ("saved", "coming", "going")]
                self.mode, (self.entries, self._coming, self._going) = record["mode"], lists
                return
        except FileNotFoundError:
            return
        except (ValueError, TypeError, KeyError) as error:
            raise UnsupportedError(
                f"{self.folder / FILE} is damaged, or is not a run's record ({error!r}). Move it away. The "
                "checkpoints in the folder are then still restored from, but have no scores, and are kept."
            ) from None
        raise UnsupportedError(
            f"{self.folder / FILE} is in {MARK} format version {record[MARK]}, and this Torchstow reads "
            f"versions up to {VERSION}. Upgrade Torchstow."
        )

    def _write(self) -> None:
        own = [entry for entry in self.entries if entry.name not in self.others]
        lists = {"saved": own, "coming": self._coming, "going": self._going}
        record = {MARK: VERSION, "mode": self.mode} | {k: list(map(asdict, v)) for k, v in lists.items()}
        atomic.replace_bytes(self.folder / FILE, json.dumps(record, indent=1).encode() + b"\n")

    def _add(self, new: Entry) -> None:
        same_step = [e for e in self.entries if e.step == new.step and e.name not in self.others]
        self._going = [e for e in (*self._going, *same_step) if e.name != new.name]
        self.entries = [*(entry for entry in self.entries if entry not in same_step), new]

    @property
    def sound(self) -> list[Entry]:
        """The entries that are not known to be damaged or missing."""
        return [entry for entry in self.entries if not entry.damaged]

    def ranked(self) -> list[Entry]:
        """Those that have a score, the best first. Of equal ones, the earlier wins."""
        sign = 1 if self.mode == "min" else -1
        return sorted((e for e in self.sound if e.score is not None), key=lambda e: sign * (e.score or 0))

    def announce(self, entry: Entry) -> None:
        """Before a checkpoint appears."""
        self._coming = [entry]
        self._write()

    def confirm(self, entry: Entry, keep_last: int | None, keep_best: int) -> None:
        """Once it is durable. Whatever is then neither recent nor good is deleted."""
        self._coming = []
        self._add(entry)
        last = self.sound[-keep_last:] if keep_last else self.sound
        # A damaged one doesn't count, and stays for as long as a sound one of its age would.
        kept = [*self.entries[self.entries.index(last[0]) :], *self.ranked()[:keep_best]]
        self._going += [e for e in self.entries if e not in kept and e.name not in self.others]
        self.entries = [e for e in self.entries if e not in self._going]
        self._write()
        self._delete()

    def tidy(self) -> None:
        """Finish what a process that died had begun."""
        if isinstance(self.folder, Path):
            for name in atomic.unfinished_in(self.folder):
                if name == FILE or _NAME.fullmatch(name):
                    atomic.remove_leftovers(self.folder / name)
        self._delete()

    def _delete(self) -> None:
        if not self._going:
            return
        for entry in self._going[:]:
            try:
                _remove(self.folder / entry.name)
                self._going.remove(entry)
            except OSError as error:  # the new checkpoint is safe, so training goes on
                warn(f"{self.folder / entry.name} could not be deleted ({error}). The next save tries again.")
        self._write()


def _remove(checkpoint: Location) -> None:
    """Of a folder, only the ranks' files go. ``.metadata`` is the first of them."""
    if checkpoint.suffix:
        checkpoint.unlink(missing_ok=True)
        return
    for name in filter(is_from_ranks, names_in(checkpoint)):
        (checkpoint / name).unlink(missing_ok=True)
    if isinstance(checkpoint, Path):
        with suppress(OSError):  # somebody put other files in it
            checkpoint.rmdir()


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
        self._confirm_hold = held.enter_context(locks.sole_writer(self._folder))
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
