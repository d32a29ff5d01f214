"""What a run's folder holds: its checkpoints, their scores, and which of them the run may delete.

``run.json`` lists the checkpoints that a run wrote, in the order in which it wrote them. One that is about
to appear or to go is listed apart, so that whenever the process dies, the next one knows what is its own.
"""

import json
import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from torchstow.errors import UnsupportedError, warn
from torchstow.formats.dcp.metadata import METADATA
from torchstow.formats.destinations import is_from_ranks
from torchstow.storage import atomic
from torchstow.storage.locations import Location, exists_now, names_in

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
