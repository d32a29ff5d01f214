"""Running a model on sample inputs to learn how each weight is best rounded, without changing it.

A first pass goes forward and then back, from a random change in the model's outputs. Its gradients tell how
much each row of a layer's inputs matters, and which errors in the layer's outputs do. Then the weights are
taken as they run, a stage of a few at a time: their inputs are summed, and they are rounded.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchstow.errors import PrecisionError, warn
from torchstow.progress import counting, track
from torchstow.quant.tensor import IntxTensor, matrix_shape
from torchstow.quantize import gptq, pieces
from torchstow.quantize.examples import Batch, batches_of
from torchstow.quantize.lookups import Lookups
from torchstow.quantize.observer import (
    Observer,
    Product,
    Site,
    evaluating,
    exact_parameters,
    keeping_weights_narrow,
    uncompiled,
    widened,
)
from torchstow.quantize.outputs import answers, probe
from torchstow.quantize.replay import Keep, Recording, Replayer
from torchstow.quantize.selection import Choice
from torchstow.quantize.statistics import InputStatistics, OutputStatistics, Statistics, typical
from torchstow.tensors import slots
from torchstow.text import listing

#: The statistics of a stage's inputs stay under this many bytes, unless a single layer needs more.
MEMORY = 256 << 20
#: Those of all layers' outputs stay under this many, unless the narrowest bands need more.
OUTPUT_MEMORY = 384 << 20
_BULKIEST = 4  # in pieces. A longer example's backward pass could take more memory than there is.
# A probe tries one random direction for each row of the answers. A classifier has only a row for each
# example, so it is probed again, until a piece has had about so many directions.
_DIRECTIONS, _MOST_PROBES = 128, 4
_BANDS = (512, 256, 128, 64)  # whole attention heads, whose outputs are the most alike
_VOCABULARY = 16  # A matrix with so many outputs for each input scores tokens, and neighbours are unrelated.
# What PyTorch says of a model that calls numpy, writes into a saved tensor, or has an op with no backward.
_AUTOGRAD_ERROR = re.compile("grad|backward|derivative|differentia")


class _Enough(BaseException):
    """Ends a forward pass early. Not an ``Exception``, which the model might catch."""


@dataclass
class _Use:
    """One product with a chosen weight."""

    site: Site
    size: float  # of its input, by which a pass that skips blocks is checked
    weights: Tensor  # how much each row matters; 0 for padding
    has_gradient: bool = False  # whether `weights` are the squared norms of gradients


@dataclass
class _Sample:
    batch: Batch
    uses: list[_Use] = field(default_factory=list)
    recording: Recording = field(default_factory=lambda: Recording(Keep.LAST))


def _size(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x.detach().to_dense().float()))


def _unpadded(product: Product, batch: Batch) -> Tensor:
    """1 for each of a product's rows, or 0 where the batch has a mask that says it is padding."""
    features = batch.args[0] if batch.args and isinstance(batch.args[0], dict) else batch.kwargs
    for name in ("decoder_attention_mask", "attention_mask"):
        if isinstance(mask := features.get(name), Tensor) and mask.shape == product.x.shape[:-1]:
            return (mask.flatten() != 0).to(product.x.device, torch.float32)
    rows = len(product.inputs(torch.empty(product.x.shape, device="meta")))
    return torch.ones(rows, dtype=torch.float32, device=product.x.device)


