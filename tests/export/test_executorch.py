"""Everything here runs on the real ExecuTorch runtime."""

import os

import pytest
import torch
from torch import nn
from torch.export import Dim

import torchstow as stow
from exported import LENGTH, Calls, error, in_fresh_process, mlp, quantized
from packed_weights import RoundingPerToken
from torchstow import IntxConfig
from torchstow.export.targets import executorch
from torchstow.lab.model import tokens

pytestmark = [pytest.mark.torch_bound, pytest.mark.slow]

WITHOUT_US = """
from executorch.runtime import Runtime
program = Runtime.get().load_program(path)
(y,) = program.load_method("forward").execute([x])
assert "torchstow" not in sys.modules
"""


def export(model, x, folder, **options):
    return stow.export(model, x, folder / "model.pte", target="executorch", **options)


def test_a_transformer_stays_4_bit_and_runs_in_a_fresh_process_without_us(tmp_path):
    model, x = quantized(), tokens(2, 40, seed=1)
    report = export(model, tokens(), tmp_path, dynamic_shapes=LENGTH)
    with RoundingPerToken():
        wanted = model(x)
    assert error(in_fresh_process(WITHOUT_US, report.path, x), wanted) < 5e-3
    assert b"XnnpackBackend" in report.path.read_bytes()
    packed = sum(parameter.nbytes for parameter in model.parameters()) + model.embed.weight.nbytes
    assert packed < report.nbytes < packed + 60_000  # a byte for each code would add 160 kB
    assert len(report.checks) == 2
    assert "'embed.weight' is stored twice" in report.notes[0]


class Each(nn.Module):
    """Separate layers on one input, so that one slow export tries them all."""

    def __init__(self, linears, embeddings):
        super().__init__()
        self.linears, self.embeddings = nn.ModuleList(linears), nn.ModuleList(embeddings)

    def forward(self, x, *, indices):
        products = [layer(x[:, : layer.in_features].to(layer.weight.dtype)) for layer in self.linears]
        return products + [layer(indices) for layer in self.embeddings]


def linear(inputs, config, dtype=torch.float32):
    layer = nn.Linear(inputs, 21, dtype=dtype)
    with torch.no_grad():
        layer.weight[3] = 0
    quantized(layer, config).weight.scales[0, :, 3] = 0  # as other quantizers leave it
    return layer


def test_every_config_that_it_takes_is_computed_exactly(tmp_path):
    preset = IntxConfig.for_executorch
    linears = [
        linear(192, preset(group_size=96)),
        linear(100, preset(group_size=64)),
        linear(33, preset(4, None)),
        linear(33, IntxConfig(8, None, positive_scales=True, scale_dtype=torch.float32)),
        linear(64, preset(), torch.bfloat16),
    ]
    embeddings = [quantized(nn.Embedding(512, 37), c) for c in (IntxConfig(1, 8), IntxConfig(6, None, True))]
    model, x = Each(linears, embeddings).eval(), torch.randn(6, 192)
    report = export(model, x, tmp_path, kwargs={"indices": tokens()})
    outputs = executorch.load(report.path)(executorch.Inputs((x,), {"indices": tokens()}))
    with RoundingPerToken():
        expected = model(x, indices=tokens())
    for got, wanted in zip(outputs, expected, strict=True):
        assert got.dtype == wanted.dtype
        assert error(got, wanted) < (1e-5 if got.dtype == torch.float32 else 2e-3)


def test_a_float_network_with_convolutions_and_state(tmp_path):
    def step(self, x):
        self.total += 1
        return self.layers(x) * self.total

    layers = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16, 5))
    model = Calls(step, layers=layers)
    model.register_buffer("total", torch.full((1,), 7.0))
    report = export(model, torch.randn(2, 3, 4, 4), tmp_path, dynamic_shapes=({0: Dim("n", max=4)},))
    assert report.error < 1e-5


@pytest.mark.parametrize(
    ("config", "reason", "remedy"),
    [
        (IntxConfig(), "negative scales", ""),
        (IntxConfig(4, 64, zero_point=True), "drop the zero points", "group_size=64"),
        (IntxConfig(3), "4 and 8 bits only", ""),
        (IntxConfig(8), "8 bits only per channel", "bits=8, group_size=None"),
        (IntxConfig(4, 16), "multiples of 32", ""),
        (IntxConfig(positive_scales=True, scale_dtype=torch.float32), "to bfloat16", ""),
    ],
)
def test_others_are_refused_with_the_config_that_works(tmp_path, config, reason, remedy):
    with pytest.raises(stow.ExportError, match=rf"'\d.weight' .*{reason}.*for_executorch\({remedy}\)"):
        export(mlp(config), torch.randn(4, 64), tmp_path)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "config", [IntxConfig(), IntxConfig(zero_point=True)], ids=["negative scales", "zeros"]
)
def test_what_we_refuse_does_go_wrong_and_the_check_would_catch_it(tmp_path, monkeypatch, config):
    monkeypatch.setattr(executorch, "_objection", lambda weight: None)
    with pytest.raises(stow.ExportError, match="does not compute what the model does"):
        export(mlp(config)[:1], torch.randn(4, 64), tmp_path)


def test_a_dynamic_dimension_needs_a_bound(tmp_path):
    with pytest.raises(stow.ExportError, match="dimension 0 of 'input' has no upper bound"):
        export(mlp(), torch.randn(4, 64), tmp_path, dynamic_shapes=({0: Dim("n")},))
