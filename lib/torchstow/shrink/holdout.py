"""Dividing the examples into those that the search fits to, and those on which its result is measured."""

import math
import random
from collections.abc import Sized
from typing import Any

from torch import nn
from torch.utils.data import Dataset, IterableDataset, Subset

from torchstow.quantize.examples import Batch, batches_of

# A piece of the examples is small enough for a backward pass: about three photos, or 256 tokens.
_FLOATS, _TOKENS = 1 << 19, 256
# More examples than this take longer, and gain nothing.
_MOST_PIECES, _MOST_EXAMPLES = 64, 4096
_LEAST_PIECES = 16
_HELD_OUT = 4  # one piece in so many


def divide(model: nn.Module, examples: Any) -> tuple[list[Batch], list[Batch]]:
    """Pieces to fit to, and pieces to measure on. The model must be in eval mode."""
    batches, load, count = [], 0.0, 0
    for batch in batches_of(model, _shuffled(examples)):
        batches.append(batch)
        load, count = load + _load(batch), count + _count(batch)
        if load >= _MOST_PIECES or count >= _MOST_EXAMPLES:
            break
    stride = max(1, int(max(load / _MOST_PIECES, count / _MOST_EXAMPLES)))
    most = max(1, count // stride // _LEAST_PIECES)
    pieces = [piece for batch in batches for piece in _cut(batch, stride, most)]
    if _count(pieces[0]) < _count(batches[0]) and not _runs(model, pieces[0]):
        _ = batches[0].run(model)  # if the batch itself is at fault, this says so
        pieces = batches  # their first dimension counts something else, such as a graph's nodes
    if len(pieces) < 2:
        raise ValueError(
            "One example is not enough, as the error is measured on others than the search has seen. Pass "
            "a few dozen: a tensor whose first dimension counts them, a list of batches or a DataLoader."
        )
    held_out = set(range(len(pieces) - 1, -1, -_HELD_OUT))
    return [each for i, each in enumerate(pieces) if i not in held_out], [pieces[i] for i in sorted(held_out)]


def _shuffled(examples: Any) -> Any:
    """Only the first examples may be used, and those of a sorted collection are all alike."""
    is_indexed = isinstance(examples, list | Dataset) and not isinstance(examples, IterableDataset)
    if not (is_indexed and isinstance(examples, Sized) and len(examples) > _LEAST_PIECES):
        return examples
    order = random.Random(0).sample(range(len(examples)), min(len(examples), _MOST_EXAMPLES))
    return Subset(examples, order) if isinstance(examples, Dataset) else [examples[i] for i in order]


def _count(batch: Batch) -> int:
    """How many examples it holds; 1 if its tensors don't agree on that."""
    lengths = {len(tensor) for tensor in batch.tensors() if tensor.ndim}
    has_rows = any(tensor.ndim > 1 or not tensor.is_floating_point() for tensor in batch.tensors())
    return max(1, lengths.pop()) if len(lengths) == 1 and has_rows else 1


def _load(batch: Batch) -> float:
    """How many pieces it would fill."""
    loads = (each.numel() / (_FLOATS if each.is_floating_point() else _TOKENS) for each in batch.tensors())
    return min(max(loads, default=0.0), _count(batch))


def _cut(batch: Batch, stride: int, most: int) -> list[Batch]:
    """Every ``stride``-th example, in pieces of at most ``most``."""
    if (count := _count(batch)) == 1:
        return [batch]
    span = stride * min(most, math.floor(count / max(_load(batch), 1.0)))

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
