"""``restore``: put a checkpoint back into live objects, all of them or none.

A :class:`Pairing` finds each object's part of the checkpoint. A :class:`Change` for each pair then reads and
checks it. What can fail is attempted first, and undone if anything does. The rest is committed last.
"""

import enum
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchstow._torch.dtensors import is_dtensor, local, spread_like
from torchstow.checkpoint import generators, loaders, objects, parameters
from torchstow.checkpoint.generators import is_generator
from torchstow.checkpoint.load import Allowed
from torchstow.checkpoint.objects import is_stateful
from torchstow.checkpoint.reader import Reader, StandIns, open_checkpoint
from torchstow.checkpoint.save import has_dtensors
from torchstow.distributed import flat
from torchstow.distributed.collectives import box_of, together
from torchstow.errors import CheckpointError, KeyMatchError, UnsupportedError, naming, warn
from torchstow.formats.sources import File
from torchstow.index.nodes import Foreign
from torchstow.modules import load_optimizer
from torchstow.modules.load_model import prepare_load
from torchstow.storage.signals import signals_deferred
from torchstow.tensors.kinds import cloned
from torchstow.tensors.trees import KeyPath, children, dotted, map_tree, walk
from torchstow.text import listing
from torchstow.training.random_state import RandomState

# What a scheduler or a naming adds to an optimizer's groups, whatever its algorithm.
_ADDED = frozenset(
    {"param_names", "initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr"}
)


class Pair(NamedTuple):
    name: str
    live: Any
    saved: Any  # with stand-ins for its tensors
    holder: Any = None  # for a plain value, the container that has it
    key: Any = None
    current: Any = None  # for an object, its own state dict


def is_object(node: Any) -> bool:
    """Whether a node is filled through methods of its own."""
    return (
        is_generator(node) or loaders.is_loader(node) or (is_stateful(node) and not isinstance(node, Tensor))
    )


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


def _at(tree: Any, path: KeyPath) -> Any:
    for key in path:
        below = dict(children(tree) or ())
        tree = below.get(key, below.get(str(key)))
    return tree


class Pairing:
    """Which part of a checkpoint belongs to each thing in a state. Nothing is read or changed."""

    def __init__(self, live: Any, saved: Any) -> None:
        self.objects: list[Pair] = []
        self.tensors: list[Pair] = []
        self.plain: list[Pair] = []
        self.unused: list[str] = []  # in the checkpoint alone
        self.of_other_ranks: list[str] = []  # saved for each of another number of ranks
        self._seen: dict[int, Any] = {}
        self._pair(live, saved, (), None)

    def _pair(self, live: Any, saved: Any, path: KeyPath, holder: Any) -> None:
        pair = Pair(dotted(path), live, saved, holder, path[-1] if path else None)
        if flat.is_per_rank(saved):
            if (own := flat.own_part(saved)) is None:
                self.of_other_ranks.append(pair.name)
            else:
                self._pair(live, own, path, holder)
        elif is_object(live):
            if id(live) not in self._seen:
                self._pair_object(pair, path)
        elif _is_filled(live) and (isinstance(saved, Tensor) or _is_bound(live)):
            self.tensors.append(pair)
        elif not path or (self._has_parts_to_fill(live, saved) and not isinstance(live, Tensor)):
            self._pair_children(pair, path)
        else:
            self.plain.append(pair)

    def _pair_object(self, pair: Pair, path: KeyPath) -> None:
        """Objects in its state dict, such as a scheduler inside a scheduler, are filled before it."""
        self._seen[id(pair.live)] = pair.live
        if _kind(pair.live) is StateChange:
            pair = pair._replace(current=pair.live.state_dict())
            for inner_path, inner in walk(pair.current, is_object):
                if is_object(inner) and (saved := _at(pair.saved, inner_path)) is not None:
                    self._pair(inner, saved, (*path, *inner_path), None)
        self.objects.append(pair)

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


