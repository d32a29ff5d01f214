"""What a reader is told when their answer fails."""

import traceback

import pytest
import torch

from torchstow import lab
from torchstow.lab.exercises import WrongAnswer


@lab.checker
def check(answer):
    assert answer(torch.rand(1))["key"] == 42, "A hint."


def own_assertion(x):
    assert x is None, "my own"


@pytest.mark.parametrize(
    ("answer", "kind", "words"),
    [
        (lambda x: {"key": 1}, WrongAnswer, "A hint."),
        (lambda x: None, WrongAnswer, "Does it end with a `return`?"),
        (lambda x: {}, WrongAnswer, "KeyError: 'key'"),
        (7, WrongAnswer, "not callable"),
        (lambda x: {}["my key"], KeyError, '{}["my key"]'),
        (own_assertion, AssertionError, "in own_assertion"),
        (lambda x: x.to_sparse().erfinv().view(1), NotImplementedError, "aten::"),
    ],
)
def test_no_traceback_shows_the_check(answer, kind, words):
    with pytest.raises(kind) as caught:
        check(answer)
    shown = "".join(traceback.format_exception(caught.value))
    assert caught.type is kind
    assert words in shown
    assert "torch.rand" not in shown


def test_a_check_draws_no_random_numbers():
    before = torch.get_rng_state()
    check(lambda x: {"key": 42})
    assert torch.equal(torch.get_rng_state(), before)
