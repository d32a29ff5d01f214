"""Check a reader's answer to an exercise, and give a hint when it is wrong."""

import functools
from collections.abc import Callable
from typing import Any

UNANSWERED = "Not answered yet."
CORRECT = "Correct."


class WrongAnswer(AssertionError):
    """An exercise's check failed. The message is a hint."""

    def _render_traceback_(self) -> list[str]:
        """Jupyter shows this in place of the traceback, whose source lines would give the answer away."""
        return [f"Not yet. {self}"]


def checker(check: Callable[..., None]) -> Callable[..., None]:
    """Turn a function of assertions, whose messages are hints, into an exercise's check.

    An answer is still open while it is ``...``, or a function that raises a bare ``NotImplementedError``.
    That is no error, so a notebook runs to its end before its exercise is done.

    >>> @lab.checker
    ... def check(size):
    ...     assert size == 40, "Each float32 takes 4 bytes."
    >>> check(...)
    Not answered yet. Fill in the cell, and run it again.
    >>> check(10)
    Traceback (most recent call last):
    torchstow.lab.exercises.WrongAnswer: Each float32 takes 4 bytes.
    >>> check(40)
    Correct.
    """

    @functools.wraps(check)
    def run(*answers: Any) -> None:
        try:
            if any(answer is ... for answer in answers):
                raise NotImplementedError
            check(*answers)
        except AssertionError as error:
            raise WrongAnswer(str(error)) from None
        except NotImplementedError as error:
            if error.args:  # PyTorch raises this type too, always with a message
                raise
            print(UNANSWERED, "Fill in the cell, and run it again.")
        else:
            print(CORRECT)

    return run
