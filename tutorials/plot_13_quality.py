"""
Choosing how to quantize
========================

Which call to make, how small to go, and how to tell what it cost a real language model.

**tl;dr** If you can run the model, give :func:`~torchstow.shrink_` a size or an error, and let it choose.
If you can't, 8 bits are safe, and 4 do damage that you should measure with :func:`~torchstow.compare`.
Without examples, a model this small is badly damaged at 3 bits.

.. lesson::
   :track: quantization
   :order: 6
   :seconds: 40
   :read-first: plot_26_budget plot_07_real_model

   - which call suits which situation
   - how to measure what quantization does to a language model
   - what bits, protected layers and calibration are each worth
"""

# %%
# Start from what you have
# ------------------------
# Take the first row that fits. The rest of this lesson measures why they come in this order.
#
# .. list-table::
#    :header-rows: 1
#
#    * - You have
#      - Call
#    * - a model, and a few dozen real inputs
#      - ``stow.shrink_(model, examples, size="25MB")``, or ``error=0.02``
#    * - a language model, which can write its own
#      - ``torchstow.hf.shrink_(model, size="78MB")``. For llama.cpp, add ``target="gguf"``.
#    * - a runtime that dictates the width
#      - ``stow.quantize_(model, config, calibration=examples)``
#    * - no inputs, or a model too large to run
#      - ``stow.convert(source, target, quantize=stow.IntxConfig(bits=8))``
#
# Measure the outputs
# -------------------
# At each position, a language model gives a score to every possible next token. Those scores are called
# *logits*, and ``softmax`` turns them into probabilities.
#
# *KL divergence* says how far the quantized model's probabilities are from the original's. Zero means
# identical. Its unit is the *nat*: at 1 nat, the original's tokens are typically 2.7 times less likely under
# the quantized model. The text here is short, to keep the page quick; the :doc:`benchmarks </benchmarks>` use
# more.

import copy

import matplotlib.pyplot as plt
import torch

import torchstow as stow
from torchstow import IntxConfig, lab
from torchstow.lab import quality

lab.require("transformers", hub="HuggingFaceTB/SmolLM2-135M-Instruct")

import transformers

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
original = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
text = torch.cat(quality.token_batches(tokenizer, quality.evaluation_text(), count=3, length=96))

four_bits = copy.deepcopy(original)
report = stow.quantize_(four_bits, IntxConfig(bits=4))

with torch.no_grad():
    before, after = (model(text).logits.log_softmax(-1) for model in (original, four_bits))
by_hand = (before.exp() * (before - after)).sum(-1).mean().item()
print(f"KL {by_hand:.2f}")

# %%
# :func:`torchstow.compare` gives the same, with two more figures. The *error* is how far the logits moved, as
# a share of their size. It suits any output, but for scores the other two say more.

results = {"4 bits": (report.bytes_after / 1e6, stow.compare(original, four_bits, text))}
print(results["4 bits"][1])


# %% checks

assert abs(results["4 bits"][1].kl / by_hand - 1) < 0.01, "compare should give the KL divergence"

# %%
# Bits
# ----
# Each bit halves the step between codes, and so cuts the divergence about fourfold at first, then less. At 8
# bits the model is very close. At 4 it picks another token about one time in four. At 3 it is a
# different and much worse model. Larger models bear rounding better than this one does.


def trial(config):
    model = copy.deepcopy(original)
    return stow.quantize_(model, config).bytes_after / 1e6, stow.compare(original, model, text)


results["8 bits"], results["3 bits"] = trial(IntxConfig(8)), trial(IntxConfig(3))
for label in ("8 bits", "4 bits", "3 bits"):
    print("{}: {:5.1f} MB, {}".format(label, *results[label]))


# %% checks

eight, four, three = (results[f"{bits} bits"][1] for bits in (8, 4, 3))
assert eight.kl < 0.01 and 0.65 < four.agreement < 0.85 and 3 < three.kl / four.kl < 7, (
    f"8 bits should be close, 4 should change a quarter of the tokens, and 3 be far worse: {results}"
)

# %%
# Fragile layers, and groups
# --------------------------
# A bare config doesn't treat all layers alike. This model's embedding is also its output head, whose errors
# land directly in the logits, so it kept 8 bits. A pattern is taken at its word, and ``"**"`` names every
# layer. That saves 14 MB here, and costs accuracy. Some models are ruined by it.
#
# Larger groups save up to half a bit a weight, and are a poor trade. One large weight stretches the scale of
# its whole group, so one scale for each row doubles the divergence.

print(report["lm_head"].result)
results["4, head too"] = trial({"**": IntxConfig(4)})
results["4, per row"] = trial(IntxConfig(4, group_size=None))


# %% plot

fig, ax = lab.figure(
    "KL divergence against size, on a log scale. It falls from about 1 at 3 bits, through 0.2 at 4 bits, to "
    "0.005 at 8 bits. A 4-bit head and one scale for each row both lie left of 4 bits, and above it.",
)
points = {label: (megabytes, result.kl) for label, (megabytes, result) in results.items()}
ax.plot(*zip(*(points[f"{bits} bits"] for bits in (3, 4, 8)), strict=True), color=lab.BLUE)
for label, point in points.items():
    color = lab.BLUE if label.endswith("bits") else lab.PURPLE
    offset, side = ((-8, -8), "right") if label == "4, head too" else ((7, 3), "left")
    ax.plot(*point, "o", color=color)
    ax.annotate(label, point, offset, textcoords="offset points", ha=side, color=color)
ax.set(title="SmolLM2-135M, with no examples", xlabel="size (MB)", ylabel="KL divergence", yscale="log")
ax.set(xlim=(35, 165))
plt.show()


# %% checks

assert results["4, head too"][1].kl > 1.1 * four.kl, "a 4-bit head should cost accuracy"
assert 14 < results["4 bits"][0] - results["4, head too"][0] < 15, "a 4-bit head should save 14 MB"
assert results["4, per row"][1].kl > 1.8 * four.kl, "one scale a row should double the divergence"

# %%
# Examples are worth more than a bit
# ----------------------------------
# All of that was done blind. With examples, three more things can be done, at next to no cost in bytes:
#
# - *Calibration* rounds a layer's columns in turn, and adjusts the rest to make up for each one's error.
# - *Rotation* first :doc:`removes the outliers <plot_24_outliers>`. It is ``IntxConfig(rotate=True)``.
# - The search of :doc:`plot_26_budget` gives each layer the width that it needs.
#
# ``shrink_`` does all three. For this model that takes some minutes, so the chart comes from the
# :ref:`benchmarks <quality>`. It also shows llama.cpp, a popular program for running language models, whose
# types have names such as ``Q4_0``. An *importance matrix* is its form of calibration. Lower is better, and
# so is further left.
#
# .. diagram:: size_and_quality
#
# Exercise
# --------
# You have 95 MB and no examples. Find a recipe that does much better than the bare 4-bit config did.

# %% exercise

from torchstow.lab.exercises.quantization import check_budget

recipe = ...
check_budget(recipe, trial=trial, to_beat=results["4 bits"][1].kl)

# %% solution
# The 8-bit head is a safe guess, and not the best use of 14 MB. For about the same size, one more bit
# everywhere is far better. Such trades are what ``shrink_`` finds by measuring.

recipe = {"**": IntxConfig(bits=5)}
check_budget(recipe, trial=trial, to_beat=results["4 bits"][1].kl)

# %% trials

wrong = {"over 95 MB": IntxConfig(5), "Give an IntxConfig": 5}
