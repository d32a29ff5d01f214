"""Running a model on sample inputs to quantize it layer after layer, without changing it.

Layers are taken in the order in which they run, a stage of a few at a time. Each sees the inputs that the
layers quantized before it really produce, and those that the float model gives it.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor, nn

from torchstow.errors import PrecisionError, warn
from torchstow.quant.tensor import IntxTensor
from torchstow.quantize import gptq
from torchstow.quantize.gptq import Statistics
from torchstow.quantize.observer import (
    Observer,
    Site,
    evaluating,
    exact_parameters,
    map_tensors,
    uncompiled,
    widened,
)
from torchstow.quantize.replay import Keep, Recording, Replayer
from torchstow.quantize.selection import Choice
from torchstow.tensors import slots
from torchstow.text import listing

#: The statistics held at once stay under this many bytes, unless a single layer needs more.
MEMORY = 512 << 20
#: The layers are split into at least this many stages. More are a little more accurate.
STAGES = 6

Inputs = list[tuple[Site, Tensor]]


class _Enough(BaseException):
    """Ends a forward pass early. Not an ``Exception``, which the model might catch."""


class _Use(NamedTuple):
    """One product with a chosen weight, in the float model."""

    site: Site
    size: float  # of its input, by which a pass that skips blocks is checked


@dataclass
class _Batch:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    uses: list[_Use] = field(default_factory=list)
    recordings: dict[bool, Recording] = field(default_factory=dict)  # by whether the pass is quantized


def _as_batch(batch: Any) -> _Batch:
    if isinstance(batch, Mapping):
        return _Batch((), map_tensors(dict(batch), widened))
    if isinstance(batch, Tensor | tuple | list):
        return _Batch(map_tensors((batch,) if isinstance(batch, Tensor) else tuple(batch), widened), {})
    raise TypeError(
        f"Each calibration batch must be a tuple of the model's arguments, a dict of keyword arguments "
        f"or one tensor, not {type(batch).__name__}."
    )


def _size(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x, dtype=torch.promote_types(x.dtype, torch.float32)))


class _Calibrator:
    """Runs the model with other weights than its own, and collects what a stage's layers are given."""

    def __init__(self, model: nn.Module, choices: dict[str, Choice], sources: dict[str, Tensor]) -> None:
        self.model, self.choices, self.sources = model, choices, sources
        self.made: dict[str, IntxTensor] = {}
        self.replayer, self._keep = Replayer(), Keep.LAST
        self._names = {
            key: held.name for key, held in slots.registered(model).items() if held.name in choices
        }
        self.embeddings = {
            held.name
            for held in slots.registered(model).values()
            if any(isinstance(slot.module, nn.Embedding) for slot in held.slots)
        }
        self._exact = exact_parameters(model, sources)

    def _run(
        self, batch: _Batch, watch: Callable[[Site, Tensor], None], quantized: bool, recording: Recording
    ) -> None:
        read: set[str] = set()
        settled = True  # until a product with a weight that is still to be quantized

        def values(tensor: Tensor) -> Tensor:
            if quantized and (name := self._names.get(id(tensor))):
                read.add(name)
                if name in self.made:
                    return self.made[name]
            return widened(self._exact[id(tensor)]) if id(tensor) in self._exact else tensor

        def seen(site: Site, x: Tensor) -> None:
            nonlocal settled
            settled = settled and (not quantized or site.name in self.made)
            watch(site, x)

        self.replayer.start(recording, lambda: read - self.made.keys() if settled else None)
        with suppress(_Enough), Observer(values, self._names, seen):
            self.model(*batch.args, **batch.kwargs)

    def trace(self, batch: _Batch) -> None:
        def watch(site: Site, x: Tensor) -> None:
            batch.uses.append(_Use(site, _size(x)))

        self._run(batch, watch, False, Recording(Keep.NOTHING))

    def stages(self, batches: list[_Batch]) -> list[list[str]]:
        names = dict.fromkeys(use.site.name for batch in batches for use in batch.uses)
        costs = {}
        for name in names:
            *stack, height, width = self.sources[name].shape
            costs[name] = math.prod(stack) * Statistics.nbytes(
                height if self.choices[name].transposed else width
            )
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

    def _inputs(self, batch: _Batch, stage: list[str], quantized: bool) -> Inputs:
        """What the stage's layers are given in one pass. It ends at a layer that follows them all."""
        order = [use.site.name for use in batch.uses]
        end = max(i for i, name in enumerate(order) if name in stage) + 1
        later, total = set(order[end:]) - set(order[:end]), sum(name in stage for name in order)
        seen: Inputs = []
        last: list[Any] = [None, None]

        def watch(site: Site, x: Tensor) -> None:
            if site.name in stage:
                # Layers that share an input, as attention's three do, share its copy and its statistics.
                rows = x.reshape(-1, x.shape[-1])
                if x is not last[0] or not torch.equal(rows, last[1]):
                    last[:] = x, rows.to(torch.float32, copy=True)
                seen.append((site, last[1]))
            if site.name in later or (end == len(order) and len(seen) == total and site.expert is None):
                raise _Enough

        recording = batch.recordings.get(quantized)
        if (
            recording is None
            or recording.keep != self._keep
            or not recording.depends_on.isdisjoint(self.made)
        ):
            recording = batch.recordings[quantized] = Recording(self._keep)
        self._run(batch, watch, quantized, recording)
        return seen

    def both_inputs(self, batch: _Batch, stage: list[str]) -> tuple[Inputs, Inputs]:
        """The stage's inputs after the quantized layers, and in the float model."""
        traced = [use.size for use in batch.uses if use.site.name in stage]
        if not traced:
            return [], []
        drifts = self.made and not all(self.choices[name].config.rotate for name in stage)
        while True:
            try:
                ideal = self._inputs(batch, stage, quantized=False)
                actual = self._inputs(batch, stage, quantized=True) if drifts else ideal
            except Exception as error:
                # A block may miss what a skipped one would have left for it. Any other error is the batch's.
                if not self.replayer.skipped or isinstance(error, MemoryError | torch.OutOfMemoryError):
                    raise
            else:
                if self._keep is Keep.NOTHING or _are_sound(actual, ideal, traced):
                    return actual, ideal
            self._keep = Keep(self._keep + 1)


