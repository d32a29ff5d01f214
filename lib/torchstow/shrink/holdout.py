"""Dividing the examples into those that the search fits to, and those on which its result is measured."""

import math
import random
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset, IterableDataset, Subset

from torchstow.progress import track
from torchstow.quantize.compare import answers_of
from torchstow.quantize.examples import Batch, batches_of
from torchstow.quantize.pieces import cut, examples_in, pieces_in

# More examples than this take longer, and gain nothing.
_MOST_PIECES, _MOST_EXAMPLES = 64, 4096
_LEAST_PIECES = 16
_LARGE = 1 / 64  # the share of a piece that a small photo fills
_HELD_OUT = 4  # one piece in so many
_ALIKE = 0.5  # a correlation between two pieces' outputs


def divide(model: nn.Module, examples: Any) -> tuple[list[Batch], list[Batch]]:
    """Pieces to fit to, and pieces to measure on. The model must be in eval mode."""
    batches, load, count = [], 0.0, 0
    for batch in batches_of(model, _shuffled(examples)):
        batches.append(batch)
        load, count = load + pieces_in(batch), count + examples_in(batch)
        if load >= _MOST_PIECES or count >= _MOST_EXAMPLES:
            break
    stride = max(1, int(max(load / _MOST_PIECES, count / _MOST_EXAMPLES)))
    are_few_and_large = count <= _MOST_PIECES and load / count >= _LARGE  # then each is a piece of its own
    pieces = cut(model, batches, stride, 1 if are_few_and_large else max(1, count // stride // _LEAST_PIECES))
    if len(pieces) < 2:
        raise ValueError(
            "One example is not enough, as the error is measured on others than the search has seen. Pass "
            "a few dozen: a tensor whose first dimension counts them, a list of batches or a DataLoader."
        )
    held_out = _held_out(_look_alikes(model, pieces))
    return [each for i, each in enumerate(pieces) if i not in held_out], [pieces[i] for i in sorted(held_out)]


def _look_alikes(model: nn.Module, pieces: list[Batch]) -> list[set[int]]:
    """For each piece, itself and those that the model answers much alike, such as crops of one photo."""
    outputs = (next(iter(answers_of(model, each).values())) for each in track(pieces, "Reading the examples"))
    means = [torch.atleast_2d(each).flatten(0, -2).mean(0).cpu() for each in outputs]
    if len({len(each) for each in means}) > 1:
        return [{i} for i in range(len(pieces))]
    centred = F.normalize((stacked := torch.stack(means)) - stacked.mean(0))
    return [{i, *row.nonzero()[:, 0].tolist()} for i, row in enumerate(centred @ centred.T > _ALIKE)]


def _held_out(look_alikes: list[set[int]]) -> set[int]:
    """A piece takes its look-alikes along. What was fitted to those would flatter the result on it."""
    wanted, chosen = math.ceil(len(look_alikes) / _HELD_OUT), set[int]()
    for index in sorted(range(len(look_alikes)), key=lambda i: -(i % _HELD_OUT)):
        if len(chosen) < wanted:
            chosen |= look_alikes[index] if len(look_alikes[index]) <= wanted else {index}
    return chosen


def _shuffled(examples: Any) -> Any:
    """Only the first examples may be used, and those of a sorted collection are all alike."""
    is_indexed = isinstance(examples, list | Dataset) and not isinstance(examples, IterableDataset)
    count = len(examples) if is_indexed and hasattr(examples, "__len__") else 0
    if count <= _LEAST_PIECES:
        return examples
    order = random.Random(0).sample(range(count), min(count, _MOST_EXAMPLES))
    return Subset(examples, order) if isinstance(examples, Dataset) else [examples[i] for i in order]
