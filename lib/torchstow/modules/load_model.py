"""``load_model``: from a checkpoint and a constructor to a module that is ready to run or to train.

1. Build the module with its parameters on the meta device, unless the caller has built it.
2. Plan: match the checkpoint's keys and shapes to the module's, and run its load hooks. Only what those
   hooks look at is read, so a checkpoint that doesn't fit is refused at once.
3. Read the other weights one at a time: check each, cast or quantize it, and move it to its device.
4. Commit: give the module its new values. An error before this step leaves the module as it was.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchstow._torch import dtensors
from torchstow._torch.dtensors import is_dtensor, local, spread_like
from torchstow.cast import Cast, Origin, is_castable, override, remember
from torchstow.cast import origin as origin_of
from torchstow.checkpoint import keys
from torchstow.checkpoint.keys import Key, Matched, Rename
from torchstow.checkpoint.reader import StandIns, open_checkpoint
from torchstow.distributed.collectives import box_of, groups_of, together
from torchstow.errors import KeyMatchError, UnsupportedError, warn
from torchstow.formats.sources import File
from torchstow.index.nodes import Foreign
from torchstow.modules import meta
from torchstow.quant.config import COMPUTE_DTYPES, Recipe
from torchstow.quant.tensor import IntxTensor
from torchstow.quantize.driver import quantize_rest
from torchstow.quantize.selection import Choice, plan_model
from torchstow.storage import system
from torchstow.storage.signals import signals_deferred
from torchstow.tensors import slots
from torchstow.tensors.kinds import (
    cloned,
    has_storage,
    identity,
    is_mapped,
    is_plain,
    memory_place,
    same_values,
)
from torchstow.tensors.slots import Held
from torchstow.tensors.trees import map_tree
from torchstow.text import listing

Model = TypeVar("Model", bound=nn.Module)
_CPU = torch.device("cpu")


def load_model(
    build: Callable[[], Model] | Model,
    path: File | Mapping[str, Any],
    *,
    dtype: torch.dtype | None = None,
    quantize: Recipe | None = None,
    device: torch.device | str | None = None,
    key: Key | None = None,
    rename: Rename | None = None,
    strict: bool = True,
    mmap: bool = False,
    verify: bool = True,
) -> Model:
    """Build a module without initialising its weights, and give it a checkpoint's.

    The weights are read one at a time, compared with their checksums, and moved to their device. So memory
    holds one copy of the model, and the file may change or go afterwards.

    Ties, non-persistent buffers, ``requires_grad`` and the training mode are as the constructor made
    them, and the module's own load hooks run. Wrapper prefixes such as ``module.`` and ``_orig_mod.``,
    one common prefix, and tied keys that the file omits are resolved when there is only one reading.
    No tensor is left on the meta device.

    If the module is sharded, with ``fully_shard`` or tensor parallelism, call this on every rank. Each
    keeps only its own slices, and an error on one is raised on all.

    Args:
        build: A function of no arguments that returns the module. It is called again, with real
            parameters, if the constructor needs their values or the file lacks some. Or a module to fill
            in place, which keeps its ``Parameter`` objects unless they are quantized. Tensors that have
            memory are copied into, as by ``load_state_dict``.
        path: A checkpoint in any format: a file, a folder, a shard index, a URL or an open file. Or a state
            dict, whose values are copied.
        dtype: Override the checkpoint's dtype, as :func:`to_dtype` does. By default it is kept.
        quantize: Quantize as :func:`quantize_` does, from the file's values and before any override.
        device: Where the module goes. By default it stays where it is, or where its constructor puts it.
        key: The part of the file that holds the weights. By default, the one part that fits.
        rename: A dict or a function from a saved key to a new one, or to ``None`` to drop it.
        strict: If false, keys that are extra, missing or of another shape get one warning, and such
            parameters are as the constructor initialised them. A checkpoint of which nothing matches
            is still an error.
        mmap: Leave the weights in the mapped file, as :func:`load` does. The model may then be larger than
            memory, and processes share one copy. Nothing may write over the file in place while it lives.
        verify: If false, skip the checksums. A mapped weight is then not read until it is used, and a rank
            reads only its own slice of a tensor, where a checksum covers all of it.

    Returns:
        The module, in the mode that it was built in. Call ``eval()`` before you use it.

    Raises:
        KeyMatchError: The checkpoint does not fit the model, or fits it in more than one way.
        CheckpointError: The file is damaged or too large for memory, or cannot be cast or quantized.

    >>> stow.save(nn.Linear(64, 32), "model.pt")
    >>> stow.load_model(lambda: nn.Linear(64, 32), "model.pt", quantize=stow.IntxConfig(bits=4)).weight
    IntxTensor(shape=(32, 64), 4-bit, group 32, dtype=torch.float32, 1,152 bytes)
    """
    if not callable(build):
        raise TypeError(f"build must be a module, or a function that returns one, not {type(build).__name__}")
    options = Options(dtype, quantize, None if device is None else torch.device(device), key, rename, strict)
    with ExitStack() as files, ExitStack() as undo, meta.suspended():
        opened: list[StandIns] = []

        def saved(model: nn.Module) -> StandIns:
            """Opened once, and not before there are ranks to tell of a failure."""
            if not opened:
                checkpoint = open_checkpoint(path, state_dicts=True, mmap=mmap, verify=verify, model=model)
                reader = files.enter_context(checkpoint)
                reader.begin()
                opened.append(StandIns(reader, reader.subtree(key)))
            return opened[0]

        def plan(model: object, built: meta.MetaBuild | None = None) -> PendingLoad:
            if not isinstance(model, nn.Module):
                raise TypeError(f"build must return a module, but returned {type(model).__name__}")
            with together(groups_of(_shards(model))):
                return _plan(model, saved(model), options, undo, built)

        pending = plan(build) if isinstance(build, nn.Module) else _build_and_plan(build, plan)
        with together(groups_of(_shards(pending.model))):
            _read(pending)
        with signals_deferred():  # or Ctrl-C would leave the module half old and half new
            undo.pop_all()
            pending.commit()
    system.trim()  # what building and casting have freed
    return pending.model  # type: ignore[return-value]


def prepare_load(model: nn.Module, saved: StandIns, *, strict: bool = True) -> "PendingLoad":
    """Plan and read, for a caller that has opened the checkpoint, and will commit and tell other ranks."""
    with ExitStack() as undo:
        pending = _plan(model, saved, Options(strict=strict), undo)
        _read(pending)
        undo.pop_all()
    return pending


class Options(NamedTuple):
    dtype: torch.dtype | None = None
    quantize: Recipe | None = None
    device: torch.device | None = None
    key: Key | None = None
    rename: Rename | None = None
    strict: bool = True


class Tie(NamedTuple):
    """One weight. A model may have it under several keys, and so may a checkpoint."""

    name: str
    targets: dict[str, Tensor]  # the module's tensors, by key
    saved: dict[str, Tensor]  # a meta tensor for each distinct saved value, by the checkpoint's key

    @property
    def target(self) -> Tensor:
        return self.targets[self.name]


class Assignment(NamedTuple):
    """What one of the module's tensors is to become."""

    value: Tensor | Callable[[], Tensor]  # a function reads it just as it is copied in
    origin: Origin | None = None  # what it was before a cast


