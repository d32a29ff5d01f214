"""
Choosing bits, groups and calibration
=====================================

Size against quality on a real model, and what is worth paying for.

**tl;dr** Start with 4 bits in groups of 32, and pass ``calibration=`` if you have any sample inputs: it
costs minutes, and no bytes. Use 6 or 8 bits if the model must stay close to the original. On a model this
small, 3 bits is badly damaged, and 2 bits or fewer is ruined.
"""

# %%
# Measure the outputs
# -------------------
# The error in the weights says little about the model. So we compare what it predicts with what the
# float32 original predicts, by *KL divergence*: how surprised the original's next tokens make the
# quantized model, beyond their own uncertainty. It takes a few lines of plain PyTorch. Zero is identical.
# The text here is short, to keep the page quick; the :doc:`benchmarks </benchmarks>` use more.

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


assert divergence(load()) == 0

# %%
# Bits
# ----
# Each bit halves the step between codes. From 3 bits to 4 that cuts the divergence about fivefold. At 8 bits
# little is left but the rounding of activations. At 3 bits the divergence is above 1, which means a
# different and much worse model. At 2 bits next to nothing of it remains, and 1 bit is worse. Those
# widths are for models that were trained for them.

results = {}


def trial(label, config, **options):
    model = load()
    report = stow.quantize_(model, config, **options)
    results[label] = megabytes, kl = report.bytes_after / 1e6, divergence(model)
    print(f"{label:16} {megabytes:5.1f} MB   KL {kl:.3f}")
    return kl


by_bits = {bits: trial(f"{bits}-bit", IntxConfig(bits)) for bits in (8, 6, 4, 3, 2, 1)}

assert by_bits[8] < 0.03 and by_bits[6] < 0.06 and 3 < by_bits[3] / by_bits[4] < 7
assert by_bits[3] > 1 and by_bits[1] > by_bits[2] > 5

# %%
# Groups, and bits where they matter
# ----------------------------------
# One large weight stretches the scale of its whole group. Larger groups save up to half a bit a weight,
# and are a poor trade: one scale per row more than doubles the divergence.
#
# You can also give layers their own configs, by name pattern. This model's embedding is also its head, so
# its errors land directly in the logits. Eight bits there help, but it is a fifth of the weights.

per_row = trial("4-bit per row", IntxConfig(4, group_size=None))
mixed = trial("8-bit embedding", {"*": IntxConfig(4), "embed_tokens": IntxConfig(8)})

assert per_row > 2 * by_bits[4] and mixed < 0.9 * by_bits[4]
assert 14 < results["8-bit embedding"][0] - results["4-bit"][0] < 15

# %%
# Calibration
# -----------
# Given sample inputs, :func:`torchstow.quantize_` rounds one column at a time, and adjusts the remaining
# columns to make up for it. Each layer also corrects for the layers before it. The format and the speed stay
# the same. Here a mere thousand tokens of *other* text do about as much as the 8-bit embedding did. The
# :doc:`benchmarks </benchmarks>` use four thousand, and gain far more.

samples = quality.token_batches(tokenizer, quality.calibration_text(), count=4, length=256)
calibrated = trial("calibrated", IntxConfig(4), calibration=[(tokens,) for tokens in samples])

fig, ax = lab.figure(
    "KL divergence against size, on a log scale. It falls from 14 at 1 bit and 6 at 2 bits, through 1.4 at 3 "
    "bits and 0.3 at 4 bits, to 0.02 at 8 bits. Calibration lowers the 4-bit point at the same size.",
    height=4.2,
)
ax.axhspan(1, 40, color=lab.RED, alpha=0.08, linewidth=0)
ax.text(150, 20, "badly damaged or ruined", color=lab.RED, ha="right")
ax.plot(*zip(*(results[f"{bits}-bit"] for bits in by_bits), strict=True), color=lab.BLUE)
for label, point in results.items():
    color = {"calibrated": lab.GREEN, "4-bit per row": lab.PURPLE, "8-bit embedding": lab.PURPLE}.get(
        label, lab.BLUE
    )
    ax.plot(*point, "o", color=color)
    offset, side = ((-8, -6), "right") if label == "calibrated" else ((7, 3), "left")
    ax.annotate(label, point, offset, textcoords="offset points", ha=side, color=color)
ax.set(title="SmolLM2-135M", xlabel="size (MB)", ylabel="KL divergence (nats a token)", yscale="log")
ax.set(xlim=(15, 158), ylim=(0.008, 40))
plt.show()

assert results["calibrated"][0] == results["4-bit"][0]
assert calibrated < 1.2 * mixed and calibrated < 0.9 * by_bits[4]

# %%
# Exercise
# --------
# You have 95 MB and no sample inputs. Is the 8-bit embedding the best use of them?
#
# Solution
# ~~~~~~~~
# No. For about the same size, one more bit everywhere is far better.

assert trial("5-bit", IntxConfig(5)) < 0.6 * mixed and results["5-bit"][0] < 95
