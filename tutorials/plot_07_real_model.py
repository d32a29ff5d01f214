"""
A real model from start to end
==============================

Load SmolLM2 from the Hub at 4 bits, chat with it, and measure what that saves and what it costs.

**tl;dr** Give ``from_pretrained`` a :class:`torchstow.hf.TorchstowConfig`, and generate with
:class:`torchstow.Decoder`. The file shrinks from 269 MB to 90. It is a measurably different model: this one
is small, and small models feel quantization most.

.. lesson::
   :track: quantization
   :order: 4
   :seconds: 25
   :read-first: plot_04_quantized

   - how to quantize a model from the Hugging Face Hub, and generate text with it
   - how to measure what that saves and what it costs
"""

# %%
# Quantize as it loads
# --------------------
# The Hugging Face Hub is a public store of models, and transformers is the library that builds them.
# Importing ``torchstow.hf`` teaches it our weights. Each matrix is then packed as it is read, so the float
# model is never in memory as a whole. The embedding also serves as the head, whose errors go straight into
# the answers, so it is kept at 8 bits.

import time
from pathlib import Path

import matplotlib.pyplot as plt
import torch

import torchstow as stow
from torchstow import lab
from torchstow.lab import quality

lab.require("transformers", hub="HuggingFaceTB/SmolLM2-135M-Instruct")

import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from torchstow.hf import TorchstowConfig

transformers.logging.disable_progress_bar()

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"  # try "HuggingFaceTB/SmolLM2-360M-Instruct"
four_bits = TorchstowConfig(stow.IntxConfig(bits=4))
model = AutoModelForCausalLM.from_pretrained(NAME, quantization_config=four_bits, dtype=torch.float32)
print(model.lm_head.weight)

folder = Path("saved/real_model")
model.save_pretrained(folder)
on_disk = stow.inspect(folder).file_bytes
print(lab.human(on_disk), "on disk")


# %% checks

assert all(isinstance(p, stow.IntxTensor) for p in model.parameters() if p.ndim == 2), (
    "every matrix should be quantized"
)
assert model.lm_head.weight is model.model.embed_tokens.weight, "the head should be tied to the embedding"

# %%
# Chat with it
# ------------
# It is still a transformers model, so ``model.generate`` works as ever. But in a model this small, most of
# that call's time is Python. A :class:`torchstow.Decoder` runs the whole model in native code instead. Given
# the *tokenizer*, which turns text into the numbers that the model reads, it can chat.

tokenizer = AutoTokenizer.from_pretrained(NAME)
decoder = stow.Decoder(model, tokenizer=tokenizer)


def ask(question):
    start = time.perf_counter()
    print(decoder.chat(question, max_new_tokens=60))
    print(f"({time.perf_counter() - start:.2f} s; {decoder.reused} tokens were cached)")


question = "In one short sentence, what is the capital of France?"  # try "Why is the sky blue?"
ask(question)

# %%
# A model reads the whole conversation at each turn. The decoder keeps what it worked out last time, which is
# called its *cache*, and reads only what is new. For varied answers pass ``temperature=`` or ``top_p=``, and
# to show the answer as it comes, loop over ``decoder.stream_chat``.

ask("And what is the capital of Italy?")


# %% checks

assert decoder.native and "Paris" in decoder.messages[1]["content"], "native code should name Paris"
assert decoder.reused > 30, "the first turn should still be cached"

# %%
# What it saves, and what it costs
# --------------------------------
# Two easy answers prove little: ask for more, and a model this small makes things up, quantized or not.
# Instead, both models read a page of text, and we compare what they expect next at every position.
# *KL divergence* measures how far apart two sets of probabilities are, and is 0 for identical ones. At about
# 0.2, this model picks the original's favourite token some three times in four. :func:`torchstow.hf.shrink_`
# does much better in the same size, and :doc:`plot_13_quality` shows how.


original = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
batches = quality.token_batches(tokenizer, quality.evaluation_text(), count=3, length=192)
reference = quality.log_probabilities(original, batches)
agreement = quality.agreement(model, batches, reference)
print(f"KL divergence {agreement.kl:.2f}; the same next token at {agreement.top1:.0%} of positions")

sizes = 2 * original.num_parameters(), on_disk  # bfloat16, and ours


# %% plot

fig, axes = lab.figure(
    "Two bar charts compare the original with the 4-bit model. The file falls from 269 to 90 MB, and the "
    "4-bit model picks the same next token about 75 percent of the time.",
    ncols=2,
    height=2.2,
    sharey=True,
)
panels = [
    ("File", "MB", *(size / 1e6 for size in sizes)),
    ("Same next token", "% of positions", 100, 100 * agreement.top1),
]
for ax, (title, unit, old, new) in zip(axes, panels, strict=True):
    values = {"original": old, "4-bit": new}
    lab.bars(ax, values, title=title, xlabel=unit, colors=[lab.GREY, lab.BLUE], label="{:.0f}".format)
axes[1].set_xticks(range(0, 101, 25))
plt.show()


# %% checks

assert [round(size / 1e6) for size in sizes] == [269, 90], "the file should shrink from 269 MB to 90"
assert 0.15 < agreement.kl < 0.25 and 0.7 < agreement.top1 < 0.8, (
    f"KL should be about 0.2, with 3 tokens in 4 the same: {agreement}"
)

# %%
# Will a larger one fit?
# ----------------------
# The cache takes memory too, and grows with the conversation. Choose a model, and see what generating needs.

lab.explore_memory("generate")

# %%
# Exercise
# --------
# This model's ``generation_config`` asks for the likeliest token each time, so a prompt always gives the same
# text. Write ``story(seed)``, which samples up to 20 tokens after "Once upon a time", with
# ``decoder.generate``. The same seed must give the same text.

# %% exercise

from torchstow.lab.exercises.quantization import check_story


def story(seed):
    raise NotImplementedError


check_story(story)

# %% solution
# ``top_p`` leaves out the unlikeliest tokens, which in a small model are mostly mistakes.


def story(seed):
    return decoder.generate("Once upon a time", 20, temperature=0.8, top_p=0.9, seed=seed)


check_story(story)
print("Once upon a time" + story(1))

# %% trials

wrong = {
    "Pass a temperature": lambda seed: decoder.generate("Once", 5),
    "Pass it on as seed=": lambda seed: decoder.generate("Once", 20, temperature=2.0),
}
