"""Qwen3: Qwen2, with a norm on each head's queries and keys in place of their biases."""

from dataclasses import replace

from torchstow.llm.architectures.description import GgufArchitecture
from torchstow.llm.architectures.qwen2 import QWEN2

QWEN3 = replace(
    QWEN2,
    name="Qwen3",
    model_type="qwen3",
    layer_roles={**QWEN2.layer_roles, "attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"},
    gguf=GgufArchitecture("qwen3"),
)
