"""Calibration text that a language model writes itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from torchstow.progress import counting
from torchstow.quantize.observer import in_float32

_AT_ONCE = 64  # texts, which bounds the memory of the cache


def writes_text(model: Any) -> bool:
    """Whether it is a causal language model."""
    causal = getattr(model, "can_generate", lambda: False)() and not model.config.is_encoder_decoder
    return causal and model.main_input_name == "input_ids"


def sample_batches(model: Any, count: int = 32, length: int = 128, *, seed: int = 0) -> list[Tensor]:
    """Let a language model write texts, to calibrate it when you have none of your own.

    Each text begins with a random token, so their subjects vary, and goes on as the model's own probabilities
    decide. The model runs in float32 and eval mode, and is left as it was, as is PyTorch's random state.

    Args:
        model: A causal language model of transformers.
        count: How many texts.
        length: The tokens in each.
        seed: The same seed gives the same texts on the same machine.

    Returns:
        A [1, length] tensor of token ids for each text, as ``calibration=`` takes them.

    >>> import torchstow.hf, transformers
    >>> config = transformers.GPT2Config(vocab_size=100, n_embd=32, n_layer=1, n_head=2)
    >>> [batch.shape for batch in torchstow.hf.sample_batches(transformers.GPT2LMHeadModel(config), 2, 8)]
    [torch.Size([1, 8]), torch.Size([1, 8])]
    """
    if not writes_text(model):
        raise ValueError(
            f"{type(model).__name__} is no causal language model, so it can't write its own calibration "
            "text. Load it in float, and pass a few dozen real inputs, as its tokenizer or processor makes "
            "them: torchstow.hf.shrink_(model, inputs, size=...), or hf.quantize_ with calibration=inputs."
        )
    if count < 1 or length < 2:
        raise ValueError(f"count must be at least 1 and length at least 2, not {count} and {length}")
    most = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if most and 0 < most < length:
        raise ValueError(f"The model takes at most {most} tokens, so length can't be {length}.")
    # Everything that a chat model's generation config may set to make its text less varied is set back.
    plain = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0, "num_beams": 1}
    lengths = {"min_new_tokens": length - 1, "max_new_tokens": length - 1}
    texts: list[Tensor] = []
    progress = counting("Writing examples", count * (length - 1), "{:,} tokens".format)
    with _seeded(seed, model.device), in_float32(model), progress as advance:

        def counted(tokens: Tensor, scores: Tensor) -> Tensor:
            advance(len(tokens))
            return scores

        options: dict[str, Any] = {"do_sample": True, "use_cache": True, "return_dict_in_generate": False}
        options |= plain | lengths | {"logits_processor": LogitsProcessorList([counted])}
        vocabulary = len(model.get_input_embeddings().weight)
        for first in torch.randint(vocabulary, (count, 1), device=model.device).split(_AT_ONCE):
            texts += model.generate(first, attention_mask=torch.ones_like(first), **options).split(1)
    return texts


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """``generate`` takes no generator. Only this device's is seeded, and it is put back afterwards."""
    state = torch.Generator(device).manual_seed(seed).get_state()
    if device.type == "cpu":
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(state)
            yield
    else:
        with torch.random.fork_rng(devices=[device], device_type=device.type):
            torch.get_device_module(device).set_rng_state(state, device)
            yield


def default_calibration(model: Any, count: int = 32) -> list[Tensor]:
    """Texts of 128 tokens, or of as many as the model takes."""
    most = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    return sample_batches(model, count, most if 1 < most < 128 else 128)
