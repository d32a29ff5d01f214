"""Writes ``samples/``: one tiny Llama, quantized by each library that is too heavy to test beside.

Beside each model is ``expected.pt``, with the library's own dequantization of two weights, and the logits
that its own model gives. ``samples/versions.json`` says which release wrote them. To make them again, install
these in an environment of their own, as they change what transformers and PEFT do::

    pip install gptqmodel bitsandbytes "mlx-lm[cpu]"
    python tests/importers/make_samples.py gptqmodel bitsandbytes mlx
    pip install compressed-tensors==0.13.0    # a release that still wrote act-order
    python tests/importers/make_samples.py compressed-tensors
"""

import json
import shutil
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch
import transformers

SAMPLES = Path(__file__).parent / "samples"
TOKENS = torch.tensor([[1, 5, 9, 2, 14, 7, 3, 11]])
COMPARED = ("model.layers.0.mlp.up_proj", "model.layers.0.mlp.down_proj")
KEPT = ("config.json", "quantize_config.json", "model.safetensors")


def tiny_llama(dtype, hidden=32, intermediate=64):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=16,
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.2,
    )
    model = transformers.LlamaForCausalLM(config)
    model.model.layers[0].mlp.up_proj.weight.data[5].abs_()  # its zero points are 0, which GPTQ stores as -1
    return model.to(dtype).eval()


def keep(name, folder, weights, logits):
    shutil.rmtree(SAMPLES / name, ignore_errors=True)
    (SAMPLES / name).mkdir(parents=True)
    for file in filter(Path.exists, (Path(folder) / each for each in KEPT)):
        shutil.copyfile(file, SAMPLES / name / file.name)
    weights = {f"{key}.weight": value.detach().contiguous().clone() for key, value in weights.items()}
    torch.save({"weights": weights, "logits": logits.detach().float()}, SAMPLES / name / "expected.pt")


def with_gptqmodel(scratch):
    import tokenizers
    from gptqmodel import BACKEND, GPTQModel
    from gptqmodel.quantization.config import AWQConfig, GPTQConfig

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(16)}, "w0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")
    texts = [{"input_ids": ids, "attention_mask": [1] * 32} for ids in torch.randint(1, 16, (8, 32)).tolist()]
    common = {"group_size": 16, "device": "cpu", "offload_to_disk": False, "pack_impl": "original"}
    in_order = common | {"desc_act": False}
    mixed = {r"+:.*up_proj": {"bits": 8, "group_size": -1}, r"+:.*down_proj": {"bits": 2, "sym": False}}
    for name, config in {
        "gptq": GPTQConfig(bits=4, **in_order),
        "gptq-zeros": GPTQConfig(bits=4, sym=False, **in_order),
        "gptq-v2": GPTQConfig(bits=4, sym=False, format="gptq_v2", **in_order),
        "gptq-3-bit": GPTQConfig(bits=3, sym=False, **in_order),
        "gptq-act-order": GPTQConfig(bits=4, sym=False, desc_act=True, act_group_aware=False, **common),
        "gptq-mixed": GPTQConfig(bits=4, dynamic=mixed, act_group_aware=False, **in_order),
        "awq": AWQConfig(bits=4, sym=False, **common),
    }.items():
        tiny_llama(torch.float16, hidden=64 if name == "awq" else 32).save_pretrained(scratch / "float")
        tokenizer.save_pretrained(scratch / "float")
        backend = BACKEND.AWQ_TORCH if name == "awq" else BACKEND.GPTQ_TORCH
        model = GPTQModel.load(str(scratch / "float"), config, dtype=torch.float16)
        model.quantize(texts, batch_size=1, backend=backend)
        model.save(str(scratch / name))
        model = GPTQModel.load(str(scratch / name), backend=backend, device="cpu", dtype=torch.float16).model
        layers = {key: model.get_submodule(key) for key in COMPARED}
        if name == "awq":
            weights = {k: m(torch.eye(m.in_features, dtype=torch.float16)).T for k, m in layers.items()}
        else:
            weights = {key: layer.dequantize_weight().T for key, layer in layers.items()}
        keep(name, scratch / name, weights, model(TOKENS).logits)


