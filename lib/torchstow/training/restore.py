"""``restore``: pair, read and check, attempt, commit."""

import enum
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchstow._torch.dtensors import is_dtensor, local, spread_like
from torchstow._torch.loaders import around_next_start, is_resumable
from torchstow.cast import Cast
from torchstow.checkpoint import generators, objects
from torchstow.checkpoint.generators import is_generator
from torchstow.checkpoint.load import Allowed
from torchstow.checkpoint.objects import is_stateful
from torchstow.checkpoint.reader import StandIns, open_checkpoint
from torchstow.checkpoint.save import has_dtensors
from torchstow.distributed import flat
from torchstow.distributed.collectives import box_of, together
from torchstow.errors import CheckpointError, KeyMatchError, UnsupportedError, naming, warn
from torchstow.formats.sources import File
from torchstow.index.nodes import Foreign
from torchstow.modules import load_optimizer
from torchstow.modules.load_model import Filling, Request
from torchstow.tensors import slots
from torchstow.tensors.kinds import cloned
from torchstow.tensors.trees import KeyPath, children, dotted, map_tree, walk
from torchstow.text import listing
from torchstow.training.random_state import RandomState

# Which part of a checkpoint belongs to each object of a training state. Nothing is read or changed.


class Pair(NamedTuple):
    name: str
    live: Any
    saved: Any  # with stand-ins for its tensors
    holder: Any = None  # for a plain value, the container that has it
    key: Any = None


def is_object(node: Any) -> bool:
    """Whether a node is filled through methods of its own."""
    return is_generator(node) or (is_stateful(node) and not isinstance(node, Tensor))


def classes_in(tree: Any) -> set[type]:
    """The dataclasses, enums and namedtuples that the caller's own state uses, and so may be rebuilt."""
    nodes = (node for _, node in walk(tree, is_object, containers=True) if not is_object(node))
    return {
        type(node)
        for node in nodes
        if isinstance(node, enum.Enum)
        or any(hasattr(type(node), n) for n in ("__dataclass_fields__", "_fields"))
    }


def _is_filled(node: Any) -> bool:
    """An empty tensor is a placeholder, which is replaced."""
    return is_object(node) or (isinstance(node, Tensor) and node.numel() > 0)


def _is_bound(tree: Any) -> bool:
    """Whether other code depends on the very objects in a tree, so that they can't be replaced."""
    return any(is_object(n) or getattr(n, "requires_grad", False) is True for _, n in walk(tree, is_object))


class Pairing:
    def __init__(self, live: Any, saved: Any) -> None:
        self.objects: list[Pair] = []
        self.tensors: list[Pair] = []
        self.plain: list[Pair] = []
        self.unused: list[str] = []  # in the checkpoint alone
        self.of_other_ranks: list[str] = []  # saved for each of another number of ranks
        self._pair(live, saved, (), None)

    def _pair(self, live: Any, saved: Any, path: KeyPath, holder: Any) -> None:
        pair = Pair(dotted(path), live, saved, holder, path[-1] if path else None)
        if flat.is_per_rank(saved):
            if (own := flat.own_part(saved)) is None:
                self.of_other_ranks.append(pair.name)
            else:
                self._pair(live, own, path, holder)
        elif is_object(live):
            if not any(live is other.live for other in self.objects):
                self.objects.append(pair)
        elif _is_filled(live) and (isinstance(saved, Tensor) or _is_bound(live)):
            self.tensors.append(pair)
        elif not path or (self._has_parts_to_fill(live, saved) and not isinstance(live, Tensor)):
            self._pair_children(pair, path)
        else:
            self.plain.append(pair)

    @staticmethod
    def _has_parts_to_fill(live: Any, saved: Any) -> bool:
        if _is_bound(live):
            return True
        if not any(_is_filled(node) for _, node in walk(live, is_object)) or children(saved) is None:
            return False
        return not isinstance(live, list | deque | tuple) or len(live) == len(list(children(saved) or ()))

    def _pair_children(self, pair: Pair, path: KeyPath) -> None:
        own, theirs = dict(children(pair.live) or ()), dict(children(pair.saved) or ())
        # A stock distributed save turns every key into a string.
        keys = {key: key if key in theirs else str(key) for key in own}
        if missing := [dotted((*path, key)) for key in own if keys[key] not in theirs]:
            present = listing(dotted((*path, key)) for key in theirs) or "a value"
            raise KeyMatchError(
                f"It has no {listing(missing)}, only {present}. Use the names that it was saved with, and "
                "leave out whatever is new since."
            )
        for key, child in own.items():
            self._pair(child, theirs[keys[key]], (*path, key), pair.live)
        for key in [key for key in theirs if key not in keys.values()]:
            if path and isinstance(pair.live, dict) and not _is_bound(pair.live):  # a record that has grown
                self.plain.append(Pair(dotted((*path, key)), None, theirs[key], pair.live, key))
            else:
                self.unused.append(dotted((*path, key)))


# What `restore` does to each kind of object. Making a change reads and checks, and touches nothing.

