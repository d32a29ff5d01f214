"""``load_model``: from a file and a constructor to a module that is ready to run or to train."""

from __future__ import annotations

import functools
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from torchstow._torch import dtensors as private
from torchstow._torch.dtensors import is_dtensor, is_sharded, local, offloaded, spread_like
from torchstow.cast import Cast, Origin, is_castable, override, remember
from torchstow.checkpoint.keys import Matched, Matcher, Rename, mismatch
from torchstow.checkpoint.reader import Key, StandIns, open_checkpoint
from torchstow.distributed.collectives import box_of, groups_of, together
from torchstow.errors import KeyMatchError, UnsupportedError, warn
from torchstow.formats.pickle.records import WHOLE_MODULE
from torchstow.formats.sources import File
from torchstow.index.nodes import Foreign, Stored
from torchstow.modules import meta
from torchstow.modules.meta import MetaBuild
from torchstow.quant.config import COMPUTE_DTYPES, Recipe, needs_calibration
from torchstow.quant.tensor import IntxTensor
from torchstow.quantize.model import prepare
from torchstow.quantize.selection import Choice, rotates, survey, warn_of_floats
from torchstow.storage import system
from torchstow.tensors import slots
from torchstow.tensors import slots as replacing
from torchstow.tensors.kinds import cloned, has_storage, identity, is_mapped, is_plain, same_values
from torchstow.tensors.slots import Held, has_room
from torchstow.tensors.trees import map_tree
from torchstow.text import listing

Model = TypeVar("Model", bound=nn.Module)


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
    verify: bool = True,
    mmap: bool = False,
) -> Model:
    """Build a module without initialising its weights, and give it a checkpoint's, mapped from the file.

    Ties, non-persistent buffers, ``requires_grad`` and the training mode are as the constructor made
    them, and the module's own load hooks run. Wrapper prefixes such as ``module.`` and ``_orig_mod.``,
    one common prefix, and tied keys that the file omits are resolved when there is only one reading.
    No tensor is left on the meta device. Whatever is copied, cast or quantized is also compared with
    its checksum.

    If the module is sharded, with ``fully_shard`` or tensor parallelism, call this on every rank. Each
    reads only its own slices, and an error on one is raised on all. A checksum covers more than a slice,
    so pass ``verify=True`` to have the slices checked.

    Args:
        build: A function of no arguments that returns the module. It is called again, with real
            parameters, if the constructor needs their values or the file lacks some. Or a module to fill
            in place, which keeps its ``Parameter`` objects unless they are quantized. One that has memory
            is copied into, as by ``load_state_dict``, and doesn't depend on the file afterwards.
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
        verify: Check the file's checksums, also of what is only mapped.
        mmap: If false, read the weights into memory. Use it if the file may be overwritten in place, as
            ``torch.save`` and ``cp`` do, or lies on a slow network disk.

    Returns:
        The module, in the mode that it was built in. Call ``eval()`` before you use it.

    Raises:
        KeyMatchError: The checkpoint does not fit the model, or fits it in more than one way.
        CheckpointError: The file cannot be read, or its values cannot be cast or quantized.

    >>> stow.save(nn.Linear(64, 32), "model.pt")
    >>> stow.load_model(lambda: nn.Linear(64, 32), "model.pt", quantize=stow.IntxConfig(bits=4)).weight
    IntxTensor(shape=(32, 64), 4-bit, group 32, dtype=torch.float32, 1,152 bytes)
    """
    if not callable(build):
        raise TypeError(f"build must be a module, or a function that returns one, not {type(build).__name__}")
    named = None if device is None else torch.device(device)
    with ExitStack() as files, meta.suspended():
        request = Request(files, path, key, Cast(dtype), quantize, named, rename, strict, verify, mmap)
        filling = (
            Filling(build, request) if isinstance(build, nn.Module) else _built_and_filled(build, request)
        )
        filling.check()
        filling.commit()
    model = filling.model
    del filling, request
    system.trim()  # of what building and matching have freed
    return model  # type: ignore[return-value]


