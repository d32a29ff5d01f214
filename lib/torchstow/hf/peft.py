"""PEFT on quantized weights.

Adapters train beside a quantized layer with no help. Three things need it: training a copy of a whole layer
(``modules_to_save``), merging, and saving. PEFT has no hook for these that a quantizer could register: LoRA
ignores its quantization backends, and a mapping of custom modules belongs to one config and isn't saved. So
PyTorch's hook for new submodules shows us PEFT's classes as they are first used, without importing PEFT.
"""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from torchstow.hf.resizing import resized_keys
from torchstow.hf.wrapping import wrap
from torchstow.quant.tensor import IntxTensor
from torchstow.quantize.model import dequantize_
from torchstow.tensors import slots

_PACKED = "_torchstow_packed"  # an attribute of a PEFT layer: the quantized weights from before its merge


def support(module: nn.Module, *_: Any) -> None:
    """If it is one of PEFT's modules, teach its class about quantized weights."""
    for kind in type(module).__mro__:
        if kind.__module__.startswith("peft."):
            if "merge" in vars(kind) and "unmerge" in vars(kind):
                wrap(kind, "merge", _merge)
                wrap(kind, "unmerge", _unmerge)
            elif kind.__name__ == "ModulesToSaveWrapper":
                wrap(kind, "init_modules", _init_modules)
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
    if not packed:
        return merge(self, *args, **kwargs)
    dequantize_(self.get_base_layer())
    for held in packed:
        held.slots[0].get().requires_grad_(False)
    try:
        return merge(self, *args, **kwargs)
    finally:
        if self.merged:
            vars(self)[_PACKED] = packed
        else:  # it failed, or none of the adapters was for this layer
            _put_back(packed)


def _unmerge(unmerge: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    unmerge(self, *args, **kwargs)
    packed = vars(self).pop(_PACKED, [])
    if not getattr(getattr(self, "base_layer", None), "merged", False):  # PEFT's layers can be nested
        _put_back(packed)


def _put_back(packed: list[slots.Held]) -> None:
    for held in packed:
        weight = held.tensor.to(held.slots[0].get())  # the model may have moved
        held.put(weight if weight is held.tensor else nn.Parameter(weight, requires_grad=False))
