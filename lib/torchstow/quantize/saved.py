"""Quantizing saved weights as they are read: one for a model, or all the chosen ones of an index's tree."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from torchstow.cast import Cast
from torchstow.index.blocks import blaming_damage, runs
from torchstow.index.live import read_tensor
from torchstow.index.nodes import Stored
from torchstow.quant import stored
from torchstow.quant.packing import row_slices
from torchstow.quant.tensor import IntxTensor
from torchstow.quantize.selection import Choice
from torchstow.tensors.trees import map_tree


def quantize_stored(name: str, weight: Stored, choice: Choice, band: int = 1 << 18) -> IntxTensor:
    """A matrix that lies row by row in its block is read about ``band`` values at a time, and never whole."""
    view, columns = weight.view, weight.shape[1]
    row_by_row = view.contiguous and 0 < view.span == weight.block.nbytes and not weight.traits.neg
    if choice.transposed or len(weight.shape) > 2 or not row_by_row:
        return IntxTensor.from_float(read_tensor(weight), *choice, name=name)
    result = IntxTensor.blank(torch.empty((), dtype=weight.dtype, device="cpu").expand(weight.shape), *choice)
    bands = list(row_slices(weight.shape[0], columns, band))
    with blaming_damage(weight.block):
        for rows, values in zip(
            bands, runs(weight.block, weight.dtype, bands[0].stop * columns), strict=True
        ):
            result.round_rows(rows, values.view(-1, columns), name)
    return result


class _LazyWeight:
    """Quantizes one weight when its first part is asked for, and keeps each part only until it is."""

    def __init__(self, name: str, weight: Stored, choice: Choice, cast: Cast) -> None:
        self._name, self._weight, self._choice, self._cast = name, weight, choice, cast
        self._waiting: dict[str, torch.Tensor] = {}

    def _encode(self, quantized: IntxTensor) -> dict[str, Any]:
        return stored.encode(self._cast(self._name, quantized))  # type: ignore[arg-type]

    def _part(self, field: str) -> torch.Tensor:
        if field not in self._waiting:
            encoded = self._encode(quantize_stored(self._name, self._weight, self._choice))
            self._waiting = {name: part for name, part in encoded.items() if isinstance(part, torch.Tensor)}
        return self._waiting.pop(field)

    def node(self) -> dict[str, Any]:
        stand_in = torch.empty(self._weight.shape, dtype=self._weight.dtype, device="meta")
        node = self._encode(IntxTensor.blank(stand_in, *self._choice))
        for field, part in node.items():
            if isinstance(part, torch.Tensor):
                node[field] = Stored.lazy(
                    part.dtype, part.shape, partial(self._part, field), [self._weight.block]
                )
        return node


def quantize_tree(tree: Any, chosen: Mapping[str, tuple[Stored, Choice]], cast: Cast) -> Any:
    """The tree with these weights in the stored form. Nothing is read until the writer asks for it."""
    made: dict[Any, dict[str, Any]] = {}
    replaced: dict[int, dict[str, Any]] = {}
    for name, (weight, choice) in chosen.items():
        if (tie := (weight.identity, choice)) not in made:
            made[tie] = _LazyWeight(name, weight, choice, cast).node()
        replaced[id(weight)] = made[tie]
    return map_tree(tree, lambda node: replaced.get(id(node), node))
