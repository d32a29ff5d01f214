import argparse
import re
from pathlib import Path

import ipywidgets
import matplotlib.pyplot as plt
import pytest
import torch
from torch.optim.swa_utils import AveragedModel
from torchdata.stateful_dataloader import StatefulDataLoader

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
    figure, text = widgets.draw_checkpoint(str(path))
    assert "argparse.Action" in text
    assert "drop 7.8 KiB" in text
    assert "kB" not in text + "".join(label.get_text() for label in figure.axes[0].texts)
    call = text.partition("To get a model:")[2].splitlines()[0]
    model = eval(call, {"stow": stow, "MyModel": lambda: torch.nn.Linear(2, 1)})
    assert model(torch.ones(2)) == 3


def test_the_panel_follows_its_control_and_keeps_names_inert(tmp_path):
    torch.save({r"<b>$\frac$": torch.ones(3)}, tmp_path / "odd.pt")
    (tmp_path / "empty.pt").touch()
    box, again, summary, picture = widgets.panel(
        widgets.draw_checkpoint, {"path": ipywidgets.Text()}
    ).children
    assert "Type the path" in summary.value

    box.value = str(tmp_path / "odd.pt")
    assert "&lt;b&gt;" in summary.value
    assert "<b>" not in summary.value
    assert bytes(picture.value).startswith(b"\x89PNG")
    assert not plt.get_fignums()

    box.value = str(tmp_path / "empty.pt")
    assert "is empty" in summary.value
    assert picture.layout.display == "none"

    torch.save({"written_since": torch.ones(3)}, tmp_path / "empty.pt")
    again.click()
    assert "written_since" in summary.value


def test_a_failure_shows_in_the_panel():
    box, _, summary, _ = widgets.panel(lambda n: (None, str(1 / n)), {"n": ipywidgets.IntText(1)}).children
    box.value = 0
    assert "ZeroDivisionError" in summary.value


def build():
    return torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 32))


#: For each kind of file, the verb and the key of every call that is suggested, beside load and verify.
SUGGESTED = {
    "model and average": [
        ("load_model", "model"),
        ("load_model", "ema.module"),
        ("load_optimizer", "optimizer"),
    ],
    "a run's": [("load_model", "model"), ("load_optimizer", "optimizer")],
    "nested": [("load_model", "trainer.nets.0")],
    "an optimizer alone": [("load_optimizer", "")],
    "one shard": [],
    "quantized": [("load_model", "")],
    "meta": [],
}


@pytest.mark.parametrize("kind", SUGGESTED)
def test_every_suggested_line_runs(tmp_path, kind):
    model, path = build(), tmp_path / "x.pt"
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(32)).sum().backward()
    optimizer.step()
    if kind == "model and average":
        stow.save({"model": model, "ema": AveragedModel(model), "optimizer": optimizer}, path)
    elif kind == "a run's":
        next(iter(loader := StatefulDataLoader(range(9), shuffle=True)))
        with stow.Run(tmp_path / "run") as run:
            run.save(1, {"model": model, "optimizer": optimizer, "loader": loader, "rng": stow.RandomState()})
        (path,) = (tmp_path / "run").glob("*.pt")
    elif kind == "nested":
        stow.save({"trainer": {"nets": [model]}, "scores": {"loss": torch.ones(9)}}, path)
    elif kind == "one shard":
        stow.save(model, tmp_path, max_shard_size=5000)
        path = tmp_path / "model-00001-of-00002.safetensors"
    elif kind == "meta":
        torch.save(model.to("meta").state_dict(), path)
    else:
        stow.quantize_(model := build(), stow.IntxConfig())
        stow.save(model if kind == "quantized" else optimizer, path)
    _, text = widgets.draw_checkpoint(f' "{path}" ')
    for call in re.findall(r":  (stow\..*)", text):
        eval(call, {"stow": stow, "MyModel": build, "optimizer": optimizer})
    assert re.findall(r"stow\.(load_\w+)\(.*?(?:key='(.*)')?\)", text) == SUGGESTED[kind]


def test_what_is_suggested_for_each_kept_file_runs():
    """Apart from the lines that need its model, which is not known here."""
    calls = []
    for path in sorted((Path(__file__).parents[1] / "golden").iterdir()):
        calls += re.findall(r":  (stow\.(?:load|verify)\(.*)", widgets.draw_checkpoint(str(path))[1])
        plt.close("all")
    assert len(calls) > 20
    for call in calls:
        eval(call, {"stow": stow})


def test_outside_jupyter_a_control_is_returned_and_the_widget_draws():
    assert 'data-control="views"' in lab.explore_slices()._repr_html_()
    assert len(lab.explore_quantization(torch.ones(99, 8)).data["weights"]) == 16
    lab.explore_checkpoint(lab.old_file("state_dict.pt"))
    assert [bool(plt.figure(number).get_label()) for number in plt.get_fignums()] == [True]
