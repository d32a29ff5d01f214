"""Cutting batches into pieces small enough for a backward pass: about three photos, or 256 tokens."""

import math

import torch
from torch import nn

from torchstow.quantize.examples import Batch

_FLOATS, _TOKENS = 1 << 19, 256


def examples_in(batch: Batch) -> int:
    """How many examples it holds; 1 if its tensors don't agree on that, or can't be cut."""
    tensors = batch.tensors()
    lengths = {len(tensor) for tensor in tensors if tensor.ndim}
    has_rows = any(tensor.ndim > 1 or not tensor.is_floating_point() for tensor in tensors)
    dense = all(tensor.layout == torch.strided for tensor in tensors)
    return max(1, lengths.pop()) if len(lengths) == 1 and has_rows and dense else 1


def bulk(batch: Batch) -> float:
    """Its size, beside that of a piece."""
    sizes = (each.numel() / (_FLOATS if each.is_floating_point() else _TOKENS) for each in batch.tensors())
    return max(sizes, default=0.0)


def pieces_in(batch: Batch) -> float:
    """How many pieces it would fill. An example is never cut."""
    return min(bulk(batch), examples_in(batch))


def cut(model: nn.Module, batches: list[Batch], stride: int = 1, most: int | None = None) -> list[Batch]:
    """Every ``stride``-th example, in pieces of at most ``most``. The model must be in eval mode."""
    each = [_cut(batch, stride, most) for batch in batches]
    for batch, pieces in zip(batches, each, strict=True):
        if examples_in(pieces[0]) < examples_in(batch):
            if _runs(model, pieces[0]):
                break
            _ = batch.run(model)  # if the batch itself is at fault, this says so
            return batches  # their first dimension counts something else, such as a graph's nodes
    return [piece for pieces in each for piece in pieces]


def _cut(batch: Batch, stride: int, most: int | None) -> list[Batch]:
    if (count := examples_in(batch)) == 1:
        return [batch]
    span = stride * min(most or count, math.floor(count / max(pieces_in(batch), 1.0)))

    def piece(start: int) -> Batch:
        return batch.map(
            lambda tensor: tensor[start : start + span : stride].clone() if tensor.ndim else tensor
        )

    return [piece(start) for start in range(0, count, span)]


def _runs(model: nn.Module, piece: Batch) -> bool:
    try:
        piece.run(model)
    except (RuntimeError, ValueError, IndexError, AssertionError):
        return False
    return True