@dataclass
class PendingLoad:
    """A checkpoint on its way into a module. The module's tensors are known by their ``id``."""

    model: nn.Module
    saved: StandIns
    options: Options
    cast: Cast
    choices: dict[str, Choice]  # how to quantize, by key
    held: dict[int, Held]
    homes: dict[int, torch.device]
    extra_states: dict[nn.Module, Any]  # as they were
    unread: list[Tie] = field(default_factory=list)
    assignments: dict[int, Assignment] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    extra: list[str] = field(default_factory=list)
    resized: dict[str, str] = field(default_factory=dict)  # by key, both shapes
    quantized: list[str] = field(default_factory=list)
    dequantized: list[str] = field(default_factory=list)
    claimed: dict[Any, list[tuple[int, int]]] = field(default_factory=dict)  # bytes in use, by storage

    def filled(self) -> set[int]:
        """The tensors that the checkpoint has a value for."""
        return {*self.assignments, *(id(each) for tie in self.unread for each in tie.targets.values())}

    def changed_dtypes(self) -> dict[str, tuple[torch.dtype, torch.dtype]]:
        """The new dtype and the old, of the tensors that have memory and would get another."""
        pairs = ((self.held[key], value) for key, (value, _) in self.assignments.items())
        return {
            held.name: (value.dtype, held.tensor.dtype)
            for held, value in pairs
            if isinstance(value, Tensor) and value.dtype != held.tensor.dtype and not held.tensor.is_meta
        }

    def undo(self) -> None:
        """Take back the one thing that planning changes."""
        for module, state in self.extra_states.items():
            module.set_extra_state(state)

    def commit(self) -> None:
        """Put the values into the module's own tensor objects. After an interrupt, it can be called again."""
        reads = any(callable(value) for value, _ in self.assignments.values())
        for key in list(self.assignments):
            held, (value, origin) = self.held[key], self.assignments[key]
            tensor = value if isinstance(value, Tensor) else value()
            if slots.has_room(held.tensor, tensor):
                slots.copy_into(held, tensor)
            else:
                slots.overwrite(held, tensor)
            remember(held, origin)
            del self.assignments[key]
        dtensors.tell_fsdp(self.model)
        _move_the_rest(self.model, self.options.device)
        if reads:
            self.saved.reader.finish()


