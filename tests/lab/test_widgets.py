import argparse

import ipywidgets
import matplotlib.pyplot as plt
import pytest
import torch

import torchstow as stow
from torchstow import lab
from torchstow.lab import widgets

pytestmark = pytest.mark.filterwarnings("ignore:.*non-interactive")


@pytest.fixture(autouse=True)
def no_windows():
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.mark.parametrize(
    ("rows", "columns", "step", "shown"),
    [((2, 5), (0, 16), 1, 48), ((0, 12), (3, 4), 2, 6), ((4, 4), (0, 16), 1, 0)],
)
def test_slices_report_what_each_saver_writes(rows, columns, step, shown):
    _, text = widgets.draw_slice(rows, columns, step)
    assert f"shows {shown} values" in text
    assert "torch.save writes 192 values" in text
    assert f"stow.save writes {shown} values" in text


@pytest.mark.parametrize(
    ("bits", "group_size", "zero_point", "cost"), [(4, 32, False, 4.5), (1, None, True, 1.19)]
)
def test_quantization_reports_the_real_cost(bits, group_size, zero_point, cost):
    _, text = widgets.draw_quantized(torch.randn(16, 128), bits, group_size, zero_point)
    assert f"{cost:.2f} bits per weight" in text


def test_checkpoint_advice_fits_the_file_and_runs(tmp_path):
    path = tmp_path / "it's.pt"
    weights = {"weight": torch.ones(1000, 2)[:1], "bias": torch.ones(1)}
    torch.save({"model": weights, "parser": argparse.Action([], "x")}, path)
    _, text = widgets.draw_checkpoint(str(path))
    assert "argparse.Action" in text
    assert "drop 8.0 kB" in text
    call = text.partition("To get a model:")[2].splitlines()[0]
    model = eval(call, {"stow": stow, "MyModel": lambda: torch.nn.Linear(2, 1)})
    assert model(torch.ones(2)) == 3


def test_the_panel_follows_its_control_and_keeps_names_inert(tmp_path):
    torch.save({r"<b>$\frac$": torch.ones(3)}, tmp_path / "odd.pt")
    (tmp_path / "empty.pt").touch()
    box, summary, picture = widgets.panel(widgets.draw_checkpoint, {"path": ipywidgets.Text()}).children
    assert "Type the path" in summary.value

    box.value = str(tmp_path / "odd.pt")
    assert "&lt;b&gt;" in summary.value
    assert "<b>" not in summary.value
    assert bytes(picture.value).startswith(b"\x89PNG")
    assert not plt.get_fignums()

    box.value = str(tmp_path / "empty.pt")
    assert "is empty" in summary.value
    assert picture.layout.display == "none"


def test_outside_jupyter_each_widget_leaves_a_described_picture():
    lab.explore_slices()
    lab.explore_quantization()
    lab.explore_checkpoint(lab.old_file("state_dict.pt"))
    assert [bool(plt.figure(number).get_label()) for number in plt.get_fignums()] == [True] * 3
