"""Phi-3: Mistral, with fused projections, and positions that may be stretched for a long text."""

from dataclasses import replace
from typing import Any

from torchstow.llm.architectures.description import Feature, GgufArchitecture, Transformer
from torchstow.llm.architectures.mistral import MISTRAL

_WINDOW = "attention.sliding_window"  # llama.cpp reads it, and does not apply it


def _settings(found: Transformer) -> dict[str, Any]:
    return {_WINDOW: found.layers[0].window or 0}


def _config(settings: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    original = config["rope_parameters"].get("original_max_position_embeddings")
    return {
        "sliding_window": settings.pop(_WINDOW, 0) or None,
        "original_max_position_embeddings": original or config["max_position_embeddings"],
    }


PHI3 = replace(
    MISTRAL,
    name="Phi3",
    model_type="phi3",
    layer_roles={
        "attn_norm": "input_layernorm",
        "attn_qkv": "self_attn.qkv_proj",  # the rows of the queries, the keys and then the values
        "attn_output": "self_attn.o_proj",
        "ffn_norm": "post_attention_layernorm",
        "ffn_up": "mlp.gate_up_proj",  # the rows of the gates, and then of their inputs
        "ffn_down": "mlp.down_proj",
    },
    classes=(*MISTRAL.classes, "Dropout"),
    features=(Feature.FUSED,),
    gguf=GgufArchitecture(
        "phi3", rope_types=("default", "longrope"), any_head_size=False, settings=_settings, config=_config
    ),
)
