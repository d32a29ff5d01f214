"""Gemma 3, for text: Qwen3's attention, mostly within a window, and a norm before and after each part."""

import math
from dataclasses import replace
from typing import Any

from torchstow.llm.architectures.description import (
    Feature,
    GgufArchitecture,
    Transformer,
    UnsupportedModel,
)
from torchstow.llm.architectures.qwen3 import QWEN3

_PERIOD = 6  # unless a file says otherwise, every sixth layer has no window
_WINDOW, _PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
_LOCAL_BASE, _CAP = "rope.freq_base_swa", "final_logit_softcapping"


def _pattern(depth: int, period: int) -> list[bool]:
    """Whether each layer has a window."""
    return [not period or count % period > 0 for count in range(1, depth + 1)]


def _query_scalar(depth: int, width: int, heads: int, head_size: int) -> int:
    """No file holds it. llama.cpp knows the one model that differs, of 27B, by its depth."""
    return width // heads if depth == 62 else head_size


def _settings(found: Transformer) -> dict[str, Any]:
    config, depth = found.config, len(found.layers)
    scalar = _query_scalar(depth, config.hidden_size, found.heads, found.head_size)
    if not math.isclose(found.scaling, scalar**-0.5):
        raise UnsupportedModel(f"llama.cpp's gemma3 needs query_pre_attn_scalar={scalar}")
    settings = {_CAP: float(cap)} if (cap := config.final_logit_softcapping) else {}
    if any(pattern := [layer.window is not None for layer in found.layers]):
        local = config.rope_parameters["sliding_attention"]
        if local["rope_type"] != "default":
            raise UnsupportedModel("llama.cpp's gemma3 can't scale positions in the layers with a window")
        settings |= {_WINDOW: config.sliding_window, _LOCAL_BASE: float(local["rope_theta"])}
        return settings if pattern == _pattern(depth, _PERIOD) else {**settings, _PATTERN: pattern}
    return settings


def _config(settings: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    sizes = [config[key] for key in ("num_hidden_layers", "hidden_size", "num_attention_heads", "head_dim")]
    window = settings.pop(_WINDOW, 0)
    pattern = settings.pop(_PATTERN, _PERIOD if window else 1)
    local = {"rope_type": "default", "rope_theta": settings.pop(_LOCAL_BASE, 10_000.0)}
    return {
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": [
            "sliding_attention" if has_window else "full_attention"
            for has_window in (pattern if isinstance(pattern, list) else _pattern(sizes[0], pattern))
        ],
        "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": local},
        "query_pre_attn_scalar": _query_scalar(*sizes),
        "final_logit_softcapping": settings.pop(_CAP, 0) or None,
    }


GEMMA3 = replace(
    QWEN3,
    name="Gemma3",
    model_type="gemma3_text",
    layer_roles={
        **QWEN3.layer_roles,
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    },
    classes=("GELUTanh",),
    features=(
        *(Feature.POST_NORMS, Feature.OFFSET_NORMS, Feature.GELU),
        *(Feature.SCALED_EMBEDDING, Feature.LOCAL_ROPE),
    ),
    gguf=GgufArchitecture("gemma3", windows=True, settings=_settings, config=_config),
)