# 1. Build.


class _HookError(KeyMatchError):
    """One of the module's own load hooks raised, perhaps because it needs a parameter's values."""


def _build_and_plan(build: Callable[[], nn.Module], plan: Callable[..., PendingLoad]) -> PendingLoad:
    """Build with as few real parameters as will do: none, then those found to be needed, then all."""
    real: set[int] = set()
    reason = "it computes tensors from its parameters' values"
    for _ in range(2):
        attempt = meta.MetaBuild(real)
        try:
            model = attempt.build(build)
        except Exception as error:  # it may need a parameter's values; any other fault recurs below
            reason = f"its constructor failed without them ({type(error).__name__}: {str(error)[:100]})"
            break
        try:
            pending = plan(model, attempt)
        except _HookError:
            reason = "a load hook failed without them"
            break
        needed = attempt.needs_values(model, pending.filled())
        if needed == set():
            return pending
        pending.assignments.clear()  # the next attempt reads them again
        if needed is None:
            break
        real = real | needed
    pending = plan(build())
    warn(
        f"The model was built in full, with initial values for all its parameters, as {reason}. It is "
        "loaded correctly, but that took the time and memory of the whole model. To accept that without a "
        "warning, build it yourself and pass the module."
    )
    return pending


# 2. Plan.


def _plan(
    model: nn.Module, saved: StandIns, options: Options, undo: ExitStack, built: meta.MetaBuild | None = None
) -> PendingLoad:
    if options.quantize is not None and dtensors.is_sharded(model):
        raise UnsupportedError(
            "A quantized weight can't be sharded. Quantize the checkpoint in one process, with "
            "torchstow.convert(path, target, quantize=config), and load that into a model that is not "
            "sharded. With mmap=True, processes on one host share its memory."
        )
    expected, held = model.state_dict(keep_vars=True), slots.registered(model)
    choices = {} if options.quantize is None else plan_model(model, options.quantize)
    homes = _homes(model, held, options.device, built)
    cast = Cast(options.dtype or saved.reader.index.dtype)
    load = PendingLoad(model, saved, options, cast, choices, held, homes, _extra_states(model))
    undo.callback(load.undo)
    matched = keys.match(model, expected, saved.tree, options.key, options.rename)
    state = matched.state
    load.cast.exempt(((key, value) for key, value in state.items() if isinstance(value, Tensor)), model)

    # A weight that no hook will see goes round ``load_state_dict``, and is read last.
    hooked, for_hooks = dtensors.prefixes_with_load_hooks(model), []
    for tie in _ties(matched, expected, held):
        for key in tie.targets:
            state.pop(key, None)
        if any(key.startswith(hooked) for key in tie.targets):
            for_hooks.append(tie)
        elif shapes := _misfit(tie.target, *tie.saved.values()):
            load.resized |= dict.fromkeys(tie.targets, shapes)
        else:
            load.unread.append(tie)
    others = {key: value for key, value in state.items() if key in expected or key.startswith(hooked)}
    state.update(_read_for_hooks(load, for_hooks, others))
    missing, extra = _run_hooks(load, state, expected, hooked)

    filled = load.filled()
    load.missing = [key for key in missing if id(expected.get(key)) not in filled and key not in load.resized]
    load.extra = [matched.saved_names.get(key, key) for key in extra] + matched.outside
    if options.strict and load.resized:
        raise keys.other_shapes(load.resized)
    saved_keys = [*matched.saved_names.values(), *matched.outside]
    if (load.missing or load.resized) and (not filled or len(load.extra) == len(saved_keys)):
        raise keys.nothing_matches(model, saved_keys, load.resized)
    if options.strict and (load.missing or load.extra):
        raise keys.other_keys(model, load.missing, load.extra)
    return load


