"""Choosing the next token, and when to stop, as a model's ``generation_config`` asks."""

import math
import operator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from torchstow.errors import PrecisionError

#: Settings that change transformers' text and are not applied here, each with its value that does nothing.
_UNSUPPORTED = {
    **dict.fromkeys(("num_beams", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "penalty_alpha"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
    **dict.fromkeys(("stop_strings", "watermarking_config", "dola_layers", "force_words_ids")),
}
_UNSUPPORTED_IN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
_DEFAULT_TOP_K = 50  # transformers', for a model that samples and names none


def stop_tokens(model: Any) -> list[int]:
    """The tokens with which a model ends its text."""
    ids = model.generation_config.eos_token_id
    return [] if ids is None else np.ravel(ids).tolist()


@dataclass(frozen=True)
class Sampling:
    """How to choose. They apply in this order, as in transformers, and the defaults take the likeliest."""

    repetition_penalty: float = 1.0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ValueError(
                f"temperature must be 0, for the likeliest token, or more, not {self.temperature}"
            )
        if operator.index(self.top_k) < 0:
            raise ValueError(f"top_k must be at least 1, or 0 for no limit, not {self.top_k}")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {self.top_p}")
        if not (self.repetition_penalty > 0 and 0 <= self.min_p <= 1):
            raise ValueError("generation_config needs a repetition_penalty above 0, and a min_p from 0 to 1")

    @classmethod
    def of(cls, model: Any) -> "Sampling":
        """What the model's ``generation_config`` asks for."""
        config, names = model.generation_config, ["repetition_penalty"]
        defaults = cls()
        if config.do_sample:
            defaults = cls(temperature=1.0, top_k=_DEFAULT_TOP_K)
            names += ["temperature", "top_k", "top_p", "min_p"]
        return replace(defaults, **{n: value for n in names if (value := getattr(config, n)) is not None})

    @classmethod
    def requested(cls, model: Any, **given: Any) -> "Sampling":
        """The model's settings, with the caller's in their place. Any of the caller's turns sampling on."""
        own, given = cls.of(model), {name: value for name, value in given.items() if value is not None}
        result = replace(replace(own, temperature=own.temperature or 1.0), **given) if given else own
        for name, neutral in (
            _UNSUPPORTED | (_UNSUPPORTED_IN_SAMPLING if result.temperature else {})
        ).items():
            if (value := getattr(model.generation_config, name, None)) not in (None, [], neutral):
                raise ValueError(
                    f"The model's generation_config has {name}={value!r}, which Decoder can't apply. Use "
                    f"model.generate(), or set model.generation_config.{name} = None."
                )
        return result


class Sampler:
    """Chooses the tokens of one text. Its random numbers are its own."""

    def __init__(self, settings: Sampling, seed: int | None) -> None:
        if seed is None and settings.temperature:  # so that torch.manual_seed decides
            seed = int(torch.randint(1 << 62, (), device="cpu"))
        self._settings, self._random = settings, np.random.default_rng(operator.index(seed or 0) % (1 << 64))

    def __call__(self, logits: np.ndarray, text: list[int]) -> int:
        settings = self._settings
        if (penalty := settings.repetition_penalty) != 1:
            seen, logits = np.array(text), logits.copy()
            seen = seen[seen < len(logits)]  # an embedding may have more tokens than the head
            logits[seen] *= np.where(logits[seen] < 0, penalty, 1 / penalty)
        best = int(logits.argmax())  # which is a NaN, if there is one
        if not math.isfinite(logits[best]):
            raise PrecisionError(
                "The model's logits are NaN or infinite. Check its weights; if they are sound, its values "
                "overflow float16, so use model.generate() in float32."
            )
        if not settings.temperature:
            return best
        scores = (logits - logits[best]) / np.float32(max(settings.temperature, 1e-20))
        if 0 < settings.top_k < len(scores):
            tokens = np.argpartition(scores, -settings.top_k)[-settings.top_k :]
        else:  # the others together have less than a millionth of the probability
            tokens = np.flatnonzero(scores > -math.log(1e6 * len(scores)))
        weights, least = np.exp(scores[tokens]), settings.min_p  # the likeliest weighs 1
        if settings.top_p < 1:
            ranked = np.sort(weights)[::-1]
            running = ranked.cumsum(dtype=np.float64)
            least = max(least, ranked[running.searchsorted(settings.top_p * running[-1])])
        running = np.where(weights >= least, weights, 0).cumsum(dtype=np.float64)
        return int(tokens[running.searchsorted(self._random.random() * running[-1], side="right")])
