import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchstow as stow
from exported import error
from torchstow import IntxConfig
from torchstow.lab.model import Transformer, tiny_transformer, tokens
from torchstow.quant import rotation
from torchstow.quant.backends import native, reference
from torchstow.quantize import calibration


def with_outliers(count, columns):
    x = torch.randn(count, columns)
    x[:, ::29] *= 40
    return x


def rotated(columns=100, **settings):
    layer = nn.Linear(columns, 40)
    stow.quantize_(layer, IntxConfig(**settings, rotate=True), calibration=[with_outliers(300, columns)])
    return layer


@pytest.mark.parametrize("columns", [1, 7, 64, 100, 191])
def test_the_rotation_is_symmetric_and_its_own_inverse(columns):
    matrix = rotation.hadamard(torch.eye(columns))
    assert torch.equal(matrix, matrix.T)
    torch.testing.assert_close(matrix @ matrix, torch.eye(columns))
    assert matrix[0].count_nonzero() == min(64, 1 << columns.bit_length() - 1)


@pytest.mark.parametrize("path", native.available_paths() or ["scalar"])
@pytest.mark.parametrize("columns", [7, 64, 100, 191])
@pytest.mark.parametrize("bits", [1, 3, 4, 5, 8])
@torch.no_grad()
def test_each_kernel_agrees_with_the_reference(path, columns, bits):
    layer, rows = rotated(columns, bits=bits, zero_point=bits == 3), torch.tensor([39, 0, 17])
    weight = layer.weight
    with native.using_path(path):
        for x in (with_outliers(count, columns) for count in (1, 9)):
            inputs = rotation.rotate_inputs(x, weight.input_scales)
            expected = reference.linear(
                inputs, weight.codes, weight.scales, weight.zeros, layer.bias, *weight._geometry
            )
            torch.testing.assert_close(layer(x), expected, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(F.embedding(rows, weight), weight.dequantize()[rows])


@pytest.mark.parametrize("bits", [4, 8])
def test_it_removes_most_of_the_error_that_outliers_cause(bits):
    original, x = nn.Linear(256, 64), with_outliers(200, 256)
    plain, turned = copy.deepcopy(original), copy.deepcopy(original)
    stow.quantize_(plain, IntxConfig(bits))
    stow.quantize_(turned, IntxConfig(bits, rotate=True), calibration=[with_outliers(1000, 256)])
    assert error(turned(x), original(x)) < 0.5 * error(plain(x), original(x))


def test_gradients_are_those_of_the_dequantized_weight():
    layer, x, upstream = rotated(), with_outliers(3, 100).requires_grad_(), torch.randn(3, 40)
    layer(x).backward(upstream)
    torch.testing.assert_close(x.grad, upstream @ layer.weight.dequantize())


@pytest.fixture
def model():
    model = tiny_transformer(depth=2)
    stow.quantize_(model, IntxConfig(rotate=True), calibration=[tokens()])
    return model


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_a_tied_model_round_trips(model, tmp_path, suffix):
    stow.save(model, tmp_path / f"model{suffix}")
    loaded = stow.load_model(Transformer, tmp_path / f"model{suffix}")
    assert loaded.head.weight is loaded.embed.weight
    assert loaded.head.weight.config.rotate
    assert torch.equal(loaded(tokens()), model(tokens()))


@pytest.mark.slow
def test_it_compiles_without_a_graph_break(model):
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(tokens()), model(tokens()))


def test_without_calibration_each_way_in_says_what_to_call(tmp_path):
    config, path = IntxConfig(rotate=True), tmp_path / "float.pt"
    stow.save(tiny_transformer(), path)
    for call in (
        lambda: stow.quantize_(tiny_transformer(), config),
        lambda: stow.load_model(Transformer, path, quantize=config),
        lambda: stow.convert(path, tmp_path / "small.pt", quantize=config),
    ):
        with pytest.raises(
            (ValueError, stow.UnsupportedError), match=r"calibration need|needs calibration"
        ) as info:
            call()
        assert "torchstow." in str(info.value)  # what to call instead
    assert list(tmp_path.iterdir()) == [path]


def test_calibration_runs_each_layer_as_often_however_deep_the_model_is(monkeypatch):
    monkeypatch.setattr(calibration, "MEMORY", 20_000)

    def most_runs(depth):
        runs = [0] * depth

        class Block(nn.Linear):
            def forward(self, x):
                runs[self.number] += 1
                return super().forward(x).tanh()

        model = nn.Sequential(*(Block(32, 32) for _ in range(depth)))
        for number, block in enumerate(model):
            block.number = number
        stow.quantize_(model, IntxConfig(rotate=True), calibration=[torch.randn(64, 32)])
        return max(runs)

    assert most_runs(40) == most_runs(10)
