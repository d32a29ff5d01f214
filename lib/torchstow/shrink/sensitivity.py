"""How much the model's outputs move when a weight is rounded, for all weights from a few backward passes.

The gradient of the outputs along a random direction says how far each value of each weight moves them.
Rounding errors are independent, so the damage that they do is the sum of ``(gradient * error) ** 2``. Of the
squared gradients only the sums along rows and columns are kept, which takes next to no memory.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from torchstow.errors import warn
from torchstow.progress import track
from torchstow.quant.config import IntxConfig
from torchstow.quant.packing import row_slices
from torchstow.quant.tensor import as_matrices
from torchstow.quantize.compare import answers_of, check_finite, squares
from torchstow.quantize.examples import Batch
from torchstow.quantize.outputs import probe, scores_in
from torchstow.quantize.selection import Candidate
from torchstow.quantize.statistics import typical
from torchstow.tensors import slots
from torchstow.tensors.kinds import is_plain

_PROBES = 24  # backward passes, however many examples there are
_SAMPLE = 1 << 15  # values of a weight on which each option is tried
# Calibration leaves about this share of plain rounding's damage. It gains the most in the columns that matter
# most, as others can take up their errors. So those count only by these powers, without and with rotation.
_CALIBRATED, _LOUD_POWERS = 0.55, {False: 0.75, True: 0.5}
_LEAST = 1e-12  # no rounding counts as exact

#: ``Target.rounded``.
Rounding = Callable[[Tensor, Any, Tensor | None], Tensor]


class Sensitivity:
    """One weight's squared gradients, summed along its rows and along its columns."""

    def __init__(self, candidate: Candidate) -> None:
        assert candidate.choice is not None
        self._layout = candidate.choice[1:]
        self._matrices = as_matrices(candidate.held.tensor, *self._layout)
        height, width = self._matrices[0].shape
        self.rows = self._matrices[0].new_zeros(len(self._matrices), height, dtype=torch.float32)
        self.columns = self.rows.new_zeros(width)
        layers = [slot.module for slot in candidate.held.slots]
        self._looked_up = any(isinstance(layer, nn.Embedding) for layer in layers)
        multiplied = not all(isinstance(layer, nn.Embedding) for layer in layers)
        self._calibrated = multiplied and not any(map(_is_recurrent, layers))
        self._rounds_inputs = multiplied and not unpacks(candidate)

    def take_gradient(self, weight: Tensor) -> None:
        assert weight.grad is not None
        gradient, weight.grad = weight.grad.to_dense(), None
        for index, matrix in enumerate(as_matrices(gradient, *self._layout)):
            for rows in row_slices(*matrix.shape):
                squared = matrix[rows].float().square()
                self.rows[index, rows] += squared.sum(1)
                self.columns += squared.sum(0)

    @property
    def is_known(self) -> bool:
        """False if the examples don't reach the weight, or no gradient does."""
        return 0 < float(self.rows.sum()) < math.inf

    def shares(self, configs: Iterable[Any], rounded: Rounding) -> tuple[float, dict[Any, float]]:
        """The damage of an error as large as the weight itself, and each config's share of that."""
        rows, columns = (e if self.is_known else torch.ones_like(e) for e in (self.rows, self.columns))
        columns = columns / columns.sum()
        # A row's size counts all columns alike, even if a few have most of the gradient: all set its scales.
        sizes = [
            matrix[band].float().square().mean(1)
            for matrix in self._matrices
            for band in row_slices(*matrix.shape)
        ]
        stakes = (rows.flatten() * torch.cat(sizes)).cpu().cumsum(0)
        # Rows are drawn as often as they matter, so each one that is drawn counts alike.
        count, height = max(16, _SAMPLE // len(columns)), rows.shape[1]
        marks = (torch.arange(count, dtype=torch.float32, device="cpu") + 0.5) / count * stakes[-1]
        drawn, times = torch.searchsorted(stakes, marks).unique(return_counts=True)
        sample = torch.stack([self._matrices[i // height][i % height] for i in drawn.tolist()]).float()
        counts = times.to(sample.device) / count / sample.square().mean(1).clamp(min=1e-30)
        energy = None if self._looked_up or not self.is_known else columns

        def share(config: Any, calibrated: bool) -> float:
            weights, usual = columns, typical(columns)
            if calibrated:
                turned_down = usual * (columns / usual) ** _LOUD_POWERS[config.rotate]
                weights = _CALIBRATED * columns.minimum(turned_down)
            return float((rounded(sample, config, energy) - sample).square() @ weights @ counts)

        # Rounding the inputs to int8 does about as much as rounding the weight to 8 bits.
        inputs = {
            rotate: share(IntxConfig(8, rotate=rotate), False) * self._rounds_inputs
            for rotate in (False, True)
        }
        calibrated = self._calibrated and self.is_known
        return float(stakes[-1]), {
            config: _LEAST
            + share(config, calibrated and not config.is_wide)
            + (0.0 if config.weight_only else inputs[config.rotate])
            for config in configs
        }


def _is_recurrent(layer: nn.Module) -> bool:
    return isinstance(layer, nn.RNNBase | nn.RNNCellBase)


def unpacks(candidate: Candidate) -> bool:
    """Whether the weight's layer unpacks it for each call, and so runs on float inputs."""
    assert candidate.choice is not None
    return candidate.choice.flattened or any(_is_recurrent(slot.module) for slot in candidate.held.slots)


def measure(
    model: nn.Module, candidates: Sequence[Candidate], batches: Sequence[Batch], kl: bool
) -> dict[str, Sensitivity]:
    """By name. Damage is in squared relative error, or in KL divergence. The model must be in eval mode."""
    # cuDNN's recurrent layers have no backward pass in eval mode.
    recurrent = any(map(_is_recurrent, model.modules()))
    backend = torch.backends.cudnn.flags(enabled=False) if recurrent else nullcontext()
    with torch.inference_mode(False), torch.enable_grad(), backend:
        found = {each.held.name: Sensitivity(each) for each in candidates}
        cause = "its outputs have no gradient"
        try:
            _add_gradients(model, found, batches, kl)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # as from a call of numpy
            with torch.no_grad():
                for batch in batches:  # unless a batch is at fault, which raises here
                    answers_of(model, batch)
            found = {each.held.name: Sensitivity(each) for each in candidates}
            cause = str(error).partition("\n")[0].rstrip(".")
    if not any(each.is_known for each in found.values()):
        warn(
            f"Autograd can't follow the model ({cause}), so all its layers are taken to matter alike. The "
            "result is still measured. A forward without no_grad, detach or numpy would give a better one."
        )
    return found


def damages(
    found: Mapping[str, Sensitivity], configs: Mapping[str, Iterable[Any]], rounded: Rounding
) -> dict[str, dict[Any, float]]:
    """For each weight, the damage of each of its configs. None leaves it alone."""
    tried = {n: found[n].shares(filter(None, configs[n]), rounded) for n in track(found, "Trying each width")}
    counts = {name: each.rows.numel() * len(each.columns) for name, each in found.items()}
    # A weight that the examples don't reach may serve other inputs. It is treated like a fragile one.
    known = sorted(tried[name][0] / counts[name] for name in found if found[name].is_known)
    result = {}
    for name, (stake, shares) in tried.items():
        if not found[name].is_known:
            stake = known[len(known) * 3 // 4] * counts[name] if known else 1.0
        result[name] = {None: 0.0} | {config: stake * share for config, share in shares.items()}
    return result


def _add_gradients(
    model: nn.Module, found: dict[str, Sensitivity], batches: Sequence[Batch], kl: bool
) -> None:
    generator, totals = torch.Generator().manual_seed(0), dict[str, float]()
    count = min(len(batches), _PROBES)
    batches, repeats = [batches[i * len(batches) // count] for i in range(count)], _PROBES // count
    # Stand-ins on the same memory take the gradients, so the model's own parameters keep theirs.
    stand_ins, weights = [], []
    for held in slots.registered(model).values():
        old, is_measured = held.tensor, held.name in found
        if is_measured or (is_plain(old) and old.is_inference()):  # autograd can't keep an inference tensor
            new = old.detach().clone() if old.is_inference() else old.detach()
            stand_ins.append(
                (held, new := nn.Parameter(new, is_measured) if isinstance(old, nn.Parameter) else new)
            )
            if is_measured:
                new.register_post_accumulate_grad_hook(found[held.name].take_gradient)
                weights.append(new)
    with slots.replaced(stand_ins):
        for batch in track(batches, "Measuring each layer's effect"):
            answers = _counted(answers_of(model, batch), totals, kl)
            for left in reversed(range(repeats if answers else 0)):
                probes = [probe(answer, kl, generator) * factor for answer, factor in answers]
                outputs = [answer for answer, _ in answers]
                torch.autograd.backward(outputs, probes, retain_graph=left > 0, inputs=weights)
    for each in found.values():
        each.rows /= repeats * max(totals.values())


def _counted(answers: Mapping[str, Tensor], totals: dict[str, float], kl: bool) -> list[tuple[Tensor, float]]:
    """The answers that have a gradient, with factors that make a small one count as much as a large one."""
    names = scores_in(answers) if kl else list(answers)
    for name in names:
        check_finite(name, answer := answers[name])
        totals[name] = totals.get(name, 1e-30) + (2 * answer[..., 0].numel() if kl else squares(answer))
    most = max(totals.values())
    return [(answers[name], math.sqrt(most / totals[name])) for name in names if answers[name].requires_grad]
