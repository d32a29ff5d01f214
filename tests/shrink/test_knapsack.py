"""The knapsack, against trying every mix."""

import itertools
import random

from torchstow.shrink.knapsack import Knapsack, Option


def problem(seed):
    chance, options = random.Random(seed), {}
    for name in "abcd":
        values, stake = int(10 ** chance.uniform(1, 3)), 10 ** chance.uniform(-2, 0)
        options[name] = [
            Option(values * bits, stake * 4.0**-bits * chance.uniform(0.7, 1.4), bits) for bits in range(2, 8)
        ]
    mixes = itertools.product(*options.values())
    return Knapsack(options), [(sum(o.nbytes for o in mix), sum(o.damage for o in mix)) for mix in mixes]


def test_a_mix_fits_and_is_nearly_the_best():
    ratios = []
    for knapsack, everything in map(problem, range(20)):
        for budget in knapsack.budgets(9):
            mix = knapsack.within_bytes(budget)
            assert mix.nbytes <= budget
            ratios.append(mix.damage / min(damage for nbytes, damage in everything if nbytes <= budget))
    assert max(ratios) < 1.25
    assert sum(ratios) / len(ratios) < 1.01


def test_a_mix_keeps_to_a_damage_and_is_nearly_the_smallest():
    for knapsack, everything in map(problem, range(20)):
        allowed = (knapsack.smallest.damage * knapsack.largest.damage) ** 0.5
        mix = knapsack.within_damage(allowed)
        assert mix.damage <= allowed
        assert mix.nbytes <= 1.02 * min(nbytes for nbytes, damage in everything if damage <= allowed)


def test_what_is_out_of_reach_gives_the_nearest():
    knapsack, _ = problem(0)
    assert set(knapsack.within_bytes(1).configs.values()) == {2}
    assert set(knapsack.within_damage(0).configs.values()) == {7}