def _extra_states(model: nn.Module) -> dict[nn.Module, Any]:
    return {
        module: map_tree(module.get_extra_state(), cloned)
        for module in model.modules()
        if type(module).set_extra_state is not nn.Module.set_extra_state
        and type(module).get_extra_state is not nn.Module.get_extra_state
    }


def _ties(matched: Matched, expected: dict[str, Any], held: dict[int, Held]) -> list[Tie]:
    """The module's weights that the checkpoint has under at least one of their keys."""
    groups: dict[object, dict[str, Tensor]] = {}
    for key, target in expected.items():
        if id(target) in held:
            groups.setdefault(identity(target), {})[key] = target
    ties = []
    for targets in groups.values():
        saved: dict[str, Tensor] = {}
        for key in filter(matched.state.__contains__, targets):
            name, value = matched.saved_names[key], matched.state[key]
            if isinstance(value, Foreign):
                raise UnsupportedError(
                    f"{name!r} is a {value.name!r}, which Torchstow does not run. Load it with the library "
                    "that wrote it, and save plain tensors."
                )
            if isinstance(value, Tensor) and not any(value is other for other in saved.values()):
                saved[name] = value
        if saved:
            ties.append(Tie(next(iter(targets)), targets, saved))
    return ties


def _misfit(target: Tensor, *values: Tensor) -> str:
    """Both shapes, if they differ. As in PyTorch, a scalar may have been saved with the shape (1,)."""
    for value in () if is_lazy(target) else values:
        if value.shape != target.shape and (target.ndim, value.shape) != (0, (1,)):
            return f"saved as {list(value.shape)}, built as {list(target.shape)}"
    return ""


def _read_for_hooks(load: PendingLoad, ties: list[Tie], others: dict[str, Any]) -> dict[str, Any]:
    """Hooks get floats, all on one device: where the weights will stay, if that takes no more memory."""
    saved, device = load.saved, _CPU
    state: dict[str, Any] = {}
    if not _shards(load.model):
        if load.options.quantize is None:
            device = next((load.homes[id(p)] for p in load.model.parameters() if p.is_meta), _CPU)
        saved.expect([[tie.saved for tie in ties], others])
    saved.reader.require_memory(sum(_memory_needed(load, tie, None) for tie in ties))
    for tie in ties:
        if is_lazy(tie.target) or _misfit(tie.target, *tie.saved.values()):  # a hook may yet reshape it
            state |= dict.fromkeys(tie.targets, _agreed(saved.read(tie.saved)).detach().to(device))
            continue
        value, origin = _read_weight(load, tie, None)
        value = value if is_dtensor(value) else value.to(device)
        for key, target in tie.targets.items():
            offer = Assignment(slots.dressed_as(target, value), origin)
            state[key] = load.assignments.setdefault(id(target), offer).value
    for key, value in others.items():
        is_weight = isinstance(value, Tensor) and not key.endswith("_extra_state")
        state[key] = saved.read(value).to(device) if is_weight and device != _CPU else saved.read(value)
    return state