class Change:
    """One object, and what is to go into it. Making it reads and checks, and changes nothing."""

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

    def read_like(self, current: Any, tree: Any = None) -> Any:
        """The saved tree, with each tensor sharded and placed as the one in its place in ``current``.
        Where ``current`` has an object, which has a change of its own, that object stays."""
        tree = map_tree(self.pair.saved if tree is None else tree, _own_part)
        places = {dotted(path): node for path, node in walk(current, is_object)}
        likes = {id(node): places.get(dotted(path)) for path, node in walk(tree, containers=True)}

        def read(node: Any) -> Any:
            like = likes.get(id(node))
            if is_object(like):
                return like
            if self.saved.node(node) is None:
                return node
            if not isinstance(like, Tensor):
                return self.saved.read(node)
            device = "cpu" if like.is_meta else local(like).device
            if is_dtensor(like) and like.shape == node.shape:
                return spread_like(like, self.saved.part(node, box_of(self.pair.name, like)).to(device))
            return self.saved.read(node).to(device)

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
        self.pending = prepare_load(self.live, self.saved.narrowed(self.pair.saved))
        self.undo.callback(self.pending.undo)
        for name, (saved, own) in self.pending.changed_dtypes().items():
            raise KeyMatchError(
                f"{name!r} was saved as {saved}, and is {own} in the model. Build the model in the saved "
                "dtype, and cast it afterwards if you want another."
            )

    def commit(self) -> None:
        self.pending.commit()
        self.live.zero_grad()  # those were of other weights; an optimizer brings back the saved ones


class StateChange(Change):
    """Anything with ``state_dict`` and ``load_state_dict``. Its old state is kept until all is done."""

    def read(self) -> None:
        current = self.pair.current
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
    def read(self) -> None:
        loaders.check(self.live, self.pair.saved)
        self.state = self.read_like(None)

    def commit(self) -> None:
        loaders.resume(self.live, self.state)


class OptimizerChange(StateChange):
    """It also brings back its parameters' gradients and ``requires_grad``."""

    def read(self) -> None:
        if not load_optimizer.is_optimizer_state(self.pair.saved):
            raise self.misfit("It has no 'param_groups'")
        self.state = load_optimizer.read_state(self.live, self.saved, self.pair.saved)
        for own, theirs in zip(self.live.param_groups, self.state["param_groups"], strict=True):
            self.refuse_other_kind(own, theirs)
        numbers, live = (
            parameters.listed(each) for each in (self.state["param_groups"], self.live.param_groups)
        )
        self._parameters = dict(zip(numbers, live, strict=True))
        # State goes where its parameter is, so a parameter without memory must get that first.
        self._waits = any(parameter.is_meta for parameter in live)
        self.toggled: list[tuple[Tensor, bool]] = []  # parameters, with the requires_grad that they lack
        self._gradients: dict[Any, Any] = {}
        if parameters.KEY in self.pair.saved:
            self._read_parameters(self.pair.saved[parameters.KEY])
        elif trained := [
            n for n, p in self._parameters.items() if not p.requires_grad and self.state["state"].get(n)
        ]:
            warn(
                f"{self.saved.reader.name}: The optimizer trained {len(trained)} parameters that are frozen "
                "here, and the file doesn't say if they were frozen when it was saved. If not, unfreeze them."
            )

    def _read_parameters(self, saved: dict[str, Any]) -> None:
        generators.check_version(parameters.KEY, saved.get("version"), parameters.VERSION)
        frozen, gradients = set(saved["frozen"]), saved["gradients"]
        self.toggled = [
            (p, n not in frozen) for n, p in self._parameters.items() if p.requires_grad == (n in frozen)
        ]
        if not all(each.is_floating_point() or each.is_complex() for each, _ in self.toggled):
            raise self.misfit("It trained a parameter that holds integers here")
        if flat.is_per_rank(gradients) and (gradients := flat.own_part(gradients)) is None:
            warn("The gradients that another number of ranks had accumulated, each its own, are left out.")
            return
        self._gradients = self.read_like(self._parameters, gradients)
        for number, gradient in self._gradients.items():
            parameter = self._parameters[number]
            if (
                isinstance(gradient, Tensor)
                and not nn.parameter.is_lazy(parameter)
                and gradient.shape != parameter.shape
            ):
                raise self.misfit(
                    f"It has a gradient of shape {tuple(gradient.shape)} for parameter {number}"
                )

    def attempt(self) -> None:
        if not self._waits:
            # Loading replaces the state's tensors and doesn't write into them, so they need no copy.
            self.undo.callback(load_optimizer.give_state, self.live, self.live.state_dict())
            load_optimizer.give_state(self.live, self.state)

    def commit(self) -> None:
        if self._waits:
            load_optimizer.give_state(self.live, self.state)
        for parameter, trains in self.toggled:
            parameter.requires_grad_(trains)
        for number, parameter in self._parameters.items():
            saved = self._gradients.pop(number, None)
            parameter.grad = None if saved is None else parameters.decode_gradient(saved, parameter)


