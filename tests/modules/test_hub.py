"""The Hub's own files, against transformers' own loader."""

import warnings

import pytest
import torch

import torchstow as stow

pytestmark = [pytest.mark.hub, pytest.mark.slow]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IDS = torch.tensor([[101, 2023, 318, 257, 1332, 102]])


def bert_names(key):
    return key.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


def from_hub(name, head="AutoModelForCausalLM"):
    import transformers
    from huggingface_hub import hf_hub_download

    auto, config = getattr(transformers, head), transformers.AutoConfig.from_pretrained(name)
    return auto, lambda: auto.from_config(config).eval(), hf_hub_download(name, "model.safetensors")


@pytest.mark.parametrize(
    ("name", "head", "options"),
    [
        (SMOL, "AutoModelForCausalLM", {}),
        ("openai-community/gpt2", "AutoModelForCausalLM", {"strict": False}),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM", {"strict": False}),
        ("google-bert/bert-base-uncased", "AutoModelForMaskedLM", {"strict": False, "rename": bert_names}),
        ("google-bert/bert-base-uncased", "AutoModel", {"strict": False, "rename": bert_names}),
    ],
)
@torch.no_grad()
def test_same_logits_and_parameter_count(name, head, options):
    auto, build, path = from_hub(name, head)
    with warnings.catch_warnings(record=True) as caught:
        ours = stow.load_model(build, path, **options)
    assert not [warning for warning in caught if "checkpoint lacks" in str(warning.message)]
    theirs = auto.from_pretrained(name)
    inputs = {"decoder_input_ids": IDS} if "t5" in name else {}
    torch.testing.assert_close(ours(IDS, **inputs)[0], theirs(IDS, **inputs)[0], atol=1e-4, rtol=1e-5)
    assert ours.num_parameters() == theirs.num_parameters()


@torch.no_grad()
def test_gpt2_quantizes_whole_and_its_file_gives_the_same_model(tmp_path):
    _, build, path = from_hub("openai-community/gpt2")
    stale = {f"h.{layer}.attn.bias": None for layer in range(12)}
    model = stow.load_model(build, path, rename=stale)
    before = model(IDS).logits.softmax(-1)
    report = stow.quantize_(model, stow.IntxConfig(8))
    assert (len(report.quantized), report.skipped) == (50, [])
    assert (model(IDS).logits.softmax(-1) - before).abs().max() < 0.1
    converted = stow.convert(path, tmp_path / "gpt2.pt", quantize=stow.IntxConfig(8))
    assert torch.equal(stow.load_model(build, converted, rename=stale)(IDS).logits, model(IDS).logits)