# What a scheduler or a naming adds to an optimizer's groups, whatever its algorithm.
_ADDED = frozenset(
    {"param_names", "initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr"}
)


class Change:
    """One object, and what is to go into it."""

    def __init__(self, pair: Pair, saved: StandIns, undo: ExitStack) -> None:
        self.pair, self.live, self.saved, self.undo = pair, pair.live, saved, undo
        self.read()

    def read(self) -> None:
        raise NotImplementedError

    def attempt(self) -> None:
        """What may still fail. It first tells ``undo`` how to take it back."""

    def commit(self) -> None:
        """What can't be taken back, and doesn't fail."""

    def misfit(self, what: str) -> KeyMatchError:
        return KeyMatchError(
            f"{what}, so it doesn't fit this {type(self.live).__name__}. Build that as the saved run did, or "
            "leave it out to start it afresh."
        )

    def read_like(self, current: Any) -> Any:
        """The saved tree, with each tensor sharded and placed as the one in its place in ``current``."""
        tree = map_tree(self.pair.saved, _own_part)
        places = {dotted(path): node for path, node in walk(current) if isinstance(node, Tensor)}
        likes = {id(node): places.get(dotted(path)) for path, node in walk(tree)}

        def read(node: Any) -> Any:
            if self.saved.node(node) is None:
                return node
            like = likes.get(id(node))
            if like is not None and is_dtensor(like) and like.shape == node.shape:
                part = self.saved.part(node, box_of(self.pair.name, like))
                return spread_like(like, part.to(local(like).device))
            return self.saved.read(node) if like is None else self.saved.read(node).to(like.device)

        if not any(map(is_dtensor, places.values())):
            self.saved.expect(tree)
        value = Allowed(classes_in(current)).rebuild(map_tree(tree, read, objects.decode))
        if names := {node.name for _, node in walk(value, containers=True) if type(node) is Foreign}:
            raise UnsupportedError(
                f"It holds {listing(sorted(names))}, which only running the file's code could rebuild. Leave "
                "it out of what you restore. To keep it in future, give the class state_dict and "
                "load_state_dict methods."
            )
        return value


def _own_part(node: Any) -> Any:
    if not flat.is_per_rank(node):
        return node
    if (own := flat.own_part(node)) is None:
        raise KeyMatchError(
            f"It holds a state for each of {node['count']} ranks. Resume on as many, or leave it out."
        )
    return own


class ModuleChange(Change):
    def read(self) -> None:
        tensors = [held.tensor for held in slots.registered(self.live).values()]
        reader = self.saved.reader
        # Weights that have memory are copied into straight from the mapping. Others must not be left on it.
        reader.mmap = not any(tensor.is_meta or nn.parameter.is_lazy(tensor) for tensor in tensors)
        request = Request(ExitStack(), self.saved.narrowed(self.pair.saved), None, Cast(None), alone=True)
        try:
            self.filling = Filling(self.live, request)
        finally:
            reader.mmap = False
        fitting = self.filling.fitting
        self.undo.callback(fitting.undo)
        self.filling.check()
        fitting.withdraw()  # another module of the state may share these layers
        for key, value in fitting.loaded.items():
            held = fitting.held[key]
            if value.tensor.dtype != held.tensor.dtype and not held.tensor.is_meta:
                raise KeyMatchError(
                    f"{held.name!r} was saved as {value.tensor.dtype}, and is {held.tensor.dtype} in the "
                    "model. Build the model in the saved dtype, and cast it afterwards if you want another."
                )

    def commit(self) -> None:
        self.filling.commit()


class StateChange(Change):
    """Anything with ``state_dict`` and ``load_state_dict``. Its old state is kept until all is done."""

    def read(self) -> None:
        current = self.live.state_dict()
        self.state = self.read_like(current)
        if isinstance(self.live, LRScheduler):
            self.refuse_other_kind(current, self.state if isinstance(self.state, dict) else {"value": None})

    def refuse_other_kind(self, own: dict[str, Any], theirs: dict[str, Any]) -> None:
        """These take any dict. A new torch release only adds settings; another algorithm has other ones."""
        ours, saved = ({key for key in each if not key.startswith("_")} - _ADDED for each in (own, theirs))
        if ours - saved and saved - ours:
            extra, lacking = listing(sorted(saved - ours), 3), listing(sorted(ours - saved), 3)
            raise self.misfit(f"It has the settings {extra}, and not {lacking}")

    def attempt(self) -> None:
        self.undo.callback(self.live.load_state_dict, map_tree(self.live.state_dict(), cloned))
        self.live.load_state_dict(self.state)


class LoaderChange(Change):
    """A loader takes its state when it next starts, which is after a loop has called ``set_epoch``."""

    def read(self) -> None:
        self.state = self.read_like(None)
        if not isinstance(self.state, dict):
            raise self.misfit("It is no dict")
        self.extras = self.state.pop(objects.LOADER, {})  # torch.save's files have none
        if (workers := self.extras.get("workers", self.live.num_workers)) != self.live.num_workers:
            raise self.misfit(f"It was saved with num_workers={workers}")

    def commit(self) -> None:
        loader, shuffling = self.live, self.extras.get("generator")

        @contextmanager
        def drawing_nothing() -> Iterator[None]:
            """Starting draws seeds, which an unbroken run in the middle of its epoch would not."""
            before = RandomState().state_dict()
            yield
            RandomState().load_state_dict(before)
            if loader.generator is not None and shuffling is not None:
                generators.set_state(loader.generator, shuffling)

        loader.load_state_dict(self.state)
        around_next_start(loader, drawing_nothing)