class GeneratorChange(Change):
    def read(self) -> None:
        if not generators.is_encoded(self.pair.saved):
            raise self.misfit("It is no generator")
        generators.check_version(generators.MARK, self.pair.saved[generators.MARK], generators.VERSION)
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

    def commit(self) -> None:
        if self.live.is_leaf:
            self.live.grad = None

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


def _kind(live: Any) -> type[Change]:
    if is_generator(live):
        return GeneratorChange
    if loaders.is_loader(live):
        return LoaderChange
    if isinstance(live, nn.Module):
        return ModuleChange
    return OptimizerChange if isinstance(live, Optimizer) else StateChange


def _turn(pair: Pair) -> int:
    """A scheduler may write into its optimizer, and anything may draw random numbers as it is loaded."""
    if isinstance(pair.live, nn.Module | Optimizer):
        return 0 if isinstance(pair.live, nn.Module) else 1
    return 3 if isinstance(pair.live, RandomState) else 2


def _in_order(pairing: Pairing) -> Iterator[tuple[type[Change], Pair]]:
    """Each pair with the change that it needs, in an order that works."""
    yield from ((TensorChange, pair) for pair in pairing.tensors)
    yield from ((_kind(pair.live), pair) for pair in sorted(pairing.objects, key=_turn))
    yield from ((PlainChange, pair) for pair in pairing.plain)


def restore(state: Any, path: File) -> None:
    """Put a checkpoint back into the objects that it was saved from: all of them, or on any error, none.

    Modules, optimizers, generators, tensors and anything with ``load_state_dict`` are filled in place, on
    the devices where they are, in an order that works whatever the dict's. Plain values, such as an epoch's
    number, are replaced in the dict. All that is read is compared with its checksum, and nothing depends on
    the file afterwards. Ctrl-C leaves everything as it was, or everything restored.

    An optimizer's parameters also get the gradients and the ``requires_grad`` that they had at the save.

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
    with ExitStack() as files:
        undo = ExitStack()
        undo.callback(RandomState().load_state_dict, RandomState().state_dict())
        try:
            with together(groups):
                reader = files.enter_context(open_checkpoint(path))
                changes = _read_changes(state, reader, undo)
            with together(groups):
                for change in changes:
                    with _about(reader.name, change.pair):
                        change.attempt()
            with signals_deferred():
                undo.pop_all()
                for change in changes:
                    change.commit()
        finally:
            with signals_deferred():
                undo.close()


def _read_changes(state: Any, reader: Reader, undo: ExitStack) -> list[Change]:
    reader.begin(everything=reader.index.format != "distributed" and not reader.remote)
    saved = StandIns(reader, reader.index.tree)
    with naming(reader.name):
        pairing = Pairing(state, Allowed(classes_in(state)).rebuild(saved.tree))
        changes: list[Change] = []
        for kind, pair in _in_order(pairing):
            with _about(reader.name, pair):
                changes.append(kind(pair, saved, undo))
        _refuse_unfreezing_under_ddp(changes)
    reader.finish()
    _warn_of_omissions(reader.name, pairing)
    return changes


def _refuse_unfreezing_under_ddp(changes: list[Change]) -> None:
    toggled = {id(p) for each in changes if isinstance(each, OptimizerChange) for p, _ in each.toggled}
    for model in (each.live for each in changes if isinstance(each.live, DistributedDataParallel)):
        if names := [
            name for name, p in model.named_parameters() if id(p) in toggled and not p.requires_grad
        ]:
            raise KeyMatchError(
                f"{listing(names)} were trained, and are frozen here. DistributedDataParallel would not "
                "average their gradients. Unfreeze them before you wrap the model."
            )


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
