"""SmolLM3: Llama, with Qwen2's windows, and some layers that take no positions."""

from dataclasses import replace

from torchstow.llm.architectures.llama import LLAMA
from torchstow.llm.architectures.qwen2 import QWEN2

SMOLLM3 = replace(
    LLAMA,
    name="SmolLM3",
    window=QWEN2.window,
    has_rope=lambda config, index: bool(config.no_rope_layers[index]),  # despite its name, 1 means RoPE
    gguf=None,
)
