"""Qwen2 and Qwen2.5: Llama, with biases on queries, keys and values, and a window in some layers."""

from dataclasses import replace
from typing import Any

from torchstow.llm.architectures.description import GgufArchitecture
from torchstow.llm.architectures.llama import LLAMA


def _window(config: Any, index: int) -> int | None:
    return config.sliding_window if config.layer_types[index] == "sliding_attention" else None


QWEN2 = replace(
    LLAMA,
    name="Qwen2",
    model_type="qwen2",
    window=_window,
    gguf=GgufArchitecture("qwen2", biases=("attn_q", "attn_k", "attn_v"), any_head_size=False),
)
