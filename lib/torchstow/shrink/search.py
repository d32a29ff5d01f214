"""``shrink_``: estimate what each option would cost each weight, choose, round, and measure the result.

The model is changed only at the very end. Until then it holds other weights just for a measurement.
"""

import glob
import itertools
import math
from collections.abc import Iterable
from numbers import Real
from typing import Any, NamedTuple

from torch import Tensor, nn

from torchstow.errors import BudgetError
from torchstow.progress import counting, track
from torchstow.quant.config import IntxConfig
from torchstow.quant.tensor import IntxTensor, finite_float32
from torchstow.quantize.compare import Comparison, Tally, answers_of
from torchstow.quantize.driver import Quantized
from torchstow.quantize.model import describe, install
from torchstow.quantize.observer import evaluating, uncompiled
from torchstow.quantize.outputs import scores_in
from torchstow.quantize.selection import Candidate, plan_of, survey
from torchstow.shrink import holdout, sensitivity
from torchstow.shrink.knapsack import Knapsack, Mix, Option
from torchstow.shrink.report import ShrinkReport
from torchstow.shrink.target import Target
from torchstow.tensors import slots
from torchstow.text import human, listing, parse_size

# Under error=, a try aims at this share of the bound, and one that reaches the second is good enough.
_AIM, _CLOSE = 0.95, 0.85
_FULL = 0.97  # under size=, the share of the budget that should be used
_FURTHEST = 64  # the most by which one try's damage may differ from the last one's
_TRIES = 4  # after so many, the best one that is within the bound will do


def shrink_(
    model: nn.Module, examples: Any, *, size: int | str | None = None, error: float | None = None
) -> ShrinkReport:
    """Quantize a model in place to fit a file size, or an error, and report what that cost.

    It measures how much each weight affects the outputs, and gives each its own width, group and rotation,
    or leaves it alone. A quarter of the examples are held out, and the report's figures come from those.
    If the call fails or is interrupted, the model is as it was.

    Args:
        model: Any module, in float. It runs in eval mode, and is left in the mode that it had.
        examples: Real inputs, as varied as those that the model will get, in any form that :func:`compare`
            takes. A few dozen will do, and labels are not needed. Of many, only some are used: about 200
            photos or 16,000 tokens. From a ``DataLoader`` those are the first, so let it shuffle.
        size: The most that the file of :func:`save` may take, such as ``"25MB"``, ``"1.5 GiB"`` or a number
            of bytes. The outputs then change as little as they can. A model that fits is left alone.
            Over 5% of it stays unused only in a file of a few tens of kB, or once the weights have 16 bits.
        error: How far the outputs may move, as :func:`compare` measures it: 0.02 is 2%. The file is then as
            small as it can be. This takes a few tries, and so longer than ``size``.

    Returns:
        A report with the size, the error, a table of the weights, a plot and a recipe.

    Raises:
        BudgetError: The file can't be made that small. The message gives the nearest size that works.

    >>> _ = torch.manual_seed(0)
    >>> model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
    >>> report = stow.shrink_(model, torch.randn(200, 256), size="60kB")
    >>> stow.save(model, "small.safetensors")
    >>> 57_000 < report.size <= 60_000, report.error < 0.03
    (True, True)
    """
    return shrink(model, examples, size, error, Target())


def shrink(
    model: nn.Module,
    examples: Any,
    size: int | str | None = None,
    error: float | None = None,
    target: Target | None = None,
) -> ShrinkReport:
    """:func:`shrink_`, for any target."""
    _check_arguments(model, size, error)
    budget = None if size is None else parse_size(size)
    # Ctrl-C can come just as a measurement puts the model's own weights back. This then does the rest.
    own = [
        (held, held.tensor)
        for held in slots.registered(model).values()
        if isinstance(held.tensor, nn.Parameter)
    ]
    with slots.replaced(own), evaluating(model), uncompiled(), counting("Shrinking"):
        search = _Search(model, target or Target())
        if budget is not None:
            search.check_budget(budget)
        if not search.costs or (budget is not None and search.fits_already(budget)):
            return search.report(None)
        search.estimate(examples, for_size=budget is not None)
        result = search.within_error(error or 0.0) if budget is None else search.within_size(budget)
        report = search.report(result)
    install(model, result.made.values())
    return report


def _check_arguments(model: Any, size: Any, error: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"shrink_ takes a module, not {type(model).__name__}: it has to run the model. Build it from a "
            "checkpoint with load_model."
        )
    if (size is None) == (error is None):
        raise TypeError(
            'Give one budget: size="25MB" for the best model in that size, or error=0.02 for the smallest '
            "whose outputs stay within 2%."
        )
    if error is not None and not (isinstance(error, Real) and 0 < float(error) < 1):
        raise ValueError(
            f"error is a share of the outputs between 0 and 1, such as 0.02 for 2%, not {error!r}."
        )


