"""Convolutions and recurrent layers reach every traced target as integers."""

import onnx
import pytest
import torch
from torch import nn
from torch.export import Dim

import torchstow as stow
from exported import Calls, error, quantized
from layer_kinds import CONVOLUTIONS, built, first_output
from torchstow import IntxConfig
from torchstow.export.targets import executorch

pytestmark = pytest.mark.slow
PER_CHANNEL = IntxConfig.for_executorch(bits=8, group_size=None)


class Each(nn.Module):
    """Separate layers, so that one slow export tries them all."""

    def __init__(self, kinds):
        super().__init__()
        layers, self.example = zip(*map(built, kinds), strict=True)
        self.layers = nn.ModuleList(layers)

    def forward(self, *inputs):
        return [first_output(layer(x)) for layer, x in zip(self.layers, inputs, strict=True)]


def cnn():
    def forward(self, x):
        x = self.norm(self.stem(x)).relu()
        return self.head((self.second(self.first(x).relu()) + x).mean((2, 3)))

    layers = {name: nn.Conv2d(96, 96, 3, padding=1) for name in ("first", "second")}
    return Calls(
        forward, stem=nn.Conv2d(3, 96, 3), norm=nn.BatchNorm2d(96), head=nn.Linear(96, 600), **layers
    )


@pytest.mark.parametrize("target", ["torch", "onnx"])
def test_each_kind_is_computed_as_in_eager(target, tmp_path):
    recipe = {"**": IntxConfig(4), "0": IntxConfig(3, 8, zero_point=True), "1": IntxConfig(8, None)}
    model = quantized(Each([*CONVOLUTIONS, "gru"]), recipe)
    report = stow.export(model, model.example, tmp_path / "artifact", target=target)
    assert report.error < 1e-5
    assert not any("slow" in note for note in report.notes)


@pytest.mark.parametrize("target", ["onnx", pytest.param("executorch", marks=pytest.mark.torch_bound)])
def test_a_cnn_stays_small_and_takes_any_batch(target, tmp_path):
    model, shapes = quantized(cnn()), ({0: Dim("batch", max=8)},)
    report = stow.export(
        model, torch.randn(2, 3, 8, 8), tmp_path / "cnn", target=target, dynamic_shapes=shapes
    )
    assert len(report.checks) == 2
    assert report.error < 0.02
    assert report.nbytes < sum(weight.nbytes for weight in model.parameters()) + 60_000  # floats add 500 kB
    assert not any("slow" in note for note in report.notes)


def test_an_lstm_reaches_onnx_as_integers_and_takes_any_length(tmp_path):
    model = quantized(Calls(lambda self, x: self.rnn(x)[0], rnn=nn.LSTM(160, 160)), IntxConfig())
    path, shapes = tmp_path / "m.onnx", ({0: Dim("length")},)
    report = stow.export(model, torch.randn(3, 2, 160), path, target="onnx", dynamic_shapes=shapes)
    assert (len(report.checks), report.error < 1e-5) == (2, True)
    assert report.nbytes < sum(weight.nbytes for weight in model.parameters()) + 60_000  # floats add 700 kB
    assert "LSTM" in [node.op_type for node in onnx.load(path).graph.node]


@pytest.mark.torch_bound
def test_xnnpack_takes_what_it_can_and_the_report_names_the_rest(tmp_path):
    model = Each(["depthwise", "transposed", "conv1d", "conv2d", "grouped", "transposed1d"])
    model.layers[5].weight.data[0] = 0  # an input that it ignores must not set the others' scale
    model.example = tuple(x[0] if i == 3 else x for i, x in enumerate(model.example))  # one without a batch
    quantized(model, {"**": PER_CHANNEL})
    report = stow.export(model, model.example, tmp_path / "m.pte", target="executorch")
    assert "no integer kernel for 'layers.0.weight', 'layers.1.weight', so" in report.notes[-1]
    outputs = executorch.load(report.path)(executorch.Inputs(model.example, {}))
    errors = [error(got, wanted) for got, wanted in zip(outputs, model(*model.example), strict=True)]
    assert [each > 1e-4 for each in errors] == [False, False, True, True, True, True]  # rounded inputs
    assert max(errors) < 0.015


@pytest.mark.torch_bound
def test_a_convolution_that_xnnpack_cannot_take_is_refused_with_the_config_that_works(tmp_path):
    model, x = built("conv2d")
    with pytest.raises(stow.ExportError, match=r"8 bits per channel.*\(bits=8, group_size=None\)"):
        stow.export(quantized(model), x, tmp_path / "m.pte", target="executorch")
