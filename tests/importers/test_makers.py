"""Each importer against its maker's own decoder: run here, or recorded in ``samples/``."""

import json
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import transformers

import torchstow as stow
import torchstow.hf  # so that transformers reads converted folders
from small_models import TOKENS, causal
from torchstow.importers import layer
from torchstow.index.blocks import FileBlock
from torchstow.quant.packing import row_slices

pytestmark = pytest.mark.filterwarnings("error::torchstow.errors.TorchstowWarning")
SAMPLES = Path(__file__).parent / "samples"
SAMPLE_TOKENS = torch.tensor([[1, 5, 9, 2, 14, 7, 3, 11]])
UP = "model.layers.0.mlp.up_proj.weight"
# What inspect says of that weight. It stays packed where that says "weight only".
LAYOUTS = {
    "gptq": "GPTQ: 4-bit, group 16, weight only",
    "gptq-zeros": "GPTQ: 4-bit, group 16, zero points, weight only",
    "gptq-v2": "GPTQ: 4-bit, group 16, zero points, weight only",
    "gptq-3-bit": "GPTQ: 3-bit, group 16, zero points, weight only",
    "gptq-act-order": "GPTQ: 4-bit, group 16, zero points, act-order",
    "gptq-mixed": "GPTQ: 8-bit, per channel, weight only",
    "awq": "AWQ: 4-bit, group 16, zero points, weight only",
    "bitsandbytes-nf4": "NF4: 4-bit, group 64",
    "bitsandbytes-nf4-nested": "NF4: 4-bit, group 64, nested scales",
    "bitsandbytes-fp4-in-floats": "FP4: 4-bit, group 64",
    "bitsandbytes-int8": "bitsandbytes: 8-bit, per channel, weight only",
    "mlx": "MLX: 4-bit, group 32",
    "mlx-mixed": "MLX: 3-bit, group 32",
    "mlx-mxfp4": "MLX MXFP4: 4-bit, group 32",
    "mlx-nvfp4": "MLX NVFP4: 4-bit, group 16",
    "mlx-mxfp8": "MLX MXFP8: 8-bit, group 32",
    "compressed-tensors-act-order": "compressed-tensors: 4-bit, group 16, zero points, act-order",
}


@pytest.fixture(autouse=True)
def _in_many_bands(monkeypatch):
    monkeypatch.setattr(layer, "row_slices", partial(row_slices, values=1))


def layout(folder, name=UP):
    return next(info.quantization for info in stow.inspect(folder).tensors if info.name == name)


def values(weight):
    return weight.dequantize() if isinstance(weight, stow.IntxTensor) else weight


def model_from(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    return stow.load_model(lambda: transformers.AutoModelForCausalLM.from_config(config), folder).eval()


def error(logits, expected):
    return float((logits.detach().float() - expected.float()).norm() / expected.float().norm())


def test_every_sample_is_tested():
    assert {folder.name for folder in SAMPLES.iterdir() if folder.is_dir()} == set(LAYOUTS)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_sample_has_its_makers_values_and_logits(name):
    folder, expected = SAMPLES / name, torch.load(SAMPLES / name / "expected.pt")
    loaded = stow.load(folder)
    assert layout(folder) == LAYOUTS[name]
    assert isinstance(loaded[UP], stow.IntxTensor) == LAYOUTS[name].endswith("weight only")
    for key, weight in expected["weights"].items():
        if name == "bitsandbytes-int8":  # it divides by 127 after the product, and we do before
            torch.testing.assert_close(loaded[key].float().dequantize(), weight, rtol=2.5e-7, atol=0)
        else:
            torch.testing.assert_close(values(loaded[key]), weight, rtol=0, atol=0)
    model = model_from(folder)
    # A few roundings of the model's dtype. LLM.int8() also rounds its activations, to 7 bits and a sign.
    bound = 4 * (2**-7 if name == "bitsandbytes-int8" else torch.finfo(model.dtype).eps)
    assert error(model(SAMPLE_TOKENS).logits, expected["logits"]) < bound


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_converted_sample_is_the_same_model_and_no_longer_claims_its_scheme(name, tmp_path):
    folder = SAMPLES / name
    stow.convert(folder, tmp_path / "kept")
    stow.convert(folder, tmp_path / "floats", dequantize=True)
    for result in (tmp_path / "kept", tmp_path / "floats"):
        assert stow.diff(folder, result, ignore_dtype=True) == []
        assert stow.verify(result)
        assert sorted(file.name for file in result.iterdir()) == ["config.json", "model.safetensors"]
        config = json.loads((result / "config.json").read_text())
        said = {key: entry["quant_method"] for key, entry in config.items() if "quantiz" in key}
        packed = result.name == "kept" and LAYOUTS[name].endswith("weight only")
        assert said == ({"quantization_config": "torchstow"} if packed else {})
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "kept")
    assert torch.equal(model(SAMPLE_TOKENS).logits, model_from(folder)(SAMPLE_TOKENS).logits)