class _Result(NamedTuple):
    """A mix that has been rounded and measured."""

    mix: Mix
    made: dict[str, Quantized]
    tally: Tally


class _Try(NamedTuple):
    damage: float  # as estimated
    error: float  # as measured


def _next_damage(within: _Try | None, beyond: _Try | None, aim: float) -> float:
    """The damage at which the error should be ``aim``: between two tries, or in proportion to one."""
    if within and beyond and within.damage and within.error:
        share = math.log(aim / within.error) / math.log(beyond.error / within.error)
        return within.damage * (beyond.damage / within.damage) ** min(max(share, 0.1), 0.9)
    known = beyond or within
    assert known is not None
    return known.damage * min(max((aim / max(known.error, 1e-30)) ** 2, 1 / _FURTHEST), _FURTHEST)


class _Search:
    def __init__(self, model: nn.Module, target: Target) -> None:
        self.model, self.target = model, target
        self.surveyed = survey(model, {"**": IntxConfig(8)} if _has_matrices(model) else {})
        self.candidates = {e.held.name: e for e in self.surveyed if e.choice and e.held.tensor.numel()}
        if empty := [name for name, each in self.candidates.items() if each.held.tensor.is_meta]:
            raise ValueError(f"{listing(empty, 2)} have no values. Load the whole model into memory first.")
        self.costs = {name: target.options(each) for name, each in self.candidates.items()}
        self.original_size = target.file_size(model)
        smallest = {name: min(costs, key=costs.__getitem__) for name, costs in self.costs.items()}
        self.least_size = self._file_size(smallest)
        # What the file holds beside these weights. It depends a little on their configs.
        self._rest = self.least_size - sum(min(costs.values()) for costs in self.costs.values())

    def _chosen(self, configs: dict[str, Any]) -> list[Candidate]:
        """The candidates that have a config, with it."""
        pairs = ((self.candidates[name], config) for name, config in configs.items() if config is not None)
        return [
            e._replace(choice=e.choice._replace(config=config), reason="") for e, config in pairs if e.choice
        ]

    def _file_size(self, configs: dict[str, Any]) -> int:
        chosen = self._chosen(configs)
        blanks = ((e.held, IntxTensor.blank(e.held.tensor, *e.choice)) for e in chosen if e.choice)
        with slots.replaced(_as_parameters(blanks)):
            return self.target.file_size(self.model) + self.target.margin(self.model)

    def fits_already(self, budget: int) -> bool:
        return all(None in costs for costs in self.costs.values()) and self._file_size({}) <= budget

    def check_budget(self, budget: int) -> None:
        if budget >= self.least_size:
            return
        left = sorted(
            (each for each in self.surveyed if not each.choice), key=lambda e: -e.held.tensor.nbytes
        )
        if any(isinstance(each.held.tensor, IntxTensor) for each in left):
            remedy = "It is quantized already. For less, start again from the float model."
        elif sum(each.held.tensor.nbytes for each in left) > self.least_size / 4:
            remedy = f"Much of it stays in float, such as {left[0].held.name!r}: {left[0].reason}."
        else:
            remedy = "That will cost much accuracy. To see how small it can safely be, pass error=0.02."
        raise BudgetError(
            f"The model can't fit in {budget:,} bytes. The nearest that works is "
            f"size={_rounded_up(self.least_size)!r}. {remedy}",
            self.least_size,
        )

    def estimate(self, examples: Any, for_size: bool) -> None:
        """Find the damage of every option."""
        for name, each in self.candidates.items():
            finite_float32(each.held.tensor, name)
        self.fitted, self.held_out = holdout.divide(self.model, examples)
        scores = scores_in(answers_of(self.model, self.fitted[0]))
        by_default = for_size and self.target.loss is None and any(n.endswith("logits") for n in scores)
        kl = by_default or (self.target.loss == "kl" and bool(scores))
        found = sensitivity.measure(self.model, list(self.candidates.values()), self.fitted, kl)
        self.damages = sensitivity.damages(found, self.costs, self.target.rounded)
        unknown = {name for name in found if not found[name].is_known}
        self.unreached = unknown if len(unknown) < len(found) else set()
        self.knapsack = Knapsack(
            {
                name: [Option(nbytes, self.damages[name][config], config) for config, nbytes in costs.items()]
                for name, costs in self.costs.items()
            }
        )

    def _try(self, mix: Mix) -> _Result:
        plan, tally = plan_of(self.model, self._chosen(mix.configs)), Tally()
        made = self.target.round(self.model, plan, self.fitted) if plan else {}
        weights = _as_parameters((each.held, each.weight) for each in made.values())
        for batch in track(self.held_out, "Checking on other examples"):
            original = answers_of(self.model, batch)
            with slots.replaced(weights):
                tally.add(original, answers_of(self.model, batch) if made else original)
        return _Result(mix, made, tally)

    def within_size(self, budget: int) -> _Result:
        mix = self.knapsack.within_bytes(budget - self._rest, wanted := int(_FULL * budget) - self._rest)
        while (excess := self._file_size(mix.configs) - budget) > 0 and mix != self.knapsack.smallest:
            mix = self.knapsack.within_bytes(mix.nbytes - excess, wanted)
        return self._try(mix)

    def within_error(self, bound: float) -> _Result:
        """The estimates are right in proportion, but not in scale. Each try corrects that."""
        best, allowed = None, (_AIM * bound) ** 2
        within = beyond = None  # the nearest tries on each side of the bound
        for tries in itertools.count(1):
            mix = self.knapsack.within_damage(allowed)
            if best is not None and (mix.nbytes >= best.mix.nbytes or tries > _TRIES):
                break
            result = self._try(mix)
            if (error := result.tally.cautious_error()) <= bound:
                best, within = result, _Try(mix.damage, error)
                if error >= _CLOSE * bound:
                    break
            elif mix == self.knapsack.largest:
                least = f"{error * 1.05:.2g}"
                raise BudgetError(f"The least that this kind of file allows is error={least}.", float(least))
            else:
                beyond = _Try(mix.damage, error)
            del result  # or its weights would be held during the next try
            allowed = _next_damage(within, beyond, _AIM * bound) or allowed * _FURTHEST
            if best is None and tries >= _TRIES:  # the estimates are far off, so take ever longer steps
                allowed /= 4 ** (tries - _TRIES + 1)
        assert best is not None
        return best

    def report(self, result: _Result | None) -> ShrinkReport:
        made = result.made if result else {}
        configs = dict.fromkeys(self.candidates) | (result.mix.configs if result else {})
        chosen = {each.held.name: each for each in self._chosen(configs)}
        layers = []
        for each in self.surveyed:
            name = each.held.name
            reason = "rounding it gains too little" if result else "the model fits as it is"
            decided = chosen.get(name, each._replace(choice=None, reason=reason) if each.choice else each)
            if name in chosen and name in self.unreached:
                decided = decided._replace(reason="no example reaches it")
            layers.append(describe(decided, made.get(name)))
        recipe = {
            glob.escape(key): configs[name] for name, each in self.candidates.items() for key in each.names
        }
        measured = result.tally.comparison() if result else Comparison(0.0, None, None)
        with slots.replaced(_as_parameters((each.held, each.weight) for each in made.values())):
            size = self.target.file_size(self.model)
        shares, curve = {}, []
        if result and result.mix.damage:
            shares = {name: self.damages[name][configs[name]] / result.mix.damage for name in chosen}
            curve = self._curve(result.mix, size, measured.error)
        figures = (measured.error, measured.agreement, measured.kl)
        return ShrinkReport(tuple(layers), size, self.original_size, *figures, recipe, shares, tuple(curve))

    def _curve(self, measured: Mix, size: int, error: float) -> list[tuple[int, float]]:
        """Other budgets' sizes and errors, scaled to pass through the mix that was measured."""
        points: list[tuple[int, float]] = []
        for mix in sorted(
            [measured, *map(self.knapsack.greedy, self.knapsack.budgets(32))], key=lambda m: m[:2]
        ):
            estimate = error * math.sqrt(mix.damage / measured.damage)
            if not points or estimate < points[-1][1]:
                points.append((size + mix.nbytes - measured.nbytes, estimate))
        # The estimates hold for small errors, and the long way to no error at all is of little interest.
        return [point for point in points if error / 30 < point[1] <= max(0.5, error)]


def _rounded_up(nbytes: int) -> str:
    """
    >>> _rounded_up(1_201), _rounded_up(18_000_001), _rounded_up(123_400)
    ('1.3 kB', '18.1 MB', '124 kB')
    """
    digits = len(str(nbytes))
    step = 10 ** max(0, digits - (2 if digits % 3 == 1 else 3))  # of the last digit that `human` shows
    return human(math.ceil(nbytes / step) * step, decimal=True)


def _has_matrices(model: nn.Module) -> bool:
    return any(not nn.parameter.is_lazy(each) and each.ndim >= 2 for each in model.parameters())


def _as_parameters(weights: Iterable[tuple[slots.Held, Tensor]]) -> list[tuple[slots.Held, Tensor]]:
    return [(held, nn.Parameter(weight, requires_grad=False)) for held, weight in weights]
