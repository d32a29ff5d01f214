"""Dividing the examples into those that the search fits to, and those on which its result is measured."""

import random
from collections.abc import Sized
from typing import Any

from torch import nn
from torch.utils.data import Dataset, IterableDataset, Subset

from torchstow.quantize.examples import Batch, batches_of
from torchstow.quantize.pieces import cut, examples_in, pieces_in

# More examples than this take longer, and gain nothing.
_MOST_PIECES, _MOST_EXAMPLES = 64, 4096
_LEAST_PIECES = 16
_HELD_OUT = 4  # one piece in so many


def divide(model: nn.Module, examples: Any) -> tuple[list[Batch], list[Batch]]:
    """Pieces to fit to, and pieces to measure on. The model must be in eval mode."""
    batches, load, count = [], 0.0, 0
    for batch in batches_of(model, _shuffled(examples)):
        batches.append(batch)
        load, count = load + pieces_in(batch), count + examples_in(batch)
        if load >= _MOST_PIECES or count >= _MOST_EXAMPLES:
            break
    stride = max(1, int(max(load / _MOST_PIECES, count / _MOST_EXAMPLES)))
    pieces = cut(model, batches, stride, most=max(1, count // stride // _LEAST_PIECES))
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
