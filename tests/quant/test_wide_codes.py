"""Codes of 9 to 16 bits: as exact as their width allows, and at home wherever a narrow weight is."""

import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import gguf_models
import torchstow as stow
import torchstow.hf
from small_models import TOKENS, causal
from torchstow import IntxConfig, IntxTensor
from torchstow.quant.backends import native

WIDE = IntxConfig(12, weight_only=True)
MIXED = {"*": IntxConfig(8, weight_only=True), "k_proj": WIDE, "down_proj": WIDE, "embed_tokens": WIDE}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def mixed():
    stow.quantize_(model := causal(num_hidden_layers=1), MIXED)
    return model


@pytest.mark.parametrize("scale_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("bits", range(9, 17))
def test_no_value_is_clipped(bits, scale_dtype):
    values = torch.randn(40, 100) * torch.logspace(-20, 20, 40)[:, None]
    values[3] = 0
    weight = IntxTensor.from_float(values, IntxConfig(bits, None, scale_dtype=scale_dtype, weight_only=True))
    half_a_step = values.abs().amax(1, keepdim=True) / (2**bits - 2)
    assert ((weight.dequantize() - values).abs() <= 1.02 * half_a_step).all()


@pytest.mark.parametrize("path", native.available_paths() or ["scalar"])
@pytest.mark.parametrize("tokens", [1, 5, 40])
def test_a_product_is_that_of_its_values(path, tokens):
    weight, bias = IntxTensor.from_float(torch.randn(37, 600) / 25, WIDE), torch.randn(37)
    x = torch.randn(tokens, 600, requires_grad=True)
    with native.using_path(path):
        found, expected = (F.linear(x, each, bias) for each in (weight, weight.dequantize()))
        torch.testing.assert_close(F.embedding(torch.arange(37), weight), weight.dequantize(), rtol=0, atol=0)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (found, expected)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 9}, "up to 16 with weight_only=True"),
        ({"bits": 17, "weight_only": True}, "up to 16"),
        ({"bits": 9, "weight_only": True, "zero_point": True}, "one more bit"),
        ({"bits": 9, "weight_only": True, "rotate": True}, "one more bit"),
    ],
)
def test_what_they_cannot_do_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        IntxConfig(**options)


def test_a_bare_config_never_narrows_the_head():
    report = stow.quantize_(causal(), WIDE, calibration=[TOKENS])
    assert {layer.config for layer in report.quantized} == {WIDE}


def test_a_saved_file_keeps_its_meaning():
    tree = stow.load(Path(__file__).parents[1] / "golden" / "intx-3-wide.safetensors")
    assert [weight.config.bits for weight in tree["quantized"]] == [9, 13, 16]
    for weight, values in zip(tree["quantized"], tree["values"], strict=True):
        assert torch.equal(weight.dequantize(), values)


def test_transformers_and_the_decoder_run_them(tmp_path):
    torchstow.hf.quantize_(model := causal(), MIXED)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert loaded.model.layers[0].mlp.down_proj.weight.config == WIDE
    expected = stow.dequantize_(copy.deepcopy(model))(TOKENS).logits[0, -1]
    decoder, text = stow.Decoder(loaded), TOKENS[0].tolist()
    at_once = decoder.start(text)
    assert (at_once - expected).norm() < 0.003 * expected.norm()  # the cache is float16
    decoder.start(text[:-1])
    assert decoder.native
    assert torch.equal(decoder.step(text[-1]), at_once)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["torch", "onnx", "compressed-tensors", "gguf"])
def test_an_export_holds_them_as_floats_and_says_so(target, tmp_path):
    if target == "gguf":
        report, said = gguf_models.export(mixed(), tmp_path), "went into F32"
    else:
        options = {} if target == "compressed-tensors" else {"kwargs": {"use_cache": False}}
        report, said = stow.export(mixed(), TOKENS, tmp_path / "out", target=target, **options), "as floats"
    assert report.checks
    assert report.error < (0.05 if target == "gguf" else 1e-4)  # llama.cpp rounds the others' inputs
    assert said in str(report.notes)
