"""
Choosing bits, groups and calibration
=====================================

Size against quality on a real model, and what is worth paying for.

**tl;dr** Use ``IntxConfig(bits=4, rotate=True)``. Its calibration costs minutes and next to no bytes, and
removes most of the error. Use 5 or 8 bits if the model must stay close to the original. Without calibration,
a model this small is badly damaged at 3 bits, and ruined at 2.

.. lesson::
   :track: quantization
   :order: 6
   :seconds: 120
   :read-first: plot_07_real_model plot_24_outliers

   - how to measure what quantization does to a language model
   - which of bits, groups and calibration is worth paying for
"""

# %%
# Measure the outputs
# -------------------
# The error in the weights says little about the model. What counts is its output: at each position, a score
# for every possible next token. Those scores are called *logits*, and ``softmax`` turns them into
# probabilities.
#
# *KL divergence* says how far the quantized model's probabilities are from the original's. Zero means
# identical. Its unit is the *nat*: at 1 nat, the original's tokens are typically 2.7 times less likely under
# the quantized model. The text here is short, to keep the page quick; the :doc:`benchmarks </benchmarks>` use
# more.

import matplotlib.pyplot as plt
import torch

import torchstow as stow
from torchstow import IntxConfig, lab
from torchstow.lab import quality

lab.require("transformers", hub="HuggingFaceTB/SmolLM2-135M-Instruct")

import transformers
from huggingface_hub import hf_hub_download

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
path = hf_hub_download(NAME, "model.safetensors")
settings = transformers.AutoConfig.from_pretrained(NAME)
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
text = torch.cat(quality.token_batches(tokenizer, quality.evaluation_text(), count=3, length=128))


def load():
    return stow.load_model(lambda: transformers.AutoModelForCausalLM.from_config(settings).eval(), path)


@torch.no_grad()
def predictions(model):
    return stow.to_dtype(model, torch.float32)(text).logits.log_softmax(-1)


original = predictions(load())


def divergence(model):
    return float((original.exp() * (original - predictions(model))).sum(-1).mean())


# %% checks

assert divergence(load()) == 0, "a model should not diverge from itself"

# %%
# Bits
# ----
# Each bit halves the step between codes. From 3 bits to 4 that cuts the divergence about fivefold. At 8 bits
# little is left but the rounding of activations. At 3 bits the divergence is above 1, which means a different
# and much worse model. At 2 bits next to nothing of it remains. Such widths are for models that were trained
# for them.

tried, results = {}, {}


def trial(config, **options):
    """The size in MB, and the divergence. Each config is tried only once."""
    if repr(config) not in tried:
        model = load()
        report = stow.quantize_(model, config, **options)
        tried[repr(config)] = report.bytes_after / 1e6, divergence(model)
    return tried[repr(config)]


def show(label, config, **options):
    results[label] = megabytes, kl = trial(config, **options)
    print(f"{label:16} {megabytes:5.1f} MB   KL {kl:.3f}")
    return kl


by_bits = {bits: show(f"{bits}-bit", IntxConfig(bits)) for bits in (8, 4, 3, 2)}


# %% checks

assert by_bits[8] < 0.03 and 3 < by_bits[3] / by_bits[4] < 7, (
    f"8 bits should be close, and 3 about five times worse than 4: {by_bits}"
)
assert by_bits[3] > 1 and by_bits[2] > 5, f"3 bits should be badly damaged, and 2 ruined: {by_bits}"

# %%
# Groups, and bits where they matter
# ----------------------------------
# One large weight stretches the scale of its whole group. Larger groups save up to half a bit a weight, and
# are a poor trade: one scale per row more than doubles the divergence.
#
# You can also give layers their own configs, by name pattern. This model's embedding is also its head, so its
# errors land directly in the logits. Eight bits there help, but it is a fifth of the weights.

per_row = show("4-bit per row", IntxConfig(4, group_size=None))
mixed = show("8-bit embedding", {"*": IntxConfig(4), "embed_tokens": IntxConfig(8)})


# %% checks

assert per_row > 2 * by_bits[4] and mixed < 0.9 * by_bits[4], (
    "one scale a row should double the divergence, and an 8-bit embedding lower it"
)
assert 14 < results["8-bit embedding"][0] - results["4-bit"][0] < 15, (
    "the 8-bit embedding should cost about 14 MB"
)

# %%
# Calibration and rotation
# ------------------------
# *Calibration* means choosing the codes with the help of sample inputs. Given some,
# :func:`torchstow.quantize_` rounds one column at a time, and adjusts the remaining columns to make up for
# it. With ``rotate=True`` it first :doc:`removes the outliers <plot_24_outliers>`, which gains more still. To
# be quick we use a mere 500 tokens, of other text than we test on. :func:`torchstow.hf.quantize_` would have
# the model write 4,000 itself.

samples = quality.token_batches(tokenizer, quality.calibration_text(), count=2, length=256)
rotated = show("rotated", IntxConfig(4, rotate=True), calibration=[torch.cat(samples)])


# %% plot

fig, ax = lab.figure(
    "KL divergence against size, on a log scale. It falls from 6 at 2 bits, through 1.4 at 3 bits and 0.3 "
    "at 4 bits, to 0.02 at 8 bits. Rotation brings the 4-bit point below 0.1 at the same size.",
    height=4.2,
)
ax.axhspan(1, 40, color=lab.RED, alpha=0.08, linewidth=0)
ax.text(150, 20, "badly damaged or ruined", color=lab.RED, ha="right")
ax.plot(*zip(*(results[f"{bits}-bit"] for bits in by_bits), strict=True), color=lab.BLUE)
for label, point in results.items():
    color = {"rotated": lab.GREEN, "4-bit per row": lab.PURPLE, "8-bit embedding": lab.PURPLE}.get(
        label, lab.BLUE
    )
    ax.plot(*point, "o", color=color)
    offset, side = ((-8, -6), "right") if label == "rotated" else ((7, 3), "left")
    ax.annotate(label, point, offset, textcoords="offset points", ha=side, color=color)
ax.set(title="SmolLM2-135M", xlabel="size (MB)", ylabel="KL divergence (nats a token)", yscale="log")
ax.set(xlim=(30, 158), ylim=(0.008, 40))
plt.show()


# %% checks

assert results["rotated"][0] < 1.01 * results["4-bit"][0], "rotation should cost under 1% in bytes"
assert rotated < 0.4 * by_bits[4], f"rotation should remove most of the error: {rotated}"

# %%
# Beside llama.cpp
# ----------------
# llama.cpp, a popular program for running language models, has many quantized types of its own, with names
# such as ``Q4_0``. An *importance matrix* is its form of calibration. This chart comes from the
# :ref:`benchmarks <quality>`, with more text and the full calibration. Lower is better, and so is further
# left.
#
# .. diagram:: size_and_quality
#
# Exercise
# --------
# You have 95 MB and no sample inputs. Find a config that does much better than the 8-bit embedding did.

# %% exercise

from torchstow.lab.exercises.quantization import check_budget

config = ...
check_budget(config, trial=trial, to_beat=mixed)

# %% solution
# For about the same size, one more bit everywhere is far better.

config = IntxConfig(bits=5)
check_budget(config, trial=trial, to_beat=mixed)

# %% trials

wrong = {"over 95 MB": IntxConfig(8), "you can do better": IntxConfig(4)}
