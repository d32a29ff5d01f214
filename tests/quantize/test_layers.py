"""Convolutions and recurrent layers are quantized, saved, loaded and compiled like any other weight."""

import copy

import pytest
import torch
from torch import nn

import torchstow as stow
from layer_kinds import CONVOLUTIONS, LAYERS, RECURRENT, built, first_output
from torchstow import IntxConfig, IntxTensor

EVERYTHING = {"**": IntxConfig(bits=4)}


def matrices(model):
    return {name: weight for name, weight in model.named_parameters() if weight.ndim > 1}


def quantized(kind, recipe=EVERYTHING):
    model, x = built(kind)
    stow.quantize_(model, recipe)
    return model, x


@pytest.mark.parametrize(
    "config", [IntxConfig(4), IntxConfig(8, None, zero_point=True), IntxConfig(12, weight_only=True)], ids=str
)
@pytest.mark.parametrize("kind", [*CONVOLUTIONS, *RECURRENT])
def test_a_layer_computes_with_exactly_its_rounded_values(kind, config):
    original, x = built(kind)
    report = stow.quantize_(model := copy.deepcopy(original), {"**": config})
    assert not report.skipped
    assert all(0 < layer.error < 2 / 2**config.bits for layer in report)
    assert all(isinstance(weight, IntxTensor) for weight in matrices(model).values())
    twin = stow.dequantize_(copy.deepcopy(model))
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            torch.testing.assert_close(first_output(model(x)), first_output(twin(x)), atol=1e-6, rtol=0)
    wanted = first_output(original(x))
    assert (first_output(model(x)) - wanted).norm() < 2 / 2**config.bits * wanted.norm()


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_a_cell_runs_as_linear_layers_do(kind):
    cell, x = kind(40, 32), torch.randn(3, 40)
    wanted = first_output(cell(x))
    assert len(stow.quantize_(cell, IntxConfig(bits=8)).quantized) == 2
    assert 0 < (first_output(cell(x)) - wanted).norm() < 0.02 * wanted.norm()


@pytest.mark.parametrize("shape", [(2, 96, 3, 3), (1, 96, 5, 4), (96, 3, 3)])
@pytest.mark.parametrize("padding", [0, 1, "valid"])
def test_a_weight_that_is_larger_than_its_input_is_never_unpacked_whole(shape, padding, monkeypatch):
    layer, x = nn.Conv2d(96, 1300, 3, padding=padding), torch.randn(shape)
    stow.quantize_(layer, EVERYTHING)
    wanted = stow.dequantize_(copy.deepcopy(layer))(x)
    monkeypatch.setattr(IntxTensor, "dequantize", lambda self: pytest.fail("it was unpacked"))
    torch.testing.assert_close(layer(x), wanted)


@pytest.mark.parametrize("kind", [nn.Conv1d, nn.Conv2d, nn.Conv3d])
@pytest.mark.parametrize(
    "how", [{"stride": 2, "padding": 1}, {"padding": "same", "dilation": 2}, {"kernel_size": 2, "padding": 2}]
)
def test_a_convolution_at_a_few_places_is_a_product_with_the_packed_weight(kind, how, monkeypatch):
    layer = kind(40, 48, **{"kernel_size": 3} | how)
    x = torch.randn(1, 40, *[3] * len(layer.stride))
    stow.quantize_(layer, EVERYTHING)
    wanted = stow.dequantize_(copy.deepcopy(layer))(x)
    monkeypatch.setattr(IntxTensor, "look_up", lambda *_: pytest.fail("it was unpacked"))
    torch.testing.assert_close(layer(x), wanted, check_stride=True)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", LAYERS)
def test_on_a_gpu_it_computes_what_it_does_on_the_cpu(kind):
    model, x = quantized(kind)
    wanted = first_output(model(x))
    assert (first_output(model.cuda()(x.cuda())).cpu() - wanted).norm() < 0.005 * wanted.norm()
    assert all(isinstance(weight, IntxTensor) for weight in matrices(model).values())


def test_an_lstm_takes_a_packed_sequence():
    model, x = quantized("lstm")
    packed = nn.utils.rnn.pack_padded_sequence(x, [5, 3])
    twin = stow.dequantize_(copy.deepcopy(model))
    assert torch.equal(model(packed)[0].data, twin(packed)[0].data)


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
@pytest.mark.parametrize("kind", LAYERS)
def test_a_model_a_file_and_a_load_give_the_same_weights(kind, suffix, tmp_path):
    model, x = built(kind)
    stow.save(model, source := tmp_path / f"float{suffix}")
    stow.quantize_(model, EVERYTHING)
    stow.save(model, saved := tmp_path / f"saved{suffix}")
    converted = stow.convert(source, tmp_path / f"converted{suffix}", quantize=EVERYTHING)
    assert not stow.diff(saved, converted)
    assert {each.name for each in stow.diff(source, converted)} == matrices(model).keys()
    build = LAYERS[kind][0]
    for other in (
        stow.load_model(build, saved),
        stow.load_model(build(), converted, mmap=True),
        stow.load_model(build, source, quantize=EVERYTHING),
    ):
        assert all(isinstance(weight, IntxTensor) for weight in matrices(other).values())
        assert torch.equal(first_output(other(x)), first_output(model(x)))


