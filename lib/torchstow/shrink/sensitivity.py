"""How much the model's outputs move when a weight is rounded, for all weights from a few backward passes.

The gradient of the outputs along a random direction says how far each value of each weight moves them.
Rounding errors are independent, so the damage that they do is the sum of ``(gradient * error) ** 2``. Of the
squared gradients only the sums along rows and columns are kept, which takes next to no memory.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchstow.progress import track
from torchstow.quant.packing import row_slices
from torchstow.quant.tensor import as_matrices
from torchstow.quantize.compare import answers_of, check_finite, squares
from torchstow.quantize.examples import Batch
from torchstow.quantize.outputs import probe, scores_in
from torchstow.quantize.selection import Candidate
from torchstow.tensors import slots

_PROBES = 24  # backward passes, however many examples there are
_SAMPLE = 1 << 15  # values of a weight on which each option is tried


class Sensitivity:
    """One weight's squared gradients, summed along its rows and along its columns."""

    def __init__(self, candidate: Candidate) -> None:
        assert candidate.choice is not None
        self._layout = candidate.choice[1:]
        self._matrices = as_matrices(candidate.held.tensor, *self._layout)
        height, width = self._matrices[0].shape
        self.rows = self._matrices[0].new_zeros(len(self._matrices), height, dtype=torch.float32)
        self.columns = self.rows.new_zeros(width)
        self._looked_up = any(isinstance(slot.module, nn.Embedding) for slot in candidate.held.slots)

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

    def damages(
        self, configs: Iterable[Any], rounded: Callable[[Tensor, Any, Tensor | None], Tensor]
    ) -> tuple[float, dict[Any, float]]:
        """The damage of an error as large as the weight itself, and each config's share of that."""
        rows, columns = (
            each if self.is_known else torch.ones_like(each) for each in (self.rows, self.columns)
        )
        columns = columns / columns.sum()
        sizes = [
            matrix[band].float().square() @ columns
            for matrix in self._matrices
            for band in row_slices(*matrix.shape)
        ]
        stakes = (rows.flatten() * torch.cat(sizes)).cpu().cumsum(0)
        # Rows are drawn as often as they matter, so each one that is drawn counts alike.
        count, height = max(16, _SAMPLE // len(columns)), rows.shape[1]
        marks = (torch.arange(count, device="cpu") + 0.5) / count * stakes[-1]
        drawn, times = torch.searchsorted(stakes, marks).unique(return_counts=True)
        sample = torch.stack([self._matrices[i // height][i % height] for i in drawn.tolist()]).float()
        share = times.to(sample.device) / count / (sample.square() @ columns).clamp(min=1e-30)
        energy = None if self._looked_up or not self.is_known else columns
        return float(stakes[-1]), {
            config: float((rounded(sample, config, energy) - sample).square() @ columns @ share)
            for config in configs
        }


def measure(
    model: nn.Module, candidates: Sequence[Candidate], batches: Sequence[Batch], kl: bool
) -> dict[str, Sensitivity]:
    """By name. Damage is in squared relative error, or in KL divergence. The model must be in eval mode."""
    generator, totals = torch.Generator().manual_seed(0), dict[str, float]()
    batches = batches[:: math.ceil(len(batches) / _PROBES)]
    repeats = _PROBES // len(batches)
    # cuDNN's recurrent layers have no backward pass in eval mode.
    recurrent = any(isinstance(module, nn.RNNBase) for module in model.modules())
    backend = torch.backends.cudnn.flags(enabled=False) if recurrent else nullcontext()
    with torch.inference_mode(False), torch.enable_grad(), backend:
        found = {each.held.name: Sensitivity(each) for each in candidates}
        # Stand-ins on the same memory take the gradients, and the model's own parameters keep theirs.
        everything = slots.registered(model).values()
        stand_ins = [(held, _stand_in(held.tensor, held.name in found)) for held in everything]
        weights = [tensor for held, tensor in stand_ins if held.name in found]
        for held, tensor in stand_ins:
            if held.name in found:
                tensor.register_post_accumulate_grad_hook(found[held.name].take_gradient)
        with slots.replaced([(held, tensor) for held, tensor in stand_ins if tensor is not held.tensor]):
            for batch in track(batches, "Measuring each layer's effect"):
                answers = _counted(answers_of(model, batch), totals, kl)
                for left in reversed(range(repeats if answers else 0)):
                    probes = [probe(answer, kl, generator) * weight for answer, weight in answers]
                    backward = partial(torch.autograd.backward, [answer for answer, _ in answers], probes)
                    backward(inputs=weights, retain_graph=left > 0)
    for each in found.values():
        each.rows /= repeats * max(totals.values())
    return found


def _stand_in(tensor: Tensor, measured: bool) -> Tensor:
    if not measured and (type(tensor) not in (Tensor, nn.Parameter) or not tensor.is_inference()):
        return tensor
    values = (
        tensor.detach().clone() if tensor.is_inference() else tensor.detach()
    )  # autograd can't keep those
    return nn.Parameter(values, measured) if isinstance(tensor, nn.Parameter) else values


def _counted(answers: Mapping[str, Tensor], totals: dict[str, float], kl: bool) -> list[tuple[Tensor, float]]:
    """The answers that have a gradient, with factors that make a small one count as much as a large one."""
    names = scores_in(answers) if kl else list(answers)
    for name in names:
        check_finite(name, answer := answers[name])
        totals[name] = totals.get(name, 1e-30) + (2 * answer[..., 0].numel() if kl else squares(answer))
    most = max(totals.values())
    return [(answers[name], math.sqrt(most / totals[name])) for name in names if answers[name].requires_grad]
