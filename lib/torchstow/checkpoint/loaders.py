"""Saving and resuming a data loader, with the random numbers that decide its batches.

A ``StatefulDataLoader`` knows its place in an epoch. It does not know what ``torch``'s samplers drew to
shuffle that epoch, nor how far each worker's generators have come. A :class:`Watcher` records both, without
changing a batch, and they are saved under :data:`KEY` in the loader's state, which ignores that key.
"""

import copy
import itertools
import weakref
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from torchstow._torch import loaders as private
from torchstow.checkpoint import generators
from torchstow.checkpoint.generators import GLOBAL, check_version
from torchstow.errors import KeyMatchError, UnsupportedError
from torchstow.tensors.trees import walk

KEY = "torchstow.loader"
VERSION = 2  # the first has no number, and only "workers" and "generator"

# The attributes with which samplers, and accelerate's loader, tell one epoch from another.
_COUNTERS = ("epoch", "seed", "initial_seed", "iteration")
_WATCH_EARLIER = (
    "Call run.restore(state), or save the state once, before the loop begins. They are recorded from then on."
)

States = dict[str, Any]  # of generators, by name


def is_loader(node: Any) -> bool:
    """False for a subclass that has its own ``state_dict``, and is saved as any such object is."""
    return isinstance(node, DataLoader) and (
        private.is_resumable(node) or not _has_state(private.unwrapped(node))
    )


def _states(sources: dict[str, Any]) -> States:
    """Without tensors, so that ``==`` compares them, and a worker sends them without shared memory."""
    states = {name: generators.get_state(each) for name, each in sources.items()}
    return {name: s.numpy().tobytes() if isinstance(s, torch.Tensor) else s for name, s in states.items()}


def _set_states(sources: dict[str, Any], states: States) -> None:
    for name in sources.keys() & states.keys():
        state = states[name]
        if isinstance(state, bytes):
            state = torch.frombuffer(bytearray(state), dtype=torch.uint8)
        generators.set_state(sources[name], state)


@contextmanager
def _unchanged(sources: dict[str, Any]) -> Iterator[None]:
    before = _states(sources)
    try:
        yield
    finally:
        _set_states(sources, before)


def _parts(loader: Any) -> dict[str, Any]:
    """The loader, and each sampler inside it, by its dotted name."""
    parts = {"": loader}
    for name in ("sampler", "batch_sampler"):
        if hasattr(inner := vars(private.unwrapped(loader)).get(name), "__dict__"):
            parts |= {f"{name}.{below}": part for below, part in _parts(inner).items()}
    return parts


def _own_generators(loader: Any) -> dict[str, Any]:
    return {
        prefix + name: value
        for prefix, part in _parts(private.unwrapped(loader)).items()
        for name, value in vars(part).items()
        if generators.is_generator(value)
    }


def _has_state(node: Any) -> bool:
    return hasattr(node, "state_dict") and hasattr(node, "load_state_dict")


def _are_indices(item: Any) -> bool:
    return type(item) is int or (type(item) is list and all(type(each) is int for each in item))


class _WorkerRandomness:
    """A ``worker_init_fn`` that resumes a worker's generators, and reports them once it has drawn any."""

    def __init__(self, users_init: Callable[[int], None] | None, saved: dict[int, States]) -> None:
        self._users_init, self._saved = users_init, saved

    def __call__(self, worker: int) -> None:
        if self._users_init:
            self._users_init(worker)
        self._seeded, self._resumed = _states(GLOBAL), self._saved.get(worker)
        private.report_from_worker(self.report)

    def report(self) -> States:
        if self._resumed:  # the first call, which follows whatever the dataset draws as it is set up
            _set_states(GLOBAL, self._resumed)
            self._resumed = None
        now = _states(GLOBAL)
        return {} if now == self._seeded else now


class _WatchedSampler:
    """Stands in for a sampler that has no state, and has the watcher see each of its epochs."""

    def __init__(self, sampler: Any, watcher: "Watcher") -> None:
        self._sampler, self._watcher = sampler, watcher

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        return self._watcher.begin_epoch(self._sampler)