def test_a_norm_over_several_dimensions_is_no_convolution_in_a_file_either(tmp_path):
    stow.save(nn.Sequential(nn.Conv2d(128, 64, 3), nn.LayerNorm((64, 2, 2))), tmp_path / "float.pt")
    small = stow.load(stow.convert(tmp_path / "float.pt", tmp_path / "small.pt", quantize=EVERYTHING))
    assert [name for name, weight in small.items() if isinstance(weight, IntxTensor)] == ["0.weight"]


@pytest.mark.parametrize("kind", ["conv1d", "grouped", "transposed", "lstm"])
def test_gradients_reach_the_input_and_the_bias(kind):
    model, x = quantized(kind)
    twin, x = stow.dequantize_(copy.deepcopy(model)), x.requires_grad_()

    def gradients(layer):
        biases = [bias for bias in layer.parameters() if bias.ndim == 1]
        return torch.autograd.grad(first_output(layer(x)).square().sum(), [x, *biases])

    torch.testing.assert_close(gradients(model), gradients(twin))


def test_the_backward_pass_keeps_no_float_copy_of_a_filter():
    (model, x), kept = quantized("conv2d"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor), lambda _: None):
        model(x.requires_grad_())
    assert [type(tensor) for tensor in kept if tensor.shape == model.weight.shape] == [IntxTensor]


@pytest.mark.parametrize("kind", ["conv2d", "gru"])
def test_it_stays_packed_when_it_is_cast_copied_or_moved(kind):
    model, x = quantized(kind)
    wanted = first_output(model(x))
    half = copy.deepcopy(model).to(torch.bfloat16)
    half.load_state_dict(model.state_dict())
    assert all(isinstance(weight, IntxTensor) for weight in matrices(half).values())
    with torch.autocast("cpu"):
        mixed = first_output(model(x))
    for got in (first_output(half(x.bfloat16())), mixed):
        assert (got - wanted).norm() < 0.02 * wanted.norm()
    assert first_output(model.to("meta")(x.to("meta"))).shape == wanted.shape


def test_a_convolution_takes_channels_last():
    model, x = quantized("conv2d")
    wanted, last = model(x), torch.channels_last
    torch.testing.assert_close(model.to(memory_format=last)(x.to(memory_format=last)), wanted)
    assert isinstance(model.weight, IntxTensor)


@pytest.mark.parametrize(
    "use",
    [
        lambda w: w[1],
        lambda w: w[torch.tensor([2, 0])],
        lambda w: w[:, 1:3],
        lambda w: w.transpose(1, 2),
        lambda w: w.permute(0, 2, 1),
        lambda w: w.flatten(1),
        lambda w: torch.bmm(torch.ones(20, 2, 8), w),
        lambda w: torch.bmm(w, torch.ones(20, 5, 2)),
        lambda w: torch.ones(2, 8) @ w,
    ],
)
def test_filters_of_three_dimensions_are_not_taken_for_a_stack(use):
    weight = IntxTensor.from_float(torch.randn(20, 8, 5), IntxConfig(), flattened=True)
    assert torch.equal(use(weight), use(weight.dequantize()))


@pytest.mark.parametrize("config", [IntxConfig(), IntxConfig(rotate=True)], ids=str)
def test_calibration_takes_a_model_that_has_them(config):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.gru, self.linear = nn.Conv1d(32, 32, 3), nn.GRU(32, 32), nn.Linear(32, 32)

        def forward(self, x):
            return self.linear(self.gru(self.conv(x).permute(2, 0, 1))[0])

    model, (samples, x) = Tagger(), torch.randn(2, 16, 32, 20)
    wanted = model(x)
    assert not stow.quantize_(model, {"**": config}, calibration=[samples]).skipped
    assert (model(x) - wanted).norm() < 0.15 * wanted.norm()


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "grad"), [("inductor", False), ("aot_eager", True)])
def test_convolutions_compile_to_one_graph(backend, grad):
    model = nn.Sequential(nn.Conv1d(8, 32, 3), nn.ReLU(), nn.ConvTranspose1d(32, 16, 4, groups=2))
    stow.quantize_(model, EVERYTHING)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    with torch.set_grad_enabled(grad):
        for x in (torch.randn(2, 8, 9), torch.randn(3, 8, 11)):
            torch.testing.assert_close(compiled(x), model(x))


@pytest.mark.slow
def test_a_compiled_model_may_have_an_lstm():
    model, x = quantized("lstm")
    compiled = torch.compile(lambda x: model(x.relu())[0] + 1, backend="aot_eager")
    torch.testing.assert_close(compiled(x), model(x.relu())[0] + 1)
