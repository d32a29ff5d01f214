"""Putting matched values into a module, through its own ``load_state_dict`` and so its own hooks."""

from collections import Counter
from collections.abc import Set
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from torchstow.checkpoint.matching import Matched
from torchstow.errors import KeyMatchError, UnsupportedError
from torchstow.index.nodes import Foreign
from torchstow.models import precision, slots
from torchstow.models.precision import Origin, Override
from torchstow.models.slots import Held
from torchstow.quant.config import COMPUTE_DTYPES
from torchstow.quant.tensor import IntxTensor
from torchstow.text import listing
from torchstow.transforms.casting import cast, is_castable


class Fitting:
    """One checkpoint going into one module. Until :meth:`commit`, :meth:`undo` puts every tensor back.

    Args:
        exempt: The ids of tensors that the override must leave alone, as they are about to be quantized.
    """

    def __init__(self, model: nn.Module, override: Override, exempt: Set[int]) -> None:
        self.model, self.override, self.exempt = model, override, exempt
        self.expected: dict[str, Any] = model.state_dict(keep_vars=True)
        self.held = slots.registered(model)
        self.device: torch.device | None = None  # where the module must go, if it is not the caller's choice
        self.missing: list[str] = []
        self.extra: list[str] = []
        self.loaded: dict[int, Tensor] = {}  # by the id of the tensor that it replaces
        self._origins: dict[int, Origin | None] = {}
        self._offered: dict[int, Tensor] = {}
        self._claims: dict[int, list[tuple[int, int]]] = {}

    def together(self) -> AbstractContextManager[None]:
        """A block whose errors reach every process that holds a part of the module."""
        return nullcontext()

    def load(self, matched: Matched) -> None:
        """Fill the module's slots. The tensors that were there are not touched."""
        state = matched.state
        for key, value in state.items():
            if isinstance(value, Foreign) and id(self.expected.get(key)) in self.held:
                raise UnsupportedError(
                    f"{matched.saved_names[key]!r} is a {value.name!r}, which Torchstow does not run. Load "
                    f"it with the library that wrote it, and save plain tensors."
                )
        ties: dict[object, list[str]] = {}
        for key, target in self.expected.items():
            if id(target) in self.held:
                ties.setdefault(slots.place(target), []).append(key)
        for keys in ties.values():
            values = {matched.saved_names[key]: state[key] for key in keys if key in state}
            if values and all(isinstance(value, Tensor) for value in values.values()):
                self._offer(keys, agreed(values), state)
        if torch.__future__.get_swap_module_params_on_conversion():
            # PyTorch will swap into whatever is in the slots, so give it stand-ins to spoil.
            for held in self.held.values():
                if not nn.parameter.is_lazy(held.tensor):
                    held.put(slots.dressed_as(held.tensor, held.tensor))
        try:
            with torch.no_grad():
                missing, extra = self.model.load_state_dict(state, strict=False, assign=True)
        except RuntimeError as error:
            raise KeyMatchError(_misfit(error)) from error
        for held in self.held.values():
            self._collect(held)
        self.missing = [key for key in missing if id(self.expected.get(key)) not in self.loaded]
        self.extra = [matched.saved_names.get(key, key) for key in extra] + matched.outside

    def _offer(self, keys: list[str], value: Tensor, state: dict[str, Any]) -> None:
        """One conformed value for all the keys of a tie, those that the file omits included."""
        first = self.expected[keys[0]]
        if nn.parameter.is_lazy(first) or first.shape != value.shape:  # a hook may yet reshape it
            state.update(dict.fromkeys(keys, value.detach()))
            return
        value, source = self._conform(keys[0], value, first)
        for key in keys:
            target = self.expected[key]
            if id(target) not in self._offered:
                self._offered[id(target)] = slots.dressed_as(target, value)
                self._origins[id(target)] = source
            state[key] = self._offered[id(target)]

    def _collect(self, held: Held) -> None:
        """Note what ``load_state_dict`` put in a tensor's slots. Its hooks may have chosen otherwise."""
        offered = self._offered.get(id(held.tensor))
        values = {slot.name: slot.get() for slot in held.slots}
        before = slots.place(held.tensor)
        values = {name: v for name, v in values.items() if v is not None and slots.place(v) != before}
        if not values:
            held.put(held.tensor)
            return
        value = agreed(values)
        if offered is None or slots.place(value) != slots.place(offered):
            value, self._origins[id(held.tensor)] = self._conform(held.name, value, held.tensor)
        if not value.is_meta:
            self.loaded[id(held.tensor)] = value

    def _conform(self, name: str, value: Tensor, target: Tensor) -> tuple[Tensor, Origin | None]:
        """The saved value with the dtype and memory layout that it needs in the model."""
        value = value.detach()
        if _kind(value.dtype) != _kind(target.dtype) and isinstance(target, nn.Parameter):
            raise KeyMatchError(
                f"{name!r} is {value.dtype} in the checkpoint but {target.dtype} in the model. If another "
                f"library quantized it, build the model with that library."
            )
        if _kind(value.dtype) != _kind(target.dtype) or _kind(value.dtype) == "integer":
            value = value.to(target.dtype)
        source = None
        quantizable = value.dtype in COMPUTE_DTYPES and not isinstance(value, IntxTensor)
        if not (quantizable and id(target) in self.exempt):
            value, source = self.override(name, value)
        if slots.is_plain(value) and slots.is_plain(target) and value.shape == target.shape:
            value = self._own_memory(value.resolve_conj().resolve_neg(), target)
        return value, source

    def _own_memory(self, value: Tensor, target: Tensor) -> Tensor:
        """Copy a value only if its strides are not the model's, or an untied tensor has its bytes too."""
        # The model's order of dimensions, such as channels last, without any gaps or repeats.
        order = sorted(range(target.ndim), key=lambda dim: -target.stride()[dim])
        if not value.permute(order).is_contiguous():
            dense = torch.empty_permuted(value.shape, order, dtype=value.dtype, device=value.device)
            return dense.copy_(value)
        start = int(value.storage_offset()) * value.element_size()
        stop = start + value.nbytes
        claims = self._claims.setdefault(value.untyped_storage().data_ptr(), [])
        if any(start < other_stop and other_start < stop for other_start, other_stop in claims):
            return value.clone()
        claims.append((start, stop))
        return value

    def aliased(self) -> list[Tensor]:
        """Loaded tensors whose memory the module also holds in another way, such as a view of a weight."""
        tensors = [held.tensor for held in self.held.values()]
        tensors += [tensor for _, tensor in slots.unregistered(self.model)]
        replaced = {id(value) for value in self.loaded.values()}
        ways: dict[int, set[object]] = {}
        for tensor in tensors:
            if slots.is_plain(tensor) and tensor.numel() and id(tensor) not in replaced:
                way = slots.place(tensor) if id(tensor) in self.loaded else id(tensor)
                ways.setdefault(id(tensor.untyped_storage()), set()).add(way)
        loaded = (self.held[key].tensor for key in self.loaded)
        return [t for t in loaded if slots.is_plain(t) and len(ways.get(id(t.untyped_storage()), ())) > 1]

    def left_on_meta(self) -> dict[str, Tensor]:
        """What no value was found for."""
        left = {held.name: held.tensor for key, held in self.held.items() if key not in self.loaded}
        now = [(held.name, held.tensor) for held in slots.registered(self.model).values()]
        for name, tensor in (*now, *slots.unregistered(self.model)):
            if id(tensor) not in self.held:
                left[name] = tensor
        return {name: tensor for name, tensor in left.items() if tensor.is_meta}

    def undo(self) -> None:
        for held in self.held.values():
            held.put(held.tensor)

    def commit(self) -> None:
        """Move the values into the module's original tensor objects, and cast the ones it kept."""
        aliased = {id(tensor) for tensor in self.aliased() if not tensor.is_meta}
        for held, value in self._kept():
            self._overwrite(held, value)
        for key, value in self.loaded.items():
            held = self.held[key]
            precision.remember(held, self._origins.get(key))
            if key in aliased and slots.is_plain(value) and value.dtype == held.tensor.dtype:
                held.tensor.detach().copy_(value)
                held.put(held.tensor)
            else:
                self._overwrite(held, value)

    def _overwrite(self, held: Held, value: Tensor) -> None:
        slots.overwrite(held, value)

    def _cast(self, held: Held, dtype: torch.dtype) -> Tensor:
        return cast(held.name, held.tensor, dtype)

    def _kept(self) -> list[tuple[Held, Tensor]]:
        """Tensors that the file lacks follow the loaded ones into their dtype, or the model can't run."""
        votes: dict[torch.dtype, Counter[torch.dtype]] = {}
        for key, value in self.loaded.items():
            votes.setdefault(self.held[key].tensor.dtype, Counter())[value.dtype] += value.numel()
        saved = {id(value) for value in self.expected.values()}
        kept = []
        for key, held in self.held.items():
            built = held.tensor.dtype
            if key in saved and key not in self.loaded and not nn.parameter.is_lazy(held.tensor):
                dtype = self.override.dtype or (
                    votes[built].most_common(1)[0][0] if built in votes else built
                )
                if is_castable(built) and is_castable(dtype) and dtype != built:
                    kept.append((held, self._cast(held, dtype)))
        return kept


def _kind(dtype: torch.dtype) -> str:
    return "float" if dtype.is_floating_point else "complex" if dtype.is_complex else "integer"


def agreed(values: dict[str, Tensor]) -> Tensor:
    """The one value of a tie."""
    # torchao ties a weight-only embedding to a head that rounds its inputs. Only the head minds which.
    first, *others = sorted(values.values(), key=lambda v: isinstance(v, IntxTensor) and v.config.weight_only)
    if not all(slots.same_values(first, other) for other in others):
        raise KeyMatchError(
            f"The model ties {listing(values)}, but the checkpoint gives them different values. "
            f"Build the model untied, or drop all but one with rename=."
        )
    return first


def _misfit(error: RuntimeError) -> str:
    lines = str(error).split("\n\t")
    faults = lines[1:] or lines
    more = f"\n  and {len(faults) - 5} more" if len(faults) > 5 else ""
    return (
        "The checkpoint does not fit the model:\n  " + "\n  ".join(faults[:5]) + more + "\nBuild the model "
        "with the checkpoint's sizes, or drop these keys with rename= and pass strict=False."
    )
