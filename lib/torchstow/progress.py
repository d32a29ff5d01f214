"""Reporting progress: to a function of the caller's, or as a bar."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

#: Told each further count of bytes done.
Progress = Callable[[int], Any]
#: Told the total number of bytes, it returns the function to tell of each step.
Meter = Callable[[int], Progress]

_BAR_DELAY = 0.3  # seconds: quick work shows no bar


def silent(count: int) -> None:
    """The progress of a caller who asked for none."""


@contextmanager
def metering(progress: Meter | bool | None, label: str) -> Iterator[Meter]:
    """What a ``progress=`` argument stands for. True is a bar, in a terminal or a notebook."""
    if progress is not True:
        yield progress or (lambda total: silent)
        return
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True)
    columns = (
        bars.BarColumn(),
        bars.DownloadColumn(binary_units=True),
        bars.TransferSpeedColumn(),
        bars.TimeRemainingColumn(),
    )
    bar = bars.Progress(bars.TextColumn(label), *columns, console=console, transient=True)
    start, visible = time.monotonic(), console.is_terminal or console.is_jupyter

    def begin(total: int) -> Progress:
        task = bar.add_task(label, total=total)

        def advance(count: int) -> None:
            bar.advance(task, count)
            if visible and not bar.live.is_started and time.monotonic() - start >= _BAR_DELAY:
                bar.start()

        return advance

    try:
        yield begin
    finally:
        if bar.live.is_started:
            bar.stop()