class Watcher:
    """Starts a loader's iterators in its place. It is made when the loader is first saved or restored."""

    def __init__(self, loader: Any, prefetches: bool) -> None:
        self._loader = weakref.ref(loader)  # so that its workers end as soon as it is dropped
        self._prefetches = prefetches  # accelerate fetches each batch one step early
        self.epoch: dict[str, Any] = {}  # what decided this epoch's order
        self.before_fetch: dict[str, Any] = {}
        self.resuming: dict[str, Any] | None = None  # what was restored, until the loader starts
        self.missed_start = False  # whether the present iterator began before there was a watcher
        self.replays = False  # whether the workers' generators can only be reached by loading the epoch again

    def __reduce__(self) -> tuple[Any, ...]:
        return Watcher, (self._loader(), self._prefetches)

    def __call__(self) -> Any:
        loader: Any = self._loader()
        sampler, state, saved = private.skipped_sampler(loader), loader.next_iter_state, self.resuming
        iterable = isinstance(loader.dataset, IterableDataset)
        if not (iterable or _has_state(sampler)):
            sampler = _WatchedSampler(sampler, self)
        from_start = iterable and not private.workers_have_state(state)
        init = _WorkerRandomness(loader.worker_init_fn, {} if from_start else private.worker_reports(state))
        if saved is None:
            iterator = private.start(loader, sampler, init)
        else:  # starting draws seeds, which the saved run did not do at this point
            with _unchanged(GLOBAL):
                iterator = private.start(loader, sampler, init)
            _set_states(_own_generators(loader), saved["generators"])
        self.resuming, self.missed_start, self.replays, self.before_fetch = None, False, False, {}
        if self._prefetches and not loader.num_workers:
            repeated = [saved["before_fetch"]] if saved else []
            private.around_each_fetch(iterator, lambda: self._fetching(repeated.pop() if repeated else {}))
        return iterator

    @contextmanager
    def _drawing(self, record: dict[str, Any], name: str, saved: dict[str, Any]) -> Iterator[None]:
        """Note the generators' state before the block, if it draws. Give it the saved run's, if that drew."""
        loader = self._loader()  # None if only its iterator is left
        sources = GLOBAL | ({} if loader is None else _own_generators(loader))
        with _unchanged(GLOBAL if name in saved else {}):
            _set_states(sources, saved.get(name, {}))
            before = _states(sources)
            yield
            if _states(sources) != before:
                record[name] = before

    def _fetching(self, saved: dict[str, Any]) -> Any:
        self.before_fetch = {}
        return self._drawing(self.before_fetch, "drew", saved)

    def begin_epoch(self, sampler: Any) -> Iterator[Any]:
        """A sampler draws its order when its iterator is made, or for the first item."""
        saved = self.resuming["epoch"] if self.resuming else {}
        if "rest" in saved:
            self.epoch = saved
            rest = saved["rest"].tolist() if isinstance(saved["rest"], torch.Tensor) else saved["rest"]
            return itertools.chain(itertools.repeat(None, saved["done"]), rest)
        record = self.epoch = {}
        with self._drawing(record, "at_iter", saved):
            items = iter(sampler)
        return items if _has_state(items) else self._rest_of_epoch(items, record, saved)

    def _rest_of_epoch(self, items: Iterator[Any], record: dict[str, Any], saved: dict[str, Any]) -> Any:
        with self._drawing(record, "at_next", saved):
            first = list(itertools.islice(items, 1))
        if first and _are_indices(first[0]):
            record["first"] = first[0]
            if saved.get("first", first[0]) != first[0]:
                raise KeyMatchError(
                    "The data loader was saved in the middle of an epoch, and its sampler now gives that "
                    "epoch another order. Use the same dataset and seed, and give set_epoch the epoch that "
                    "was saved. If the sampler keeps a state of its own, give it state_dict and "
                    "load_state_dict methods. To begin a new epoch instead, leave the loader out of restore."
                )
        yield from first
        yield from items


def watch(loader: Any) -> Watcher:
    """The loader's watcher, which is made if it has none."""
    inner = private.unwrapped(loader)
    if (watcher := private.starter(inner)) is None:
        watcher = Watcher(inner, prefetches=inner is not loader)
        private.set_starter(inner, watcher)
        if private.awaits_first_loop(inner):  # it has given nothing yet, so it can start again
            resume(loader, inner.state_dict() | {KEY: _extras(loader)})
        watcher.missed_start = private.has_started(inner)
    return watcher