def _are_sound(actual: Inputs, ideal: Inputs, traced: list[float]) -> bool:
    """Whether passes that skipped blocks gave the inputs that the whole model gives."""
    return (
        len(ideal) == len(traced)
        and all(
            math.isclose(_size(x), size, rel_tol=1e-4) for (_, x), size in zip(ideal, traced, strict=True)
        )
        and all(math.isfinite(_size(x)) for _, x in actual)
    )


def calibrate(
    model: nn.Module, choices: dict[str, Choice], sources: dict[str, Tensor], calibration: Iterable[Any]
) -> dict[str, IntxTensor]:
    """Quantize, in float32, those of the chosen weights that the batches reach."""
    if isinstance(calibration, Tensor | Mapping | str):
        raise TypeError(
            f"calibration must be a list of batches, not one {type(calibration).__name__}: wrap it in []."
        )
    batches = [_as_batch(batch) for batch in calibration]
    if not batches:
        raise ValueError("calibration is empty. Pass at least one batch, or None to quantize without data.")
    calibrator, console = _Calibrator(model, choices, sources), Console(stderr=True)
    bar = Progress(console=console, transient=True, disable=not (console.is_terminal or console.is_jupyter))
    with evaluating(model), uncompiled(), calibrator.replayer.installed(model), bar:
        for batch in bar.track(batches, description="Tracing"):
            calibrator.trace(batch)
        for stage in bar.track(calibrator.stages(batches), description="Calibrating"):
            for name, statistics in _gather(calibrator, stage, batches).items():
                calibrator.made[name] = gptq.quantize(
                    sources[name].float(), *choices[name], statistics, looked_up=name in calibrator.embeddings
                )
    if choices and not calibrator.made:
        warn(f"The calibration batches reach none of {listing(choices, 2)}, so no data was used.")
    return calibrator.made


def _gather(
    calibrator: _Calibrator, stage: list[str], batches: list[_Batch]
) -> dict[str, dict[int, Statistics]]:
    """For each weight, the statistics of each of its matrices that the batches reach."""
    gathered: dict[str, dict[int, Statistics]] = {}
    for batch in batches:
        actual, ideal = calibrator.both_inputs(batch, stage)
        previous, statistics = None, None
        for (site, x), wanted in zip(actual, _partners(actual, ideal), strict=True):
            if not len(x):
                continue
            rotate = calibrator.choices[site.name].config.rotate
            if (id(x), rotate) != previous or statistics is None:
                if not (x.isfinite().all() and wanted.isfinite().all()):
                    raise PrecisionError(
                        f"Calibration gives {site.name!r} NaN or infinite inputs. Check the batches."
                    )
                previous = id(x), rotate
                statistics = Statistics.for_rotation(wanted) if rotate else Statistics.of(x, wanted)
            known, index = gathered.setdefault(site.name, {}), site.expert or 0
            known[index] = known[index] + statistics if index in known else statistics
    return gathered


def _partners(actual: Inputs, ideal: Inputs) -> list[Tensor]:
    """For each input, the float model's. Where the data decides the route, as to experts, there is none."""
    ours, theirs = ([(site, x) for site, x in each if site.expert is None] for each in (actual, ideal))
    if [(site, x.shape) for site, x in ours] != [(site, x.shape) for site, x in theirs]:
        theirs = ours
    partners = iter(theirs)
    return [x if site.expert is not None else next(partners)[1] for site, x in actual]
