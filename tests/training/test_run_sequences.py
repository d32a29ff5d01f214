"""Random sequences of what can happen to a run, against a short model of what must survive."""

import itertools
import math
import shutil
import signal
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch import nn

import torchstow as stow
from torchstow.storage import atomic
from torchstow.training import record
from torchstow.training.background import Buffers


class Save(NamedTuple):
    number: int  # it is in the checkpoint, to tell which save that came from
    step: int
    score: int | None
    finite: bool
    base: int  # the value of the frozen weights


def must_survive(saves, keep_last):
    """The save to resume from, the best one, and the steps that must be there."""
    recent = []
    for save in saves:
        recent = [*(step for step in recent if step != save.step), save.step][-(keep_last or 999) :]
    finite = [save for save in saves if save.finite]
    scored = [save for save in saves if save.score is not None]
    best = min(scored, key=lambda save: (not save.finite, save.score), default=None)
    return (finite or saves)[-1], best, set(recent)


saving = {
    "ahead": st.integers(0, 2),
    "score": st.none() | st.integers(0, 3),
    "finite": st.sampled_from([True, True, False]),
    "base": st.sampled_from([0, 0, 1]),
}


class Sequences(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.numbers, self.saves, self.step, self.run = itertools.count(), [], 0, None

    @initialize(keep_last=st.sampled_from([1, 2, None]), frozen=st.booleans())
    def begin(self, keep_last, frozen):
        self.keep_last, self.folder = keep_last, self.root / "run"
        self.run = stow.Run(self.folder, keep_last=keep_last)
        self.model = nn.Sequential(nn.Linear(64, 64, bias=False).requires_grad_(not frozen), nn.Linear(1, 1))

    def teardown(self):
        if self.run:
            self.run.close()
        shutil.rmtree(self.root)

    def start_save(self, ahead, score, finite, base):
        self.step += ahead
        self.saves.append(save := Save(next(self.numbers), self.step, score, finite, base))
        nn.init.constant_(self.model[0].weight, base)
        nn.init.constant_(self.model[1].weight, 0 if finite else math.nan)
        self.run.save(save.step, {"model": self.model, "number": save.number}, score)

    def restored(self, run, *step):
        """The save whose state comes back."""
        with warnings.catch_warnings():
            warnings.simplefilter("error", stow.TorchstowWarning)
            warnings.filterwarnings("ignore", ".*NaN")
            found = run.restore(state := {"model": self.model, "number": None}, *step)
        (save,) = (save for save in self.saves if save.number == state["number"])
        assert (found, self.model[0].weight.unique().tolist()) == (save.step, [save.base])
        return save

    @rule(**saving)
    def save(self, **what):
        self.start_save(**what)

    @rule(**saving)
    def interrupt(self, **what):
        take = Buffers.take
        with (
            mock.patch.object(Buffers, "take", lambda *a: signal.raise_signal(signal.SIGINT) or take(*a)),
            pytest.raises(KeyboardInterrupt),
        ):
            self.start_save(**what)

    @rule(at=st.integers(0, 6), **saving)
    def kill(self, at, **what):
        """A copy of the folder, made just before some change to it, is what a kill would have left."""
        left, changes = self.root / f"left-{next(self.numbers)}", itertools.count()

        def watched(change):
            def changing(*args):
                if next(changes) == at:
                    shutil.copytree(self.folder, left)
                change(*args)

            return changing

        with mock.patch.multiple(atomic, publish=watched(atomic.publish), remove=watched(atomic.remove)):
            self.start_save(**what)
            self.run.close()
        if left.exists():
            self.folder, last = left, self.saves[-1]
            if not any(
                stow.load(file)["number"] == last.number for file in left.glob(f"step-{last.step:08}*")
            ):
                self.saves.pop()
        self.reopen()

    @rule()
    def reopen(self):
        self.run.close()
        self.run = stow.Run(self.folder)
        self.step = self.saves[-1].step if self.saves else 0

    @precondition(lambda self: self.saves)
    @rule()
    def restore(self):
        self.step = self.restored(self.run).step

    @precondition(lambda self: self.saves)
    @rule(choice=st.integers(0, 3))
    def roll_back(self, choice):
        self.step = self.restored(self.run, self.run.steps[choice % len(self.run.steps)]).step

    @precondition(lambda self: self.step)
    @rule()
    def restart_the_counter(self):
        with pytest.raises(stow.CheckpointError, match="has reached step"):
            self.run.save(0, {})

    @precondition(lambda self: self.saves)
    @invariant()
    def what_must_survive_does_and_little_else(self):
        resume, best, recent = must_survive(self.saves, self.keep_last)
        self.run.wait()
        reader = stow.Run(self.folder, read_only=True)
        assert recent <= set(reader.steps)
        assert (reader.steps, reader.scores) == (self.run.steps, self.run.scores)
        assert self.restored(reader) == resume
        assert (self.restored(reader, reader.best) if best else reader.best) == best
        assert not list(self.folder.rglob("*.stow-tmp"))
        if self.folder.name == "run":  # a kill may leave one more until the next save
            assert len(list(self.folder.glob("step-*"))) <= len(recent) + 2
            indexes = [file.read_text() for file in self.folder.glob("*.index.json")]
            assert all(any(shard.name in text for text in indexes) for shard in self.folder.glob("shards/*"))


@pytest.fixture(autouse=True)
def _short_pages_and_no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(record, "PAGE", 2)
    monkeypatch.setattr(atomic, "sync", lambda path: None)


TestSequences = Sequences.TestCase
TestSequences.settings = settings(max_examples=20, stateful_step_count=15)
