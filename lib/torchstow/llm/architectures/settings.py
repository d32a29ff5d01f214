"""A model's sizes and positions as a GGUF file states them, and as ``config.json`` does: both ways.

A setting's key is given without the architecture's name, which comes before it in a file.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchstow.llm.architectures.description import Family, Transformer, UnsupportedModel

_SIZES = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
}
_ORIGINAL = "original_max_position_embeddings"
#: Settings of YaRN that llama.cpp does not read from a file, with the value that it assumes.
_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale": None}
#: The tensors that are settings. llama.cpp divides each plain frequency by one of their factors.
FACTORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")


def context_in_llama_cpp(found: Transformer) -> int:
    """Where llama.cpp would not apply a sliding window, it gives the same results only within that."""
    windows = () if found.family.gguf.windows else (layer.window for layer in found.layers)
    return min(filter(None, [found.context, *windows]))


def settings_of(found: Transformer) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A file's settings, and the tensors among them. Raises :class:`UnsupportedModel`."""
    architecture, (vocabulary, width) = found.family.gguf, found.embedding.weight.shape
    if not architecture.any_head_size and found.heads * found.head_size != width:
        raise UnsupportedModel(
            f"llama.cpp's {architecture.name} needs a head_dim of hidden_size / num_attention_heads"
        )
    settings = {key: getattr(found.config, name) for key, name in _SIZES.items()} | {
        "context_length": context_in_llama_cpp(found),
        "vocab_size": vocabulary,
        "attention.head_count_kv": found.key_heads,
        "attention.key_length": found.head_size,
        "attention.value_length": found.head_size,
        "attention.layer_norm_rms_epsilon": float(found.epsilon),
        "rope.dimension_count": found.rotary_size,
        "rope.freq_base": float(found.rope["rope_theta"]),
    }
    with torch.device("cpu"):
        scaling, factors = _scaling(found)
    return settings | scaling | architecture.settings(found), factors


def _scaling(found: Transformer) -> tuple[dict[str, Any], dict[str, Tensor]]:
    rope, kind, theirs = found.rope, found.rope["rope_type"], f"llama.cpp's {found.family.gguf.name}"
    if kind not in found.family.gguf.rope_types:
        raise UnsupportedModel(f"{theirs} can't scale positions by {kind!r}")
    if kind == "default":
        return {}, {}
    if kind == "llama3":
        plain = _plain_frequencies(rope["rope_theta"], found.head_size)
        return {}, {FACTORS[0]: plain / found.exact_frequencies()}
    settings = {} if kind == "linear" else {"rope.scaling.original_context_length": rope[_ORIGINAL]}
    if kind == "longrope":
        short, long = (
            torch.tensor(rope[key], dtype=torch.float32) for key in ("short_factor", "long_factor")
        )
        settings["rope.scaling.attn_factor"] = float(found.rotary.attention_scaling)
        return settings, {FACTORS[1]: short, FACTORS[2]: long}
    for name, assumed in _YARN.items():
        if kind == "yarn" and rope.get(name) not in (None, assumed):
            raise UnsupportedModel(f"{theirs} can't take YaRN's {name}={rope[name]}")
    factor = float(rope["factor"] or found.context / rope[_ORIGINAL])
    return settings | {"rope.scaling.type": kind, "rope.scaling.factor": factor}, {}


def _plain_frequencies(base: float, size: int) -> Tensor:
    return base ** -(torch.arange(0, size, 2, dtype=torch.float32, device="cpu") / size)


def head_size(settings: Mapping[str, Any]) -> int:
    usual = settings["embedding_length"] // settings["attention.head_count"]
    return settings.get("attention.key_length", usual)


def config_of(family: Family, settings: dict[str, Any], factors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Undo :func:`settings_of`, with llama.cpp's defaults. It leaves in ``settings`` what it doesn't know."""
    size = head_size(settings)
    config: dict[str, Any] = {"architectures": [f"{family.name}ForCausalLM"], "model_type": family.model_type}
    config |= {name: settings.pop(key) for key, name in _SIZES.items()}
    context = settings.pop("context_length")
    rope = {"rope_theta": settings.pop("rope.freq_base", 10_000.0)}
    if (turned := settings.pop("rope.dimension_count", size)) != size:
        if family.model_type != "phi3":
            raise UnsupportedModel(f"transformers' {family.name} can't turn only a part of each head")
        rope["partial_rotary_factor"] = turned / size
    config |= {
        "max_position_embeddings": context,
        "num_key_value_heads": settings.pop("attention.head_count_kv", config["num_attention_heads"]),
        "head_dim": size,
        "rms_norm_eps": settings.pop("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope | _rope_of(settings, factors, rope["rope_theta"], context),
    }
    for told_by_shapes in ("vocab_size", "attention.key_length", "attention.value_length"):
        settings.pop(told_by_shapes, None)
    return config | family.gguf.config(settings, config)


def _rope_of(
    settings: dict[str, Any], factors: Mapping[str, Tensor], base: float, context: int
) -> dict[str, Any]:
    original = settings.pop("rope.scaling.original_context_length", context)
    if FACTORS[0] in factors:
        return _llama3(factors[FACTORS[0]], base)
    if factors:
        return {
            "rope_type": "longrope",
            "short_factor": factors[FACTORS[1]].tolist(),
            "long_factor": factors[FACTORS[2]].tolist(),
            "attention_factor": settings.pop("rope.scaling.attn_factor", 1.0),
            "factor": context / original,
            _ORIGINAL: original,
        }
    kind, factor = settings.pop("rope.scaling.type", "linear"), settings.pop("rope.scaling.factor", 0)
    if kind == "none" or factor in (0, 1):
        return {"rope_type": "default"}
    if kind not in ("linear", "yarn"):
        raise UnsupportedModel(f"its positions are scaled by {kind!r}")
    return {"rope_type": kind, "factor": factor} | ({_ORIGINAL: original} if kind == "yarn" else {})


def _llama3(factors: Tensor, base: float) -> dict[str, Any]:
    """A file has only what Llama 3's rule gave. Models differ in the factor, and seldom in the context."""
    factor = round(float(factors.max()), 3)
    for original in (1 << power for power in (13, *range(2, 21))):
        turns = original * _plain_frequencies(base, 2 * len(factors)) / math.tau
        kept = ((turns - 1) / 3).clamp(0, 1)  # the share of each frequency that is not slowed down
        if torch.allclose(1 / factors, kept + (1 - kept) / factor, rtol=1e-4):
            bounds = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
            return {"rope_type": "llama3", "factor": factor, **bounds, _ORIGINAL: original}
    raise UnsupportedModel("its positions are scaled by another rule than Llama 3's")
