"""What a run's folder holds: its checkpoints, their scores, and which files the run may delete.

``run.json`` has the policy, and lists the checkpoints in the order in which they were written. One that is
about to appear is listed apart, as "coming", and a file stays listed until it has been deleted. So whenever
the process dies, the next one knows what is its own. No checkpoint is ever written over.

So that a save costs the same however long the list is, ``run.json`` holds only the latest changes to it. The
earlier ones are in pages, ``run-000000.json`` and so on, which never change.
"""

import heapq
import itertools
import json
import math
import re
from collections import Counter, OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchstow.errors import CheckpointError, UnsupportedError, warn
from torchstow.formats.dcp import METADATA
from torchstow.formats.destinations import is_from_ranks
from torchstow.storage import atomic
from torchstow.storage.locations import Location, exists_now, names_in
from torchstow.training.divergence import Divergence

FILE, SHARDS, MARK, VERSION = "run.json", "shards", "torchstow.run", 2
#: How a checkpoint's name ends: a single file, an index of shards, or the folder that ranks write together.
SINGLE, INDEX, FOLDER = ENDINGS = ".pt", ".pt.index.json", ""
PAGE = 32  # changes

_CHECKPOINT = re.compile(r"step-([0-9]+)(-[0-9]+)?(\.pt|\.pt\.index\.json)?")
_SHARD = re.compile(SHARDS + r"/(step-[0-9-]+|frozen-[0-9a-f]+)\.pt")
_PAGE = re.compile(r"run-[0-9]+\.json")


def _is_ours(name: str) -> bool:
    """Whether a run ever writes a file of this name. A record that names any other is damaged."""
    return any(pattern.fullmatch(name) for pattern in (_CHECKPOINT, _SHARD, _PAGE))


def is_whole(checkpoint: Location) -> bool:
    """Whether the file is there that a save writes last, and that pruning deletes first."""
    return exists_now(checkpoint if checkpoint.suffix else checkpoint / METADATA)


def _page_name(number: int) -> str:
    return f"run-{number:06}.json"


@dataclass(eq=False)
class Entry:
    """One checkpoint."""

    name: str
    score: float | None = None
    damaged: bool = False
    divergence: int = Divergence.NONE
    shards: list[str] = field(default_factory=list)  # the files that it needs, if it is an index

    def __post_init__(self) -> None:
        if not (match := _CHECKPOINT.fullmatch(self.name)) or not all(map(_SHARD.fullmatch, self.shards)):
            raise ValueError(f"{self.name!r} is no checkpoint of a run")
        if self.score is not None and not math.isfinite(self.score):
            self.score = None
        self.step, self.divergence = int(match[1]), Divergence(self.divergence)
        self.order = 0  # a newer one has a higher number

    def to_json(self) -> dict[str, Any]:
        rare = {key: getattr(self, key) for key in ("damaged", "divergence", "shards")}
        return {"name": self.name, "score": self.score} | {key: value for key, value in rare.items() if value}


def _resume_order(entry: Entry) -> tuple[int, int]:
    return entry.divergence, -entry.order