def _built_and_filled(build: Callable[[], nn.Module], request: Request) -> Filling:
    """Build with as few real parameters as will do: none, then those found to be needed, then all."""
    real: set[int] = set()
    reason = "it computes tensors from its parameters' values"
    for _ in range(2):
        attempt = MetaBuild(real)
        try:
            model = attempt.build(build)
        except Exception as error:  # it may need a parameter's values; any other fault recurs below
            reason = f"its constructor failed without them ({type(error).__name__}: {str(error)[:100]})"
            break
        needed = attempt.escaped()
        try:
            filling = Filling(model, request, attempt)
        except HookError:
            reason = "a load hook failed without them"
            break
        fitting = filling.fitting
        left = [
            attempt.unsharded(fitting.held[id(t)].slots[0], t)
            if is_dtensor(t) and id(t) in fitting.held
            else t
            for t in fitting.left_on_meta().values()
        ]
        unfilled = attempt.numbers([*left, *(tensor for tensor in fitting.aliased() if tensor.is_meta)])
        if unfilled is None:
            break
        if not needed and not unfilled:
            return filling
        real = real | needed | unfilled
    filling = Filling(build(), request, MetaBuild(), built_in_full=True)
    warn(
        f"The model was built in full, with initial values for all its parameters, as {reason}. It is "
        "loaded correctly, but that took the time and memory of the whole model. To accept that without a "
        "warning, build it yourself and pass the module."
    )
    return filling


# One call of `load_model` on one module: match the keys, fit the values, check the result, commit.


@dataclass
class Request:
    """What the caller asked for. The file is opened when it is first needed, and closed with ``files``."""

    files: ExitStack
    path: File | Mapping[str, Any] | StandIns  # the last is a part of a checkpoint that is open already
    key: Key | None
    cast: Cast
    quantize: Recipe | None = None
    device: torch.device | None = None
    rename: Rename | None = None
    strict: bool = True
    verify: bool = False
    mmap: bool = True
    alone: bool = False  # whether the caller tells the other ranks of an error itself

    @functools.cached_property
    def saved(self) -> StandIns:
        if isinstance(self.path, StandIns):
            return self.path
        reader = self.files.enter_context(open_checkpoint(self.path, state_dicts=True))
        reader.mmap, reader.verify = self.mmap, self.verify
        reader.begin()
        return StandIns(reader, reader.subtree(self.key))


