"""A bare config spares fragile weights, in the same way for a model and for its file."""

import json
import warnings

import pytest
import torch
import transformers
from torch import nn

import torchstow as stow
from torchstow import IntxConfig, IntxTensor, hf
from torchstow.lab.model import tiny_transformer
from torchstow.quant.config import recipe_as_json

FOUR = IntxConfig(bits=4)


def bits(weights):
    """By layer, for each weight of two or more dimensions. Float is 32."""
    return {
        name.removesuffix(".weight"): weight.config.bits if isinstance(weight, IntxTensor) else 32
        for name, weight in weights.items()
        if weight.ndim > 1
    }


def spared(weights):
    return {name: width for name, width in bits(weights).items() if width != 4}


def named(*names):
    """A module with a linear layer at each dotted name."""
    model = nn.Module()
    for name in names:
        *parents, leaf = name.split(".")
        inner = model
        for parent in parents:
            if not hasattr(inner, parent):
                inner.add_module(parent, nn.Module())
            inner = getattr(inner, parent)
        inner.add_module(leaf, nn.Linear(32, 32))
    return model


def tied():
    model = nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 32), nn.Linear(32, 64, bias=False))
    model[2].weight = model[0].weight
    return model


def aliased():
    model = named("body.0.up", "body.0.down")
    model.blocks = model.body
    return model


def cnn():
    layers = nn.Conv2d(3, 32, 3), nn.Conv2d(32, 32, 3, groups=32), nn.Conv2d(32, 32, 1), nn.Linear(32, 32)
    return nn.Sequential(*layers, nn.Conv2d(3, 16, 16))


MODELS = {
    "a lone layer": (lambda: nn.Linear(32, 32), {}),
    "a lone convolution": (lambda: nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32)), {}),
    "a lone head": (lambda: named("head"), {}),
    "an MLP": (lambda: nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 16)), {}),
    "a named MLP": (lambda: named("fc1", "fc2", "member", "ahead"), {}),
    "an attention block": (lambda: nn.TransformerEncoderLayer(32, 2, 64), {}),
    "layers under two names": (aliased, {}),
    "a head after blocks": (lambda: named("layers.0.fc", "layers.0.out", "fc"), {"fc": 8}),
    "a wrapped encoder": (lambda: named("0.tok_emb", "0.layers.0.time_emb_proj"), {"0.tok_emb": 8}),
    "a tie without names": (tied, {"0": 8, "2": 8}),
    "a transformer": (tiny_transformer, {"embed": 8, "head": 8}),
    "a CNN": (cnn, {"0": 32, "1": 32, "2": 8, "4": 8}),
}


@pytest.mark.filterwarnings("error::torchstow.TorchstowWarning")
@pytest.mark.parametrize("kind", MODELS)
def test_a_model_a_file_and_a_load_spare_the_same_weights(kind, tmp_path):
    build, wanted = MODELS[kind]
    stow.save(model := build(), source := tmp_path / "float.safetensors")
    stow.quantize_(model, FOUR)
    assert spared(model.state_dict()) == wanted
    assert spared(stow.load(stow.convert(source, tmp_path / "small.pt", quantize=FOUR))) == wanted
    assert spared(stow.load_model(build, source, quantize=FOUR).state_dict()) == wanted


@pytest.mark.parametrize(
    ("recipe", "embed", "down"),
    [
        ({"*": FOUR}, 8, 4),
        ({"*": FOUR, "down": None}, 8, 32),
        ({"*": FOUR, "head": FOUR}, 4, 4),
        ({"**": FOUR}, 4, 4),
        ({"*": IntxConfig(bits=2), "**": FOUR}, 4, 4),
        (json.loads(json.dumps(recipe_as_json({"*": FOUR, "embed": IntxConfig(bits=6)}))), 6, 4),
    ],
)
def test_only_a_pattern_other_than_the_default_overrules_it(recipe, embed, down):
    stow.quantize_(model := tiny_transformer(depth=1), recipe)
    found = bits(model.state_dict())
    assert (found["embed"], found["blocks.0.down"]) == (embed, down)


def test_the_report_says_why_and_the_other_settings_stay():
    report = stow.quantize_(tiny_transformer(depth=1), IntxConfig(3, 64, zero_point=True))
    assert (report["head"].config, report["head"].reason) == (IntxConfig(8, 64, True), "the output head")
    assert stow.quantize_(cnn(), FOUR)["1"].reason == "a first or depthwise convolution"
    assert stow.quantize_(tiny_transformer(depth=1), IntxConfig(bits=8))["head"].reason == ""
    for_phones = stow.quantize_(cnn(), IntxConfig.for_executorch())
    assert for_phones["2"].config == IntxConfig.for_executorch(bits=8, group_size=None)


def test_a_head_that_has_few_bits_already_keeps_them(tmp_path):
    stow.quantize_(model := tiny_transformer(depth=1), {"**": FOUR})
    stow.save(model, path := tmp_path / "small.pt")
    found = bits(stow.load(stow.convert(path, path, quantize=IntxConfig(bits=3))))
    assert (found["head"], found["blocks.0.up"]) == (4, 3)


def whisper():
    sizes = {f"{side}_{what}": n for side in ("encoder", "decoder") for what, n in WHISPER_SIZES.items()}
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0)
    config = transformers.WhisperConfig(vocab_size=64, d_model=32, max_source_positions=8, **sizes, **tokens)
    return transformers.WhisperForConditionalGeneration(config)


def resnet():
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32], depths=[1], layer_type="basic")
    return transformers.ResNetForImageClassification(config)


WHISPER_SIZES = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}


@pytest.mark.parametrize(
    ("build", "shape", "wanted"),
    [
        (
            whisper,
            (1, 80, 16),
            {"conv1": 8, "conv2": 8, "embed_positions": 8, "embed_tokens": 8, "proj_out": 8},
        ),
        (resnet, (1, 3, 16, 16), {"convolution": 8}),
    ],
)
def test_transformers_models_are_spared_alike_however_they_are_quantized(build, shape, wanted, tmp_path):
    (model := build().eval()).save_pretrained(source := tmp_path / "float")
    load, inputs = type(model).from_pretrained, {model.main_input_name: torch.randn(shape)}
    inputs |= {"decoder_input_ids": torch.tensor([[0, 1]])} if build is whisper else {}
    with warnings.catch_warnings(action="error", category=stow.TorchstowWarning):
        hf.quantize_(model, FOUR)
        model.save_pretrained(tmp_path / "saved")
        stow.convert(source, tmp_path / "converted", quantize=FOUR)
        at_load = load(source, quantization_config=hf.TorchstowConfig(FOUR))
    assert {name.rpartition(".")[2]: n for name, n in spared(model.state_dict()).items()} == wanted
    for other in (at_load, load(tmp_path / "saved"), load(tmp_path / "converted")):
        assert bits(other.state_dict()) == bits(model.state_dict())
        assert torch.equal(other(**inputs).logits, model(**inputs).logits)