def watch_all(tree: Any) -> None:
    """Watch each loader in a state. Call this before they begin their first epoch, if that can be done."""
    for _, leaf in walk(tree):
        if is_loader(leaf):
            _refuse_plain(leaf)
            watch(leaf)


def _sampler_copy(loader: Any, sampler: Any) -> Any:
    """One to try out, which shares its data with the original."""
    shared = [vars(part).get(name) for part in _parts(loader).values() for name in ("dataset", "data_source")]
    try:
        return copy.deepcopy(sampler, {id(each): each for each in shared})
    except TypeError:  # it holds a lock, or a process group
        return copy.copy(sampler)


def _shuffles_without_state(loader: Any) -> bool:
    """Whether a copy of the sampler gives another order each time, and can't save the one that it gave."""
    sampler = private.skipped_sampler(loader)
    if isinstance(loader.dataset, IterableDataset) or _has_state(sampler):
        return False
    sampler = _sampler_copy(loader, sampler)
    with _unchanged(GLOBAL):
        epochs = (iter(sampler) for _ in range(3))
        orders = {repr(list(itertools.islice(each, 64))) for each in epochs if not _has_state(each)}
    return len(orders) > 1


class _Trial(_WorkerRandomness):
    """Also a ``collate_fn``, which tells whether its batch drew random numbers."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader.worker_init_fn, {})
        self._users_collate = loader.collate_fn

    def collate(self, samples: Any) -> bool:
        self._users_collate(samples)
        return bool(self.report())


def _dataset_draws(loader: Any) -> bool:
    """Whether loading a batch draws from the global generators. One is loaded to see, as the loader would."""
    if isinstance(loader.dataset, IterableDataset) or _has_state(loader.dataset):
        return False
    with _unchanged(GLOBAL):
        first = [next(iter(_sampler_copy(loader, private.index_sampler(loader))))]
        options: Any = {"sampler": first, "batch_size": None}
        options = options if loader.batch_sampler is None else {"batch_sampler": first}
        options |= {"dataset": loader.dataset, "generator": torch.Generator()}
        if not loader.num_workers:
            before = _states(GLOBAL)
            list(DataLoader(**options, collate_fn=loader.collate_fn))
            return _states(GLOBAL) != before
        trial = _Trial(loader)
        options |= {"num_workers": 1, "multiprocessing_context": loader.multiprocessing_context}
        return any(list(DataLoader(**options, worker_init_fn=trial, collate_fn=trial.collate)))


def _is_used_up(loader: Any, state: dict[str, Any]) -> bool:
    sized = not isinstance(loader.dataset, IterableDataset) and isinstance(
        private.skipped_sampler(loader), Sized
    )
    return private.is_finished(state) or (sized and private.batches_done(state) >= len(loader))


def _catch_up(loader: Any, watcher: Watcher) -> None:
    """Make up for having missed the start of the iterator, or refuse."""
    inner, state = private.unwrapped(loader), loader.state_dict()
    under_way, ahead = not _is_used_up(inner, state), inner.num_workers > 0 or inner is not loader
    if under_way and _shuffles_without_state(inner):
        sampler = private.skipped_sampler(inner)
        if ahead or not isinstance(sampler, Sized):
            raise UnsupportedError(
                "The data loader is in the middle of an epoch, and the random numbers with which its sampler "
                f"shuffled that epoch are gone. {_WATCH_EARLIER} Or give a StatefulDataLoader shuffle=True "
                "in the place of the sampler."
            )
        done, rest = private.look_ahead(inner, len(sampler) + 1)
        compact = rest and all(type(index) is int for index in rest)
        watcher.epoch = {"done": done, "rest": torch.tensor(rest, device="cpu") if compact else rest}
    if ahead and (under_way or inner.persistent_workers) and _dataset_draws(inner):
        if inner.persistent_workers and private.is_finished(state) and not private.is_on_last_batch(loader):
            # The next epoch gets new workers, which are watched.
            resume(loader, private.reseeded(state) | {KEY: _extras(loader)})
        elif inner.num_workers and not inner.persistent_workers and private.rewound(state):
            watcher.replays = True
        else:
            raise UnsupportedError(
                "The data loader's dataset draws random numbers, and those for the batches that it has "
                f"loaded ahead are gone. {_WATCH_EARLIER}"
            )
    watcher.missed_start = False


def _refuse_plain(loader: Any) -> None:
    if not private.is_resumable(loader):
        raise UnsupportedError(
            "A DataLoader can't tell its place in an epoch, so a run can't resume from it. Use "
            "StatefulDataLoader, from the package torchdata, which takes the same arguments; with "
            "accelerate, pass DataLoaderConfiguration(use_stateful_dataloader=True). Or leave the loader out."
        )


def encode(loader: Any) -> dict[str, Any]:
    """A loader's state, with what it leaves out. One that has not started does so, and draws its seeds."""
    _refuse_plain(loader)
    inner, watcher = private.unwrapped(loader), watch(loader)
    if inner.num_workers and not getattr(inner, "in_order", True):
        raise UnsupportedError(
            "A data loader with in_order=False would repeat some batches and miss others when it resumes. "
            "Use in_order=True, or leave the loader out."
        )
    if watcher.missed_start and inner.next_iter_state is None:
        _catch_up(loader, watcher)
    if watcher.resuming is not None:
        return inner.next_iter_state | {KEY: watcher.resuming}
    state = inner.state_dict() if inner.next_iter_state is not None else loader.state_dict()
    rereads = isinstance(inner.dataset, IterableDataset) and not private.workers_have_state(state)
    if rereads and inner.persistent_workers and private.worker_reports(state):
        raise UnsupportedError(
            "An IterableDataset without a state_dict is resumed by reading it again, and persistent workers "
            "would then draw other random numbers. Give it state_dict and load_state_dict methods, or use "
            "persistent_workers=False."
        )
    extras = _extras(loader) | {"epoch": watcher.epoch, "before_fetch": watcher.before_fetch}
    extras["replays"] = watcher.replays and not _is_used_up(inner, state)
    if private.is_on_last_batch(loader):  # like any other loader, it resumes with an epoch of no batches
        state = private.unfinished(state)
        extras["counters"]["iteration"] += 1
    return state | {KEY: extras}


