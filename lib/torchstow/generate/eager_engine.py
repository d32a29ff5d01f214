"""Running any causal language model of transformers through its own ``forward``."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchstow.models.observing import evaluating


class EagerEngine:
    def __init__(self, model: Any) -> None:
        self._model, self._cache, self._length = model, None, 0
        accepted = inspect.signature(model.forward).parameters
        self._cache_name = next(
            (name for name in ("cache", "cache_params") if name in accepted), "past_key_values"
        )
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}

    def resume_at(self, shared: int) -> int:
        """Not every kind of cache can go back, so this one only carries on or starts again."""
        return shared if shared == self._length and self._cache is not None else 0

    def read(self, tokens: Sequence[int], position: int) -> Tensor:
        cache, self._cache = self._cache if position else None, None  # an error may leave it half written
        inputs = torch.tensor([tokens], device=self._model.device)
        with evaluating(self._model):
            result = self._model(inputs, use_cache=True, **{self._cache_name: cache}, **self._options)
        names = (self._cache_name, "cache", "past_key_values")
        self._cache = next((result[name] for name in names if name in result), None)
        if self._cache is None:
            raise ValueError(f"{type(self._model).__name__} returns no cache; use model.generate()")
        self._length = position + len(tokens)
        return result.logits[0, -1].float().cpu()
