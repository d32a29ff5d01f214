"""Which of a model's outputs count as its answer, and random directions in which to probe them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchstow.quantize.examples import Batch
from torchstow.tensors.trees import dotted, walk

# Outputs that are no answer: a training loss, a cache, and what was asked for out of curiosity.
_BY_PRODUCTS = ("loss", "past_key_values", "hidden_states", "attentions", "router_logits")


def answers(output: Any, batch: Batch) -> dict[str, Tensor]:
    """The float tensors that a caller would use, by name: in float32, channels last, and without padding."""
    if isinstance(output, Mapping):
        output = {key: value for key, value in output.items() if not str(key).endswith(_BY_PRODUCTS)}
        if "sentence_embedding" in output:  # beside its own inputs, and each token's embedding
            output = {"sentence_embedding": output["sentence_embedding"]}
        elif "logits" in output:
            output = {key: value for key, value in output.items() if "hidden_state" not in str(key)}
    found = {
        dotted(path): _unpadded(leaf.float(), batch)
        for path, leaf in walk(output)
        if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.numel()
    }
    if not found:
        raise TypeError(
            "The model returns no float tensor, so there is nothing to measure. Pass the module that gives "
            "the scores, before any argmax or decoding."
        )
    return found


def scores_in(found: Mapping[str, Tensor]) -> list[str]:
    """The answers that may be logits: those named so, or else a bare tensor, or the first of a tuple."""
    names = [name for name in found if name.endswith("logits")] or [
        name for name in found if name in ("", "0")
    ]
    return [name for name in names if found[name].ndim and found[name].shape[-1] > 1]


def _unpadded(tensor: Tensor, batch: Batch) -> Tensor:
    if tensor.ndim > 3:  # images or volumes, whose choices lie along the channels
        return tensor.movedim(1, -1)
    mask = batch.kwargs.get("decoder_attention_mask", batch.kwargs.get("attention_mask"))
    if isinstance(mask, Tensor) and tensor.ndim == 3 and tensor.shape[:2] == mask.shape:
        return tensor[mask.to(tensor.device) != 0]
    return tensor


def probe(answer: Tensor, kl: bool, generator: torch.Generator) -> Tensor:
    """A random direction, such that the mean square of a small change along it is the damage of that change.

    The damage is the change's squared norm. With ``kl``, the answer is logits, and the damage is twice the
    KL divergence. ``generator`` is the CPU's.
    """
    signs = torch.randint(2, answer.shape, generator=generator, dtype=torch.int8, device="cpu")
    noise = signs.to(answer.device).float().mul_(2).sub_(1)
    if not kl:
        return noise
    probabilities = answer.detach().softmax(-1)
    noise *= probabilities.sqrt()
    return noise.sub_(probabilities * noise.sum(-1, keepdim=True))
