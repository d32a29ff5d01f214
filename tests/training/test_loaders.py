"""A resumed loader gives the batches that an unbroken one would, or the save is refused."""

import itertools
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

import torchstow as stow

pytestmark = [
    pytest.mark.filterwarnings("error::torchstow.TorchstowWarning"),
    pytest.mark.filterwarnings("ignore:'set_vital'", "ignore:.*worker processes"),
]
SIZE, BATCHES, EPOCHS = 12, 6, 2
PLAIN = list(range(SIZE))
GOLDEN = Path(__file__).parents[1] / "golden"


class Noisy(data.Dataset):
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()), random.random(), np.random.rand()])


class Stream(data.IterableDataset):
    at = 0

    def __iter__(self):
        while self.at < SIZE:
            self.at += 1
            yield Noisy()[self.at]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Shuffled:
    """It draws as its iterator is made, from Python's generator."""

    def __len__(self):
        return SIZE

    def __iter__(self):
        return iter(random.sample(PLAIN, SIZE))


def own():
    return torch.Generator().manual_seed(random.randrange(999))


def loader(dataset=PLAIN, **options):
    return StatefulDataLoader(dataset, **({} if "batch_sampler" in options else {"batch_size": 2}) | options)


def prepared(dataset=PLAIN, stateful=True, seedable=False, **options):
    import accelerate

    config = accelerate.DataLoaderConfiguration(
        use_stateful_dataloader=stateful, use_seedable_sampler=seedable
    )
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
    return accelerator.prepare(data.DataLoader(dataset, batch_size=2, shuffle=True, **options))


WITHOUT_WORKERS = {
    "RandomSampler": lambda: loader(Noisy(), sampler=data.RandomSampler(PLAIN)),
    "own generator": lambda: loader(sampler=data.RandomSampler(PLAIN, generator=(g := own())), generator=g),
    "replacement": lambda: loader(sampler=data.RandomSampler(PLAIN, True, generator=own())),
    "weighted": lambda: loader(sampler=data.WeightedRandomSampler(range(1, SIZE + 1), SIZE)),
    "batch sampler": lambda: loader(
        batch_sampler=data.BatchSampler(data.SubsetRandomSampler(PLAIN), 2, False)
    ),
    "eager sampler": lambda: loader(sampler=Shuffled()),
}
AHEAD = {
    "accelerate": lambda: prepared(Noisy()),
    "accelerate, seedable": lambda: prepared(seedable=True),
    "accelerate, workers": lambda: prepared(Noisy(), num_workers=2),
    "workers": lambda: loader(Noisy(), sampler=data.RandomSampler(PLAIN), num_workers=2),
    "persistent": lambda: loader(Noisy(), shuffle=True, num_workers=2, persistent_workers=True),
    "stream": lambda: loader(Stream(), num_workers=1),
}


def start(make, seed):
    for seeder in (torch.manual_seed, random.seed, np.random.seed):
        seeder(seed)
    return {"rng": stow.RandomState(), "loader": make(), "epoch": 0, "seen": []}


def train(state, save=lambda: None):
    save()
    while state["epoch"] < EPOCHS:
        for batch in state["loader"]:
            state["seen"].append((batch.tolist(), torch.rand(()).item()))  # as dropout draws
            save()
        state["epoch"] += 1
        save()
    return state["seen"]


def check_resumes(folder, make, stops):
    """A stop is the count of calls to save: 0 is before the loop, and BATCHES + 1 between two epochs."""
    state, calls = start(make, 0), itertools.count()
    wanted = train(state, lambda: (call := next(calls)) in stops and stow.save(state, folder / f"{call}.pt"))
    assert len(wanted) == BATCHES * EPOCHS
    for stop in stops:
        stow.restore(resumed := start(make, 1), folder / f"{stop}.pt")
        assert train(resumed) == wanted, stop
    return wanted


@pytest.mark.parametrize("watched", [True, False])
@pytest.mark.parametrize("name", WITHOUT_WORKERS)
def test_any_sampler_resumes_and_saving_changes_no_batch(tmp_path, name, watched):
    make = WITHOUT_WORKERS[name]
    seen = check_resumes(tmp_path, make, [0] * watched + [2, BATCHES, BATCHES + 1, BATCHES + 4])
    assert seen == train(start(make, 0))