class Filling:
    """Making one reads the values and puts them in the module's slots. Any error puts the old ones back."""

    fitting: Fitting

    def __init__(
        self, model: Any, request: Request, built: MetaBuild | None = None, *, built_in_full: bool = False
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"build must return a module, but returned {type(model).__name__}")
        if request.quantize is not None and is_sharded(model):
            raise UnsupportedError(
                "A quantized weight can't be sharded. Quantize the checkpoint in one process, with "
                "torchstow.convert(path, target, quantize=config), and load that into a model that is not "
                "sharded. Processes on one host share its memory."
            )
        if request.quantize is not None and rotates(request.quantize):
            raise needs_calibration()
        self.model, self._request = model, request
        self._devices = Devices(model, request.device, built)
        self._groups = [] if request.alone else groups_of(self._devices.spread)
        self._quantized_late: list[tuple[Held, Value]] = []
        # Memory that this very call allocated is worth nothing to the caller, and mapping frees it.
        keeps_memory = built is None or not (built_in_full or built.made_parameters)
        with self._all_or_nothing():
            self._fit(keeps_memory)

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """An error in the block is raised on every rank that holds a part of the module, and undoes it."""
        try:
            with together(self._groups):
                yield
        except BaseException:
            if hasattr(self, "fitting"):
                self.fitting.undo()
            raise

    def _fit(self, keeps_memory: bool) -> None:
        request = self._request
        candidates = [] if request.quantize is None else survey(self.model, request.quantize)
        choices = {id(each.weight): each.choice for each in candidates if each.choice}
        supply = Supply(request.saved, request.cast, choices, self._devices.home, keeps_memory)
        self.fitting = fitting = Fitting(self.model, supply)
        where = None if request.key is None else str(request.key)
        matched = Matcher(self.model, fitting.expected).match(request.saved.tree, where, request.rename)
        tensors = {key: value for key, value in matched.state.items() if isinstance(value, Tensor)}
        request.cast.keep_scales(tensors.items())
        saved_keys = [*matched.saved_names.values(), *matched.outside]
        fitting.load(matched, skip_resized=not request.strict)
        _check_keys(fitting, saved_keys, request.strict)

    def check(self) -> None:
        """The last step that can fail, also through a warning that is an error."""
        fitting, request, reader = self.fitting, self._request, self._request.saved.reader
        with self._all_or_nothing():
            if left := fitting.left_on_meta():
                raise KeyMatchError(
                    f"{listing(left)} would stay on the meta device: the checkpoint has no value for them. "
                    f"Pass a function that builds the model, outside `torch.device('meta')`, or create these "
                    f"tensors with an explicit device='cpu'."
                )
            if request.quantize is not None:
                self._quantize_rest(request.quantize)
            reader.finish()
            _warn_of_keys(fitting)
            if floats := fitting.supply.dequantized:
                warn(f"A quantized weight can't be sharded, so {listing(floats, 2)} became floats.")
            request.cast.warn()

    def _quantize_rest(self, recipe: Recipe) -> None:
        """Most weights were quantized as they were read. These had to pass through a load hook first."""
        fitting = self.fitting
        for key, value in fitting.loaded.items():  # so that ties which hooks undid are seen as ties
            fitting.held[key].put(replacing.dressed_as(fitting.held[key].tensor, value.tensor))
            remember(fitting.held[key], None)
        # A weight that the file lacks, such as a new head, is yet to be trained.
        fresh = {*fitting.missing, *fitting.resized}
        candidates = [each for each in survey(self.model, recipe) if fresh.isdisjoint(each.owners)]
        rest = [each.name for each in candidates if each.choice]
        if rest or not fitting.supply.quantized:
            for held, weight in prepare(self.model, candidates).weights:
                self._quantized_late.append((held, Value(*override(self._request.cast, held.name, weight))))
        if rest or fitting.supply.quantized:
            weights = [each for each in slots.saved(self.model) if isinstance(each.tensor, nn.Parameter)]
            warn_of_floats(
                {slot.name: each.tensor for each in weights for slot in each.slots}, {*rest, *fresh}, recipe
            )

    def commit(self) -> None:
        self.fitting.commit()
        for held, (weight, origin) in self._quantized_late:
            remember(held, origin)
            held.put(nn.Parameter(weight, requires_grad=False))
        self._devices.settle()


def _check_keys(fitting: Fitting, saved_keys: list[str], strict: bool) -> None:
    lacks = fitting.missing or fitting.resized
    if lacks and (not fitting.loaded or len(fitting.extra) == len(saved_keys)):
        resized = f" {listing(fitting.resized, 3)} differ in shape." if fitting.resized else ""
        raise KeyMatchError(
            f"No key matches. The checkpoint has {listing(saved_keys, 3) or 'none'}, and the model has "
            f"{listing(fitting.expected, 3)}.{resized} Check that they belong together, or map the keys "
            f"with rename=.{_renaming_hint(fitting.model)}"
        )
    if strict and (fitting.missing or fitting.extra):
        raise KeyMatchError(
            f"The keys differ: {mismatch(fitting.missing, fitting.extra)}. If they only have other names, "
            "map them with rename=. If the model is meant to differ, pass strict=False, and train what is "
            f"left out.{_renaming_hint(fitting.model)}"
        )


def _renaming_hint(model: nn.Module) -> str:
    if not hasattr(model, "from_pretrained"):
        return ""
    return (
        " transformers renames and fuses some models' keys as it loads them, so load such a folder with "
        "from_pretrained. To quantize it on the way, pass quantization_config=torchstow.hf.TorchstowConfig()."
    )


