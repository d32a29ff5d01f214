import copy

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

import torchstow as stow
from torchstow import IntxConfig, IntxTensor
from torchstow.lab.model import Transformer, tiny_transformer, tokens
from torchstow.quantize import calibration
from torchstow.quantize.statistics import InputStatistics


def distance(result, reference):
    return float((result.detach().float() - reference.detach()).norm() / reference.detach().norm())


@pytest.fixture
def quantized():
    model = tiny_transformer()
    stow.quantize_(model, IntxConfig())
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_only_weights_change(dtype):
    model = tiny_transformer().to(dtype)
    modules, keys = list(model.modules()), list(model.state_dict())
    stow.quantize_(model, IntxConfig(8))
    assert (list(model.modules()), list(model.state_dict())) == (modules, keys)
    assert all(isinstance(p, IntxTensor) != p.requires_grad == (p.ndim == 1) for p in model.parameters())
    assert model.head.weight is model.embed.weight
    assert distance(model(tokens()), tiny_transformer()(tokens())) < 0.04
    assert model(tokens(0, 4)).shape == (0, 4, 512)


def test_to_and_deepcopy_keep_the_tie(quantized):
    for model in (copy.deepcopy(quantized), copy.deepcopy(quantized).bfloat16().float().to("cpu")):
        assert isinstance(model.head.weight, IntxTensor)
        assert model.head.weight is model.embed.weight
        assert distance(model(tokens()), quantized(tokens())) < 0.03


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_round_trip(tmp_path, quantized, suffix):
    stow.save(quantized, tmp_path / f"q{suffix}")
    model = stow.load_model(Transformer, tmp_path / f"q{suffix}")
    assert model.head.weight is model.embed.weight
    assert not model.head.weight.requires_grad
    assert torch.equal(model(tokens()), quantized(tokens()))


def test_round_trip_through_stock_pytorch(saved, quantized):
    path, model = saved(quantized.state_dict()), Transformer()
    model.load_state_dict(torch.load(path), assign=True)
    assert torch.equal(model(tokens()), quantized(tokens()))
    assert not model.head.weight.requires_grad
    model(tokens()).sum().backward()
    assert model.norm.weight.grad.any()
    assert torch.equal(stow.load_model(Transformer, path)(tokens()), quantized(tokens()))


def test_a_float_checkpoint_replaces_quantized_weights(saved, quantized):
    stow.load_model(quantized, saved(tiny_transformer(1).state_dict()))
    assert torch.equal(quantized(tokens()), tiny_transformer(1)(tokens()))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_pytorchs_attention_layers(mode):
    model, x = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval(), torch.randn(2, 5, 32)
    before = model(x)
    report = stow.quantize_(model, IntxConfig(8))
    assert not report.skipped
    assert isinstance(model.self_attn.in_proj_weight, IntxTensor)
    with mode():
        assert 0 < distance(model(x), before) < 0.02


def test_the_most_specific_pattern_wins_and_the_report_says_why():
    model = tiny_transformer()
    model.pairs, original = nn.Bilinear(2, 2, 1), model.blocks[0].up.weight
    recipe = {"head": IntxConfig(8), "*": IntxConfig(4), "blocks.1": IntxConfig(2), "blocks.*.down": None}
    report = stow.quantize_(model, recipe, filter_fn=lambda module, name: name != "blocks.0.out")
    assert {layer.name.removesuffix(".weight"): layer.reason or layer.config.bits for layer in report} == {
        "embed": 8,
        "blocks.0.qkv": 4,
        "blocks.0.out": "excluded by filter_fn",
        "blocks.0.up": 4,
        "blocks.0.down": "no config selects it",
        "blocks.1.qkv": 2,
        "blocks.1.out": 2,
        "blocks.1.up": 2,
        "blocks.1.down": "no config selects it",
        "pairs": "no kernel for Bilinear.weight",
    }
    up = report["blocks.0.up"]
    assert (up.bytes_before, up.bytes_after) == (512 * 128 * 4, 512 * 128 * 4.5 / 8)
    assert up.error == pytest.approx(distance(model.blocks[0].up.weight.dequantize(), original), rel=1e-4)
    assert report["head"] is report["embed.weight"]


def test_a_tie_is_left_whole_if_one_of_its_layers_is_excluded():
    model = tiny_transformer()
    report = stow.quantize_(model, IntxConfig(), filter_fn=lambda module, name: name != "head")
    assert report["embed"].reason == "tied to head.weight: excluded by filter_fn"
    assert model.head.weight is model.embed.weight


def test_names_stay_text_in_html():
    report = stow.quantize_(nn.ModuleDict({"<b>": nn.Linear(2, 2)}), IntxConfig())
    assert "&lt;b&gt;" in report._repr_html_()


