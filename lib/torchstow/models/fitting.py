"""Putting matched values into a module, through its own ``load_state_dict`` and so its own hooks."""

import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from torchstow._private import dtensors as private
from torchstow._private.dtensors import is_dtensor, local
from torchstow.checkpoint.matching import Matched
from torchstow.distributed.collectives import box_of
from torchstow.errors import KeyMatchError, UnsupportedError
from torchstow.formats.pickle.modules import WHOLE_MODULE
from torchstow.index.nodes import Foreign
from torchstow.models import precision, replacing
from torchstow.models.supply import Supply, Value, agreed
from torchstow.transforms.casting import Cast, is_castable
from torchstow.views import slots
from torchstow.views.slots import Held
from torchstow.views.tensors import cloned, has_storage, identity
from torchstow.views.trees import map_tree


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
            precision.remember(held, origin)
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
