"""An artifact that computes something else is refused, rounding is not, and a refusal loses nothing."""

import copy
import os
import sys
import threading

import pytest
import torch
from torch import nn
from torch.export import Dim

import torchstow as stow
from exported import Calls, mlp, quantized
from torchstow.export import checks
from torchstow.export.targets import pt2
from torchstow.export.trace import Inputs
from torchstow.lab.model import tiny_transformer, tokens


def compare(model, artifact, x):
    with torch.no_grad():
        return checks.compare(model, lambda inputs: [artifact(*inputs.args)], [Inputs((x,), {})])[0]


@pytest.fixture(scope="module")
def transformer():
    return quantized(tiny_transformer(), stow.IntxConfig(zero_point=True))


def test_activations_that_round_the_other_way_pass(transformer):
    other = copy.deepcopy(transformer)
    other.embed.register_forward_hook(lambda module, args, x: x + 1e-4 * torch.randn_like(x))
    check = compare(transformer, other, tokens())
    assert 3e-3 < check.error < check.tolerance < 0.06


@pytest.mark.parametrize(
    "fault",
    [
        lambda model: model.blocks[1].down.weight.zeros.zero_(),
        lambda model: model.blocks[0].up.weight.scales.mul_(1.1),
        lambda model: model.blocks[0].down.bias.zero_(),
        lambda model: model.frequencies.mul_(0.5),
        lambda model: model.head.register_forward_hook(lambda m, a, y: y.index_fill(-1, torch.tensor(7), 0)),
        lambda model: model.head.register_forward_hook(
            lambda m, a, y: y.masked_fill(y == y.max(), torch.nan)
        ),
        lambda model: model.head.register_forward_hook(lambda m, a, y: y.double()),
    ],
    ids=["zero points", "scales", "bias", "positions", "one logit", "one NaN", "dtype"],
)
def test_a_fault_in_one_place_fails(transformer, fault):
    broken = copy.deepcopy(transformer)
    with torch.no_grad():
        fault(broken)
    with pytest.raises(stow.ExportError, match="does not compute what the model does"):
        compare(transformer, broken, tokens())


def test_a_float_model_is_held_to_float_tolerance():
    model = tiny_transformer(depth=1)
    assert compare(model, lambda x: model(x) * (1 + 1e-6), tokens()).tolerance == 1e-4
    with pytest.raises(stow.ExportError, match=r"relative error of 0\.001"):
        compare(model, lambda x: model(x) * 1.001, tokens())


@pytest.mark.parametrize("mask", [-torch.inf, torch.finfo().min])
def test_masked_values_do_not_hide_an_error(mask):
    model = Calls(lambda self, x: x.masked_fill(x < 0, mask))
    x = torch.randn(64)
    assert compare(model, lambda x: model(x * (1 + 1e-6)), x).error > 0
    with pytest.raises(stow.ExportError):
        compare(model, lambda x: model(x * 1.01), x)


def test_integer_outputs():
    model = Calls(lambda self, x: x.argsort())
    with pytest.raises(stow.ExportError):
        compare(model, lambda x: model(-x), torch.randn(8))


@pytest.mark.parametrize(
    ("example", "size", "second"),
    [(8, Dim("n"), 9), (8, Dim("n", max=8), 7), (8, 4 * Dim("n", max=9), 12), (8, Dim.AUTO, 9)],
)
def test_the_second_shape_is_in_range(tmp_path, example, size, second):
    model = Calls(lambda self, x: x.cumsum(0))
    report = stow.export(model, torch.randn(example), tmp_path / "model.pt2", dynamic_shapes=({0: size},))
    assert report.checks[1].shapes == ((second,),)


def test_the_second_shape_keeps_to_what_tracing_assumed(tmp_path):
    model = Calls(lambda self, x: x.view(-1, 4) * 2 if x.shape[0] % 4 == 0 else x)
    report = stow.export(model, torch.randn(8), tmp_path / "model.pt2", dynamic_shapes=({0: Dim.AUTO},))
    assert report.checks[1].shapes == ((16,),)


def only_right_for_the_example(self, x):
    return x / (8 if torch.compiler.is_exporting() else len(x))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Calls(only_right_for_the_example), r"for inputs \[9\], output 0"),
        (Calls(lambda self, x: x + torch.randn_like(x)), "different outputs for the same inputs"),
        (Calls(lambda self, x: x if x.sum() > 0 else -x), "could not trace"),
        (Calls(lambda self, x: x * torch.nan), "returns NaN"),
        (Calls(lambda self, x: object()), r"returns no tensor, only output \(object\)"),
        (Calls(lambda self, x: x, lock=threading.Lock()), "deepcopy failed"),
        (nn.Linear(3, 3), "does not run on the example"),
        (nn.Linear(8, 3, device="meta"), "'weight', 'bias' are on the meta device"),
        (Calls(lambda self, x: x, odd=torch.ones(1).as_subclass(type("Odd", (torch.Tensor,), {}))), "'Odd'"),
    ],
)
def test_a_refusal_leaves_the_old_file_and_nothing_else(tmp_path, model, message):
    path = tmp_path / "model.pt2"
    path.write_bytes(b"old")
    with pytest.raises(stow.ExportError, match=message):
        stow.export(model, torch.ones(8), path, dynamic_shapes=({0: Dim("n")},))
    assert (os.listdir(tmp_path), path.read_bytes()) == (["model.pt2"], b"old")


def test_a_damaged_artifact_is_not_put_in_place(tmp_path, monkeypatch):
    monkeypatch.setattr(pt2, "write", lambda traced, path: [path.write_text("half")][:0])
    with pytest.raises(stow.ExportError, match="does not run"):
        stow.export(mlp(), torch.ones(1, 64), tmp_path / "model.pt2")
    assert not os.listdir(tmp_path)


def test_missing_tools_come_with_a_remedy(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "executorch.exir", None)
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(stow.ExportError, match=r"pip install 'torchstow\[executorch\]'"):
        stow.export(mlp(), torch.ones(1, 64), tmp_path / "model.pte", target="executorch")
    with pytest.raises(stow.ExportError, match=r"needs a C\+\+ compiler, and 'no-such-compiler'"):
        stow.export(mlp(), torch.ones(1, 64), tmp_path / "model.pt2", target="aoti")


def test_bad_arguments(tmp_path):
    model, x, path = nn.ReLU(), torch.ones(1), tmp_path / "model.pt2"
    with pytest.raises(ValueError, match=r"'torch', 'aoti', 'executorch', 'onnx', .*, not 'tflite'"):
        stow.export(model, x, path, target="tflite")
    with pytest.raises(ValueError, match="named for target='executorch'"):
        stow.export(model, x, tmp_path / "model.pte")
    with pytest.raises(TypeError, match="go in kwargs"):
        stow.export(model, {"input": x}, path)
    with pytest.raises(TypeError, match="Module, not OrderedDict"):
        stow.export(model.state_dict(), x, path)
    with pytest.raises(FileNotFoundError, match="create it first"):
        stow.export(model, x, tmp_path / "missing" / "model.pt2")


def test_a_check_that_proves_little_says_so(tmp_path):
    chaotic = Calls(lambda self, x: (1000 * self.layers(x)).sin(), layers=mlp())
    assert "proves little" in stow.export(chaotic, torch.randn(16, 64), tmp_path / "model.pt2").notes[-1]