class _Calibrator:
    """Runs the model in float32, and sums what its chosen weights are given."""

    def __init__(self, model: nn.Module, choices: dict[str, Choice], sources: dict[str, Tensor]) -> None:
        self.model, self.replayer, self._keep = model, Replayer(), Keep.LAST
        self._shapes = {
            name: matrix_shape(tuple(sources[name].shape), *choice[1:]) for name, choice in choices.items()
        }
        self._names = {
            key: held.name for key, held in slots.registered(model).items() if held.name in choices
        }
        self._exact = exact_parameters(model, sources)
        self.outputs: dict[str, OutputStatistics] = {}
        self.lookups = Lookups(model, choices)
        heights = {
            name: shape[0]
            for name, shape in self._shapes.items()
            if len(shape) == 2 and 0 < shape[0] < _VOCABULARY * shape[1]
        }

        def fits(band: int) -> bool:
            shapes = (OutputStatistics.shape(height, band) for height in heights.values())
            return 4 * sum(map(math.prod, shapes)) <= OUTPUT_MEMORY

        band = next(filter(fits, _BANDS), _BANDS[-1])
        self._new_outputs = {name: partial(OutputStatistics, rows, band) for name, rows in heights.items()}
        self._generator = torch.Generator().manual_seed(0)

    def _values(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._exact:
            return tensor
        exact = self._exact[id(tensor)]
        return widened(exact.detach() if exact.requires_grad else exact)

    def _run(self, batch: Batch, recording: Recording, *callbacks: Callable[..., Any]) -> Any:
        self.replayer.start(recording)
        args, kwargs = batch.map(lambda tensor: widened(tensor).clone())  # the model may write into them
        with Observer(self._values, self._names, *callbacks):
            return self.model(*args, **kwargs)

    # The first pass.

    def trace(self, batch: Batch) -> _Sample:
        """Note the batch's products, with their gradients if autograd can follow the model."""
        if pieces.bulk(batch) > _BULKIEST:
            return self._trace(batch, None)
        try:
            with torch.enable_grad(), keeping_weights_narrow():
                return self._trace(batch, torch.zeros((), requires_grad=True, device="cpu"))
        except RuntimeError as error:
            if not (isinstance(error, torch.OutOfMemoryError) or _AUTOGRAD_ERROR.search(str(error))):
                raise
        return self._trace(batch, None)

    def _trace(self, batch: Batch, anchor: Tensor | None) -> _Sample:
        """``anchor`` is a zero that is added to each product, so that its gradient passes them all."""
        sample = _Sample(batch)

        def watch(product: Product) -> None:
            sample.uses.append(_Use(product.site, _size(product.x), _unpadded(product, batch)))

        def finish(products: list[Product], result: Tensor) -> Tensor:
            if anchor is not None and (result := result + anchor).requires_grad:
                for product, use in zip(products, sample.uses[-len(products) :], strict=True):
                    result.register_hook(partial(self._take_gradient, use, product.outputs))
            return result

        with self.lookups.watching(anchor):
            output = self._run(batch, Recording(Keep.NOTHING), watch, finish)
        if anchor is not None:
            self._probe(output, batch, anchor)
        del output
        if sample.uses:  # Small tensors that stay between the pass's large ones would fragment the heap.
            weights = [use.weights.cpu() for use in sample.uses]
            for use, own in zip(sample.uses, torch.cat(weights).split(list(map(len, weights))), strict=True):
                use.weights = own
        return sample

    def _probe(self, output: Any, batch: Batch, anchor: Tensor) -> None:
        try:
            found = {name: each for name, each in answers(output, batch).items() if each.requires_grad}
        except TypeError:  # the model returns no floats
            return
        logits = [each for name, each in found.items() if name.endswith("logits") and each.shape[-1] > 1]
        if probed := logits or list(found.values()):
            rows = sum(torch.atleast_1d(each)[..., 0].numel() for each in probed)
            for left in reversed(range(min(_MOST_PROBES, math.ceil(_DIRECTIONS / rows)))):
                directions = [probe(each, bool(logits), self._generator) for each in probed]
                torch.autograd.grad(probed, anchor, directions, retain_graph=left > 0, allow_unused=True)

    def _take_gradient(self, use: _Use, as_rows: Any, gradient: Tensor) -> None:
        g, name = as_rows(gradient).float(), use.site.name
        loudness = g.square().sum(1)
        if not (loudness.any() and loudness.isfinite().all()):
            return
        use.weights = use.weights + loudness if use.has_gradient else loudness
        use.has_gradient = True
        if name in self._new_outputs:
            if name not in self.outputs:
                self.outputs[name] = self._new_outputs[name](g.device)
            self.outputs[name].add(g, loudness)

    # The stages.

    def stages(self, samples: list[_Sample]) -> list[list[str]]:
        stages: list[list[str]] = []
        used = MEMORY
        for name in dict.fromkeys(use.site.name for sample in samples for use in sample.uses):
            *stack, _, columns = self._shapes[name]
            cost = math.prod(stack) * InputStatistics.nbytes(columns)
            if not stages or used + cost > MEMORY:
                stages.append([])
                used = 0
            stages[-1].append(name)
            used += cost
        return stages

    def gather(self, stage: list[str], samples: list[_Sample]) -> dict[Site, InputStatistics]:
        """The statistics of each of the stage's matrices that the samples reach."""
        totals: Counter[Site] = Counter()
        for use in (use for sample in samples for use in sample.uses if use.site.name in stage):
            totals[use.site] += int(use.weights.count_nonzero())
        gathered: dict[Site, InputStatistics] = {}
        for sample in samples:
            for use, x in self._checked_inputs(sample, stage):
                weights = use.weights.to(x.device)
                if not weights.all():
                    x, weights = x[weights != 0], weights[weights != 0]
                if not x.isfinite().all():
                    raise PrecisionError(
                        f"Calibration gives {use.site.name!r} NaN or infinite inputs. Check the batches."
                    )
                if len(x):
                    if use.site not in gathered:
                        gathered[use.site] = InputStatistics(x.shape[1], totals[use.site], x.device)
                    gathered[use.site].add(x, weights)
        return gathered

    def _checked_inputs(self, sample: _Sample, stage: list[str]) -> Iterator[tuple[_Use, Tensor]]:
        """The stage's products and inputs. Fewer blocks are skipped until those are the first pass's."""
        uses = [use for use in sample.uses if use.site.name in stage]
        while uses:
            try:
                seen = self._inputs(sample, stage, len(uses))
            except Exception as error:
                # A block may miss what a skipped one would have left for it. Any other error is the batch's.
                if not self.replayer.skipped or isinstance(error, MemoryError | torch.OutOfMemoryError):
                    raise
            else:
                if len(seen) == len(uses) and all(map(_is_same, seen, uses)):
                    yield from ((use, rows) for use, (*_, rows) in zip(uses, seen, strict=True))
                    return
                if self._keep is Keep.NOTHING:  # the model draws random numbers, or keeps a state
                    yield from _paired(uses, seen)
                    return
            self._keep = Keep(self._keep + 1)

    def _inputs(self, sample: _Sample, stage: list[str], count: int) -> list[tuple[Site, float, Tensor]]:
        """The site, the size and the rows of each input of the stage. The pass ends with the last of them."""
        seen: list[tuple[Site, float, Tensor]] = []

        def watch(product: Product) -> None:
            if product.site.name in stage:
                rows = product.inputs(product.x).to(torch.float32, copy=True)
                seen.append((product.site, _size(product.x), rows))
                if len(seen) == count:
                    raise _Enough

        if sample.recording.keep != self._keep:
            sample.recording = Recording(self._keep)
        with suppress(_Enough):
            self._run(sample.batch, sample.recording, watch)
        return seen


def _is_same(seen: tuple[Site, float, Tensor], use: _Use) -> bool:
    site, size, rows = seen
    same_size = math.isclose(size, use.size, rel_tol=1e-4) or (math.isnan(size) and math.isnan(use.size))
    return site == use.site and len(rows) == len(use.weights) and same_size


def _paired(uses: list[_Use], seen: list[tuple[Site, float, Tensor]]) -> Iterator[tuple[_Use, Tensor]]:
    """Those inputs that still fit what the first pass noted."""
    for use, (site, _, rows) in zip(uses, seen, strict=False):
        if site == use.site and len(rows) == len(use.weights):
            yield use, rows


def _weigh_rows(samples: list[_Sample]) -> None:
    """Turn the norms of gradients into weights. One probe is noisy, so half is the same for all rows."""
    by_site: dict[Site, list[_Use]] = {}
    for use in (use for sample in samples for use in sample.uses if use.has_gradient):
        by_site.setdefault(use.site, []).append(use)
    for uses in by_site.values():
        usual = typical(torch.cat([use.weights for use in uses]))
        for use in uses:
            use.weights = ((use.weights / usual).clamp(max=1e6) + (use.weights > 0)) / 2


def calibrate(
    model: nn.Module, choices: dict[str, Choice], sources: dict[str, Tensor], calibration: Any
) -> dict[str, IntxTensor]:
    """Quantize, in float32, those of the chosen weights that the batches reach."""
    made: dict[str, IntxTensor] = {}
    tables = _weights_of(model, nn.Embedding)
    with torch.inference_mode(False), evaluating(model), uncompiled():
        batches = pieces.cut(model, list(batches_of(model, calibration)))
        calibrator = _Calibrator(model, choices, sources)
        with calibrator.replayer.installed(model):
            samples = [calibrator.trace(batch) for batch in track(batches, "Following the examples")]
            _weigh_rows(samples)
            stages = calibrator.stages(samples)
            with counting("Rounding weights", sum(map(len, stages))) as advance:
                for stage in stages:
                    gathered = calibrator.gather(stage, samples)
                    for name in stage:
                        if statistics := _statistics_of(name, gathered, calibrator.outputs):
                            weight = sources[name].float()
                            made[name] = gptq.quantize(
                                weight, *choices[name], statistics, looked_up=name in tables
                            )
                        advance(1)
    with torch.inference_mode(False), torch.no_grad():
        for name, seen in calibrator.lookups.statistics():
            if name not in made and seen.inputs.is_known:  # one that is also a head was rounded as that
                made[name] = gptq.quantize(sources[name].float(), *choices[name], {0: seen})
    recurrent = _weights_of(model, nn.RNNBase)
    plain_products = [name for name, choice in choices.items() if not (choice.flattened or name in recurrent)]
    if plain_products and not made:
        warn(f"The calibration batches reach none of {listing(plain_products, 2)}, so no data was used.")
    return made


def _weights_of(model: nn.Module, kind: type[nn.Module]) -> set[str]:
    everything = slots.registered(model).values()
    return {held.name for held in everything if any(isinstance(slot.module, kind) for slot in held.slots)}


def _statistics_of(
    name: str, inputs: dict[Site, InputStatistics], outputs: dict[str, OutputStatistics]
) -> dict[int, Statistics]:
    """Take out a weight's statistics, by the index of each of its matrices."""
    known = outputs.pop(name, None)
    known = known if known and known.is_known else None
    sites = [site for site in inputs if site.name == name]
    return {site.expert or 0: Statistics(inputs.pop(site), known) for site in sites}
