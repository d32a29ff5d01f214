"""Recognising a transformers model that is built like Llama, for code that runs or writes one by itself.

The decoder's kernels and llama.cpp both know only this arrangement of layers. Models are told by name, so
transformers is not imported.
"""

from typing import Any

from torch import nn

#: What each layer's linear layers are called, in the order in which they run.
PROJECTIONS = (
    *(f"self_attn.{name}_proj" for name in "qkvo"),
    *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
)
FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "SmolLM3")


def obstacle(model: Any, families: tuple[str, ...] = FAMILIES) -> str:
    """Why the model is not just a stock one of these families, or nothing."""
    kind = type(model)
    if kind.__name__.removesuffix("ForCausalLM") not in families or not _is_stock(model):
        return f"{kind.__name__} is not one of transformers' {', '.join(families)} models for causal language"
    if model.config.hidden_act not in ("silu", "swish"):
        return f"its activation is {model.config.hidden_act!r}, and not SiLU"
    if model.model.rotary_emb.rope_type in ("dynamic", "longrope"):
        return "its rotations change with the text's length"
    for name, module in model.named_modules():
        if not _is_stock(module):
            kind = type(module)
            return f"{name!r} is a {kind.__module__}.{kind.__name__} (merge any adapters first)"
    return ""


def _is_stock(module: nn.Module) -> bool:
    plain = type(module) in (nn.Linear, nn.Embedding, nn.ModuleList, nn.SiLU)
    return plain or type(module).__module__.startswith("transformers.")


def window(model: Any, layer: Any) -> int | None:
    """How many positions a token sees in a layer, if that is limited."""
    of_model = model.config.sliding_window if model.config.model_type == "mistral" else None
    return getattr(layer.self_attn, "sliding_window", of_model)
