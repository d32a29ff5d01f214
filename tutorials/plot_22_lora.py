"""
Fine-tuning a quantized model
=============================

Teach a 4-bit model something new with LoRA, and decide whether to merge the result.

**tl;dr** Codes can't learn, so train a small float *adapter* beside them, with PEFT as usual. Ship the
adapter on its own if you can. Merging turns the layers under it into floats. Rounding those to 4 bits again
would undo it, so give them 8.

.. lesson::
   :track: quantization
   :order: 7
   :seconds: 30
   :read-first: plot_07_real_model plot_19_finetune

   - what LoRA is, and why it suits frozen weights
   - what merging an adapter does, and what quantizing again costs
"""

# %%
# Why codes can't learn
# ---------------------
# Training moves each weight by a tiny step. A 4-bit weight has only sixteen values to choose from, so a tiny
# step rounds back to where it began. LoRA leaves the weight alone, and adds the product of two thin float
# matrices to the layer. The second starts at zero, so at first the layer is unchanged. In plain PyTorch:

import copy
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import nn

import torchstow as stow
from torchstow import lab

layer = nn.Linear(576, 576)
stow.quantize_(layer, stow.IntxConfig(bits=4))
down, up = nn.Parameter(torch.randn(8, 576) / 24), nn.Parameter(torch.zeros(576, 8))

x = torch.randn(4, 576)
(layer(x) + x @ down.T @ up.T).square().sum().backward()
print(f"{down.numel() + up.numel():,} values learn, beside {layer.weight.numel():,} that are frozen")


# %% checks

assert up.grad.any() and layer.weight.grad is None, "only the adapter should get a gradient"

# %%
# With PEFT
# ---------
# PEFT is the library that does this to a whole transformers model. Importing :mod:`torchstow.hf` is all that
# it needs for our weights. To keep this page quick we adapt only the last four of SmolLM2's thirty layers.

lab.require("transformers", "peft", hub="HuggingFaceTB/SmolLM2-135M-Instruct")

import peft
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from torchstow import hf

transformers.logging.disable_progress_bar()

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(NAME)
base = AutoModelForCausalLM.from_pretrained(
    NAME, quantization_config=hf.TorchstowConfig(), dtype=torch.float32
)
base_folder, adapter = Path("saved/lora/base"), Path("saved/lora/adapter")
base.save_pretrained(base_folder)

settings = peft.LoraConfig(r=8, target_modules=["up_proj", "down_proj"], layers_to_transform=[26, 27, 28, 29])
model = peft.get_peft_model(base, settings)
model.print_trainable_parameters()

# %%
# We teach it one fact that it can't know. Gradients pass back through the packed layers a band of rows at a
# time, so training never holds a float copy of a large weight.

sentence = "The backup server is called Juniper, and it lives in room 12."
fact = tokenizer(sentence, return_tensors="pt").input_ids


@torch.no_grad()
def complete(model):
    tokens = model.generate(fact[:, :5], max_new_tokens=12, do_sample=False, pad_token_id=0)
    return tokenizer.decode(tokens[0])


before = complete(model)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=4e-3)
losses = []
for _ in range(16):
    loss = model(fact, labels=fact).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

after = complete(model)
print(f"Before: {before!r}\nAfter:  {after!r}")


# %% plot

fig, ax = lab.figure("The loss falls from about 5 to near 0 in sixteen steps.", height=2.6)
ax.plot(range(1, len(losses) + 1), losses)
ax.set(title="LoRA on 4-bit weights", xlabel="step", ylabel="loss", ylim=0, xticks=range(0, 17, 4))
plt.show()


# %% checks

assert "Juniper" in after and "Juniper" not in before, f"it should have learnt the name: {after!r}"
assert losses[-1] < 0.2 * losses[0], f"the loss should fall: {losses}"

# %%
# Ship the adapter
# ----------------
# The adapter is all that changed, so it is all that you need to save. On the same base it gives exactly the
# model that you trained, and many adapters can share that base.

model.save_pretrained(adapter)
print("The adapter takes", lab.human((adapter / "adapter_model.safetensors").stat().st_size))


def reload():
    return peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base_folder), adapter)


trained = model(fact).logits.detach()


# %% checks

assert torch.equal(reload()(fact).logits, trained), "the reloaded adapter should give the same logits"

# %%
# Or merge it
# -----------
# llama.cpp and :class:`torchstow.Decoder`'s fast path want one plain model. *Merging* adds the adapter into
# the weights. The sums lie between the codes, so the layers that it touches become floats. To make them small
# again you must round a second time. Let's do that by hand.


def distance(model):
    return float((model(fact).logits.detach() - trained).norm() / trained.norm())


def rounded_again(config):
    small = copy.deepcopy(merged)
    for layer in small.modules():
        if isinstance(layer, nn.Linear) and not isinstance(layer.weight, stow.IntxTensor):
            layer.weight = nn.Parameter(stow.IntxTensor.from_float(layer.weight, config), requires_grad=False)
    return small


merged = reload().merge_and_unload()
small = rounded_again(stow.IntxConfig(bits=4))
in_float, at_four = distance(merged), distance(small)
with model.disable_adapter():
    untrained = distance(model)
print(f"The logits move by {in_float:.0%} when merged, and by {at_four:.0%} when rounded to 4 bits again.")
print(f"With no adapter at all they would move by {untrained:.0%}.")
print(f"Rounded again, it says {complete(small)!r}")


# %% checks

assert in_float < 0.1 and at_four > 0.5 * untrained, (
    f"merging should keep what was learnt, and rounding again undo most of it: {in_float}, {at_four}"
)

# %%
# Rounding again undid most of the training. The weights began exactly on the 4-bit grid, and the adapter
# moved each by far less than a step, so nearly all fell back to where they were. Torchstow notes how far a
# merge moves each weight, and refuses to quantize it with steps that are too coarse for that.

try:
    hf.quantize_(merged, stow.IntxConfig(bits=4))
except stow.PrecisionError as error:
    print(error)


# %% checks

assert distance(merged) == in_float, "a refused call should leave the model as it was"

# %%
# Will your own fit?
# ------------------
# Choose a model, and see what training an adapter for it needs.

lab.explore_memory("lora")

# %%
# Exercise
# --------
# Only the eight merged matrices are rounded again. Find a config for them that moves the logits by under
# a fifth of the 4-bit distance.


def moved_by(config):
    return distance(rounded_again(config))


# %% exercise

from torchstow.lab.exercises.quantization import check_finer

config = ...
check_finer(config, moved_by=moved_by, at_four=at_four)

# %% solution
# Eight bits for eight matrices cost under 4 MB more.

config = stow.IntxConfig(bits=8)
check_finer(config, moved_by=moved_by, at_four=at_four)

# %% trials

wrong = {"Still too far": stow.IntxConfig(bits=5)}
