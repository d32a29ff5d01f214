"""Telling which family a transformers model is of, and describing it.

Models are told by name, so transformers is not imported.
"""

from collections.abc import Sequence
from typing import Any

from torch import nn

from torchstow._torch.watcher import forward_hooks
from torchstow.llm.architectures.description import Family, Layer, Transformer
from torchstow.llm.architectures.llama import LLAMA
from torchstow.llm.architectures.mistral import MISTRAL
from torchstow.llm.architectures.qwen2 import QWEN2
from torchstow.llm.architectures.qwen3 import QWEN3
from torchstow.llm.architectures.smollm3 import SMOLLM3

FAMILIES = (LLAMA, MISTRAL, QWEN2, QWEN3, SMOLLM3)
#: The classes that a stock model has, besides those named for its family.
_COMMON = ("Linear", "Embedding", "ModuleList", "SiLU", "SiLUActivation")


class UnsupportedModel(Exception):
    """A model needs its own ``forward``. The message is a clause that says why."""


def describe(model: Any, families: Sequence[Family] = FAMILIES) -> Transformer:
    """The description of a stock model of one of these families. Raises :class:`UnsupportedModel`."""
    name = type(model).__name__
    family = next((each for each in families if name == f"{each.name}ForCausalLM"), None)
    if family is None:
        names = ", ".join(each.name for each in families)
        raise UnsupportedModel(f"{name} is not one of transformers' {names} models for causal language")
    if reason := customization(model):
        raise UnsupportedModel(reason)
    config, rotary = model.config, model.model.rotary_emb
    for path, module in model.named_modules():
        if (kind := type(module).__name__) not in _COMMON and not kind.startswith(family.name):
            raise UnsupportedModel(f"{path!r} is a {kind}, unlike in a stock {family.name}")
    if rotary.rope_type in ("dynamic", "longrope"):
        raise UnsupportedModel("its rotations change with the text's length")
    if not (blocks := model.model.layers[: config.num_hidden_layers]):
        raise UnsupportedModel("it has no layers")
    try:
        modules = {role: model.get_submodule(path) for role, path in family.model_roles.items()}
        layers = [_layer(family, config, block, index) for index, block in enumerate(blocks)]
        epsilon, attention = modules["output_norm"].variance_epsilon, blocks[0].self_attn
    except AttributeError as error:
        raise UnsupportedModel(f"a part of it is missing ({error})") from None
    return Transformer(
        family,
        modules,
        layers,
        heads=config.num_attention_heads,
        key_heads=config.num_key_value_heads,
        head_size=attention.head_dim,
        epsilon=epsilon,
        scaling=attention.scaling,
        context=config.max_position_embeddings,
        rope=config.rope_parameters,
        rotary=rotary,
    )


def _layer(family: Family, config: Any, block: nn.Module, index: int) -> Layer:
    modules = {role: block.get_submodule(path) for role, path in family.layer_roles.items()}
    return Layer(modules, family.window(config, index), family.has_rope(config, index))


def customization(model: nn.Module) -> str:
    """What makes a model run other code than transformers' own, or nothing."""
    for name, module in model.named_modules():
        kind, where = type(module), repr(name) if name else "the model"
        if not kind.__module__.startswith(("transformers.", "torch.nn.modules.")):
            return f"{where} is a {kind.__module__}.{kind.__name__} (merge any adapters first)"
        if getattr(module.forward, "__func__", None) is not kind.forward:
            return f"the forward of {where} was replaced"
        if not all(map(_is_recorder, forward_hooks(module))):
            return f"{where} has a forward hook"
    return ""


def _is_recorder(hook: object) -> bool:
    """transformers leaves such hooks after a call with ``output_hidden_states``. They change nothing."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"