@pytest.mark.parametrize("name", AHEAD)
def test_loaders_that_load_ahead_resume(tmp_path, name):
    stops = [0, 3, BATCHES, BATCHES + 1, BATCHES + 4]
    check_resumes(tmp_path, AHEAD[name], stops if name in ("accelerate", "persistent") else [0, 3, BATCHES])


def test_workers_that_were_running_before_the_first_save_load_the_epoch_again(tmp_path):
    check_resumes(tmp_path, lambda: loader(Noisy(), shuffle=True, num_workers=2), [3, 4])


def test_persistent_workers_are_replaced_after_the_first_save_between_epochs(tmp_path):
    seen = check_resumes(tmp_path, AHEAD["persistent"], [BATCHES + 1, BATCHES + 3])
    noise = [sample[1] for batch, _ in seen for sample in batch]
    assert len(set(noise)) == len(noise)


@pytest.mark.parametrize("name", ["accelerate", "workers", "persistent"])
def test_random_numbers_that_are_gone_are_refused_and_a_run_keeps_them(tmp_path, name):
    with pytest.raises(stow.UnsupportedError, match=r"are gone.*run\.restore"):
        check_resumes(tmp_path, AHEAD[name], [3])
    with stow.Run(tmp_path / "run") as run:
        run.restore(state := start(AHEAD[name], 0))
        wanted = train(state, lambda: len(state["seen"]) == 3 and run.save(3, state))
        run.restore(resumed := start(AHEAD[name], 1))
    assert train(resumed) == wanted


def test_a_resumed_loader_can_be_saved_again_before_and_after_it_starts(tmp_path):
    make = WITHOUT_WORKERS["RandomSampler"]
    wanted = check_resumes(tmp_path, make, [0, 2])
    stow.restore(state := start(make, 1), tmp_path / "2.pt")
    train(state, lambda: stow.save(state, tmp_path / f"again{len(state['seen'])}.safetensors"))
    for step in (2, 4):
        stow.restore(state := start(make, 2), tmp_path / f"again{step}.safetensors")
        assert train(state) == wanted


@pytest.mark.parametrize("make", [lambda: data.DataLoader(PLAIN), lambda: prepared(stateful=False)])
def test_a_plain_loader_is_refused(tmp_path, make):
    with pytest.raises(stow.UnsupportedError, match="StatefulDataLoader"):
        stow.save({"loader": make()}, tmp_path / "run.pt")
    assert not list(tmp_path.iterdir())


def test_batches_out_of_order_are_refused(tmp_path):
    with pytest.raises(stow.UnsupportedError, match="in_order=True"):
        stow.save({"loader": loader(num_workers=1, in_order=False)}, tmp_path / "run.pt")


def test_a_sampler_that_gives_another_order_is_found_out(tmp_path):
    stow.save(first := loader(sampler=PLAIN), tmp_path / "l.pt")
    next(iter(first))
    stow.save(first, tmp_path / "l.pt")
    stow.restore(second := loader(sampler=PLAIN[::-1]), tmp_path / "l.pt")
    with pytest.raises(stow.KeyMatchError, match="another order"):
        list(second)


def test_a_watched_loader_still_pickles_and_stock_code_reads_its_state(tmp_path):
    stow.save(first := loader(shuffle=True), tmp_path / "l.pt")
    next(batches := iter(first))
    stow.save(first, tmp_path / "l.pt")
    (second := loader(shuffle=True)).load_state_dict(torch.load(tmp_path / "l.pt"))
    assert torch.equal(torch.cat(list(second)), torch.cat(list(batches)))
    stow.restore(third := loader(shuffle=True), tmp_path / "l.pt")
    assert len(list(pickle.loads(pickle.dumps(third)))) == BATCHES - 1


@pytest.mark.parametrize(
    ("version", "make"), [(1, lambda: loader(shuffle=True, generator=own())), (2, AHEAD["workers"])]
)
def test_golden_files(version, make):
    path = GOLDEN / f"loader-{version}.pt"
    stow.restore({"state": (state := start(make, 1)), "wanted": None}, path)
    assert len(state["seen"]) == 3
    assert train(state) == stow.load(path, key="wanted")
