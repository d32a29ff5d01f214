"""Running any causal language model of transformers through its own ``forward``, on any device."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchstow.llm.architectures.registry import customization
from torchstow.quantize.observer import evaluating

#: What models call their cache. Each takes it back under the name that it returned it by.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
#: Layers of a cache that hold keys and values, and no recurrent state.
_ATTENTION_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")


class EagerEngine:
    """One text's cache. Where that can't be trusted, the whole text is read again."""

    def __init__(self, model: Any) -> None:
        self.tokens: list[int] = []
        self._model, self._cache = model, dict[str, Any]()
        # A wrapper, such as an adapter's, passes its arguments on.
        inner = next((each for each in model.modules() if hasattr(type(each), "can_generate")), model)
        self._accepted = inspect.signature(inner.forward).parameters
        self._switches = _original_contexts(model.config.get_text_config().to_dict())

    def can_resume(self, position: int, length: int) -> bool:
        """Whether the cache up to ``position`` can serve a new prompt of ``length`` tokens."""
        # Not every cache can go back, and a recurrent one takes only one token at a time. A hook or an
        # adapter may have been set to do something else since the last prompt.
        return (
            position == len(self.tokens)
            and self._can_extend(position, length)
            and all(map(_holds_only_attention, self._cache.values()))
            and not customization(self._model)
        )

    def _can_extend(self, position: int, length: int) -> bool:
        return bool(self._cache) and not any(position <= switch < length for switch in self._switches)

    def read(self, text: list[int], position: int) -> Tensor:
        """Add the text from ``position`` on to the cache, and return the next logits."""
        if not (position and self._can_extend(position, len(text))):
            self._cache, position = {}, 0
        device = self._model.device  # meta if the weights are offloaded, and then hooks move the inputs
        inputs = torch.tensor([text[position:]], device="cpu" if device.type == "meta" else device)
        options: dict[str, Any] = {"logits_to_keep": 1}
        if not all(map(_holds_only_attention, self._cache.values())):  # from which a model may not count
            options["position_ids"] = torch.arange(position, len(text), device=inputs.device)[None]
        options = {name: value for name, value in options.items() if name in self._accepted}
        with evaluating(self._model):
            result = self._model(inputs, use_cache=True, return_dict=True, **self._cache, **options)
        name = next((name for name in _CACHE_NAMES if result.get(name) is not None), None)
        cache = result.get(name)
        # A model that adds tokens of its own, as prompt tuning does, would add them again at the next call.
        miscounts = _holds_only_attention(cache) and cache.get_seq_length() != len(text)
        self._cache = {} if name is None or miscounts else {name: cache}
        return result.logits[0, -1].to("cpu", torch.float32)


def _holds_only_attention(cache: Any) -> bool:
    return all(type(layer).__name__ in _ATTENTION_LAYERS for layer in getattr(cache, "layers", [None]))


def _original_contexts(config: Mapping[str, Any]) -> list[int]:
    """The lengths past which a model such as Phi-3 turns all its keys, old ones too, by other angles."""
    lengths = [own] if (own := config.get("original_max_position_embeddings")) else []
    for value in config.values():
        if isinstance(value, Mapping):
            lengths += _original_contexts(value)
    return lengths
