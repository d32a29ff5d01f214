"""A whole job with no options: fine-tune with LoRA under a Run, die, resume, merge, save, load, generate."""

import os
import signal

import peft
import pytest
import torch
import transformers
from torchdata.stateful_dataloader import StatefulDataLoader

import torchstow as stow
from training_job import forked

STEPS, ACCUMULATED = 8, 2
CONFIG = transformers.LlamaConfig(
    vocab_size=64,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    tie_word_embeddings=True,
)


def fine_tune(base, folder, seed, after_save=lambda step: None):
    torch.manual_seed(seed)
    lora = peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), lora).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 1, STEPS)
    loader = StatefulDataLoader(torch.arange(60).view(10, 6), batch_size=2, shuffle=True)
    state = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "loader": loader,
        "rng": stow.RandomState(),
    }
    with stow.Run(folder) as run:
        step = first = run.restore(state)
        while step < STEPS:
            for ids in loader:
                model(input_ids=ids, labels=ids).loss.backward()
                step += 1
                if step % ACCUMULATED == 0:
                    optimizer.step()
                    optimizer.zero_grad()
                    scheduler.step()
                run.save(step, state)
                after_save(step)
                if step == STEPS:
                    break
    return first, model.merge_and_unload().eval()


@pytest.mark.posix
@pytest.mark.filterwarnings("error::torchstow.TorchstowWarning", "ignore:'set_vital'", "ignore:.*fork")
def test_a_killed_lora_run_ends_with_the_same_model(tmp_path):
    (untrained := transformers.LlamaForCausalLM(CONFIG)).save_pretrained(base := tmp_path / "base")
    _, wanted = fine_tune(base, tmp_path / "unbroken", seed=0)

    def doomed():
        torch.set_num_threads(1)  # OpenMP's threads don't survive a fork
        fine_tune(base, tmp_path / "run", 0, lambda step: step == 4 and os.kill(os.getpid(), signal.SIGKILL))

    assert os.waitstatus_to_exitcode(os.waitpid(forked(doomed), 0)[1]) == -signal.SIGKILL
    first, merged = fine_tune(base, tmp_path / "run", seed=1)
    assert first in (3, 4)  # the last save was under way
    stow.save(merged, tmp_path / "merged.safetensors")
    loaded = stow.load_model(
        lambda: transformers.LlamaForCausalLM(CONFIG), tmp_path / "merged.safetensors"
    ).eval()
    torch.testing.assert_close(loaded.state_dict(), wanted.state_dict(), rtol=0, atol=0)
    prompt = torch.tensor([[6, 7, 8]])
    assert not torch.equal(loaded(prompt).logits, untrained(prompt).logits)
    assert torch.equal(loaded.generate(prompt, max_new_tokens=4), wanted.generate(prompt, max_new_tokens=4))