@pytest.mark.parametrize("name", LAYOUTS)
def test_inspect_reads_no_codes_or_scales(name, monkeypatch):
    sizes, read = [], FileBlock.read
    monkeypatch.setattr(FileBlock, "read", lambda block, *at: sizes.append(block.nbytes) or read(block, *at))
    report = stow.inspect(SAMPLES / name)
    assert all(size < 200 for size in sizes)  # a shape, as two integers or as JSON
    assert bool(sizes) == name.startswith(("bitsandbytes", "compressed-tensors"))
    assert len(report.tensors) == 12
    assert report.wasted_bytes == 0
    raw = safetensors.torch.load_file(SAMPLES / name / "model.safetensors")
    assert sum(report.dtypes.values()) == sum(tensor.nbytes for tensor in raw.values())


def with_compressed_tensors(folder, schemes):
    """Quantize and save a model as llm-compressor does. Give it back as the library decompresses it."""
    from compressed_tensors import ModelCompressor, quantization

    model = causal(num_hidden_layers=1).bfloat16()
    config = quantization.QuantizationConfig(config_groups=schemes, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config, show_progress=False)
    for name, parameter in model.named_parameters():
        if name.endswith("global_scale"):
            parameter.data.fill_(7.3)
        elif name.endswith("scale"):
            parameter.data.copy_(torch.rand(parameter.shape) * 0.05 + 0.05)
        elif name.endswith("weight_zero_point") and parameter.dtype == torch.int8:
            symmetric = model.get_submodule(name.rpartition(".")[0]).quantization_scheme.weights.symmetric
            parameter.data.copy_(torch.randint(-3, 3, parameter.shape) * (not symmetric))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return model


def scheme(target="Linear", activations=None, **weights):
    return {target: {"targets": [target], "weights": weights, "input_activations": activations}}


FP8_INPUTS = {"num_bits": 8, "type": "float", "strategy": "tensor"}
INT8_INPUTS = {"num_bits": 8, "strategy": "token", "dynamic": True}
SCHEMES = {
    "compressed-tensors: 4-bit, group 32, weight only": scheme(num_bits=4, group_size=32),
    "compressed-tensors: 3-bit, group 16, zero points, weight only": scheme(
        num_bits=3, group_size=16, symmetric=False
    ),
    "compressed-tensors: 4-bit, group 4": scheme(num_bits=4, group_size=4),
    "compressed-tensors: 6-bit, per channel, weight only": scheme(num_bits=6, strategy="tensor"),
    # The shapes of the packed codes and the scales fit both of these schemes.
    "compressed-tensors: 8-bit, group 16, weight only": scheme("re:.*mlp.*", num_bits=8, group_size=16)
    | scheme("re:.*attn.*proj", num_bits=4, group_size=32),
    "compressed-tensors: 8-bit, per channel, weight only": scheme("Linear", INT8_INPUTS, strategy="channel"),
    "compressed-tensors: 8-bit, per channel, zero points, weight only": scheme(
        "Linear", INT8_INPUTS, strategy="channel", symmetric=False
    ),
    "FP8: per tensor": scheme("Linear", FP8_INPUTS, type="float", strategy="tensor"),
    "FP8: per channel": scheme("Linear", FP8_INPUTS, type="float", strategy="channel"),
    "FP8: blocks of 40 x 40": scheme(
        "Linear", FP8_INPUTS, type="float", strategy="block", block_structure=[40, 40]
    ),
    "FP8: group 32": {"MXFP8A16": ["Linear"]},
    "NVFP4: 4-bit, group 16": {"NVFP4A16": ["Linear"]},
    "MXFP4: 4-bit, group 32": {"MXFP4A16": ["Linear"]},
}


@pytest.mark.parametrize("expected", SCHEMES)
def test_compressed_tensors(expected, tmp_path):
    theirs = with_compressed_tensors(tmp_path, SCHEMES[expected])
    assert layout(tmp_path) == expected
    ours = model_from(tmp_path)
    for name, weight in ours.state_dict().items():
        torch.testing.assert_close(values(weight), theirs.get_parameter(name).data, rtol=0, atol=0)
    if not any(isinstance(each, dict) and each["input_activations"] for each in SCHEMES[expected].values()):
        assert error(ours(TOKENS).logits, theirs(TOKENS).logits) < 4 * torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize("scale_format", ["float", "ue8m0"])
def test_transformers_block_fp8(scale_format, tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    model = transformers.AutoModelForCausalLM.from_config(
        causal(num_hidden_layers=1).config, dtype="bfloat16"
    )
    model.config.quantization_config = transformers.FineGrainedFP8Config(
        weight_block_size=(32, 32), scale_fmt=scale_format
    )
    quantize = Fp8Quantize(SimpleNamespace(quantization_config=model.config.quantization_config)).convert
    state = model.state_dict()
    state |= quantize({name: weight for name, weight in state.items() if "proj" in name})
    model.config.save_pretrained(tmp_path)
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    for name in (name for name in model.state_dict() if "proj" in name):
        parts = {"weight": state[name], "weight_scale_inv": state[f"{name}_scale_inv"]}
        model.get_parameter(name).data.copy_(Fp8Dequantize(None).convert(parts)["weight"])
    assert layout(tmp_path) == "FP8: blocks of 32 x 32"
    ours = model_from(tmp_path)
    torch.testing.assert_close(ours.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(ours(TOKENS).logits, model(TOKENS).logits)
