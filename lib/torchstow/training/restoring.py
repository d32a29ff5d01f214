"""``restore``: pair, read and check, attempt, commit."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torchstow.checkpoint.allowing import Allowed
from torchstow.checkpoint.reader import open_checkpoint
from torchstow.checkpoint.saving import has_dtensors
from torchstow.checkpoint.stand_ins import StandIns
from torchstow.distributed.collectives import together
from torchstow.errors import CheckpointError, KeyMatchError, naming, warn
from torchstow.formats.opening import File
from torchstow.text import listing
from torchstow.training.changes import Change, in_order
from torchstow.training.pairing import Pair, Pairing, classes_in, is_object
from torchstow.training.random_state import RandomState
from torchstow.views.trees import children


def restore(state: Any, path: File) -> None:
    """Put a checkpoint back into the objects that it was saved from: all of them, or on any error, none.

    Modules, optimizers, generators, tensors and anything with ``load_state_dict`` are filled in place, on
    the devices where they are, in an order that works whatever the dict's. Plain values, such as an epoch's
    number, are replaced in the dict. All that is read is compared with its checksum, and nothing depends on
    the file afterwards.

    If the state has DTensors, call this on every rank. Each reads its own slices, and gets its own random
    state and data loader back.

    Args:
        state: A dict like the one that was saved, of objects that are built as they were then. It may nest.
        path: A checkpoint in any format: a file, a folder, a shard index, a URL or an open file.

    Raises:
        KeyMatchError: The checkpoint lacks an entry, or one doesn't fit its object.
        CheckpointError: The file can't be read.

    Warns:
        TorchstowWarning: The checkpoint has entries that ``state`` lacks, or was saved by another number
            of ranks, whose random states and loaders are then left out.

    >>> model = nn.Linear(2, 2)
    >>> state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "epoch": 7}
    >>> stow.save(state, "run.pt")
    >>> state["epoch"] = 0
    >>> stow.restore(state, "run.pt")
    >>> state["epoch"]
    7
    """
    restore_with(state, path, [None] if has_dtensors(state) else [])


def restore_with(state: Any, path: File, groups: list[Any]) -> None:
    """An error on any rank of the process ``groups`` is raised on all, and leaves all as they were."""
    if children(state) is None and not is_object(state):
        raise TypeError(
            f"restore takes a dict of what to fill and then a path, not a {type(state).__name__}."
        )
    with ExitStack() as files, ExitStack() as undo:
        undo.callback(RandomState().load_state_dict, RandomState().state_dict())
        with together(groups):
            reader = files.enter_context(open_checkpoint(path))
            reader.mmap, reader.checks_mapped, reader.checks_parts = False, True, True
            reader.begin(everything=reader.index.format != "distributed" and not reader.remote)
            saved = StandIns(reader, reader.index.tree)
            with naming(reader.name):
                pairing = Pairing(state, Allowed(classes_in(state)).rebuild(saved.tree))
            changes: list[Change] = []
            for kind, pair in in_order(pairing):
                with _about(reader.name, pair):
                    changes.append(kind(pair, saved, undo))
            reader.finish()
            _warn_of_omissions(reader.name, pairing)
        with together(groups):
            for change in changes:
                with _about(reader.name, change.pair):
                    change.attempt()
        undo.pop_all()
        for change in changes:
            change.commit()


@contextmanager
def _about(file: str, pair: Pair) -> Iterator[None]:
    """Name the entry in whatever goes wrong with it."""
    where = f"{file}, in {pair.name!r}" if pair.name else file
    try:
        with naming(where):
            yield
    except (CheckpointError, OSError, MemoryError, Warning):
        raise
    except Exception as error:
        raise KeyMatchError(
            f"{where}: This {type(pair.live).__name__} did not take the saved state ({type(error).__name__}: "
            f"{error}). Build it as the saved run did, or leave it out to start it afresh."
        ) from error


def _warn_of_omissions(file: str, pairing: Pairing) -> None:
    if pairing.unused:
        warn(
            f"{file}: It also holds {listing(pairing.unused)}, which nothing was given for. Add those to the "
            "state to resume exactly. To take only the weights, use load_model."
        )
    if pairing.of_other_ranks:
        warn(
            f"{file}: {listing(pairing.of_other_ranks)} stay as they are, because another number of ranks "
            "saved them, each its own. The run goes on, but not exactly as it would have."
        )
