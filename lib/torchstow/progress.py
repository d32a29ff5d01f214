"""Reporting progress: to a function of the caller's, or as bars in a terminal or a notebook.

Bars nest, appear only once the work has taken a moment, and are gone when it ends. They have no colours of
their own, so they can be read on any background.
"""

import html
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from operator import length_hint
from typing import Any, TypeVar

from torchstow.text import human

Item = TypeVar("Item")
#: Told each further count of bytes, or of steps, that are done.
Progress = Callable[[int], Any]
#: Told the total number of bytes, it returns the function to tell of each step.
Meter = Callable[[int], Progress]

_BAR_DELAY = 0.3  # seconds: quick work shows no bar
_REDRAW = 0.1  # seconds between drawings
_WIDTH = 24  # of a bar in a terminal


def silent(count: int) -> None:
    """The progress of a caller who asked for none."""


@dataclass(eq=False)
class _Bar:
    label: str
    total: int | None
    unit: Callable[[int], str]
    done: int = 0
    start: float = field(default_factory=time.monotonic)

    @property
    def share(self) -> float:
        return min(self.done / self.total, 1.0) if self.total else 0.0

    def status(self) -> str:
        if not self.total:
            return self.unit(self.done) if self.done else ""
        counts = f"{self.unit(self.done)} of {self.unit(self.total)}"
        if not self.share:
            return counts
        minutes, seconds = divmod(round((time.monotonic() - self.start) * (1 / self.share - 1)), 60)
        return f"{counts}, {minutes}:{seconds:02} left"

    def line(self) -> str:
        filled = ("#" * int(self.share * _WIDTH)).ljust(_WIDTH, ".")
        return f"{self.label} {f'[{filled}] ' if self.total else ''}{self.status()}"

    def html(self) -> str:
        label, value = html.escape(self.label), f' value="{self.share:.3f}"' if self.total else ""
        return f'<div><progress aria-label="{label}"{value}></progress> {label} {self.status()}</div>'


class _Display:
    """The bars of the work that is going on, outermost first."""

    def __init__(self) -> None:
        self.bars: list[_Bar] = []
        self._next = time.monotonic() + _BAR_DELAY
        self._live: Any = None  # rich's, in a terminal
        self._output: Any = None  # IPython's, in a notebook

    def draw(self, *, at_once: bool = False) -> None:
        if time.monotonic() < self._next and not (at_once and (self._live or self._output)):
            return
        self._next = time.monotonic() + _REDRAW
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        if not (self._live or self._output):
            console = Console(stderr=True)
            if console.is_jupyter:
                from IPython.display import display

                self._output = display({"text/plain": ""}, raw=True, display_id=True)
            elif console.is_terminal:
                self._live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
                self._live.start()
            else:
                self._next = float("inf")
        if self._output:
            self._output.update({"text/html": "".join(bar.html() for bar in self.bars)}, raw=True)
        elif self._live:
            self._live.update(Text("\n".join(bar.line() for bar in self.bars)), refresh=True)

    def close(self) -> None:
        if self._output:
            self._output.update({"text/plain": ""}, raw=True)
        elif self._live:
            self._live.stop()


_display: ContextVar[_Display | None] = ContextVar("display", default=None)
_wanted: ContextVar[bool] = ContextVar("wanted", default=True)


@contextmanager
def showing(wanted: bool) -> Iterator[None]:
    """With false, the work in the block shows no bars."""
    token = _wanted.set(wanted and _wanted.get())
    try:
        yield
    finally:
        _wanted.reset(token)


@contextmanager
def counting(label: str, total: int | None = None, unit: Callable[[int], str] = str) -> Iterator[Progress]:
    """A bar for the block. It gives the function to tell of each further count that is done."""
    if not _wanted.get():
        yield silent
        return
    display, bar = _display.get() or _Display(), _Bar(label, total, unit)

    def advance(count: int) -> None:
        bar.done += count
        display.draw()

    _display.set(display)
    display.bars.append(bar)
    try:
        display.draw(at_once=len(display.bars) <= 2)  # so that a long first step has its name
        yield advance
    finally:
        display.bars.remove(bar)
        if not display.bars:
            _display.set(None)
            display.close()


def track(items: Iterable[Item], label: str) -> Iterator[Item]:
    """The items, with a bar that counts them. Use it right in a ``for``, so the bar ends with the loop."""
    with counting(label, length_hint(items) or None) as advance:
        for item in items:
            yield item
            advance(1)


@contextmanager
def metering(progress: Meter | bool | None, label: str) -> Iterator[Meter]:
    """What a ``progress=`` argument stands for. True is a bar, in a terminal or a notebook."""
    if progress is not True:
        yield progress or (lambda total: silent)
        return
    with ExitStack() as bars:
        yield lambda total: bars.enter_context(counting(label, total, human))
