"""Fine-tuning on top of quantized weights."""

import copy

import accelerate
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


@pytest.mark.parametrize("when", ["before it was added", "with the rest"])
def test_a_new_head_trains(folder, when):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3)
    if when == "with the rest":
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


def quantized(config=None, **settings):
    config = config or IntxConfig()
    model = causal(**{"initializer_range": 0.05} | settings)
    hf.quantize_(model, config, calibration=[torch.randint(320, (4, 32))] if config.rotate else None)
    return model


def nudged(model, size=0.02):
    """As if it had been trained."""
    with torch.no_grad():
        for weight in (each for each in model.parameters() if each.requires_grad):
            weight.add_(size * torch.randn_like(weight))
    return model.eval()


def codes(model):
    return [each.codes.clone() for each in model.parameters() if isinstance(each, IntxTensor)]


def same(first, second):
    return len(first) == len(second) > 0 and all(map(torch.equal, first, second))


ADAPTERS = {
    "a trained head": peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]),
    "embedding and head": peft.LoraConfig(target_modules=["embed_tokens", "lm_head"]),
    "some tokens": peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[5, 17]),
    "dora": peft.LoraConfig(target_modules=["up_proj"], use_dora=True),
    "ia3": peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[]),
}


@pytest.mark.filterwarnings("ignore::UserWarning", "error::torchstow.TorchstowWarning")
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("config", ADAPTERS.values(), ids=ADAPTERS)
def test_what_was_trained_reloads_exactly_and_merges(config, tied, tmp_path):
    base = quantized(tie_word_embeddings=tied)
    before, untrained = codes(base), base(TOKENS).logits
    tuned = nudged(peft.get_peft_model(copy.deepcopy(base), copy.deepcopy(config)), 0.05)
    expected = tuned(TOKENS).logits
    tuned.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert torch.equal(loaded(TOKENS).logits, expected)
    assert same(codes(loaded), before)
    merged = loaded.merge_and_unload(safe_merge=tied)
    assert error(merged(TOKENS).logits, expected) < 0.5 * error(untrained, expected)
    merged.save_pretrained(tmp_path / "merged")
    assert torch.equal(type(base).from_pretrained(tmp_path / "merged")(TOKENS).logits, merged(TOKENS).logits)


def test_unmerging_brings_the_codes_back():
    model = nudged(peft.get_peft_model(quantized(), peft.LoraConfig(target_modules="all-linear")))
    before, expected = codes(model), model(TOKENS).logits
    model.merge_adapter()
    assert len(codes(model)) < len(before)
    model.unmerge_adapter()
    assert same(codes(model), before)
    assert torch.equal(model(TOKENS).logits, expected)


def test_a_merged_update_survives_quantizing_or_the_call_is_refused(tmp_path):
    base = quantized()
    start = base.model.layers[0].mlp.up_proj.weight.dequantize()
    merged = nudged(peft.get_peft_model(base, peft.LoraConfig(target_modules=["up_proj"])), 0.005)
    merged = merged.merge_and_unload()
    layer = merged.model.layers[0].mlp.up_proj
    update = layer.weight - start

    def kept(weight):
        return float(((weight.dequantize() - start) * update).sum() / update.square().sum())

    assert kept(IntxTensor.from_float(layer.weight, IntxConfig(4))) < 0.3
    merged.save_pretrained(tmp_path / "merged")
    type(merged).from_pretrained(tmp_path / "merged").save_pretrained(tmp_path / "merged")
    assert len(transformers.AutoConfig.from_pretrained(tmp_path / "merged").torchstow_lossy_bits) == 2
    for call in (
        lambda: stow.quantize_(merged, IntxConfig(4)),
        lambda: hf.quantize_(type(merged).from_pretrained(tmp_path / "merged"), IntxConfig(4)),
        lambda: stow.convert(tmp_path / "merged", f"{tmp_path}/small/", quantize=IntxConfig(4)),
    ):
        with pytest.raises(stow.PrecisionError, match=r"merged adapter.*bits=8"):
            call()
    hf.quantize_(merged, IntxConfig(8))
    assert kept(layer.weight) > 0.8
    recipe = merged.config.quantization_config.recipe
    assert (recipe["*"].bits, recipe["model.layers.0.mlp.up_proj.weight"].bits) == (4, 8)
    merged.save_pretrained(tmp_path / "eight")
    with pytest.raises(stow.PrecisionError, match="merged adapter"):
        stow.convert(tmp_path / "eight", f"{tmp_path}/small/", quantize=IntxConfig(4))


def test_quantizing_a_peft_model_leaves_what_it_trains_in_float():
    model = peft.get_peft_model(causal(), copy.deepcopy(ADAPTERS["a trained head"]))
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    assert stow.quantize_(model, IntxConfig()).quantized
    assert [name for name, weight in model.named_parameters() if weight.requires_grad] == trained


def test_an_adapter_that_transformers_holds_saves_by_itself(tmp_path):
    model = quantized()
    model.add_adapter(copy.deepcopy(ADAPTERS["a trained head"]))
    nudged(model).save_pretrained(tmp_path)
    assert not (tmp_path / "model.safetensors").exists()
    again = quantized()
    again.load_adapter(str(tmp_path))
    assert torch.equal(again(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("config", [IntxConfig(), IntxConfig(3, zero_point=True, rotate=True)], ids=str)
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_new_tokens_leave_the_old_ones_codes_alone(config, tied, tmp_path):
    quantized(config, tie_word_embeddings=tied).save_pretrained(tmp_path / "base")

    def resized(size):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        model.resize_token_embeddings(size, mean_resizing=False)
        return model

    old, more, fewer = resized(None), resized(341), resized(100)
    assert torch.equal(more(TOKENS).logits[..., :320], old(TOKENS).logits)
    assert torch.equal(fewer(TOKENS).logits, old(TOKENS).logits[..., :100])
    assert torch.equal(more.lm_head.weight.unpack()[0][:320], old.lm_head.weight.unpack()[0])
    assert (more.lm_head.weight is more.model.embed_tokens.weight) == tied
    expected = more(TOKENS + 250).logits
    more.save_pretrained(tmp_path / "more")
    assert torch.equal(type(more).from_pretrained(tmp_path / "more")(TOKENS + 250).logits, expected)

    peft.get_peft_model(more, peft.LoraConfig()).save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(resized(341), tmp_path / "adapter")
    assert torch.equal(loaded(TOKENS).logits[..., :320], old(TOKENS).logits)
    assert error(loaded(TOKENS + 250).logits, expected) < 0.02


def test_accelerate_saves_and_loads_its_state(tmp_path):
    accelerator = accelerate.Accelerator(cpu=True)
    model = accelerator.prepare(nudged(peft.get_peft_model(quantized(), peft.LoraConfig())))
    before, expected = codes(model), model(TOKENS).logits
    accelerator.save_state(tmp_path)
    nudged(model)
    accelerator.load_state(tmp_path)
    assert same(codes(model), before)
    assert torch.equal(model(TOKENS).logits, expected)
