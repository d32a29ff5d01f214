"""What a rank holds of a tensor, and failing together so that no rank waits for one that has left."""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch.distributed as dist

from torchstow._torch.dtensors import local_box
from torchstow.errors import CheckpointError, UnsupportedError
from torchstow.index.regions import Box


def box_of(name: str, tensor: Any) -> Box:
    """The part of a DTensor that this rank holds."""
    box = local_box(tensor)
    if box is None:
        raise UnsupportedError(
            f"This rank's part of {name!r}, which has the shape {tuple(tensor.shape)} and the placements "
            f"{tensor.placements}, is not one of the slices that torch.chunk makes. Redistribute it to "
            "Shard or Replicate, or give a dimension that is split twice a size that the ranks divide."
        )
    return Box(*box)


def rank_and_count() -> tuple[int, int]:
    """This process's rank, and how many there are. A process on its own is rank 0 of 1."""
    joined = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)


def portable(error: BaseException) -> BaseException:
    """The error, or if that can't be sent to another rank, one that says the same."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return CheckpointError(f"{type(error).__name__}: {error}")


def raise_from(failures: dict[int, BaseException], own: BaseException | None = None) -> NoReturn:
    """Raise this rank's own error, or else that of the first rank that failed."""
    first = min(failures)
    error = own or failures[first]
    ranks = ", ".join(map(str, sorted(failures)[:8])) + (" and more" if len(failures) > 8 else "")
    error.add_note(f"Raised on every rank, after a failure on rank {ranks}.")
    raise error from error.__cause__


@contextmanager
def together(groups: Sequence[Any] = (None,)) -> Iterator[None]:
    """Run a block that has no collective in it. If it fails on any rank, it fails on all.

    The news passes through each of the process groups in turn; None stands for all ranks.
    """
    own: BaseException | None = None
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception):
            raise  # the process is about to end, which the others notice
        own = error
    failures = {} if own is None else {dist.get_rank() if groups else 0: portable(own)}
    for group in groups:
        heard: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(heard, failures, group=group)
        failures = {rank: error for news in heard for rank, error in news.items()}
    if own is not None and not groups:
        raise own
    if failures:
        raise_from(failures, own)


def groups_of(tensors: Sequence[Any]) -> list[Any]:
    """The process groups that join the ranks over which these DTensors are spread."""
    meshes = dict.fromkeys(tensor.device_mesh for tensor in tensors)
    groups = [g for mesh in meshes if mesh.get_coordinate() is not None for g in mesh.get_all_groups()]
    return list(dict.fromkeys(groups))
