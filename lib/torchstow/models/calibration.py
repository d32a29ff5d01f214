"""Running a model on sample inputs to quantize it layer after layer, without changing it.

A torch function mode does the work, so any module will do. It sees each product with a chosen weight,
and hands every operation float32 values in place of the model's own, so that the result does not depend
on the dtype that the model runs in. Layers are taken in the order in which they run, a few at a time,
and each sees the inputs that the layers quantized before it really produce.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.progress import Progress
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchstow.errors import PrecisionError, TorchstowWarning
from torchstow.models import precision
from torchstow.quant import gptq
from torchstow.quant.selection import Choice
from torchstow.quant.tensor import IntxTensor
from torchstow.text import listing
from torchstow.views import slots

#: The statistics held at once stay under this many bytes, unless a single layer needs more.
MEMORY = 512 << 20
#: The layers are split into at least this many stages. More are slower, and a little more accurate.
STAGES = 6


class _Enough(BaseException):
    """Ends a forward pass early. Not an ``Exception``, which the model might catch."""


class _Run(TorchFunctionMode):
    """One forward pass, in which ``watch`` sees the name and the input of each chosen weight's product."""

    def __init__(
        self, values: Callable[[Tensor], Tensor], names: dict[int, str], watch: Callable[[str, Tensor], None]
    ) -> None:
        super().__init__()
        self._values, self._names, self._watch = values, names, watch

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (F.linear, torch.addmm) and len(args) > (func is torch.addmm) + 1:
            x, weight = args[:2] if func is F.linear else args[1:3]
            if id(weight) in self._names:
                self._watch(self._names[id(weight)], x)
        return func(*self._swapped(args), **self._swapped(kwargs or {}))

    def _swapped(self, node: Any) -> Any:
        return _map_tensors(node, self._values)


