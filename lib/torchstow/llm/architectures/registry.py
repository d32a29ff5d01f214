"""Telling which family a transformers model is of, and describing it.

Models are told by name, so transformers is not imported.
"""

from collections.abc import Collection
from typing import Any

from torch import nn

from torchstow._torch.watcher import forward_hooks
from torchstow.llm.architectures.description import Family, Feature, Layer, Transformer
from torchstow.llm.architectures.description import UnsupportedModel as UnsupportedModel
from torchstow.llm.architectures.gemma3 import GEMMA3
from torchstow.llm.architectures.llama import LLAMA
from torchstow.llm.architectures.mistral import MISTRAL
from torchstow.llm.architectures.phi3 import PHI3
from torchstow.llm.architectures.qwen2 import QWEN2
from torchstow.llm.architectures.qwen3 import QWEN3
from torchstow.llm.architectures.qwen3_moe import QWEN3_MOE
from torchstow.llm.architectures.smollm3 import SMOLLM3

#: Where two share a GGUF architecture, a file is read as the first.
FAMILIES = (LLAMA, MISTRAL, QWEN2, QWEN3, QWEN3_MOE, SMOLLM3, GEMMA3, PHI3)


def _family_of(class_name: str, features: Collection[Feature]) -> Family:
    """For any other class, the error names the families that have no other features than these."""
    for family in FAMILIES:
        if class_name == f"{family.name}ForCausalLM":
            return family
    names = ", ".join(each.name for each in FAMILIES if set(each.features) <= set(features))
    raise UnsupportedModel(f"{class_name} is not one of transformers' {names} models for causal language")


def describe(model: Any, features: Collection[Feature] = ()) -> Transformer:
    """The description of a stock model that has no other features than these.

    Raises :class:`UnsupportedModel`.
    """
    family = _family_of(type(model).__name__, features)
    if reason := customization(model):
        raise UnsupportedModel(reason)
    config, known = model.config, ("Linear", "ModuleList", *family.classes)
    for path, module in model.named_modules():
        if (kind := type(module).__name__) not in known and not kind.startswith(family.name):
            raise UnsupportedModel(f"{path!r} is a {kind}, unlike in a stock {family.name}")
    if not (blocks := model.model.layers[: config.num_hidden_layers]):
        raise UnsupportedModel("it has no layers")
    try:
        modules = {role: model.get_submodule(path) for role, path in family.model_roles.items()}
        layers = [_layer(family, config, block, index) for index, block in enumerate(blocks)]
        norm, attention = modules["output_norm"], blocks[0].self_attn
        epsilon = norm.eps if Feature.OFFSET_NORMS in family.features else norm.variance_epsilon
    except AttributeError as error:
        raise UnsupportedModel(f"a part of it is missing ({error})") from None
    if not attention.is_causal:
        raise UnsupportedModel("its tokens see later ones too")
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    share = rope.get("partial_rotary_factor", 1) if family is PHI3 else 1  # the others ignore it
    optional = {
        Feature.PARTIAL_ROPE: share != 1,
        Feature.CHANGING_ROPE: rope["rope_type"] == "dynamic"
        or rope.get("long_factor") != rope.get("short_factor"),
        Feature.CAPPED_LOGITS: family is GEMMA3 and config.final_logit_softcapping,
    }
    present = (*family.features, *(feature for feature, has in optional.items() if has))
    if lacking := [feature for feature in present if feature not in features]:
        raise UnsupportedModel(lacking[0].value)
    return Transformer(
        family,
        present,
        config,
        modules,
        layers,
        heads=config.num_attention_heads,
        key_heads=config.num_key_value_heads,
        head_size=attention.head_dim,
        rotary_size=int(attention.head_dim * share),
        epsilon=epsilon,
        scaling=attention.scaling,
        context=config.max_position_embeddings,
        rope=rope,
        rotary=model.model.rotary_emb,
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
