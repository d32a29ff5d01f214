import pytest
import torch
import transformers

import torchstow as stow
from small_models import TOKENS, causal, tokenizer
from torchstow import IntxTensor, hf


def small(family="Llama", **settings):
    return causal(family, max_position_embeddings=16, **settings)


def test_a_language_model_needs_no_examples_and_its_folder_fits(tmp_path):
    model = small(tie_word_embeddings=True)
    report = hf.shrink_(model, size="75kB")
    model.save_pretrained(tmp_path)
    assert 0.95 * 75_000 < report.size <= 75_000
    assert (tmp_path / "model.safetensors").stat().st_size <= 75_000
    assert 0 < report.kl < 0.2
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)
    assert stow.Decoder(loaded).native


@pytest.mark.slow
def test_a_gguf_file_fits_and_holds_the_models_values(tmp_path):
    small(intermediate_size=80).save_pretrained(tmp_path)  # llama.cpp can't quantize 80 inputs
    tokenizer().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    report = hf.shrink_(model, size="125kB", target="gguf")
    exported = stow.export(model, TOKENS, tmp_path / "model.gguf", target="gguf", tokenizer=tokenizer())
    assert 0.95 * 125_000 < exported.nbytes <= report.size <= 125_000
    assert len({layer.config.bits for layer in report.quantized}) > 1
    assert {layer.name.split(".")[-2] for layer in report.skipped} == {"down_proj"}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"size": "5kB"}, stow.BudgetError, "nearest that works"),
        (
            {"size": "50kB", "target": "gguf", "tokenizer": tokenizer()},
            stow.BudgetError,
            "nearest that works",
        ),
        ({"size": "90kB", "target": "gguf"}, stow.ExportError, "Pass tokenizer="),
        ({"size": "90kB", "target": "onnx"}, ValueError, "target must be 'gguf'"),
        ({}, TypeError, "Give one budget"),
    ],
)
def test_a_refusal_comes_before_any_text_is_written(options, error, message):
    model = small()
    model.generate = lambda *args, **kwargs: pytest.fail("it wrote text")
    with pytest.raises(error, match=message):
        hf.shrink_(model, **options)
    assert not any(isinstance(weight, IntxTensor) for weight in model.parameters())


def test_an_encoder_asks_for_examples_and_takes_them():
    sizes = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 64, "max_position_embeddings": 16}
    model = transformers.BertModel(
        transformers.BertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    )
    with pytest.raises(ValueError, match=r"shrink_\(model, inputs"):
        hf.shrink_(model, size="50kB")
    assert hf.shrink_(model, {"input_ids": torch.randint(99, (16, 12))}, size="50kB").size <= 50_000
    assert model.config.quantization_config.quant_method == "torchstow"