def _map_tensors(node: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(node, Tensor):
        return change(node)
    if type(node) in (tuple, list):
        return type(node)(_map_tensors(item, change) for item in node)
    return {key: _map_tensors(item, change) for key, item in node.items()} if type(node) is dict else node


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor


def _as_call(batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(batch, Mapping):
        return (), _map_tensors(dict(batch), _widened)
    if isinstance(batch, Tensor | tuple | list):
        return _map_tensors((batch,) if isinstance(batch, Tensor) else tuple(batch), _widened), {}
    raise TypeError(
        f"Each calibration batch must be a tuple of the model's arguments, a dict of keyword arguments "
        f"or one tensor, not {type(batch).__name__}."
    )


class _Calibrator:
    def __init__(self, model: nn.Module, choices: dict[str, Choice], sources: dict[str, Tensor]) -> None:
        self.model, self.choices, self.sources = model, choices, sources
        self.made: dict[str, IntxTensor] = {}
        self._names: dict[int, str] = {}
        self._exact: dict[int, Tensor] = {}
        for key, held in slots.registered(model).items():
            if held.name in choices:
                self._names[key] = held.name
            exact = sources[held.name] if held.name in choices else precision.exact_values(held)
            self._exact[key] = held.tensor if exact is None else exact

    def run(self, call: Any, watch: Callable[[str, Tensor], None], quantized: bool) -> None:
        def values(tensor: Tensor) -> Tensor:
            if quantized and self._names.get(id(tensor)) in self.made:
                return self.made[self._names[id(tensor)]]
            return _widened(self._exact[id(tensor)]) if id(tensor) in self._exact else tensor

        with suppress(_Enough), _Run(values, self._names, watch):
            self.model(*call[0], **call[1])

    def trace(self, call: Any) -> list[str]:
        """The chosen weights that a call multiplies by, in order, with repeats."""
        order: list[str] = []
        self.run(call, lambda name, x: order.append(name), quantized=False)
        return order

    def stages(self, names: list[str]) -> list[list[str]]:
        costs = {}
        for name in names:
            columns = self.sources[name].shape[0 if self.choices[name].transposed else 1]
            costs[name] = gptq.Statistics.nbytes(columns)
        budget = min(MEMORY, sum(costs.values()) / STAGES)
        stages: list[list[str]] = []
        used = budget
        for name in names:
            if used >= budget or used + costs[name] > MEMORY:
                stages.append([])
                used = 0
            stages[-1].append(name)
            used += costs[name]
        return stages

    def inputs(
        self, call: Any, stage: list[str], order: list[str], quantized: bool
    ) -> list[tuple[str, Tensor]]:
        """What the stage's layers are given in one call."""
        seen: list[tuple[str, Tensor]] = []
        total = sum(name in stage for name in order)
        last: list[Any] = [None, None]

        def watch(name: str, x: Tensor) -> None:
            if name in stage:
                # Layers that share an input, as attention's three do, share its copy and its statistics.
                rows = x.reshape(-1, x.shape[-1])
                if x is not last[0] or not torch.equal(rows, last[1]):
                    last[:] = x, rows.to(torch.float32, copy=True)
                seen.append((name, last[1]))
                if len(seen) == total:
                    raise _Enough

        if total:
            self.run(call, watch, quantized)
        return seen


def calibrate(
    model: nn.Module, choices: dict[str, Choice], sources: dict[str, Tensor], batches: Iterable[Any]
) -> dict[str, IntxTensor]:
    """Quantize, in float32, those of the chosen weights that the batches reach."""
    if isinstance(batches, Tensor | Mapping | str):
        raise TypeError(
            f"calibration must be a list of batches, not one {type(batches).__name__}: wrap it in []."
        )
    calls = [_as_call(batch) for batch in batches]
    if not calls:
        raise ValueError("calibration is empty. Pass at least one batch, or None to quantize without data.")
    calibrator = _Calibrator(model, choices, sources)
    modes = {module: module.training for module in model.modules()}
    console = Console(stderr=True)
    try:
        model.eval()
        with torch.no_grad(), Progress(console=console, transient=True, disable=not _shows(console)) as bar:
            orders = [calibrator.trace(call) for call in bar.track(calls, description="Tracing")]
            reached = list(dict.fromkeys(name for order in orders for name in order))
            task = bar.add_task("Calibrating", total=len(reached))
            for stage in calibrator.stages(reached):
                for name, statistics in _gather(calibrator, stage, calls, orders).items():
                    calibrator.made[name] = gptq.quantize(sources[name].float(), *choices[name], statistics)
                    bar.advance(task)
    finally:
        for module, training in modes.items():
            module.training = training
    if choices and not calibrator.made:
        message = f"The calibration batches reach none of {listing(choices, 2)}, so no data was used."
        warnings.warn(message, TorchstowWarning, stacklevel=4)
    return calibrator.made


def _shows(console: Console) -> bool:
    return console.is_terminal or console.is_jupyter


def _gather(
    calibrator: _Calibrator, stage: list[str], calls: list[Any], orders: list[list[str]]
) -> dict[str, gptq.Statistics]:
    gathered: dict[str, gptq.Statistics] = {}
    for call, order in zip(calls, orders, strict=True):
        actual = calibrator.inputs(call, stage, order, quantized=True)
        ideal = calibrator.inputs(call, stage, order, quantized=False) if calibrator.made else actual
        if [(name, x.shape) for name, x in actual] != [(name, x.shape) for name, x in ideal]:
            ideal = actual  # control flow depends on the data, as between experts, so the rows don't pair up
        previous, statistics = None, None
        for (name, x), (_, wanted) in zip(actual, ideal, strict=True):
            if x is not previous or statistics is None:
                if not (x.isfinite().all() and wanted.isfinite().all()):
                    raise PrecisionError(
                        f"Calibration gives {name!r} NaN or infinite inputs. Check the batches."
                    )
                previous, statistics = x, gptq.Statistics.of(x, wanted)
            if len(x):
                gathered[name] = gathered[name] + statistics if name in gathered else statistics
    return gathered
