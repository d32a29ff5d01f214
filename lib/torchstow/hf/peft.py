"""PEFT on quantized weights.

Adapters train beside a quantized layer with no help. Three things need it: training a copy of a whole layer
(``modules_to_save``), merging, and saving. PEFT has no hook for these that a quantizer could register: LoRA
ignores its quantization backends, and a mapping of custom modules belongs to one config and isn't saved. So
PyTorch's hook for new submodules shows us PEFT's classes as they are first used, without importing PEFT.
"""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from torchstow.errors import PrecisionError
from torchstow.hf.resizing import resized_keys
from torchstow.hf.wrapping import wrap
from torchstow.quant.config import IntxConfig
from torchstow.quant.tensor import IntxTensor
from torchstow.quantize.model import dequantize_
from torchstow.quantize.selection import Plan
from torchstow.tensors import slots
from torchstow.text import listing

#: An attribute of a layer: by weight, the size of the update that was merged into it, relative to its own.
#: A model's config holds the same by key, so that it is saved.
MERGED = "torchstow_merged"
_PACKED = "_torchstow_packed"  # an attribute of a PEFT layer: the quantized weights from before its merge
_ENOUGH = 0.8  # the share of a merged update that must survive rounding


def support(module: nn.Module, *_: Any) -> None:
    """If it is one of PEFT's modules, teach its class about quantized weights."""
    for kind in type(module).__mro__:
        if kind.__module__.startswith("peft."):
            if "merge" in vars(kind) and "unmerge" in vars(kind):
                wrap(kind, "merge", _merge)
                wrap(kind, "unmerge", _unmerge)
            elif kind.__name__ == "ModulesToSaveWrapper":
                wrap(kind, "init_modules", _init_modules)
                wrap(kind, "unload_and_optionally_merge_module", _unload_copy)
            elif kind.__name__ == "PeftModel":
                wrap(kind, "save_pretrained", _save_pretrained)


register_module_module_registration_hook(support)


class FloatCopies(nn.ModuleDict):
    """The copies of a layer that PEFT trains in full, one for each adapter. Codes can't learn."""

    def __setitem__(self, adapter: str, layer: nn.Module) -> None:
        if any(isinstance(weight, IntxTensor) for weight in layer.parameters()):
            dequantize_(layer).requires_grad_(False)  # PEFT then unfreezes the active one
        super().__setitem__(adapter, layer)


def _init_modules(init_modules: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    init_modules(self, *args, **kwargs)
    if any(isinstance(weight, IntxTensor) for weight in self.original_module.parameters()):
        self.modules_to_save = FloatCopies()


def adapter_state(model: nn.Module, state: dict[str, Any] | None) -> dict[str, Any]:
    """The state dict that PEFT may pick from. It adds embeddings, in case they were trained or resized.

    A quantized one is frozen, so the base model has it, unless it was resized.
    """
    resized = resized_keys(model)
    return {
        key: value.dequantize() if isinstance(value, IntxTensor) else value
        for key, value in (model.state_dict() if state is None else state).items()
        if key in resized or not isinstance(value, IntxTensor)
    }


def _save_pretrained(save: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    if any(isinstance(weight, IntxTensor) for weight in self.parameters()):
        kwargs["state_dict"] = adapter_state(self, kwargs.get("state_dict"))
    save(self, *args, **kwargs)


# Merging. The sums lie between the codes, so the layer becomes float.


def _merge(merge: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    everything = slots.registered(self.get_base_layer()).values()
    packed = [held for held in everything if isinstance(held.tensor, IntxTensor)]
    for held in packed:
        held.put(nn.Parameter(held.tensor.dequantize(), requires_grad=False))
    try:
        merge(self, *args, **kwargs)
    except BaseException:
        if not self.merged:
            _put_back(packed)
        raise
    if not self.merged:  # none of the adapters was for this layer
        _put_back(packed)
        return
    for held in packed:
        _note_update(held.slots[0], held.tensor)
        vars(self).setdefault(_PACKED, []).append(held)


def _unload_copy(unload: Callable[..., nn.Module], self: Any, *args: Any, **kwargs: Any) -> nn.Module:
    """A trained copy takes the place of its layer, which is a merge too."""
    layer, before = unload(self, *args, **kwargs), dict(self.original_module.named_parameters())
    for held in slots.registered(layer).values() if layer is not self.original_module else ():
        if isinstance(packed := before.get(held.name), IntxTensor):
            _note_update(held.slots[0], packed)
    return layer


def _note_update(slot: slots.Slot, packed: Tensor) -> None:
    before = packed.dequantize().float()
    if update := float((slot.get().detach() - before).norm() / before.norm().clamp(min=1e-30)):
        vars(slot.module).setdefault(MERGED, {})[slot.leaf] = update


def _unmerge(unmerge: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    unmerge(self, *args, **kwargs)
    packed = vars(self).pop(_PACKED, [])
    if not getattr(getattr(self, "base_layer", None), "merged", False):  # PEFT's layers can be nested
        _put_back(packed)


def _put_back(packed: list[slots.Held]) -> None:
    for held in packed:
        slot = held.slots[0]
        weight = held.tensor.to(slot.get())  # the model may have moved
        held.put(weight if weight is held.tensor else nn.Parameter(weight, requires_grad=False))
        vars(slot.module).get(MERGED, {}).pop(slot.leaf, None)


def merged_updates(model: nn.Module) -> dict[str, float]:
    """By key, the relative size of each update that was merged into a quantized weight."""
    updates = {}
    for path, module in model.named_modules():
        known = getattr(vars(module).get("config"), MERGED, {}) | vars(module).get(MERGED, {})
        updates |= {f"{path}.{name}".lstrip("."): size for name, size in known.items()}
    # Many modules of a model hold its config, but the keys in that fit only the outermost.
    keys = {key for key, _ in model.named_parameters(remove_duplicate=False)} if updates else ()
    return {key: size for key, size in updates.items() if key in keys}


def check_updates_survive(model: nn.Module, plan: Plan) -> None:
    """Refuse to round merged weights back to the codes that they began as."""
    updates = {key: size for key, size in merged_updates(model).items() if key in plan}
    if not updates or _kept(updates, lambda key: plan[key].config) >= _ENOUGH:
        return
    finer = _kept(updates, lambda key: IntxConfig(bits=8)) >= _ENOUGH
    raise PrecisionError(
        f"An adapter was merged into {listing(updates, 2)}, and rounding them again would undo much of "
        "what it learnt, as it moved them by less than a step between codes. "
        + ("Quantize them with IntxConfig(bits=8)" if finer else "Leave them in float")
        + ". Or leave the adapter unmerged, which is small and exact. Or merge it into the float model that "
        "the base was made from, and quantize that."
    )


def _kept(updates: dict[str, float], config_of: Callable[[str], IntxConfig]) -> float:
    """The share of bell-shaped updates that is left after rounding, when the weights began on the codes."""
    kept = 0.0
    for key, size in updates.items():
        config = config_of(key)
        # The codes span a group, whose largest value is about sqrt(2 ln n) times its typical one.
        step = 2 * math.sqrt(2 * math.log(config.group_size or 1024)) / 2**config.bits
        kept += max(0.0, 1 - 2 * math.exp(-2 * (math.pi * size / step) ** 2))
    return kept / len(updates)