def with_bitsandbytes(scratch):
    from bitsandbytes import functional

    four = {"load_in_4bit": True, "bnb_4bit_compute_dtype": torch.bfloat16}
    for name, options in {
        "nf4": four | {"bnb_4bit_quant_type": "nf4"},
        "nf4-nested": four | {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        "fp4-in-floats": four | {"bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": torch.bfloat16},
        "int8": {"load_in_8bit": True},
    }.items():
        # Nested scales come in blocks of 256, so it takes a larger weight to have two.
        sizes = (32, 544) if name == "nf4-nested" else ()
        tiny_llama(torch.float16 if name == "int8" else torch.bfloat16, *sizes).save_pretrained(
            scratch / "float"
        )
        config = transformers.BitsAndBytesConfig(**options)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            scratch / "float", quantization_config=config
        )
        model.save_pretrained(scratch / name)
        found = {key: model.get_submodule(key).weight for key in COMPARED[: 1 if sizes else 2]}
        if name == "int8":
            weights = {key: functional.int8_vectorwise_dequant(w.data, w.SCB) for key, w in found.items()}
        else:
            weights = {key: functional.dequantize_4bit(w.data, w.quant_state) for key, w in found.items()}
        keep(f"bitsandbytes-{name}", scratch / name, weights, model(TOKENS).logits)


def with_mlx(scratch):
    import mlx.core as mx
    import numpy as np
    from mlx_lm import utils

    def to_torch(array):
        dtype = getattr(torch, str(array.dtype).rpartition(".")[2])
        return torch.from_numpy(np.array(array.astype(mx.float32))).to(dtype)

    def mixed(path, module):
        return {"bits": 3 if "up_proj" in path else 6, "group_size": 32} if ".mlp." in path else True

    modes = ("mxfp4", "nvfp4", "mxfp8")
    for name, dtype, options in [
        ("mlx", torch.float16, {"group_size": 32, "bits": 4}),
        ("mlx-mixed", torch.bfloat16, {"group_size": 32, "bits": 5, "quant_predicate": mixed}),
        *((f"mlx-{m}", torch.bfloat16, {"group_size": None, "bits": None, "mode": m}) for m in modes),
    ]:
        tiny_llama(dtype).save_pretrained(scratch / "float")
        model, config = utils.quantize_model(*utils.load_model(scratch / "float"), **options)
        weights = {}
        for key, layer in model.named_modules():
            if key in COMPARED:
                how = {"group_size": layer.group_size, "bits": layer.bits, "mode": layer.mode}
                weights[key] = to_torch(mx.dequantize(layer.weight, layer.scales, layer.get("biases"), **how))
        logits = to_torch(model(mx.array(TOKENS.tolist())))
        utils.save_model(scratch / name, model)
        utils.save_config(config, scratch / name / "config.json")
        keep(name, scratch / name, weights, logits)


def with_compressed_tensors(scratch):
    from compressed_tensors import ModelCompressor, quantization

    model = tiny_llama(torch.bfloat16)
    args = {"num_bits": 4, "group_size": 16, "symmetric": False, "actorder": "group"}
    groups = {"all": {"targets": ["Linear"], "weights": args}}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    weights = {}
    for key, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            layer.weight_scale.data.uniform_(0.05, 0.1)
            layer.weight_zero_point.data.random_(-3, 3)
            layer.weight_g_idx.data.copy_(torch.randperm(layer.in_features) // 16)
            parts = (
                layer.weight,
                layer.weight_scale,
                layer.weight_zero_point,
                layer.quantization_scheme.weights,
            )
            weights[key] = quantization.fake_quantize(*parts, g_idx=layer.weight_g_idx)
    logits = model(TOKENS).logits
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(scratch / "old")
    compressor.update_config(scratch / "old")
    keep("compressed-tensors-act-order", scratch / "old", {key: weights[key] for key in COMPARED}, logits)


if __name__ == "__main__":
    record = SAMPLES / "versions.json"
    for library in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
            globals()[f"with_{library.replace('-', '_')}"](Path(temporary))
        versions = json.loads(record.read_text()) if record.exists() else {}
        record.write_text(json.dumps(versions | {library: version(library)}, indent=2) + "\n")
