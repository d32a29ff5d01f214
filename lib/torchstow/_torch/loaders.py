"""What torchdata's ``StatefulDataLoader``, and accelerate's wrapper around it, have no public word for.

Neither package is imported until such a loader exists.
"""

import copy
import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from torch.utils.data import DataLoader

_COUNTS = ("yielded", "samples_yielded", "_sampler_iter_yielded", "_snapshot_step")


def may_exist() -> bool:
    """False if nobody has imported torchdata, which spares a search for its loaders."""
    return "torchdata.stateful_dataloader" in sys.modules


def unwrapped(loader: Any) -> Any:
    """The loader inside one that accelerate prepared; any other as it is."""
    return vars(loader).get("base_dataloader", loader)


def is_resumable(node: Any) -> bool:
    return isinstance(node, DataLoader) and "next_iter_state" in vars(unwrapped(node))


def is_on_last_batch(loader: Any) -> bool:
    """Whether accelerate has handed out an epoch's last batch, and the loop is still working on it."""
    return (
        unwrapped(loader) is not loader
        and loader.end_of_dataloader
        and any(each is loader for each in loader.gradient_state.dataloader_references)
    )


def has_started(loader: Any) -> bool:
    return loader._iterator is not None


def awaits_first_loop(loader: Any) -> bool:
    """Whether it was started only because it was asked for its state."""
    return loader._initial_iter_for_state_dict


def batches_done(state: dict[str, Any]) -> int:
    if "_snapshot" in state:
        return state["_snapshot"].get("_snapshot_step", 0) + state["_steps_since_snapshot"]
    return state["_num_yielded"]


def is_finished(state: dict[str, Any]) -> bool:
    return state["_iterator_finished"]


def unfinished(state: dict[str, Any]) -> dict[str, Any]:
    return state | {"_iterator_finished": False}


def rewound(state: dict[str, Any]) -> dict[str, Any] | None:
    """A state with which workers load the epoch from its start, and drop the batches that are done.

    None if a sampler keeps its place in a way of its own.
    """
    state, done = copy.deepcopy(state), batches_done(state)
    snapshot = state["_snapshot"]
    main = snapshot["_main_snapshot"]
    batches = main["_sampler_iter_state"] or {}
    samplers = [batches.get(name, {}) for name in ("sampler_state", "sampler_iter_state")]
    known = {*_COUNTS, "generator", "sampler_state", "sampler_iter_state"}
    if main["_index_sampler_state"] or any(each.keys() - known for each in (batches, *samplers)):
        return None
    for each in (snapshot, main, batches, *samplers):
        each.update({name: 0 for name in _COUNTS if name in each})
    snapshot["_last_yielded_worker_id"] = main["_num_workers"] - 1
    return state | {"_steps_since_snapshot": done}


def reseeded(state: dict[str, Any]) -> dict[str, Any]:
    """A state with which workers start from seeds that the present ones did not have."""
    state = copy.deepcopy(state)
    main = state["_snapshot"]["_main_snapshot"]
    main["_base_seed"] += main["_num_workers"]
    return state


def starter(loader: Any) -> Any:
    """What :func:`set_starter` was given, or None."""
    return vars(loader).get("_get_iterator")


def set_starter(loader: Any, start: Callable[[], Any]) -> None:
    """Have the loader call ``start`` whenever it needs a new iterator."""
    loader._get_iterator = start


def _batches_itself(loader: Any) -> bool:
    """Whether the batch sampler is torchdata's, which saves and restores the sampler inside it."""
    return type(loader.batch_sampler).__module__.startswith("torchdata.")


def index_sampler(loader: Any) -> Any:
    """What gives the indices of each batch."""
    return loader._index_sampler


def skipped_sampler(loader: Any) -> Any:
    """The sampler that torchdata resumes by skipping as many items as were used, if it has no state."""
    return loader.batch_sampler.sampler if _batches_itself(loader) else loader._index_sampler


def start(loader: Any, sampler: Any, worker_init_fn: Any) -> Any:
    """A new iterator, with another :func:`skipped_sampler` and ``worker_init_fn`` than the loader shows."""
    other = copy.copy(loader)
    if _batches_itself(loader):
        vars(other)["batch_sampler"] = copy.copy(loader.batch_sampler)
        other.batch_sampler.sampler = sampler
    else:
        vars(other)["sampler" if loader.batch_sampler is None else "batch_sampler"] = sampler
    other.worker_init_fn = worker_init_fn
    iterator = type(loader)._get_iterator(other)
    loader.next_iter_state = None
    return iterator


def look_ahead(loader: Any, most: int) -> tuple[int, list[Any]]:
    """How many items the :func:`skipped_sampler` has given in this epoch, and those that it has yet to."""
    iterator = loader._iterator
    holder, name, done = iterator, "_sampler_iter", iterator._sampler_iter_yielded
    if _batches_itself(loader):
        holder, name, done = iterator._sampler_iter, "sampler_iter", iterator._sampler_iter.samples_yielded
    items: Iterator[Any] = getattr(holder, name)
    rest = list(itertools.islice(items, most))
    setattr(holder, name, itertools.chain(rest, items))
    return done, rest


def around_each_fetch(iterator: Any, context: Callable[[], AbstractContextManager[Any]]) -> None:
    fetch = iterator._next_data

    def next_data() -> Any:
        with context():
            return fetch()

    iterator._next_data = next_data


def report_from_worker(report: Callable[[], Any]) -> None:
    """Called in a worker: what ``report`` returns after each batch goes into the loader's state.

    It travels as ``fetcher_ended``, which torchdata saves in step with the batches, and never reads back.
    """
    from torchdata.stateful_dataloader import worker

    make = worker._make_state_dict

    def make_with_report(*args: Any) -> dict[str, Any]:
        state = make(*args)
        if value := report():
            fetcher = state["fetcher_state"] or {"dataset_iter_state": None}
            state["fetcher_state"] = fetcher | {"fetcher_ended": value}
        return state

    worker._make_state_dict = make_with_report


def _workers(state: dict[str, Any] | None) -> list[dict[str, Any]]:
    return list((state or {}).get("_snapshot", {}).get("_worker_snapshots", {}).values())


def worker_reports(state: dict[str, Any] | None) -> dict[int, dict[str, Any]]:
    """What :func:`report_from_worker` put in a state, by worker."""
    ended = {
        each["worker_id"]: (each["fetcher_state"] or {}).get("fetcher_ended") for each in _workers(state)
    }
    return {worker: value for worker, value in ended.items() if isinstance(value, dict)}


def workers_have_state(state: dict[str, Any] | None) -> bool:
    """Whether the dataset or its iterator has one. If an iterable has none, it is read from its start."""
    return any(
        each["dataset_state"] is not None
        or (each["fetcher_state"] or {}).get("dataset_iter_state") is not None
        for each in _workers(state)
    )
