"""``save_pretrained`` and accelerate's ``save_state``, for a model that has quantized weights.

Both would hand them to the safetensors library, which takes only plain tensors. A quantizer may change the
state dict first, but can't give the file checksums, or have it replace the old one atomically.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.utils import is_accelerate_available

from torchstow.checkpoint.save import save
from torchstow.hf.layers import LOSSY_BITS, saved_lossy_bits
from torchstow.hf.quantizer import TorchstowConfig, TorchstowQuantizer, quantized_weights, recipe_of
from torchstow.hf.wrapping import by_name, wrap
from torchstow.quant.tensor import IntxTensor
from torchstow.quantize.updates import lossy_bits
from torchstow.storage import atomic
from torchstow.tensors import slots

_HUB_OPTIONS = ("token", "private", "commit_message", "create_pr", "max_shard_size")


def _save_pretrained(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    quantizer = getattr(self, "hf_quantizer", None)
    if lossy := lossy_bits(self):
        setattr(self.config, LOSSY_BITS, saved_lossy_bits(self) | lossy)
    if not quantized_weights(self) or getattr(self, "_hf_peft_config_loaded", False):
        if isinstance(quantizer, TorchstowQuantizer) and not quantized_weights(self):
            quantizer.remove_quantization_config(self)
        return original(self, *args, **kwargs)
    options = by_name(original, self, *args, **kwargs)
    if self.should_save_on_this_rank(options.get("is_main_process", True)):
        _write_folder(original, self, options)
        if options.get("push_to_hub"):
            repo_id = options.get("repo_id", Path(options["save_directory"]).name)
            self.push_to_hub(repo_id, **{name: options[name] for name in _HUB_OPTIONS if name in options})
    return None


wrap(PreTrainedModel, "save_pretrained", _save_pretrained)


def _write_folder(original: Callable[..., Any], model: Any, options: dict[str, Any]) -> None:
    """transformers writes the config and its other files, and :func:`torchstow.save` the weights."""
    folder, variant = Path(options["save_directory"]), options.get("variant")
    with tempfile.TemporaryDirectory() as scratch:
        _write_other_files(original, model, scratch)
        folder.mkdir(parents=True, exist_ok=True)
        if variant:  # whose shards transformers would look for under other names than ours
            save(_state(model, options.get("state_dict")), folder / f"model.{variant}.safetensors")
        else:
            most = options.get("max_shard_size", "50GB")
            save(_state(model, options.get("state_dict")), folder / "model.safetensors", max_shard_size=most)
        for file in Path(scratch).iterdir():
            if file.is_file() and file.suffix != ".safetensors":
                atomic.replace_bytes(folder / file.name, file.read_bytes())


def _write_other_files(original: Callable[..., Any], model: Any, folder: str) -> None:
    # A quantizer would replace the empty state dict, and a device map brings a needless warning.
    hidden = {
        name: vars(model).pop(name) for name in ("hf_quantizer", "hf_device_map") if name in vars(model)
    }
    model.config.quantization_config = TorchstowConfig(recipe_of(model))
    try:
        original(model, folder, state_dict={})
    finally:
        vars(model).update(hidden)
        if "hf_quantizer" not in hidden:
            del model.config.quantization_config


def _state(model: Any, given: dict[str, Any] | None) -> dict[str, Any]:
    """Packed weights can't be split or renamed back to an older layout, so all keep the model's keys."""
    state = dict(model.state_dict() if given is None else given)
    for key in model._keys_to_ignore_on_save or ():
        state.pop(key, None)
    packed = {key: state[key] for key in quantized_weights(model) if key in state}
    plain = {key: value for key, value in state.items() if key not in packed}
    kept = packed | remove_tied_weights_from_state_dict(plain, model)
    for held in slots.registered(model).values():
        names = [slot.name for slot in held.slots if slot.name in kept]
        if names and kept[names[0]].is_meta:
            kept |= dict.fromkeys(names, load_offloaded_parameter(model, names[0]))
    return {key: kept[key] for key in state if key in kept}


def _save_state(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """``torch.save`` keeps the codes as they are, and ``load_state`` reads either format."""
    if not any(isinstance(weight, IntxTensor) for model in self._models for weight in model.parameters()):
        return original(self, *args, **kwargs)
    return original(**by_name(original, self, *args, **kwargs) | {"safe_serialization": False})


if is_accelerate_available():
    from accelerate import Accelerator

    wrap(Accelerator, "save_state", _save_state)