def test_quantizing_twice_warns_and_changes_nothing(quantized):
    weight = quantized.head.weight
    with pytest.warns(stow.TorchstowWarning, match="Nothing was quantized: already quantized"):
        stow.quantize_(quantized, IntxConfig(2))
    assert quantized.head.weight is weight


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"config": {"blocks.7": IntxConfig()}}, ValueError, "'blocks.7' matches no weight"),
        ({"config": 4}, TypeError, "Expected an IntxConfig"),
        ({"poison": True}, stow.PrecisionError, "'blocks.1.down.weight' holds NaN"),
        (
            {"poison": True, "calibration": [tokens()]},
            stow.PrecisionError,
            "'blocks.1.down.weight' holds NaN",
        ),
        ({"calibration": []}, ValueError, "examples are empty"),
        ({"calibration": 7}, TypeError, "list of batches"),
        ({"calibration": [tokens(), tokens() + 512]}, IndexError, "out of range"),
    ],
)
def test_a_failed_call_leaves_the_model_as_it_was(options, error, message):
    model, options = tiny_transformer().train(), {"config": IntxConfig(), **options}
    if options.pop("poison", False):
        model.blocks[1].down.weight.data[3, 3] = torch.nan
    before = list(model.parameters())
    with pytest.raises(error, match=message):
        stow.quantize_(model, **options)
    assert all(new is old for new, old in zip(model.parameters(), before, strict=True))
    assert all(module.training for module in model.modules())


class Tangle(nn.Module):
    """Layers that run out of order, twice, only sometimes, and never."""

    def __init__(self):
        super().__init__()
        self.last, self.twice, self.unused = nn.Linear(72, 40), nn.Linear(72, 72), nn.Linear(8, 8)
        self.first, self.expert, self.norm = Conv1D(72, 64), nn.Linear(72, 72), nn.BatchNorm1d(72)

    def forward(self, x):
        x = self.twice(self.twice(self.norm(self.first(x))).relu_())
        chosen = x[:, 0] > x[:, 1]
        return self.last(x.index_put((chosen,), x[chosen] + 0.01 * self.expert(x[chosen])))


def correlated(seed):
    mixing = torch.randn(8, 64, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(256, 8, generator=generator) @ mixing + 0.1 * torch.randn(256, 64, generator=generator)


@pytest.mark.parametrize(
    "config", [IntxConfig(), IntxConfig(2, 16, True), IntxConfig(3, None), IntxConfig(1)], ids=str
)
def test_calibration_lowers_the_error_on_other_inputs(config):
    original = Tangle()
    plain, calibrated = copy.deepcopy(original), copy.deepcopy(original)
    stow.quantize_(plain, config)
    batches = iter([(correlated(1),), {"x": correlated(2)}, correlated(3), correlated(4)[:0]])
    report = stow.quantize_(calibrated, config, calibration=batches)
    assert [layer.name for layer in report.quantized if not layer.calibrated] == ["unused.weight"]
    assert calibrated.first.weight.transposed
    assert calibrated.training
    assert calibrated.norm.num_batches_tracked == 0
    errors = [
        distance(model.eval()(correlated(9)), original.eval()(correlated(9))) for model in (calibrated, plain)
    ]
    assert errors[0] < 0.75 * errors[1]


def test_calibration_survives_inputs_that_are_all_zero():
    model = nn.Linear(64, 8)
    assert stow.quantize_(model, IntxConfig(), calibration=[torch.zeros(4, 64)])["weight"].error < 0.1


def test_calibration_keeps_its_statistics_within_the_budget(monkeypatch):
    held, gather = [], calibration._Calibrator.gather

    def measured(*args):
        gathered = gather(*args)
        held.append(sum(each.gram.nbytes for each in gathered.values()))
        return gathered

    monkeypatch.setattr(calibration._Calibrator, "gather", measured)
    monkeypatch.setattr(calibration, "MEMORY", 2 * InputStatistics.nbytes(32))
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(24)))
    stow.quantize_(model, IntxConfig(), calibration=[torch.randn(64, 32)])
    assert held == [8192] * 12


@pytest.mark.parametrize("widen", [nn.Module.double, lambda model: stow.to_dtype(model, torch.float64)])
def test_a_model_widened_to_float64_saves_and_loads(tmp_path, quantized, widen):
    stow.save(widen(quantized), tmp_path / "q.pt")
    weight = stow.load_model(Transformer, tmp_path / "q.pt").head.weight
    assert (type(weight), weight.dtype) == (IntxTensor, torch.float64)
    assert torch.equal(weight, quantized.head.weight)


def test_a_quantized_tie_is_loaded_without_unpacking_it(quantized, tmp_path, monkeypatch):
    stow.save(quantized, tmp_path / "model.pt")
    monkeypatch.setattr(stow.IntxTensor, "dequantize", lambda self: pytest.fail("it was unpacked"))
    loaded = stow.load_model(tiny_transformer, tmp_path / "model.pt")
    assert loaded.head.weight is loaded.embed.weight


