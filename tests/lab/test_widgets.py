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


def test_a_failure_shows_in_the_panel():
    box, summary, _ = widgets.panel(lambda n: (None, str(1 / n)), {"n": ipywidgets.IntText(1)}).children
    box.value = 0
    assert "ZeroDivisionError" in summary.value


@pytest.mark.parametrize("kind", ["model and average", "an optimizer alone", "one shard", "quantized"])
def test_every_suggested_line_runs(tmp_path, kind):
    def build():
        return torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 32))

    model, path = build(), tmp_path / "x.pt"
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(32)).sum().backward()
    optimizer.step()
    if kind == "one shard":
        stow.save(model, tmp_path, max_shard_size=5000)
        path = tmp_path / "model-00001-of-00002.safetensors"
    elif kind == "quantized":
        stow.quantize_(model, stow.IntxConfig())
        stow.save(model, path)
    else:
        both = {"model": model, "ema": build(), "optimizer": optimizer}
        stow.save(optimizer if "alone" in kind else both, path)
    _, text = widgets.draw_checkpoint(f' "{path}" ')
    calls = [line.partition(":  ")[2] for line in text.splitlines() if ":  stow." in line]
    assert len(calls) == (4 if "average" in kind else 2)
    for call in calls:
        eval(call, {"stow": stow, "MyModel": build, "optimizer": optimizer})


def test_outside_jupyter_a_control_is_returned_and_the_widget_draws():
    assert 'data-control="views"' in lab.explore_slices()._repr_html_()
    assert len(lab.explore_quantization(torch.ones(99, 8)).data["weights"]) == 16
    lab.explore_checkpoint(lab.old_file("state_dict.pt"))
    assert [bool(plt.figure(number).get_label()) for number in plt.get_fignums()] == [True]
