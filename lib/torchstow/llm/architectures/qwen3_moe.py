"""Qwen3's mixture of experts: a router picks a few of many small gated networks for each token."""

from dataclasses import replace
from typing import Any

from torchstow.llm.architectures.description import (
    Feature,
    GgufArchitecture,
    Transformer,
    UnsupportedModel,
)
from torchstow.llm.architectures.mistral import MISTRAL
from torchstow.llm.architectures.qwen3 import QWEN3

_SIZES = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}


def _settings(found: Transformer) -> dict[str, Any]:
    if not found.config.norm_topk_prob:
        raise UnsupportedModel("llama.cpp's qwen3moe needs norm_topk_prob=True")
    return {key: getattr(found.config, name) for key, name in _SIZES.items()}


def _config(settings: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    return {name: settings.pop(key) for key, name in _SIZES.items()} | {"norm_topk_prob": True}


QWEN3_MOE = replace(
    QWEN3,
    name="Qwen3Moe",
    model_type="qwen3_moe",
    layer_roles={role: path for role, path in QWEN3.layer_roles.items() if not path.startswith("mlp.")}
    | {"ffn_gate_inp": "mlp.gate"},
    stacks={
        "mlp.experts.gate_up_proj": ("ffn_gate_exps", "ffn_up_exps"),
        "mlp.experts.down_proj": ("ffn_down_exps",),
    },
    window=MISTRAL.window,
    features=(Feature.EXPERTS,),
    gguf=GgufArchitecture("qwen3moe", settings=_settings, config=_config),
)