def _run_hooks(
    load: PendingLoad, state: dict[str, Any], expected: dict[str, Any], hooked: tuple[str, ...]
) -> tuple[list[str], list[str]]:
    """Call ``load_state_dict(assign=True)``, note what it assigns, and put the module's own tensors back."""

    def last_hook(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        """Drop a value of another shape, or take this rank's slice of a whole one that a hook has made."""
        for leaf, current in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            key = prefix + leaf
            target, value = expected.get(key), state.get(key)
            if not (isinstance(target, Tensor) and isinstance(value, Tensor)):
                continue
            if shapes := _misfit(current, value):
                load.resized[key] = shapes
                del state[key]
            elif is_dtensor(target) and not is_dtensor(value):
                part = box_of(key, target).of(value).clone(memory_format=torch.contiguous_format)
                shard, origin = _conform(load, key, part, target)
                state[key], load.assignments[id(target)] = shard, Assignment(shard, origin)

    seen = [
        h for h in load.held.values() if any(s.name.startswith(hooked) or s.name in state for s in h.slots)
    ]
    with ExitStack() as stack, torch.no_grad():
        if dtensors.is_sharded(load.model):
            stack.enter_context(dtensors.fsdp_unaware(load.model))
        for module in {slot.module for held in seen for slot in held.slots}:
            stack.enter_context(module.register_load_state_dict_pre_hook(last_hook))
        for held in seen:
            stack.callback(held.put, held.tensor)
            if torch.__future__.get_swap_module_params_on_conversion() and not is_lazy(held.tensor):
                held.put(slots.dressed_as(held.tensor, held.tensor))  # PyTorch swaps into this one instead
        try:
            missing, extra = load.model.load_state_dict(state, strict=False, assign=True)
        except RuntimeError as error:
            raise _HookError(
                f"The model's load_state_dict failed on the checkpoint's values: {error}"
            ) from error
        for held in seen:
            _note_assignment(load, held)
    return missing, extra


def _note_assignment(load: PendingLoad, held: Held) -> None:
    """See what is in a tensor's slots. Hooks may have chosen something else than they were offered."""
    key, old = id(held.tensor), identity(held.tensor)
    offered = load.assignments.pop(key, None)
    values = {s.name: v for s in held.slots if (v := s.get()) is not None and identity(v) != old}
    if not values or (value := _agreed(values)).is_meta:
        return
    if offered and (is_dtensor(value) or identity(value) == identity(offered.value)):  # type: ignore[arg-type]
        origin = offered.origin
    else:
        value, origin = _conform(load, held.name, value, held.tensor)
    load.assignments[key] = Assignment(_placed(load, value.detach(), held.tensor), origin)


# 3. Read.


def _read(load: PendingLoad) -> None:
    saved, options = load.saved, load.options
    if left := meta.left_on_meta(load.model, load.filled()):
        raise KeyMatchError(
            f"{listing(left)} would stay on the meta device: the checkpoint has no value for them. "
            "Pass a function that builds the model, outside `torch.device('meta')`, or create these "
            "tensors with an explicit device='cpu'."
        )
    saved.reader.require_memory(sum(_memory_needed(load, tie, _choice(load, tie)) for tie in load.unread))
    if not _shards(load.model):
        saved.expect([tie.saved for tie in load.unread])
    for tie in load.unread:
        if (assignment := _check_for_later(load, tie)) is None:
            value, origin = _read_weight(load, tie, _choice(load, tie))
            assignment = Assignment(_placed(load, value, tie.target), origin)
        load.assignments |= {id(target): assignment for target in tie.targets.values()}
    load.unread.clear()
    if options.quantize is not None:
        _quantize_rest(load, options.quantize)
    _cast_the_rest(load)
    saved.reader.finish()
    if summary := keys.differences(load.missing, load.extra, load.resized):
        kept = " What was not loaded is as the model initialised it." if load.missing or load.resized else ""
        warn(f"Loaded in part: {summary}.{kept}")
    if load.dequantized:
        warn(f"A quantized weight can't be sharded, so {listing(load.dequantized, 2)} became floats.")
    load.cast.warn()


def _choice(load: PendingLoad, tie: Tie) -> Choice | None:
    return load.choices.get(tie.name) if all(map(_is_quantizable, tie.saved.values())) else None


def _is_quantizable(value: Tensor) -> bool:
    return value.dtype in COMPUTE_DTYPES and not isinstance(value, IntxTensor)


def _memory_needed(load: PendingLoad, tie: Tie, choice: Choice | None) -> int:
    """About how much more of the CPU's memory the weight will take."""
    target, value = tie.target, next(iter(tie.saved.values()))
    if not target.is_meta or load.homes[id(target)] != _CPU:
        return 0
    if choice:
        return value.numel() * choice.config.bits // 8
    dtype = load.cast.dtype_for(tie.name, value.dtype)
    if is_dtensor(target) or (dtype != value.dtype and not isinstance(value, IntxTensor)):
        return local(target).numel() * dtype.itemsize
    return 0 if load.saved.reader.maps(load.saved.node(value)) else value.nbytes


def _check_for_later(load: PendingLoad, tie: Tie) -> Assignment | None:
    """A tensor that has memory is copied into, which can't be undone. So its value is only checked now, and
    is read again when all the others have passed. Keeping each value would take a second model's memory."""
    saved, target, (value, *others) = load.saved, tie.target, tie.saved.values()
    dtype = load.cast.dtype_for(tie.name, value.dtype)
    if is_dtensor(target) or tie.name in load.choices or not saved.reader.can_read_again(saved.node(value)):
        return None
    if not slots.has_room(target, torch.empty(value.shape, dtype=dtype, device="meta")):
        return None
    origin = None
    if others or dtype != value.dtype:  # the values themselves may be refused
        _, origin = _cast(load, tie.name, _agreed(saved.read(tie.saved)), value)
    else:
        saved.reader.check(saved.node(value))
    return Assignment(lambda: saved.read(value).to(dtype), origin)


def _read_weight(load: PendingLoad, tie: Tie, choice: Choice | None) -> tuple[Tensor, Origin | None]:
    saved, target, (first, *others) = load.saved, tie.target, tie.saved.values()
    if is_dtensor(target) and not is_dtensor(first):
        if isinstance(first, IntxTensor):
            load.dequantized.append(tie.name)
        box = box_of(tie.name, target)
        part = _agreed({key: saved.part(each, box) for key, each in tie.saved.items()})
        return _conform(load, tie.name, part, target)
    if choice is None:
        return _conform(load, tie.name, _agreed(saved.read(tie.saved)), target, first)
    if others:
        _agreed(saved.read(tie.saved))
    load.quantized.append(tie.name)
    weight = saved.reader.quantized(tie.name, saved.node(first) or first, choice)
    return _conform(load, tie.name, weight, target)


def _agreed(values: dict[str, Any]) -> Tensor:
    """The one value of a tie."""
    # torchao ties a weight-only embedding to a head that rounds its inputs. Only the head minds which.
    first, *others = sorted(values.values(), key=lambda v: isinstance(v, IntxTensor) and v.config.weight_only)
    if not all(same_values(first, other) for other in others):
        raise KeyMatchError(
            f"The model ties {listing(values)}, but the checkpoint gives them different values, so it comes "
            "from a model that did not. Untie them in the function that builds the model, as in "
            "`model.lm_head.weight = nn.Parameter(torch.empty_like(model.lm_head.weight))`. Dropping one of "
            "the keys would give a wrong model."
        )
    return first


def _conform(
    load: PendingLoad, name: str, value: Tensor, target: Tensor, saved_as: Tensor | None = None
) -> tuple[Tensor, Origin | None]:
    """A value with the dtype and memory layout that it needs. For a DTensor, give this rank's part."""
    value, origin = value.detach(), None
    if _kind(value.dtype) != _kind(target.dtype) and isinstance(target, nn.Parameter):
        raise KeyMatchError(
            f"{name!r} is {value.dtype} in the checkpoint but {target.dtype} in the model. If another "
            f"library quantized it, build the model with that library."
        )
    if _kind(value.dtype) != _kind(target.dtype) or _kind(value.dtype) == "integer":
        value = value.to(target.dtype)
    if value.ndim > target.ndim == 0:
        value = value[0]
    if not (name in load.choices and _is_quantizable(value)):  # codes come from the values before any cast
        value, origin = _cast(load, name, value, saved_as)
    if is_dtensor(target) and not is_dtensor(value):
        return spread_like(target, _placed(load, value, target)), origin
    alike = is_plain(value) and is_plain(target) and value.shape == target.shape
    if alike and not slots.has_room(target, value):
        value = _laid_out_like(target, value.resolve_conj().resolve_neg(), load.claimed)
    return value, origin


def _placed(load: PendingLoad, value: Tensor, target: Tensor) -> Tensor:
    """On its device. A tensor that had memory of its own never comes to depend on the file."""
    if is_dtensor(value) or (value.is_cpu and slots.has_room(target, value)):
        return value
    return value.to(load.homes[id(target)], copy=is_mapped(value) and not target.is_meta)


def _kind(dtype: torch.dtype) -> str:
    return "float" if dtype.is_floating_point else "complex" if dtype.is_complex else "integer"


def _cast(
    load: PendingLoad, name: str, value: Tensor, saved_as: Tensor | None
) -> tuple[Tensor, Origin | None]:
    """If that rounds it, note the way back to the file, for ``quantize_``."""
    value, origin = override(load.cast, name, value)
    reader, node = load.saved.reader, load.saved.node(saved_as)
    if origin and origin.roundings and reader.can_read_again(node):
        origin = origin._replace(exact=reader.after_closing(node))
    return value, origin


def _laid_out_like(target: Tensor, value: Tensor, claimed: dict[Any, list[tuple[int, int]]]) -> Tensor:
    """Copy a value only if its strides are not the model's, or an untied tensor has its bytes too."""
    # The model's order of dimensions, such as channels last, without any gaps or repeats.
    order = sorted(range(target.ndim), key=lambda dim: -target.stride()[dim])
    if not value.permute(order).is_contiguous():
        return torch.empty_permuted(value.shape, order, dtype=value.dtype, device=value.device).copy_(value)
    if not has_storage(value):
        return value
    start = int(value.storage_offset()) * value.element_size()
    others = claimed.setdefault(memory_place(value.untyped_storage()), [])
    if any(start < stop and begin < start + value.nbytes for begin, stop in others):
        return value.clone()
    others.append((start, start + value.nbytes))
    return value


def _quantize_rest(load: PendingLoad, recipe: Recipe) -> None:
    """Most weights were quantized as they were read. Those that hooks had to see as floats are left."""
    with ExitStack() as stack:
        owners = {}
        for key, (value, _) in load.assignments.items():
            if isinstance(value, Tensor):
                held = load.held[key]
                stack.callback(held.put, held.tensor)
                held.put(new := slots.dressed_as(held.tensor, value))
                owners[id(new)] = held
                if (before := origin_of(held)).roundings:  # of the old values
                    stack.callback(remember, held, before)
                    remember(held, None)
        # A weight that the file lacks, such as a new head, is yet to be trained.
        made = quantize_rest(load.model, recipe, fresh={*load.missing, *load.resized}, done=load.quantized)
    for each, weight in made:
        held = owners.get(id(each.tensor), each)
        load.assignments[id(held.tensor)] = Assignment(*override(load.cast, held.name, weight))


def _cast_the_rest(load: PendingLoad) -> None:
    """Tensors that the file lacks follow the loaded ones into their dtype, or the model couldn't run."""
    if not (load.missing or load.resized):
        return
    votes: dict[torch.dtype, Counter[torch.dtype]] = {}
    for key, (value, _) in load.assignments.items():
        old = load.held[key].tensor
        new = value if isinstance(value, Tensor) else old
        votes.setdefault(old.dtype, Counter())[new.dtype] += new.numel()
    for held in slots.saved(load.model):
        old = held.tensor
        if id(old) in load.assignments or is_lazy(old) or not is_castable(old.dtype):
            continue
        usual = votes[old.dtype].most_common(1)[0][0] if old.dtype in votes else old.dtype
        dtype = load.cast.dtype_for(held.name, usual)
        if is_castable(dtype) and dtype != old.dtype:
            part = Cast(dtype)(held.name, local(old))
            load.assignments[id(old)] = Assignment(spread_like(old, part) if is_dtensor(old) else part)


# Devices.


def _shards(model: nn.Module) -> list[Any]:
    return [tensor for tensor in (*model.parameters(), *model.buffers()) if is_dtensor(tensor)]


def _homes(
    model: nn.Module, held: dict[int, Held], named: torch.device | None, built: meta.MetaBuild | None
) -> dict[int, torch.device]:
    """A tensor that has memory stays where it is. One on meta goes to the device that the caller names, or
    else where the constructor meant it to be, or else beside the module's other tensors."""
    others = {each.tensor.device for each in held.values()} - {_CPU, torch.device("meta")}
    usual, offloaded = others.pop() if len(others) == 1 else _CPU, dtensors.offloaded(model)
    named = _mesh_device(model) or named

    def home(tensor: Tensor) -> torch.device:
        if not tensor.is_meta:
            return local(tensor).device
        if id(tensor) in offloaded or (named and named.type in ("cpu", "meta")):
            return _CPU
        return named or (built and built.device_of(tensor)) or usual

    return {key: home(each.tensor) for key, each in held.items()}


def _mesh_device(model: nn.Module) -> torch.device | None:
    return next((torch.device(shard.device_mesh.device_type) for shard in _shards(model)), None)


def _move_the_rest(model: nn.Module, named: torch.device | None) -> None:
    """Move what was not loaded onto the device, such as computed buffers. Shards stay where they are."""
    mesh = _mesh_device(model)
    if (device := mesh or named) is None:
        return
    for held in slots.registered(model).values():
        at = held.tensor.device
        if is_dtensor(held.tensor) or (at.type == device.type and device.index in (None, at.index)):
            continue
        if mesh is None:
            model.to(device)
            return
        slots.overwrite(held, held.tensor.detach().to(device))
