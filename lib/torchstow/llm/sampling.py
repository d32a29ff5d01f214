"""Choosing the next token from its logits."""

import math
import operator

import numpy as np
import torch

from torchstow.errors import PrecisionError


class Sampler:
    """The settings are those of :meth:`Decoder.generate`. Its random numbers are its own."""

    def __init__(
        self, temperature: float | None, top_k: int | None, top_p: float | None, seed: int | None
    ) -> None:
        if temperature is None:
            temperature = 0.0 if top_k is None and top_p is None else 1.0
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be 0, for the likeliest token, or more, not {temperature!r}")
        if top_k is not None and operator.index(top_k) < 1:
            raise ValueError(f"top_k must be at least 1, or None for no limit, not {top_k!r}")
        if top_p is not None and not 0 < top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {top_p!r}")
        if seed is None and temperature:  # so that torch.manual_seed decides
            seed = int(torch.randint(1 << 62, (), device="cpu"))
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._random = np.random.default_rng(operator.index(seed or 0) % (1 << 64))

    def __call__(self, logits: np.ndarray) -> int:
        best = int(logits.argmax())  # which is a NaN, if there is one
        if not math.isfinite(logits[best]):
            raise PrecisionError(
                "The model's logits are NaN or infinite. Check its weights; if they are sound, its values "
                "overflow float16, so use model.generate() in float32."
            )
        if not self._temperature:
            return best
        scores = (logits - logits[best]) / np.float32(max(self._temperature, 1e-20))
        if self._top_k is not None and self._top_k < len(scores):
            tokens = np.argpartition(scores, -self._top_k)[-self._top_k :]
        else:  # the others together have less than a millionth of the probability
            tokens = np.flatnonzero(scores > -math.log(1e6 * len(scores)))
        weights = np.exp(scores[tokens])
        if self._top_p is not None and self._top_p < 1:
            ranked = np.sort(weights)[::-1]
            running = ranked.cumsum(dtype=np.float64)
            kept = weights >= ranked[running.searchsorted(self._top_p * running[-1])]
            tokens, weights = tokens[kept], weights[kept]
        running = weights.cumsum(dtype=np.float64)
        return int(tokens[running.searchsorted(self._random.random() * running[-1], side="right")])
