"""The folder that vLLM and transformers load: its codes, its config, and what it never replaces."""

import json
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch import nn

import torchstow as stow
import torchstow.hf
from small_models import TOKENS, causal, tokenizer
from torchstow.export.targets import compressed_tensors

Config = stow.IntxConfig
Q4 = Config(4, weight_only=True)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def quantized(recipe=Q4, family="Llama", **settings):
    model = causal(family, **{"num_hidden_layers": 1} | settings)
    stow.quantize_(model, recipe if isinstance(recipe, dict) else {"*_proj": recipe})
    return model


def export(model, folder="out", **options):
    return stow.export(model, TOKENS, folder, target="compressed-tensors", **options)


def values(state):
    return {name: w.dequantize() if isinstance(w, stow.IntxTensor) else w for name, w in state.items()}


def contents():
    return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}


def schemes(folder="out"):
    groups = json.loads(Path(folder, "config.json").read_text())["quantization_config"]["config_groups"]
    fields = ("num_bits", "group_size", "symmetric")
    return {
        target.rpartition(".")[2]: tuple(group["weights"][field] for field in fields)
        for group in groups.values()
        for target in group["targets"]
    }


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (Config(4), (4, 32, True)),
        (Config(4, 16, zero_point=True), (4, 16, False)),
        (Config(8, None, scale_dtype=torch.float32), (8, None, True)),
        (Config(8, None, zero_point=True), (8, None, False)),
        (Config(1), (4, 32, True)),
        (Config(3), (4, 32, True)),
        (Config(6), (8, 32, True)),
    ],
    ids=str,
)
def test_transformers_and_we_read_the_values_that_were_written(config, expected):
    model = quantized(config, "Qwen2")
    report = export(model)
    assert schemes() == {"Linear": expected}
    assert any("take more bits" in note for note in report.notes) == (config.bits not in (4, 8))
    theirs = transformers.AutoModelForCausalLM.from_pretrained("out")
    theirs(TOKENS)  # which decompresses it
    wanted = values(model.state_dict())
    for state in (values(stow.load("out")), {name: theirs.get_parameter(name).data for name in wanted}):
        torch.testing.assert_close(state, wanted, rtol=0, atol=0)


def test_joined_layers_share_a_scheme_and_groups_divide_the_width():
    recipe = {
        "*.q_proj": Config(8, None),
        "*.k_proj": Config(4, 16, True),
        "*.up_proj": None,
        "*_proj": Config(4, 64),
    }
    model = quantized(recipe)
    assert "gate_proj" in export(model).notes[-1]
    joined = dict.fromkeys(("q_proj", "k_proj", "v_proj"), (8, 16, False))
    assert schemes() == joined | {"o_proj": (4, None, True), "down_proj": (4, 32, True)}
    torch.testing.assert_close(values(stow.load("out")), values(model.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("tied", [True, False])
def test_a_model_from_our_own_folder_with_a_quantized_head(tied):
    causal(tie_word_embeddings=tied).bfloat16().save_pretrained("float")
    stow.convert("float", "ours", quantize={"**": Config(4)})
    model = transformers.AutoModelForCausalLM.from_pretrained("ours")
    before = model.config.to_json_string()
    report = export(model, tokenizer=tokenizer())
    assert "embed_tokens.weight'" in report.notes[0]
    assert ("lm_head.weight" in stow.load("out")) != tied
    assert report.nbytes == sum(file.stat().st_size for file in Path("out").iterdir())
    assert len({file.stat().st_mode for file in Path("out").iterdir()}) == 1
    assert model.config.to_json_string() == before
    assert isinstance(model.lm_head.weight, stow.IntxTensor)


def test_gptq_becomes_compressed_tensors_with_the_same_values():
    source = Path(__file__).parents[1] / "importers/samples/gptq-zeros"
    stow.convert(source, "ours")
    stow.export(
        transformers.AutoModelForCausalLM.from_pretrained("ours"),
        TOKENS % 16,
        "out",
        target="compressed-tensors",
    )
    assert stow.diff(source, "out", ignore_dtype=True) == []


@pytest.mark.slow
def test_it_runs_in_a_process_without_torchstow():
    model = quantized()
    export(model, tokenizer=tokenizer())
    script = (
        "import sys, torch, transformers as t; sys.modules['torchstow'] = None\n"
        "assert t.AutoTokenizer.from_pretrained('out').chat_template\n"
        f"logits = t.AutoModelForCausalLM.from_pretrained('out')(torch.tensor({TOKENS.tolist()})).logits\n"
        "torch.save(logits.detach(), 'logits.pt')"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
    torch.testing.assert_close(torch.load("logits.pt"), model(TOKENS).logits, rtol=1e-4, atol=1e-4)


def test_only_an_earlier_export_is_replaced_and_only_by_one_that_passes(monkeypatch):
    model = quantized()
    export(quantized(Config(8)), tokenizer=tokenizer())
    export(model, tokenizer=tokenizer())
    assert schemes() == {"Linear": (4, 32, True)}
    causal().save_pretrained("float")
    before = contents()
    for folder, cause in [
        ("out", "tokenizer.json.*would be lost"),
        ("float", "other files"),
        (".", "other files"),
    ]:
        with pytest.raises(stow.ExportError, match=cause):
            export(model, folder)
    packed = compressed_tensors._packed
    monkeypatch.setattr(compressed_tensors, "_packed", lambda codes, bits: packed(codes.flip(1), bits))
    with pytest.raises(stow.ExportError, match="does not compute what the model does"):
        export(model, tokenizer=tokenizer())
    assert contents() == before


def test_what_is_not_checked_says_so(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(compressed_tensors, "find_spec", lambda name: None)
        assert "pip install compressed-tensors" in export(quantized()).notes[-1]
    monkeypatch.setattr(compressed_tensors.system, "available_memory", lambda: 1000)
    report = export(quantized())
    assert not report.checks
    assert "memory" in report.notes[-1]


def rotated():
    model = causal()
    stow.quantize_(model, {"*_proj": Config(4, rotate=True)}, calibration=[TOKENS])
    return model


@pytest.mark.parametrize(
    ("build", "folder", "cause"),
    [
        (rotated, "out", "is rotated"),
        (causal, "out", "no quantized nn.Linear"),
        (lambda: nn.Embedding(100, 8), "out", "a model of transformers"),
        (lambda: quantized(family="Mixtral", num_local_experts=2), "out", "stack of experts"),
        (lambda: peft.get_peft_model(quantized(), peft.LoraConfig()), "out", "merge_and_unload"),
        (quantized, "model.safetensors", "writes a folder"),
        (quantized, "model.gguf", "writes a folder"),
    ],
)
def test_refusals(build, folder, cause):
    with pytest.raises((stow.ExportError, ValueError), match=cause):
        export(build(), folder)
    assert not list(Path().iterdir())