def _warn_of_keys(fitting: Fitting) -> None:
    shapes = [f"{key!r} ({text})" for key, text in fitting.resized.items()]
    resized = f"{len(shapes)} differ in shape: {', '.join(shapes[:5])}" + " and more" * (len(shapes) > 5)
    parts = filter(None, [mismatch(fitting.missing, fitting.extra), resized if shapes else ""])
    if summary := ", and ".join(parts):
        kept = " What was not loaded is as the model initialised it." if fitting.missing or shapes else ""
        warn(f"Loaded in part: {summary}.{kept}")


# Putting matched values into a module, through its own `load_state_dict` and so its own hooks.


class HookError(KeyMatchError):
    """One of the module's own load hooks raised, perhaps because it needs a parameter's values."""


class Fitting:
    """One checkpoint going into one module. Until :meth:`commit`, :meth:`undo` puts every tensor back."""

    def __init__(self, model: nn.Module, supply: Supply) -> None:
        self.model, self.supply = model, supply
        self.expected: dict[str, Any] = model.state_dict(keep_vars=True)
        self.held = slots.registered(model)
        self.missing: list[str] = []
        self.extra: list[str] = []
        self.resized: dict[str, str] = {}  # the keys that were left out for their shape, with both shapes
        self.loaded: dict[int, Value] = {}  # by the id of the tensor that it replaces
        self._offered: dict[int, Value] = {}
        self._hooked = private.prefixes_with_load_hooks(model)
        self._skips_resized = False
        self._extra_states = [
            (module, map_tree(module.get_extra_state(), cloned))
            for module in model.modules()
            if type(module).set_extra_state is not nn.Module.set_extra_state
            and type(module).get_extra_state is not nn.Module.get_extra_state
        ]

    def load(self, matched: Matched, *, skip_resized: bool = False) -> None:
        """Fill the module's slots. The tensors that were there are not touched."""
        state, self._skips_resized = matched.state, skip_resized
        self._read(matched)
        _mark_current(self.model, state)
        if torch.__future__.get_swap_module_params_on_conversion():
            # PyTorch will swap into whatever is in the slots, so give it stand-ins to spoil.
            for held in self.held.values():
                if not nn.parameter.is_lazy(held.tensor):
                    held.put(replacing.dressed_as(held.tensor, held.tensor))
        try:
            with torch.no_grad(), self._last_hooks():
                missing, extra = self.model.load_state_dict(state, strict=False, assign=True)
        except RuntimeError as error:
            raise _misfit(error) from error
        state.clear()  # FSDP copies an uneven slice to pad it; let it free each original as it goes
        for held in self.held.values():
            self._collect(held)
        unfilled = (key for key in missing if id(self.expected.get(key)) not in self.loaded)
        self.missing = [key for key in unfilled if key not in self.resized]
        self.extra = [matched.saved_names.get(key, key) for key in extra] + matched.outside

    def _read(self, matched: Matched) -> None:
        """Put values in the place of the stand-ins that the module or its hooks will look at."""
        state, saved = matched.state, self.supply.saved
        for key, value in state.items():
            if isinstance(value, Foreign) and id(self.expected.get(key)) in self.held:
                raise UnsupportedError(
                    f"{matched.saved_names[key]!r} is a {value.name!r}, which Torchstow does not run. Load "
                    f"it with the library that wrote it, and save plain tensors."
                )
        ties: dict[object, list[str]] = {}
        for key, target in self.expected.items():
            if id(target) in self.held:
                ties.setdefault(identity(target), []).append(key)
        wanted = {
            key: value for key, value in state.items() if key in self.expected or key.startswith(self._hooked)
        }
        if not any(map(is_dtensor, self.expected.values())):
            saved.expect([*(state[k] for keys in ties.values() for k in keys if k in state), wanted])
        for keys in ties.values():
            stand_ins = {matched.saved_names[key]: state[key] for key in keys if key in state}
            if stand_ins and all(isinstance(each, Tensor) for each in stand_ins.values()):
                self._offer(keys, stand_ins, state)
                for key in keys:
                    wanted.pop(key, None)
        state.update(saved.read(wanted))

    def _offer(self, keys: list[str], stand_ins: dict[str, Tensor], state: dict[str, Any]) -> None:
        """One value for all the keys of a tie, those that the file omits included."""
        first, hooked = self.expected[keys[0]], any(key.startswith(self._hooked) for key in keys)
        if nn.parameter.is_lazy(first) or any(first.shape != each.shape for each in stand_ins.values()):
            if hooked:  # a hook may yet reshape it, and needs all of it
                state.update(dict.fromkeys(keys, agreed(self.supply.saved.read(stand_ins)).detach()))
            else:  # it is refused or skipped for its shape, so it need not be read
                state.update(
                    dict.fromkeys(keys, next(s for s in stand_ins.values() if s.shape != first.shape))
                )
            return
        value, origin = self.supply.read(keys[0], stand_ins, first, hooked=hooked)
        for key in keys:
            target = self.expected[key]
            if id(target) not in self._offered:
                self._offered[id(target)] = Value(replacing.dressed_as(target, value), origin)
            state[key] = self._offered[id(target)].tensor

    @contextmanager
    def _last_hooks(self) -> Iterator[None]:
        """Have :meth:`_after_hooks` run after each module's own hooks, wherever it may have work."""
        with ExitStack() as stack:
            sharded = [held for held in self.held.values() if is_dtensor(held.tensor)]
            if sharded:
                stack.enter_context(private.fsdp_unaware(self.model))
            watched = self.held.values() if self._skips_resized else sharded
            for module in {slot.module for held in watched for slot in held.slots}:
                stack.enter_context(module.register_load_state_dict_pre_hook(self._after_hooks))
            yield

    def _after_hooks(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        """Drop a value of another size, or take this rank's slice of a whole one that a hook has made."""
        for name, current in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            key = prefix + name
            target, value = self.expected.get(key), state.get(key)
            if not (isinstance(target, Tensor) and isinstance(value, Tensor)) or nn.parameter.is_lazy(
                current
            ):
                continue
            # PyTorch accepts a scalar that an old release saved with the shape (1,).
            if value.shape != current.shape and (current.ndim, value.shape) != (0, (1,)):
                if self._skips_resized:
                    self.resized[key] = (
                        f"saved as {list(state.pop(key).shape)}, built as {list(current.shape)}"
                    )
            elif is_dtensor(target) and not is_dtensor(value) and not value.is_meta:
                self._offered[id(target)] = self.supply.spread(
                    key, box_of(key, target).of(value).clone(), target
                )
                state[key] = self._offered[id(target)].tensor

    def _collect(self, held: Held) -> None:
        """Note what ``load_state_dict`` put in a tensor's slots. Its hooks may have chosen otherwise."""
        before = identity(held.tensor)
        values = {slot.name: slot.get() for slot in held.slots}
        values = {name: v for name, v in values.items() if v is not None and identity(v) != before}
        if not values:
            held.put(held.tensor)
            return
        tensor, offered = agreed(values), self._offered.pop(id(held.tensor), None)
        if offered is not None and (is_dtensor(tensor) or identity(tensor) == identity(offered.tensor)):
            value = Value(tensor, offered.origin)
        else:
            value = self.supply.conform(held.name, tensor, held.tensor)
        if not tensor.is_meta:
            self.loaded[id(held.tensor)] = self.supply.placed(value, held.tensor)

    def aliased(self) -> list[Tensor]:
        """Loaded tensors whose memory the module also holds in another way, such as a view of a weight."""
        tensors = [held.tensor for held in self.held.values()]
        tensors += [tensor for _, tensor in slots.unregistered(self.model)]
        replaced = {id(value.tensor) for value in self.loaded.values()}
        ways: dict[int, set[object]] = {}
        for tensor in tensors:
            if has_storage(tensor) and tensor.numel() and id(tensor) not in replaced:
                way = identity(tensor) if id(tensor) in self.loaded else id(tensor)
                ways.setdefault(id(tensor.untyped_storage()), set()).add(way)
        loaded = (self.held[key].tensor for key in self.loaded)
        return [t for t in loaded if has_storage(t) and len(ways.get(id(t.untyped_storage()), ())) > 1]

    def left_on_meta(self) -> dict[str, Tensor]:
        """What no value was found for."""
        left = {held.name: held.tensor for key, held in self.held.items() if key not in self.loaded}
        now = [(held.name, held.tensor) for held in slots.registered(self.model).values()]
        for name, tensor in (*now, *slots.unregistered(self.model)):
            if id(tensor) not in self.held:
                left[name] = tensor
        return {name: tensor for name, tensor in left.items() if tensor.is_meta}

    def withdraw(self) -> None:
        """Put the old tensors back in their slots. :meth:`commit` still works afterwards."""
        for held in self.held.values():
            held.put(held.tensor)

    def undo(self) -> None:
        self.withdraw()
        for module, state in self._extra_states:
            module.set_extra_state(state)

    def commit(self) -> None:
        """Move the values into the module's original tensor objects, and cast the ones it kept."""
        aliased = {id(tensor) for tensor in self.aliased()}
        for held, tensor in self._kept():
            replacing.overwrite(held, tensor)
        while self.loaded:
            key, (tensor, origin) = self.loaded.popitem()
            held = self.held[key]
            remember(held, origin)
            keeps = self.supply.keeps_memory or key in aliased or is_dtensor(tensor)
            if keeps and replacing.has_room(held.tensor, tensor):
                replacing.copy_into(held, tensor)
            else:
                replacing.overwrite(held, tensor)
        private.tell_fsdp(self.model)

    def _kept(self) -> list[tuple[Held, Tensor]]:
        """Tensors that the file lacks follow the loaded ones into their dtype, or the model can't run."""
        votes: dict[torch.dtype, Counter[torch.dtype]] = {}
        for key, (tensor, _) in self.loaded.items():
            votes.setdefault(self.held[key].tensor.dtype, Counter())[tensor.dtype] += tensor.numel()
        saved = {id(value) for value in self.expected.values()}
        kept = []
        for key, held in self.held.items():
            built = held.tensor.dtype
            if key in saved and key not in self.loaded and not nn.parameter.is_lazy(held.tensor):
                dtype = self.supply.cast.dtype or (
                    votes[built].most_common(1)[0][0] if built in votes else built
                )
                if is_castable(built) and is_castable(dtype) and dtype != built:
                    part = Cast(dtype)(held.name, local(held.tensor))
                    kept.append(
                        (held, private.spread_like(held.tensor, part) if is_dtensor(held.tensor) else part)
                    )
        return kept


def _mark_current(model: nn.Module, state: dict[str, Any]) -> None:
    """A module that was pickled whole has no version number, and a hook would take that for an old one.

    ``torch.load`` gives such weights the class's current version. So do we, if they have its current keys.
    """
    versions = vars(state)["_metadata"]
    if not any(entry.get(WHOLE_MODULE) for entry in versions.values()):
        return
    own = model.state_dict(keep_vars=True)
    lacking = [key for key in own if key not in state]
    for path, entry in getattr(own, "_metadata", {}).items():
        if not any(key.startswith(f"{path}." if path else "") for key in lacking):
            versions[path] = dict(entry)


def _misfit(error: RuntimeError) -> KeyMatchError:
    *_, (frame, _line) = traceback.walk_tb(error.__traceback__)
    if frame.f_code is not nn.Module.load_state_dict.__code__:
        return HookError(f"A load hook of the model failed on the checkpoint's values: {error}")
    faults = str(error).split("\n\t")[1:]
    more = f"\n  and {len(faults) - 5} more" if len(faults) > 5 else ""
    return KeyMatchError(
        "The checkpoint does not fit the model:\n  " + "\n  ".join(faults[:5]) + more + "\nBuild the model "
        "with the checkpoint's sizes. Or, for a new head that you will train, pass strict=False."
    )


# Reading each saved value as its place in the model needs it: a slice, cast, quantized, on a device.


class Value(NamedTuple):
    tensor: Tensor
    origin: Origin | None = None  # what it was before a cast


class Supply:
    """The values for one module.

    Args:
        choices: How to quantize, by the id of the module's tensor.
        home: The device that a module's tensor is to be on.
        keeps_memory: Whether tensors that have memory keep it, and are copied into.
    """

    def __init__(
        self,
        saved: StandIns,
        cast: Cast,
        choices: dict[int, Choice],
        home: Callable[[Tensor], torch.device],
        keeps_memory: bool,
    ) -> None:
        self.saved, self.cast, self.keeps_memory = saved, cast, keeps_memory
        self.choices, self._home = choices, home
        self.quantized: list[str] = []
        self.dequantized: list[str] = []
        self._claims: dict[int, list[tuple[int, int]]] = {}

    def read(self, name: str, stand_ins: dict[str, Tensor], target: Tensor, *, hooked: bool) -> Value:
        """The one value for a tensor, from the stand-ins that its keys have. Hooks get floats, on the CPU."""
        distinct = {id(each): key for key, each in reversed(stand_ins.items())}
        stand_ins = {key: each for key, each in stand_ins.items() if key in distinct.values()}
        first, choice = next(iter(stand_ins.values())), self.choices.get(id(target))
        if is_dtensor(target) and not is_dtensor(first):
            if any(isinstance(each, IntxTensor) for each in stand_ins.values()):
                self.dequantized.append(name)
            box = box_of(name, target)
            return self.spread(
                name, agreed({key: self.saved.part(s, box) for key, s in stand_ins.items()}), target
            )
        if (
            choice is None
            or hooked
            or first.dtype not in COMPUTE_DTYPES
            or type(self.saved.node(first)) is not Stored
        ):
            value = agreed({key: self.saved.read(each) for key, each in stand_ins.items()})
        elif len(stand_ins) == 1:
            value = self.saved.quantized(name, first, choice)
        else:
            whole = agreed({key: self.saved.read(each) for key, each in stand_ins.items()})
            value = IntxTensor.from_float(whole, *choice, name=name)
        if isinstance(value, IntxTensor) and not isinstance(first, IntxTensor):
            self.quantized.append(name)
        conformed = self.conform(name, value, target)
        return conformed if hooked else self.placed(conformed, target)

    def spread(self, name: str, part: Tensor, target: Tensor) -> Value:
        """The DTensor of which this rank holds ``part``."""
        like = torch.empty(part.shape, dtype=target.dtype, device="meta")
        if isinstance(target, nn.Parameter):
            like = nn.Parameter(like, requires_grad=False)
        part, origin = self.conform(name, part, like)
        if not (self.keeps_memory and has_room(target, part)):
            part = part.to(self._home(target))
        return Value(spread_like(target, part), origin)

    def conform(self, name: str, value: Tensor, target: Tensor) -> Value:
        """A saved value with the dtype and memory layout that it needs in the model."""
        value, origin = value.detach(), None
        if _kind(value.dtype) != _kind(target.dtype) and isinstance(target, nn.Parameter):
            raise KeyMatchError(
                f"{name!r} is {value.dtype} in the checkpoint but {target.dtype} in the model. If another "
                f"library quantized it, build the model with that library."
            )
        if _kind(value.dtype) != _kind(target.dtype) or _kind(value.dtype) == "integer":
            value = value.to(target.dtype)
        quantizable = value.dtype in COMPUTE_DTYPES and not isinstance(value, IntxTensor)
        if not (quantizable and id(target) in self.choices):  # codes come from the values before any cast
            value, origin = override(self.cast, name, value)
        laid_out = is_plain(value) and is_plain(target) and value.shape == target.shape
        if laid_out and not (self.keeps_memory and has_room(target, value)):
            value = self._own_memory(value.resolve_conj().resolve_neg(), target)
        return Value(value, origin)

    def placed(self, value: Value, target: Tensor) -> Value:
        """The value on its device. A module that had memory of its own never comes to depend on the file."""
        tensor, origin = value
        keeps = self.keeps_memory and not target.is_meta
        if tensor.is_meta or (keeps and has_room(target, tensor)):
            return Value(tensor, origin)
        home, copy = self._home(target), keeps and is_mapped(tensor)
        return Value(tensor.to(home, copy=copy) if copy or local(tensor).device != home else tensor, origin)

    def _own_memory(self, value: Tensor, target: Tensor) -> Tensor:
        """Copy a value only if its strides are not the model's, or an untied tensor has its bytes too."""
        # The model's order of dimensions, such as channels last, without any gaps or repeats.
        order = sorted(range(target.ndim), key=lambda dim: -target.stride()[dim])
        if not value.permute(order).is_contiguous():
            dense = torch.empty_permuted(value.shape, order, dtype=value.dtype, device=value.device)
            return dense.copy_(value)
        if not has_storage(value):
            return value
        start = int(value.storage_offset()) * value.element_size()
        stop = start + value.nbytes
        claims = self._claims.setdefault(value.untyped_storage().data_ptr(), [])
        if any(start < other_stop and other_start < stop for other_start, other_stop in claims):
            return value.clone()
        claims.append((start, stop))
        return value


def _kind(dtype: torch.dtype) -> str:
    return "float" if dtype.is_floating_point else "complex" if dtype.is_complex else "integer"


def agreed(values: dict[str, Any]) -> Tensor:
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


# Which device each of a module's tensors goes to when it is loaded.

_CPU = torch.device("cpu")


class Devices:
    """A tensor that has memory stays where it is. One on meta goes where the constructor meant it to be,
    or else beside the module's other tensors. A device that the caller names overrides both."""

    def __init__(self, model: nn.Module, named: torch.device | None, built: MetaBuild | None) -> None:
        self._model, self._named, self._built = model, named, built
        tensors = [held.tensor for held in slots.registered(model).values()]
        self.spread = [tensor for tensor in tensors if is_dtensor(tensor)]
        self._offloaded = offloaded(model) if self.spread else set()
        others = {tensor.device for tensor in tensors if tensor.device.type not in ("cpu", "meta")}
        self._usual = others.pop() if len(others) == 1 else _CPU
        if self.spread:
            self._named = torch.device(self.spread[0].device_mesh.device_type)  # type: ignore[attr-defined]

    def home(self, tensor: Tensor) -> torch.device:
        if not tensor.is_meta:
            return local(tensor).device
        if id(tensor) in self._offloaded:
            return _CPU
        if self._named is not None:
            return _CPU if self._named.type == "meta" else self._named
        return (self._built and self._built.device_of(tensor)) or self._usual

    def settle(self) -> None:
        """Once the module is filled, move the rest of it to the named device. Shards stay where they are."""
        if (named := self._named) is None:
            return
        held = [each for each in slots.registered(self._model).values() if not is_dtensor(each.tensor)]
        away = [each for each in held if not _is_on(each.tensor, named)]
        if away and not self.spread:
            self._model.to(named)
        elif away:
            for each in away:
                replacing.overwrite(each, each.tensor.detach().to(named))


def _is_on(tensor: Tensor, device: torch.device) -> bool:
    return tensor.device.type == device.type and device.index in (None, tensor.device.index)


class PendingLoad:
    def __init__(self, model: nn.Module, saved: StandIns, *, strict: bool = True) -> None:
        filling = Filling(model, Request(ExitStack(), saved, None, Cast(None), strict=strict, alone=True))
        filling.check()
        self._fitting = fitting = filling.fitting
        fitting.withdraw()
        self.undo, self.commit, self.missing = fitting.undo, filling.commit, fitting.missing

    def changed_dtypes(self) -> dict[str, tuple[torch.dtype, torch.dtype]]:
        pairs = ((self._fitting.held[key], value) for key, (value, _) in self._fitting.loaded.items())
        return {
            held.name: (value.dtype, held.tensor.dtype)
            for held, value in pairs
            if value.dtype != held.tensor.dtype and not held.tensor.is_meta
        }


prepare_load = PendingLoad
