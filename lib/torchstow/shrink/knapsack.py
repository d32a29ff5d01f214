"""Choosing one option for each weight, so that the damage is least within a number of bytes.

This is a multiple-choice knapsack. Every weight starts at its smallest option, and the step that removes the
most damage for each byte is taken next, until no step fits.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

_TRIED_IN_FULL = 6  # of the largest weights
_ALIKE = 1.25  # a ratio of damages


class Option(NamedTuple):
    nbytes: int
    damage: float
    config: Any


class Mix(NamedTuple):
    """An option for each weight, and their sums."""

    nbytes: int
    damage: float
    configs: dict[str, Any]


def _worth(small: Option, large: Option) -> float:
    return (small.damage - large.damage) / (large.nbytes - small.nbytes)


def _useful(options: Sequence[Option]) -> list[Option]:
    """By size, those that do less damage than every smaller one."""
    kept: list[Option] = []
    for option in sorted(options, key=lambda each: each[:2]):
        if not kept or option.damage < kept[-1].damage:
            kept.append(option)
    return kept


def _convex(options: list[Option]) -> list[Option]:
    """Of useful options, those between which each step is worth less than the one before."""
    kept: list[Option] = []
    for option in options:
        while len(kept) > 1 and _worth(kept[-2], kept[-1]) <= _worth(kept[-1], option):
            kept.pop()
        kept.append(option)
    return kept


class Knapsack:
    """
    >>> sturdy = [Option(4, 0.2, "4 bits"), Option(8, 0.0, "8 bits")]
    >>> fragile = [Option(4, 9.0, "4 bits"), Option(8, 0.1, "8 bits")]
    >>> Knapsack({"sturdy": sturdy, "fragile": fragile}).within_bytes(13).configs
    {'sturdy': '4 bits', 'fragile': '8 bits'}
    """

    def __init__(self, options: Mapping[str, Sequence[Option]]) -> None:
        self._options = {name: _useful(each) for name, each in options.items()}
        steps = [(name, *pair) for name, each in self._options.items() for pair in pairwise(_convex(each))]
        self._steps = sorted(steps, key=lambda step: -_worth(*step[1:]))
        self.smallest = self._mix({name: each[0] for name, each in self._options.items()})
        self.largest = self._mix({name: each[-1] for name, each in self._options.items()})

    @staticmethod
    def _mix(chosen: dict[str, Option]) -> Mix:
        nbytes = sum(option.nbytes for option in chosen.values())
        damage = sum(option.damage for option in chosen.values())
        return Mix(nbytes, damage, {name: option.config for name, option in chosen.items()})

    def greedy(self, budget: int, fixed: Mapping[str, Option] | None = None) -> Mix:
        """Take every step that fits, the best first. The ``fixed`` weights have their options already."""
        chosen = {name: each[0] for name, each in self._options.items()} | dict(fixed or {})
        left = budget - sum(option.nbytes for option in chosen.values())
        stuck: dict[str, None] = {}
        for name, small, large in self._steps:
            if name in stuck or name in (fixed or ()):
                continue
            if large.nbytes - small.nbytes <= left:
                chosen[name], left = large, left - (large.nbytes - small.nbytes)
            else:
                stuck[name] = None
        for name in stuck:  # a part of its step may fit
            room = left + chosen[name].nbytes
            chosen[name] = max((o for o in self._options[name] if o.nbytes <= room), default=chosen[name])
            left = room - chosen[name].nbytes
        return self._mix(chosen)

    def within_bytes(self, budget: int, wanted: int = 0) -> Mix:
        """The least damage in that many bytes; or the smallest mix, if none fits.

        Of mixes whose damage is too alike for an estimate to tell, one of ``wanted`` bytes or more wins.
        """

        def cost(mix: Mix) -> float:
            return math.inf if mix.nbytes > budget else mix.damage * (_ALIKE if mix.nbytes < wanted else 1)

        # The steps of a large weight are too coarse for the greedy order. So each of its options is tried,
        # and the best is kept while the other large weights get the same treatment.
        large = sorted(self._options, key=lambda name: -self._options[name][-1].nbytes)[:_TRIED_IN_FULL]
        best, fixed = self.greedy(budget), dict[str, Option]()
        for _ in range(2):
            tries = [fixed | {name: option} for name in large for option in self._options[name]]
            mix, fixed = min(((self.greedy(budget, each), each) for each in tries), key=lambda t: cost(t[0]))
            best = min(best, mix, key=cost)
        return best

    def within_damage(self, allowed: float) -> Mix:
        """The fewest bytes for that much damage; or the largest mix, if none does so little."""
        budgets = self.budgets(512)
        at = bisect_left(budgets, True, key=lambda budget: self.within_bytes(budget).damage <= allowed)
        return self.within_bytes(budgets[at]) if at < len(budgets) else self.largest

    def budgets(self, count: int) -> list[int]:
        """From the smallest mix's bytes to the largest's, in equal ratios."""
        least, most = self.smallest.nbytes, self.largest.nbytes
        return [round(least * (most / least) ** (i / (count - 1))) for i in range(count)]
