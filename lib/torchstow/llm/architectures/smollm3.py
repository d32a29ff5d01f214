"""SmolLM3: Llama, with Qwen2's windows, and some layers that take no positions."""

from dataclasses import replace
from typing import Any

from torchstow.llm.architectures.description import GgufArchitecture, Transformer, UnsupportedModel
from torchstow.llm.architectures.llama import LLAMA
from torchstow.llm.architectures.qwen2 import QWEN2

_PERIOD = 4  # llama.cpp's, which a file can't change


def _settings(found: Transformer) -> dict[str, Any]:
    if any(layer.has_rope != bool(count % _PERIOD) for count, layer in enumerate(found.layers, 1)):
        raise UnsupportedModel("llama.cpp's smollm3 leaves out positions in every fourth layer, and no other")
    return {}


SMOLLM3 = replace(
    LLAMA,
    name="SmolLM3",
    model_type="smollm3",
    window=QWEN2.window,
    has_rope=lambda config, index: bool(config.no_rope_layers[index]),  # despite its name, 1 means RoPE
    gguf=GgufArchitecture(
        "smollm3",
        adjacent_pairs=True,
        settings=_settings,
        config=lambda settings, config: {"no_rope_layer_interval": _PERIOD},
    ),
)
