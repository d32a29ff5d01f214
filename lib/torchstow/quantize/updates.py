"""Refusing to round away what a dequantized weight has learnt.

Such a weight begins exactly on its codes. Training it, or merging an adapter into it, moves it by much less
than the step between two codes, so rounding it again gives the old codes back. Each layer therefore keeps a
few of the values that it began with, which show the widths that would undo its update.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from torchstow.errors import PrecisionError
from torchstow.quant.config import COMPUTE_DTYPES
from torchstow.quant.tensor import IntxTensor
from torchstow.tensors.slots import Held
from torchstow.text import listing

# Attributes of a layer, by the name of its weight.
_START = "_torchstow_start"  # the bits that it had, and a sample of its values then
_LOSSY = "_torchstow_lossy_bits"  # what that showed when it was quantized again

_SAMPLE = 512
_ENOUGH = 0.8  # the share of an update that must survive, and of the updated weights in which it must
_SPAN = 2 * math.sqrt(2 * math.log(32))  # of a group of 32 bell-shaped values, in units of a typical one


def _sample(weight: Tensor) -> Tensor:
    return weight.detach().flatten()[:: weight.numel() // _SAMPLE | 1][:_SAMPLE].cpu().float()


def note_dequantized(held: Held, bits: int, values: Tensor) -> None:
    for slot in held.slots if not values.is_meta else ():
        vars(slot.module).setdefault(_START, {})[slot.leaf] = bits, _sample(values).tolist()


def note_quantized(held: Held) -> None:
    """Before a float weight is replaced. A later step from 8 bits to 4 would lose its update too."""
    for slot in held.slots:
        start = vars(slot.module).get(_START, {}).pop(slot.leaf, None)
        if start and (lossy := _lossy(held.tensor, *start)) is not None:
            vars(slot.module).setdefault(_LOSSY, {})[slot.leaf] = lossy


def lossy_bits(model: nn.Module) -> dict[str, list[int]]:
    """For each weight that has changed since it was dequantized, the widths that would undo the change."""
    found = {}
    for path, layer in model.named_modules():
        for leaf, weight in layer.named_parameters(recurse=False):
            start = vars(layer).get(_START, {}).get(leaf)
            lossy = _lossy(weight, *start) if start else None
            if lossy is None:
                lossy = vars(layer).get(_LOSSY, {}).get(leaf)
            if lossy is not None:
                found[f"{path}.{leaf}".lstrip(".")] = lossy
    return found


def _lossy(weight: Tensor, old_bits: int, old_sample: list[float]) -> list[int] | None:
    """None if the weight is unchanged. Fewer bits than it had round it as they would round any weight."""
    if weight.is_meta or isinstance(weight, IntxTensor):
        return None
    old, new = torch.tensor(old_sample, device="cpu"), _sample(weight)
    if old.shape != new.shape or any(torch.equal(old.to(dtype).float(), new) for dtype in COMPUTE_DTYPES):
        return None
    update, lossy = new - old, []
    for bits in range(old_bits, 9):
        step = _SPAN * old.square().mean().sqrt() / 2**bits
        if (update / step).round().mul(step).dot(update) < _ENOUGH * update.dot(update):
            lossy.append(bits)
    return lossy


def check_updates_survive(lossy: Mapping[str, list[int]], planned_bits: Mapping[str, int]) -> None:
    updated = [key for key in lossy if key in planned_bits]
    undone = [key for key in updated if planned_bits[key] in lossy[key]]
    if len(undone) <= (1 - _ENOUGH) * len(updated):
        return
    eight_will_do = sum(8 in lossy[key] for key in updated) <= (1 - _ENOUGH) * len(updated)
    raise PrecisionError(
        f"Training or a merged adapter has moved weights that were quantized before ({listing(undone, 2)}) "
        "by less than a step between codes. Rounding them again would undo much of that. "
        + ("Quantize them with IntxConfig(bits=8)." if eight_will_do else "Leave them in float.")
        + " Or leave the adapter unmerged, which is small and exact, or start from the original float model."
    )
