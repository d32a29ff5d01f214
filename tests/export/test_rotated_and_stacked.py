"""Each target that traces a model computes rotated weights and stacks of experts as eager does."""

import os
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn

import torchstow as stow
from exported import Calls
from torchstow import IntxConfig, IntxTensor
from torchstow.export import lowering

pytestmark = pytest.mark.slow
TARGETS = ["torch", "aoti", pytest.param("executorch", marks=pytest.mark.torch_bound), "onnx"]


def model_and_example():
    def forward(self, tokens):
        hidden = self.layer(self.table(tokens))
        return hidden, torch.bmm(hidden, self.experts.mT)

    experts = IntxTensor.from_float(torch.randn(2, 16, 32), IntxConfig.for_executorch())
    layers = {"table": nn.Embedding(50, 96), "layer": nn.Linear(96, 32)}
    model, tokens = Calls(forward, **layers, experts=nn.Parameter(experts, False)), torch.randint(50, (2, 9))
    stow.quantize_(model, IntxConfig(positive_scales=True, rotate=True), calibration=[tokens])
    return model, tokens


@pytest.mark.parametrize("target", TARGETS)
def test_the_artifact_agrees_with_eager_and_holds_nothing_private(target, tmp_path):
    model, tokens = model_and_example()
    assert model.table.weight.config.rotate
    report = stow.export(model, tokens, tmp_path / "artifact", target=target)
    assert report.error < 0.02
    data = report.path.read_bytes()  # no target compresses
    assert tokens.numpy().tobytes() not in data
    if target != "aoti" or sys.platform == "linux":
        folders = [Path(__file__).parent, Path(stow.__file__).parent, sys.prefix, tempfile.gettempdir()]
        assert [folder for folder in folders if os.fsencode(os.path.join(folder, "")) in data] == []


def test_an_artifact_that_forgot_to_rotate_would_be_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(lowering, "_hadamard", lambda add, weight, x: x)
    with pytest.raises(stow.ExportError, match="does not compute what the model does"):
        stow.export(*model_and_example(), tmp_path / "model.onnx", target="onnx")
