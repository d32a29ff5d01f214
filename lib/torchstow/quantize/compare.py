"""``compare``: how far one model's outputs are from another's."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torchstow.errors import PrecisionError
from torchstow.progress import track
from torchstow.quantize.examples import Batch, batches_of
from torchstow.quantize.observer import evaluating
from torchstow.quantize.outputs import answers, scores_in
from torchstow.text import percent


@dataclass(frozen=True, repr=False)
class Comparison:
    """What :func:`compare` measured.

    Attributes:
        error: The norm of the change in the outputs, relative to their norm. Of several outputs, the worst.
        agreement: The share of top choices that are the same.
        kl: The mean KL divergence from the original's probabilities, in nats.

    The last two take the output for logits: those named so, or else a bare tensor. Choices lie along its last
    dimension, or for images along the channels. Both are ``None`` if there is no such output.
    """

    error: float
    agreement: float | None
    kl: float | None

    def __repr__(self) -> str:
        if self.agreement is None:
            return f"error {percent(self.error)}"
        return f"error {percent(self.error)}, same top choice {self.agreement:.1%}, KL {self.kl:.2g}"


def compare(original: nn.Module, changed: nn.Module, examples: Any) -> Comparison:
    """Run two models on the same examples, and measure how far their outputs differ.

    Both run in eval mode, each on its own device and in its own dtype, and are left as they were. Every float
    tensor that they return counts, except a loss, a cache and the places of padding. If there are logits or a
    sentence embedding, hidden states don't count.

    Args:
        original: The model whose outputs are right.
        changed: The same model after quantizing, casting or any other change.
        examples: Inputs like those that the model will get. Labels are ignored. Any of these:

            - a tensor or an array, whose first dimension counts the examples;
            - a dict of keyword arguments, such as a tokenizer or a processor returns;
            - a list of batches, each a tensor, a tuple of arguments or such a dict;
            - a ``DataLoader`` or a ``Dataset``;
            - a list of texts, for a ``SentenceTransformer``.

    >>> _ = torch.manual_seed(0)
    >>> import copy
    >>> model = nn.Linear(64, 10)
    >>> stow.compare(model, copy.deepcopy(model).to(torch.bfloat16), torch.randn(100, 64))
    error 0...%, same top choice ...%, KL ...e-0...
    """
    for model in (original, changed):
        if not isinstance(model, nn.Module):
            raise TypeError(f"compare takes two modules, not {type(model).__name__}. For files, use diff.")
    if original is changed:
        raise ValueError(
            "These are the same model. quantize_ and shrink_ change a model in place, so keep the original "
            "first: original = copy.deepcopy(model)."
        )
    tally = Tally()
    with evaluating(original), evaluating(changed):
        for batch in track(batches_of(original, examples), "Comparing"):
            tally.add(answers_of(original, batch), answers_of(changed, batch))
    return tally.comparison()


def answers_of(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    """The random state is put back, so a model that samples draws the same numbers each time."""
    gpus = {tensor.device for tensor in model.parameters() if tensor.is_cuda}
    with torch.random.fork_rng(devices=list(gpus)):
        return answers(batch.run(model), batch)


def squares(answer: Tensor) -> float:
    """The sum of squares, without the infinities by which a model rules a choice out."""
    return float(torch.linalg.vector_norm(answer.detach().nan_to_num(math.nan, 0.0, 0.0))) ** 2


def check_finite(name: str, answer: Tensor) -> None:
    if answer.isnan().any():
        raise PrecisionError(
            f"The original model's {f'output {name!r}' if name else 'output'} holds NaN. Check the examples, "
            "and the model's weights."
        )


class Tally:
    """Sums over the batches that have been compared."""

    def __init__(self) -> None:
        self._squares: dict[str, list[tuple[float, float]]] = defaultdict(
            list
        )  # of the change, of the output
        self._choices: Counter[str] = Counter()
        self._kl = 0.0

    def add(self, original: dict[str, Tensor], changed: dict[str, Tensor]) -> None:
        shapes = [{name: list(each.shape) for name, each in side.items()} for side in (original, changed)]
        if shapes[0] != shapes[1]:
            raise ValueError(f"The models' outputs differ in shape, {shapes[0]} and {shapes[1]}.")
        scores = scores_in(original)
        for name, old in original.items():
            check_finite(name, old)
            new = changed[name].to(old.device)
            change = float(torch.linalg.vector_norm((new - old).masked_fill_(new == old, 0))) ** 2
            self._squares[name].append((math.inf if math.isnan(change) else change, squares(old)))
            if name in scores:
                self._add_choices(old, new)

    def _add_choices(self, old: Tensor, new: Tensor) -> None:
        self._choices.update(all=old[..., 0].numel(), same=int((old.argmax(-1) == new.argmax(-1)).sum()))
        old, new = old.log_softmax(-1), new.log_softmax(-1)
        # Unlike p * (log p - log q), each of these terms is positive, so a tiny divergence keeps its digits.
        gap, p = new - old, old.exp()
        terms = torch.where(gap < 1, p * (gap.expm1() - gap), new.exp() - p - p * gap)
        kl = float(torch.where(p == 0, new.exp(), terms).sum())
        self._kl += math.inf if math.isnan(kl) else kl

    def comparison(self) -> Comparison:
        error, count = max(map(_relative, self._squares.values())), self._choices["all"]
        if not count:
            return Comparison(error, None, None)
        return Comparison(error, self._choices["same"] / count, self._kl / count)

    def cautious_error(self) -> float:
        """The error plus its standard error, as the spread between the batches gives it."""
        return max(_relative(pairs) * (1 + _uncertainty(pairs)) for pairs in self._squares.values())


def _relative(pairs: list[tuple[float, float]]) -> float:
    change, size = map(sum, zip(*pairs, strict=True))
    return math.sqrt(change / size) if size else math.inf if change else 0.0


def _uncertainty(pairs: list[tuple[float, float]]) -> float:
    change, size = map(sum, zip(*pairs, strict=True))
    if len(pairs) < 2 or not 0 < change < math.inf or not size:
        return 0.0
    spread = sum((each / change - of / size) ** 2 for each, of in pairs)
    return math.sqrt(spread * len(pairs) / (len(pairs) - 1)) / 2  # the error is a root, hence half
