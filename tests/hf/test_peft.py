"""Fine-tuning on top of quantized weights."""

import peft
import pytest
import torch
import transformers

import torchstow as stow
from exported import error
from small_models import TOKENS, causal
from torchstow import IntxConfig, IntxTensor, hf


@pytest.fixture(params=[False, True], ids=["plain", "rotated"])
def folder(request, tmp_path):
    model = causal(tie_word_embeddings=True, initializer_range=0.05)
    hf.quantize_(model, IntxConfig(rotate=request.param), calibration=[torch.randint(320, (4, 32))])
    model.save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def train(model, labels, steps=25):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    losses = []
    for _ in range(steps):
        losses.append(model(TOKENS, labels=labels).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    model.eval()
    return losses[-1].item() / losses[0].item()


def with_adapter(folder):
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))


def test_an_adapter_trains_saves_and_merges(folder, tmp_path):
    model = with_adapter(folder)
    assert train(model, TOKENS) < 0.7
    expected = model(TOKENS).logits
    model.save_pretrained(tmp_path / "adapter")
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert torch.equal(loaded(TOKENS).logits, expected)

    with pytest.warns(stow.TorchstowWarning, match="can undo most"):
        merged = loaded.merge_and_unload()
    assert error(merged(TOKENS).logits, expected) < 0.03
    merged.save_pretrained(tmp_path / "merged")
    assert torch.equal(
        type(merged).from_pretrained(tmp_path / "merged")(TOKENS).logits, merged(TOKENS).logits
    )
    hf.quantize_(merged, IntxConfig(8))
    merged.save_pretrained(tmp_path / "again")
    again = type(merged).from_pretrained(tmp_path / "again")
    assert isinstance(again.model.layers[0].mlp.up_proj.weight, IntxTensor)
    assert torch.equal(again(TOKENS).logits, merged(TOKENS).logits)


@pytest.mark.parametrize("quantized", ["before it was added", "with the rest"])
def test_a_new_head_trains(folder, quantized):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3)
    if quantized == "with the rest":
        stow.quantize_(model, IntxConfig())
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS"))
    head = model.score.modules_to_save["default"].weight
    before = head.detach().clone()
    assert train(model, torch.tensor([2])) < 0.2
    assert not torch.equal(head, before)


@pytest.mark.slow
def test_the_trainer_fine_tunes_with_gradient_checkpointing(folder, tmp_path):
    settings = {"max_steps": 10, "learning_rate": 1e-2, "logging_steps": 1, "gradient_checkpointing": True}
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True, **settings)
    data = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}] * 8
    trainer = transformers.Trainer(with_adapter(folder), arguments, train_dataset=data)
    trainer.train()
    first, *_, last, _summary = trainer.state.log_history
    assert last["loss"] < 0.95 * first["loss"]
    assert (tmp_path / "checkpoint-10" / "adapter_model.safetensors").exists()