def _extras(loader: Any) -> dict[str, Any]:
    counters = {
        prefix + name: value
        for prefix, part in _parts(loader).items()
        for name, value in vars(part).items()
        if name in _COUNTERS and type(value) is int
    }
    return {
        "version": VERSION,
        "workers": loader.num_workers,
        "generators": _states(_own_generators(loader)),
        "counters": counters,
        "epoch": {},
        "before_fetch": {},
        "replays": False,
    }


def check(loader: Any, saved: Any) -> None:
    """Refuse a state that :func:`resume` could not use."""
    _refuse_plain(loader)
    try:
        private.batches_done(saved), private.is_finished(saved)
    except (KeyError, TypeError):
        raise KeyMatchError("It is not a StatefulDataLoader's state. Leave the loader out.") from None
    extras = saved.get(KEY, {})  # a file from torch.save has none
    check_version(KEY, extras.get("version", 1), VERSION)
    if (workers := extras.get("workers", loader.num_workers)) != loader.num_workers:
        raise KeyMatchError(
            f"It was saved with num_workers={workers}. Use as many, or leave it out to begin a new epoch."
        )


def resume(loader: Any, saved: dict[str, Any]) -> None:
    """The loader takes the state when it next starts, which is after a loop has called ``set_epoch``."""
    state = dict(saved)
    extras = _extras(loader) | {"generators": {}} | state.pop(KEY, {})
    if (shuffling := extras.pop("generator", None)) is not None:  # version 1
        extras["generators"] = {"generator": shuffling}
    inner, parts = private.unwrapped(loader), _parts(loader)
    if _is_used_up(inner, state):  # the loop may have moved on to the next epoch's order
        extras["epoch"] = {name: value for name, value in extras["epoch"].items() if name != "first"}
    if extras["replays"]:
        state, extras["replays"] = private.rewound(state) or state, False
    for name, value in extras["counters"].items():
        prefix, _, counter = name.rpartition(".")
        if counter in _COUNTERS and (part := parts.get(prefix and f"{prefix}.")) is not None:
            setattr(part, counter, value)
    inner.load_state_dict(state)
    watch(loader).resuming = extras