class Failing(nn.Sequential):
    """Its nth call raises."""

    def forward(self, x):
        self.countdown -= 1
        if not self.countdown:
            raise RuntimeError("a bad batch")
        return super().forward(x)


@pytest.mark.parametrize("call", [1, 2, 4])
def test_an_error_in_any_pass_of_calibration_is_raised(call, monkeypatch):
    monkeypatch.setattr(calibration, "MEMORY", 1)
    model = Failing(*(nn.Linear(32, 32) for _ in range(6)))
    model.countdown = call
    with pytest.raises(RuntimeError, match="a bad batch"):
        stow.quantize_(model, IntxConfig(), calibration=[torch.randn(8, 32)])
    assert not any(isinstance(weight, IntxTensor) for weight in model.parameters())


def test_blocks_that_pass_things_on_in_a_dict_are_calibrated():
    class Block(nn.Linear):
        def forward(self, x, notes, number):
            notes[number + 1] = super().forward(x) + notes[number]
            return notes[number + 1]

    class Model(nn.ModuleList):
        def forward(self, x):
            notes = {0: x}
            for number, block in enumerate(self):
                x = block(x, notes, number)
            return x

    model = Model(Block(32, 32) for _ in range(6))
    assert all(
        layer.calibrated for layer in stow.quantize_(model, IntxConfig(), calibration=[torch.randn(64, 32)])
    )


@pytest.mark.parametrize("part", ["whole", "blocks"])
def test_a_compiled_model_calibrates_as_the_plain_one_does(part):
    plain, model, graphs = tiny_transformer(), tiny_transformer(), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    if part == "whole":
        model = torch.compile(model, backend=backend)
    else:
        model.blocks = nn.ModuleList(torch.compile(block, backend=backend) for block in model.blocks)
    for each in (plain, model):
        stow.quantize_(each, IntxConfig(), calibration=[tokens()])
    assert not graphs
    assert all(map(torch.equal, model.parameters(), plain.parameters()))


@pytest.mark.parametrize("widths", [{}, {"kdim": 32, "vdim": 48}], ids=["one projection", "three"])
def test_calibration_reaches_every_product_of_attention(widths):
    layer = nn.MultiheadAttention(64, 4, **widths)
    batch = tuple(torch.randn(50, 2, width) for width in (64, layer.kdim, layer.vdim))
    before = layer(*batch)[0]
    assert all(each.calibrated for each in stow.quantize_(layer, IntxConfig(8), calibration=[batch]))
    assert distance(layer(*batch)[0], before) < 0.03


class NoFloat64(TorchFunctionMode):
    """Apple's GPUs have none."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        assert not (isinstance(result, torch.Tensor) and result.dtype == torch.float64 and not result.is_cpu)
        return result


@pytest.mark.cuda
@pytest.mark.parametrize(
    "config", [IntxConfig(), IntxConfig(3, None, True), IntxConfig(rotate=True)], ids=str
)
def test_a_gpu_calibrates_as_well_as_the_cpu_without_float64(config):
    original, errors = Tangle().eval(), []
    for device in ("cpu", "cuda"):
        model = copy.deepcopy(original).to(device)
        with NoFloat64():
            stow.quantize_(model, config, calibration=[correlated(seed).to(device) for seed in (1, 2)])
        assert model.last.weight.codes.device.type == device
        errors.append(distance(model(correlated(9).to(device)).cpu(), original(correlated(9))))
    assert errors[1] < 1.3 * errors[0]


@pytest.mark.parametrize(
    ("moved", "bits", "remedy"),
    [
        (0, 4, None),
        (0.03, 4, "bits=8"),
        (0.03, 8, None),
        (0.03, 3, None),
        (0.002, 8, "in float"),
        (0.5, 4, None),
    ],
)
def test_training_a_dequantized_layer_is_never_undone_in_silence(moved, bits, remedy):
    layer = nn.Linear(256, 64)
    nn.init.normal_(layer.weight)
    stow.quantize_(layer, IntxConfig(4))
    start = stow.dequantize_(layer).weight.detach().clone()
    layer.weight.data += (update := moved * torch.randn_like(start))

    def kept(weight):
        without = IntxTensor.from_float(start, weight.config).dequantize()
        return float(((weight.dequantize() - without) * update).sum() / update.square().sum())

    if remedy:
        assert kept(IntxTensor.from_float(layer.weight, IntxConfig(bits))) < 0.8
        with pytest.raises(stow.PrecisionError, match=remedy):
            stow.quantize_(layer, IntxConfig(bits))
    else:
        assert stow.quantize_(layer, IntxConfig(bits)).quantized
        assert not moved or kept(layer.weight) > 0.7


def test_a_cast_after_dequantizing_is_no_update(quantized):
    assert stow.quantize_(stow.dequantize_(quantized).bfloat16().float(), IntxConfig()).quantized
