"""Check a reader's answer to an exercise, and give a hint when it is wrong.

The course's checks are in the modules beside this one, a module for each track. Reading them gives the
answers away.
"""

import functools
import inspect
from collections.abc import Callable
from types import TracebackType
from typing import Any

import torch

UNANSWERED = "Not answered yet."
CORRECT = "Correct."


class WrongAnswer(AssertionError):
    """An exercise's check failed. The message is a hint."""

    def _render_traceback_(self) -> list[str]:
        """Jupyter shows this in place of the traceback."""
        return [f"Not yet. {self}"]


class _Calls:
    """What the reader's functions did when a check called them."""

    def __init__(self) -> None:
        self.last_error: Exception | None = None
        self.traceback: TracebackType | None = None
        self.returned_nothing = False

    def watch(self, answer: Any) -> Any:
        if not inspect.isfunction(answer):
            return answer

        def your_answer(*args: Any, **kwargs: Any) -> Any:
            try:
                result = answer(*args, **kwargs)
            except Exception as error:
                self.last_error, self.traceback = error, error.__traceback__
                raise
            self.returned_nothing = result is None
            return result

        return your_answer

    def to_show(self, error: Exception) -> Exception:
        """The reader's own error, or else a hint. Neither has the check's lines in its traceback."""
        if error is self.last_error:
            return error.with_traceback(self.traceback and self.traceback.tb_next)
        if isinstance(error, AssertionError):
            return WrongAnswer(str(error))
        if self.returned_nothing:
            return WrongAnswer("Your function gave None. Does it end with a `return`?")
        return WrongAnswer(f"The check could not use your answer. {type(error).__name__}: {error}")


def checker(check: Callable[..., None]) -> Callable[..., None]:
    """Turn a function of assertions, whose messages are hints, into an exercise's check.

    Its positional arguments are the answers, and its keywords are what it needs from the lesson. An answer is
    still open while it is ``...``, or a function that raises a bare ``NotImplementedError``. That is no
    error, so a notebook runs to its end before its exercise is done. No traceback shows the check's source.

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
    def run(*answers: Any, **from_lesson: Any) -> None:
        inspect.signature(check).bind(*answers, **from_lesson)  # a mistake in the call is none in the answer
        calls = _Calls()
        try:
            if any(answer is ... for answer in answers):
                raise NotImplementedError
            with torch.random.fork_rng(devices=[]):
                check(*map(calls.watch, answers), **from_lesson)
        except Exception as error:
            # PyTorch raises NotImplementedError too, but always with a message.
            if isinstance(error, NotImplementedError) and not error.args:
                print(UNANSWERED, "Fill in the cell, and run it again.")
                return
            failure = calls.to_show(error)
        else:
            print(CORRECT)
            return
        raise failure  # out here, so that it is not chained to the check's own error

    return run
