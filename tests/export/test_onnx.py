import copy

import onnx
import onnxruntime
import pytest
import torch
import transformers
from torch import nn
from torch.export import Dim

import torchstow as stow
from exported import LENGTH, Calls, error, mlp, quantized
from torchstow import IntxConfig, hf
from torchstow.export.targets import onnx as target
from torchstow.lab.model import tiny_transformer, tokens

pytestmark = pytest.mark.slow


def run(path, *values):
    session = onnxruntime.InferenceSession(path)
    feed = {each.name: value.numpy() for each, value in zip(session.get_inputs(), values, strict=True)}
    return torch.from_numpy(session.run(None, feed)[0])


@pytest.mark.parametrize(
    "config",
    [IntxConfig(), IntxConfig(8), IntxConfig(3, 48, True), IntxConfig(6, None, True), IntxConfig(1, 256)],
    ids=str,
)
def test_every_weight_keeps_its_exact_value(config, tmp_path):
    def both(self, rows):
        return torch.stack([self.table(rows), self.layer(torch.eye(100)).T])

    model = Calls(both, table=nn.Embedding(40, 100), layer=nn.Linear(100, 40, bias=False))
    model.layer.weight = model.table.weight
    quantized(model, config)
    report = stow.export(model, torch.arange(40), tmp_path / "model.onnx", target="onnx")
    assert any("next larger" in note for note in report.notes) == (config.bits not in (4, 8))
    for values in run(report.path, torch.arange(40)):
        torch.testing.assert_close(values, model.table.weight.dequantize())


@pytest.mark.parametrize("config", [None, IntxConfig(), IntxConfig(rotate=True)], ids=str)
def test_a_transformer_takes_any_length_and_stays_packed(config, tmp_path):
    model = tiny_transformer(depth=1).eval()
    if config:
        stow.quantize_(model, config, calibration=[tokens()])
    report = stow.export(model, tokens(2, 8), tmp_path / "model.onnx", target="onnx", dynamic_shapes=LENGTH)
    assert len(report.checks) == 2
    assert error(run(report.path, tokens(2, 31)), model(tokens(2, 31))) < (0.03 if config else 1e-4)
    assert report.nbytes < sum(weight.nbytes for weight in model.parameters()) + 60_000
    operators = [node.op_type for node in onnx.load(report.path).graph.node]
    assert operators.count("MatMulNBits") == (5 if config else 0)


def test_what_the_runtime_cannot_take_is_refused_with_a_remedy(tmp_path):
    x, path = torch.randn(2, 64), tmp_path / "model.onnx"
    with pytest.raises(stow.ExportError, match=r"multiples of 16.*IntxConfig\(bits=4\)"):
        stow.export(mlp(IntxConfig(4, 8)), x, path, target="onnx")
    with pytest.raises(stow.ExportError, match=r"bfloat16.*to_dtype"):
        stow.export(mlp().bfloat16(), x.bfloat16(), path, target="onnx")
    assert not list(tmp_path.iterdir())


def test_without_the_runtime_the_report_says_that_nothing_was_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(target, "find_spec", lambda name: None if name == "onnxruntime" else name)
    report = stow.export(mlp(), torch.randn(2, 64), tmp_path / "model.onnx", target="onnx")
    assert not report.checks
    assert "pip install onnxruntime" in report.notes[0]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_takes_any_batch_and_length(kind, tmp_path):
    model = Calls(lambda self, x: self.rnn(x)[0][:, -1], rnn=kind(8, 16, batch_first=True))
    shapes = ({0: Dim("batch"), 1: Dim("length")},)
    report = stow.export(
        model, torch.randn(1, 5, 8), tmp_path / "m.onnx", target="onnx", dynamic_shapes=shapes
    )
    x = torch.randn(4, 11, 8)
    assert error(run(report.path, x), model(x)) < 1e-5
    assert kind.__name__ in [node.op_type for node in onnx.load(report.path).graph.node]


def test_large_weights_go_beside_the_model_and_are_replaced_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr(target, "_LARGEST_FILE", 10_000)
    (tmp_path / "m.onnx.0123abcd.data").write_bytes(b"another model's")
    x = torch.randn(2, 64)
    for outputs, files in [(64, 2), (64, 2), (2, 1)]:
        model = nn.Linear(64, outputs).eval()
        report = stow.export(model, x, tmp_path / "m.onnx", target="onnx")
        assert error(run(report.path, x), model(x)) < 1e-5
        ours = [file for file in tmp_path.iterdir() if "0123abcd" not in file.name]
        assert (len(ours), report.nbytes) == (files, sum(file.stat().st_size for file in ours))
        assert all(file.name in str(report) for file in ours)
    assert (tmp_path / "m.onnx.0123abcd.data").exists()


@pytest.mark.cuda
@pytest.mark.parametrize("config", [None, IntxConfig()], ids=str)
def test_a_model_on_a_gpu_is_exported_for_the_cpu_and_stays_there(config, tmp_path):
    model = (quantized(config=config) if config else tiny_transformer(depth=1).eval()).cuda()
    report = stow.export(model, tokens().cuda(), tmp_path / "m.onnx", target="onnx", dynamic_shapes=LENGTH)
    assert all(weight.is_cuda for weight in model.parameters())
    assert error(run(report.path, tokens(2, 31)), model(tokens(2, 31).cuda()).cpu()) < 0.03


@pytest.mark.hub
@pytest.mark.parametrize("bits", [4, 8])
@torch.no_grad()
def test_minilm_matches_eager_at_several_sizes(bits, tmp_path):
    name, config = "sentence-transformers/all-MiniLM-L6-v2", hf.TorchstowConfig({"**": IntxConfig(bits)})
    model = transformers.AutoModel.from_pretrained(name, quantization_config=config)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def batch(*texts):
        return dict(tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False))

    example, sizes = (
        batch("A cat sat.", "It rains in the hills."),
        {0: Dim("batch"), 1: Dim("length", max=512)},
    )
    options = {"kwargs": example, "dynamic_shapes": dict.fromkeys(example, sizes)}
    report = stow.export(model, (), tmp_path / "model.onnx", target="onnx", **options)
    assert report.nbytes < 22.7e6 * (bits + 1) / 8
    unpacked = stow.dequantize_(copy.deepcopy(model))
    for inputs in (
        batch("Hi"),
        batch(*["Save it.", "Then load the model again."] * 3),
        batch("So on. " * 60),
    ):
        found, eager, exact = run(report.path, *inputs.values()), model(**inputs)[0], unpacked(**inputs)[0]
        assert error(found, eager) < 0.1
        # Both round their inputs with a scale for each 32, so they are equally far from not rounding.
        assert error(found, exact) == pytest.approx(error(eager, exact), rel=0.2)