class OptimizerChange(StateChange):
    def read(self) -> None:
        if not load_optimizer.is_optimizer_state(self.pair.saved):
            raise self.misfit("It has no 'param_groups'")
        self.state = load_optimizer.read_state(self.live, self.saved, self.pair.saved)
        for own, theirs in zip(self.live.param_groups, self.state["param_groups"], strict=True):
            self.refuse_other_kind(own, theirs)
        self._parameters = load_optimizer.parameters_of(self.live)
        # State goes where its parameter is, so a parameter without memory must get that first.
        self._waits = any(parameter.is_meta for parameter in self._parameters)

    def attempt(self) -> None:
        if not self._waits:
            # Loading replaces the state's tensors and doesn't write into them, so they need no copy.
            self.undo.callback(self._load, self.live.state_dict())
            self._load(self.state)

    def commit(self) -> None:
        if self._waits:
            self._load(self.state)

    def _load(self, state: dict[str, Any]) -> None:
        self.live.load_state_dict(state)
        # That rounds all state to its parameter's dtype, also float32 moments of bfloat16 weights.
        names = [name for group in state["param_groups"] for name in group["params"]]
        for name, parameter in zip(names, self._parameters, strict=True):
            for field, value in state["state"].get(name, {}).items():
                now = self.live.state.get(parameter, {}).get(field)
                if isinstance(value, Tensor) and isinstance(now, Tensor) and field != "step":
                    self.live.state[parameter][field] = (
                        now if now.dtype == value.dtype else value.to(now.device)
                    )


class GeneratorChange(Change):
    def read(self) -> None:
        if not generators.is_encoded(self.pair.saved):
            raise self.misfit("It is no generator")
        self.state = self.saved.read(self.pair.saved["state"])
        self.undo.callback(generators.set_state, self.live, generators.get_state(self.live))

    def attempt(self) -> None:
        generators.set_state(self.live, self.state)


class TensorChange(Change):
    def read(self) -> None:
        saved = self.pair.saved
        if not isinstance(saved, Tensor):
            raise self.misfit("It is no tensor")
        if (saved.shape, saved.dtype) != (self.live.shape, self.live.dtype) or self.live.is_meta:
            raise KeyMatchError(
                f"It was saved as {saved.dtype} of shape {tuple(saved.shape)}, which can't be copied into "
                f"{self.live.dtype} of shape {tuple(self.live.shape)} on {self.live.device}. To have it "
                "replaced instead, put None in its place."
            )
        self.value = self.read_like(self.live)

    def attempt(self) -> None:
        self.undo.callback(self._copy, cloned(self.live))
        self._copy(self.value)

    def _copy(self, value: Tensor) -> None:
        with torch.no_grad():
            local(self.live).copy_(local(value))


class PlainChange(Change):
    """A list, a dict or a set keeps its identity, since a loop often has it under a name of its own too."""

    def read(self) -> None:
        self.value = self.read_like(self.live)
        kinds = (dict, list, deque, set)
        self._in_place = any(isinstance(self.live, kind) and isinstance(self.value, kind) for kind in kinds)
        if isinstance(self.pair.holder, tuple) and not self._in_place and self.value != self.live:
            raise UnsupportedError("It is in a tuple, which can't be changed. Use a list or a dict.")

    def commit(self) -> None:
        holder, key = self.pair.holder, self.pair.key
        if self._in_place:
            self.live.clear()
            (self.live.update if isinstance(self.live, dict | set) else self.live.extend)(self.value)
        elif isinstance(holder, dict | list | deque):
            holder[key] = self.value
        elif not isinstance(holder, tuple):
            object.__setattr__(holder, key, self.value)  # a dataclass, also a frozen one


def _kind(live: Any) -> tuple[int, type[Change]]:
    """An object's turn and its change. A scheduler may write into its optimizer, and anything may draw
    random numbers as it is loaded."""
    if generators.is_generator(live):
        return 3, GeneratorChange
    if isinstance(live, nn.Module | Optimizer):
        return (0, ModuleChange) if isinstance(live, nn.Module) else (1, OptimizerChange)
    return 3 if isinstance(live, RandomState) else 2, LoaderChange if is_resumable(live) else StateChange


def in_order(pairing: Pairing) -> Iterator[tuple[type[Change], Pair]]:
    """Each pair with the change that it needs, in an order that works."""
    yield from ((TensorChange, pair) for pair in pairing.tensors)
    for pair in sorted(pairing.objects, key=lambda pair: _kind(pair.live)[0]):
        yield _kind(pair.live)[1], pair
    yield from ((PlainChange, pair) for pair in pairing.plain)


# `restore`: pair, read and check, attempt, commit.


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