class Record:
    """Making one reads the folder, and changes nothing."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        for _ in range(100):
            if self._read():
                return
        raise CheckpointError(f"{folder} keeps changing. Open it when its writer has paused.")

    def _head(self) -> bytes | None:
        try:
            return (self.folder / FILE).read_bytes()
        except FileNotFoundError:
            return None

    def _read(self) -> bool:
        """False if a writer has deleted what the record named, since that was read."""
        self.mode, self.keep_best = "min", 1
        self.keep_last: int | None = 3
        self.entries: dict[str, Entry] = {}  # by name; the newest is last
        self._changed: dict[str, Entry] = {}  # since the last page, as is the next
        self._removed: list[str] = []
        self._pages = range(0)
        self._coming: Entry | None = None
        self._going: dict[str, int] = {}  # files to delete, and how often that has failed
        # Listed first: a file that is listed, unknown to the record and still there is then somebody else's.
        listed, head = set(names_in(self.folder)), self._head()
        try:
            version = VERSION if head is None else self._parse(json.loads(head))
        except (FileNotFoundError, ValueError, TypeError, KeyError) as error:
            if self._head() != head:
                return False
            raise UnsupportedError(
                f"{self.folder / FILE} is damaged, or is not a run's record ({error!r}). Move it away. The "
                "checkpoints in the folder are then still restored from, but have no scores, and are kept."
            ) from None
        missing = [
            entry
            for name, entry in self.entries.items()
            if not (entry.damaged or (name in listed and "." in name) or is_whole(self.folder / name))
        ]
        for entry in missing:
            entry.damaged = True
        if self._coming:
            self._settle(self._coming)
        unknown = filter(_CHECKPOINT.fullmatch, listed - self.entries.keys() - self._going.keys())
        #: Checkpoints that somebody else put here. They are restored from, and never deleted.
        self.others = set(filter(self._holds_data, unknown))
        if (missing or self.others or not self.entries) and self._head() != head:
            return False
        others = sorted(map(Entry, self.others), key=lambda entry: entry.step)
        self.entries = {e.name: e for e in heapq.merge(self.entries.values(), others, key=lambda e: e.step)}
        self._sort()
        if version == 1 and any(entry.name not in self.others for entry in self._unwanted()):
            self.keep_last = None  # it doesn't give its policy, which was clearly not the default
            self._sort()
        return True

    def _parse(self, head: dict[str, Any]) -> int:
        if (version := head[MARK]) > VERSION:
            raise UnsupportedError(
                f"{self.folder / FILE} is in {MARK} format version {version}, and this Torchstow reads "
                f"versions up to {VERSION}. Upgrade Torchstow."
            )
        if version == 1:
            going = [entry["name"] for entry in head["going"]]
            head |= {"keep_last": 3, "keep_best": 1, "pages": [0, 0], "removed": [], "going": going}
        self.mode, self.keep_last, self.keep_best = head["mode"], head["keep_last"], head["keep_best"]
        check_policy(self.keep_last, self.keep_best, self.mode)
        self._pages = range(*head["pages"])
        pages = (json.loads((self.folder / _page_name(number)).read_bytes()) for number in self._pages)
        for page in itertools.chain(pages, [head]):
            self._removed = list(page["removed"])
            self._changed = {each["name"]: Entry(**each) for each in page["saved"]}
            for name in self._removed:
                self.entries.pop(name, None)
            self.entries |= self._changed
        self._coming = next((Entry(**each) for each in head["coming"]), None)
        self._going = dict.fromkeys(head["going"], 0)
        if not all(map(_is_ours, self._going)):
            raise ValueError("it names a file that no run writes")
        return version

    def _holds_data(self, name: str) -> bool:
        if "." in name:
            return exists_now(self.folder / name)
        return any(map(is_from_ranks, names_in(self.folder / name)))

    def _settle(self, coming: Entry) -> bool:
        """Keep the checkpoint of a save that died or failed if it is whole. Otherwise its parts go."""
        self._coming = None
        if whole := is_whole(self.folder / coming.name):
            self.entries.pop(coming.name, None)  # version 1 wrote over a step's earlier checkpoint
            self.entries[coming.name] = self._changed[coming.name] = coming
        else:
            self._going |= dict.fromkeys([coming.name, *coming.shards], 0)
        return whole

    # The policy. Each checkpoint is placed once, when it is added, so that no save looks at all of them.

    def _sort(self) -> None:
        self._by_step: dict[int, list[Entry]] = {}
        self._recent: OrderedDict[str, Entry] = OrderedDict()  # those that keep_last keeps
        self._sound_recent = 0  # a damaged one doesn't count, and stays as long as a sound one of its age
        self._older: list[Entry] = []  # the rest, which stay only while they are among the next two
        self._best: list[Entry] = []
        self._healthiest: list[Entry] = []  # the newest of those that have diverged least
        self._users: Counter[str] = Counter()  # how many checkpoints need each shard
        self._orders = itertools.count()
        for entry in self.entries.values():
            self._place(entry)

    def _place(self, new: Entry) -> None:
        new.order = next(self._orders)
        self._users.update(new.shards)
        same_step = self._by_step.setdefault(new.step, [])
        for entry in same_step:
            self._retire(entry)
        same_step.append(new)
        self._recent[new.name] = new
        if new.damaged:
            return
        self._sound_recent += 1
        while self.keep_last and self._sound_recent >= self.keep_last:
            oldest = next(iter(self._recent.values()))
            if self._sound_recent == self.keep_last and not oldest.damaged:
                break
            self._retire(oldest)
        self._healthiest = [min([*self._healthiest, new], key=_resume_order)]
        if new.score is not None:
            self._best = sorted([*self._best, new], key=self._rank)[: self.keep_best]

    def _retire(self, entry: Entry) -> None:
        if self._recent.pop(entry.name, None):
            self._sound_recent -= not entry.damaged
            if entry.name not in self.others:
                self._older.append(entry)

    def _rank(self, entry: Entry) -> tuple[bool, float, int]:
        """Lower is better. Of equal scores, the earlier wins."""
        sign = 1 if self.mode == "min" else -1
        return entry.divergence == Divergence.NAN, sign * (entry.score or 0), entry.order

    def _unwanted(self) -> list[Entry]:
        kept = {*self._best, *self._healthiest}
        return [entry for entry in self._older if entry not in kept]

    @property
    def sound(self) -> list[Entry]:
        """The entries that are not known to be damaged or missing."""
        return [entry for entry in self.entries.values() if not entry.damaged]

    def best(self) -> Entry | None:
        if self._best:
            return self._best[0]
        return min((entry for entry in self.sound if entry.score is not None), key=self._rank, default=None)

    def at(self, step: int) -> Entry | None:
        """A step that was saved twice has two checkpoints while the earlier is among the best. That wins."""
        sound = [entry for entry in self._by_step.get(step, ()) if not entry.damaged]
        return next((e for e in self._best if e in sound), min(sound, key=_resume_order, default=None))

    def to_resume_from(self) -> list[Entry]:
        """All entries, in the order in which to try them."""
        return sorted(self.entries.values(), key=_resume_order)

    # What only the one writer does.

    def take_over(self, keep_last: int | None, keep_best: int, mode: str) -> None:
        """Set the policy, and finish what a process that died had begun."""
        changed = (keep_last, keep_best, mode) != (self.keep_last, self.keep_best, self.mode)
        self.keep_last, self.keep_best, self.mode = keep_last, keep_best, mode
        for name in (name for name in self.others if name.endswith(INDEX)):
            with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):  # it needs none then
                weight_map = json.loads((self.folder / name).read_bytes())["weight_map"]
                self.entries[name].shards = list(set(weight_map.values()))
        self._sort()
        if isinstance(self.folder, Path):
            for prefix in ("", f"{SHARDS}/") if (self.folder / SHARDS).is_dir() else ("",):
                for name in atomic.unfinished_in(self.folder / prefix):
                    if prefix + name == FILE or _is_ours(prefix + name):
                        atomic.remove_leftovers(self.folder / prefix / name)
        if changed or self._going:
            self._delete()
            self._write()

    def free_name(self, step: int, ending: str) -> str:
        """The name for a new checkpoint. A step that has one already gets ``-2``, and so on."""
        if self._coming and self._settle(coming := self._coming):  # the last save failed
            self._place(coming)
        taken = {entry.name for entry in self._by_step.get(step, ())}
        stems = (f"step-{step:08}" + f"-{count}" * (count > 1) for count in itertools.count(1))
        stem = next(stem for stem in stems if not any(stem + end in taken for end in ENDINGS))
        spellings = [stem] if ending == FOLDER else [stem + SINGLE, stem + INDEX]
        appeared = (name for name in spellings if name not in self._going and self._holds_data(name))
        if other := next(itertools.chain(taken & self.others, appeared), None):
            raise CheckpointError(
                f"{self.folder / other} was not written by this run, which never replaces such a file. "
                "Move it away, or save under another step."
            )
        return stem + ending

    def announce(self, entry: Entry) -> None:
        """Before any file of a checkpoint appears."""
        self._delete(keep=entry.shards)
        if entry.name in self._going:
            raise CheckpointError(f"{self.folder / entry.name} is in the way, and could not be deleted.")
        self._coming = entry
        self._write()

    def confirm(self, entry: Entry) -> None:
        """Once it is durable. Whatever the policy no longer keeps is deleted."""
        self._coming = None
        self.entries[entry.name] = self._changed[entry.name] = entry
        self._place(entry)
        unwanted = set(self._unwanted())
        for old in (old for old in self._older if old in unwanted):
            del self.entries[old.name]
            self._changed.pop(old.name, None)
            self._removed += [old.name] if self._pages else []
            self._by_step[old.step].remove(old)
            if not self._by_step[old.step]:
                del self._by_step[old.step]
            self._users.subtract(old.shards)
            self._going |= dict.fromkeys([old.name, *old.shards], 0)  # an index goes before its shards
        self._older = [old for old in self._older if old not in unwanted]
        self._delete()
        self._write()

    def mark(self, name: str, *, damaged: bool) -> None:
        """Note what reading a checkpoint has shown. The next save writes it down."""
        if (entry := self.entries.get(name)) and entry.damaged != damaged:
            entry.damaged = damaged
            if name not in self.others:
                self._changed[name] = entry
            self._sort()

    def _delete(self, keep: Iterable[str] = ()) -> None:
        for name in keep:
            self._going.pop(name, None)
        for name in list(self._going):
            try:
                if not self._users[name]:
                    _remove(self.folder / name)
                    del self._users[name]
                del self._going[name]
            except OSError as error:  # the new checkpoint is safe, so training goes on
                self._going[name] += 1
                if self._going[name] == 3:  # on Windows, a reader holds a file up for a moment
                    warn(f"{self.folder / name} could not be deleted ({error}). Each save tries again.")

    def _changes(self, entries: Iterable[Entry], removed: list[str]) -> dict[str, Any]:
        return {"removed": removed, "saved": [e.to_json() for e in entries if e.name not in self.others]}

    def _turn_page(self) -> None:
        """Move the changes to a page. Once the pages are mostly out of date, one replaces them all."""
        number, first = self._pages.stop, self._pages.start
        if stale := len(self._pages) * PAGE > 2 * len(self.entries):
            changes, first = self._changes(self.entries.values(), []), number
        else:
            changes = self._changes(self._changed.values(), self._removed)
        atomic.replace_bytes(self.folder / _page_name(number), json.dumps(changes).encode())
        self._going |= dict.fromkeys(map(_page_name, self._pages if stale else ()), 0)
        self._pages, self._changed, self._removed = range(first, number + 1), {}, []

    def _write(self) -> None:
        if len(self._changed) + len(self._removed) > PAGE:
            self._turn_page()
        head = {
            MARK: VERSION,
            "mode": self.mode,
            "keep_last": self.keep_last,
            "keep_best": self.keep_best,
            "pages": [self._pages.start, self._pages.stop],
            **self._changes(self._changed.values(), self._removed),
            "coming": [self._coming.to_json()] if self._coming else [],
            "going": list(self._going),
        }
        atomic.replace_bytes(self.folder / FILE, json.dumps(head, indent=1).encode() + b"\n")


def check_policy(keep_last: Any, keep_best: Any, mode: Any) -> None:
    if (keep_last is not None and keep_last < 1) or keep_best < 0:
        raise ValueError("keep_last must be at least 1, or None to keep all, and keep_best at least 0.")
    if mode not in ("min", "max"):
        raise ValueError(f"mode is 'min' or 'max', for the score that is best, and not {mode!r}.")


def _remove(path: Location) -> None:
    """Of a folder, only the ranks' files go. ``.metadata`` is the first of them."""
    if path.suffix:
        atomic.remove(path)
        return
    for name in filter(is_from_ranks, names_in(path)):
        atomic.remove(path / name)
    if isinstance(path, Path):
        with suppress(OSError):  # somebody put other files in it
            path.rmdir()
