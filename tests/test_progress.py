"""Bars, in a terminal and in a notebook."""

import io
import sys

import nbclient
import nbformat
import pytest
import torch
from torch import nn

import torchstow as stow
from torchstow import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def drawn_by(work, monkeypatch):
    monkeypatch.setattr(progress, "_BAR_DELAY", 0)
    monkeypatch.setattr(progress, "_REDRAW", 0)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    work(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)), torch.randn(8, 64))
    return terminal.getvalue()


LONG_WORK = {
    "quantize_": lambda model, x: stow.quantize_(model, stow.IntxConfig()),
    "rotate": lambda model, x: stow.quantize_(model, stow.IntxConfig(rotate=True), calibration=[x]),
    "shrink_": lambda model, x: stow.shrink_(model, x, size="12kB"),
}


@pytest.mark.parametrize("name", LONG_WORK)
def test_long_work_shows_a_bar_that_counts_the_weights(name, monkeypatch):
    assert "[############............] 1 of 2" in drawn_by(LONG_WORK[name], monkeypatch)


def test_bars_can_be_turned_off(monkeypatch):
    with progress.showing(False):
        assert drawn_by(LONG_WORK["shrink_"], monkeypatch) == ""


def test_an_error_ends_the_bars_and_gives_the_cursor_back(monkeypatch):
    def fail(*_):
        try:
            for _ in progress.track("ab", "Outer"):
                for _ in progress.track("cd", "Inner"):
                    raise KeyboardInterrupt
        except KeyboardInterrupt:
            sys.stderr.write("handled")

    drawn = drawn_by(fail, monkeypatch)
    assert drawn.index("Inner") < drawn.index("\x1b[?25h") < drawn.index("handled")


@pytest.mark.slow
def test_a_notebook_gets_nested_bars_in_its_own_colours_which_go_at_the_end():
    code = f"""
import sys, time, types
sys.modules["torchstow"] = package = types.ModuleType("torchstow")  # without importing torch
package.__path__ = {list(stow.__path__)!r}
from torchstow.progress import counting, track
with counting("Outer"):
    for _ in track(range(2), "<Inner>"):
        time.sleep(0.35)
"""
    shown = []

    class Client(nbclient.NotebookClient):
        def process_message(self, message, *rest):
            shown.append(message["content"].get("data", {}).get("text/html", ""))
            return super().process_message(message, *rest)

    notebook = Client(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])).execute()
    first = next(filter(None, shown))
    assert first.count("<progress") == 2
    assert "&lt;Inner&gt; 1 of 2" in first
    assert "color" not in first
    assert [output["data"] for output in notebook.cells[0].outputs] == [{"text/plain": ""}]
