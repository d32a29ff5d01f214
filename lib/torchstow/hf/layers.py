"""What the core asks about the layers of transformers and PEFT. See ``quantize/adapters.py``."""

from collections.abc import Iterator

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from torchstow.errors import UnsupportedError
from torchstow.hf import peft
from torchstow.hf.quantizer import TorchstowQuantizer, quantized_weights
from torchstow.quantize.selection import Plan

#: The entry of a model's config that holds ``updates.lossy_bits``.
LOSSY_BITS = "torchstow_lossy_bits"


def is_transposed(layer: nn.Module, weight: Tensor) -> bool | None:
    if isinstance(layer, Conv1D):  # GPT-2's linear layer, `x @ weight + bias`
        return True
    if weight.ndim == 3 and "Experts" in type(layer).__name__ and hasattr(layer, "is_transposed"):
        return bool(layer.is_transposed)
    return None


def trained_layers(model: nn.Module) -> Iterator[nn.Module]:
    for layer in model.modules():
        for name in getattr(layer, "adapter_layer_names", ()):  # such as "lora_A" and "modules_to_save"
            if isinstance(adapter := getattr(layer, name, None), nn.Module):
                yield from adapter.modules()


def check_plan(model: nn.Module, plan: Plan) -> None:
    if hasattr(model, "hf_device_map") and any(model.get_parameter(key).is_meta for key in plan):
        raise UnsupportedError(
            "Some of the model's weights are offloaded, so they can't be quantized in place. Quantize as "
            "you load, without rotate, with from_pretrained(quantization_config=hf.TorchstowConfig())."
        )


def saved_lossy_bits(model: nn.Module) -> dict[str, list[int]]:
    return dict(getattr(model.config, LOSSY_BITS, {})) if isinstance(model, PreTrainedModel) else {}


def weights_changed(model: nn.Module) -> None:
    for module in model.modules():
        peft.support(module)
        quantizer = getattr(module, "hf_quantizer", None) if isinstance(module, PreTrainedModel) else None
        if isinstance(quantizer, TorchstowQuantizer) and not quantized_weights(module):
            quantizer.remove_quantization_config(module)
