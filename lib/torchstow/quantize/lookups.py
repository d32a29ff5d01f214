"""Calibrating an embedding, which is looked up and has no inputs to learn from.

An error ``e`` in a row moves the model's outputs by ``e @ g``, where ``g`` is the gradient at the row that
was looked up. So those gradients stand where a product's inputs do, and the same rounding serves.
"""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchstow.quantize.statistics import InputStatistics, Statistics
from torchstow.tensors import slots

_MOST_VALUES = 8 << 20  # of the gradients that are kept for one table


class Lookups:
    """Collects the gradients at the outputs of the embeddings whose weights are named."""

    def __init__(self, model: nn.Module, names: Collection[str]) -> None:
        self._tables = [
            (held.name, slot.module)
            for held in slots.registered(model).values()
            for slot in held.slots
            if held.name in names and isinstance(slot.module, nn.Embedding)
        ]
        self._gradients: dict[str, list[Tensor]] = {}

    @contextmanager
    def watching(self, anchor: Tensor | None) -> Iterator[None]:
        """``anchor`` is a zero that is added to each lookup, so that its gradient passes them all."""

        def watch(name: str, table: nn.Embedding, _: Any, found: Any) -> Any:
            if anchor is None or not isinstance(found, Tensor) or found.shape[-1:] != table.weight.shape[1:]:
                return found
            if (found := found + anchor).requires_grad:
                found.register_hook(partial(self._take, name))
            return found

        with ExitStack() as hooks:
            for name, table in self._tables:
                hooks.enter_context(table.register_forward_hook(partial(watch, name)))
            yield

    def _take(self, name: str, gradient: Tensor) -> None:
        kept, g = self._gradients.setdefault(name, []), gradient.reshape(-1, gradient.shape[-1]).float()
        if sum(map(torch.numel, kept)) < _MOST_VALUES and g.isfinite().all():
            kept.append(g[g.any(1)])  # padding has none

    def statistics(self) -> Iterator[tuple[str, Statistics]]:
        for name, kept in self._gradients.items():
            if kept and len(g := torch.cat(kept)):
                inputs = InputStatistics(g.shape[1], len(g), g.device)
                inputs.add(g, g.new_ones(len(g)))
                yield name, Statistics(inputs, None)
