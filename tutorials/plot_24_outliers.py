"""
Outliers, and how to rotate them away
=====================================

A few huge activations cause much of a quantized model's error. Balance them, and spread what is left.

**tl;dr** ``IntxConfig(rotate=True)`` rescales each of a layer's inputs and mixes them before rounding, and
gives the weight the opposite change. The layer computes the same thing, but both sides are far easier to
round. It costs a few minutes of calibration, and next to no bytes.

.. lesson::
   :track: quantization
   :order: 5
   :seconds: 15
   :read-first: plot_17_quantization plot_07_real_model

   - what a real layer's inputs look like, and why that hurts
   - how balancing and rotating work, in a few lines of plain PyTorch
"""

# %%
# Look at a real layer's inputs
# -----------------------------
# A *hook* is a function that PyTorch calls as a module runs. This one keeps what goes into one linear layer
# of SmolLM2. We run two texts: one to take measurements from, and another to test on.

import copy

import matplotlib.pyplot as plt
import torch

import torchstow as stow
from torchstow import lab
from torchstow.lab import quality

lab.require("transformers", hub="HuggingFaceTB/SmolLM2-135M-Instruct")

import transformers

transformers.logging.disable_progress_bar()
torch.set_grad_enabled(False)

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
block_number = 5  # try 1
model = transformers.AutoModel.from_pretrained(NAME, dtype=torch.float32)
del model.layers[block_number + 1 :]  # nothing after our layer matters here
layer = model.layers[block_number].self_attn.v_proj


def inputs_for(text, count):
    seen = []
    hook = layer.register_forward_pre_hook(lambda layer, args: seen.append(args[0]))
    model(torch.cat(quality.token_batches(tokenizer, text, count)), use_cache=False)
    hook.remove()
    return seen[0].flatten(0, 1)


def rms(matrix):
    """The typical size of each column."""
    return matrix.square().mean(0).sqrt()


samples = inputs_for(quality.calibration_text(), 4)  # to take measurements from
x = inputs_for(quality.evaluation_text(), 1)  # to test on
weight = layer.weight
print(f"Of {x.shape[1]} inputs, the largest is {rms(x).max() / rms(x).median():.0f} times the median")


# %% checks

assert rms(x).max() > 5 * rms(x).median(), "a few inputs should be far larger than the rest"

# %%
# These *outliers* hurt twice. Inputs are rounded to 8 bits in groups of 32, and an outlier stretches its
# group's scale. Worse, whatever error a weight has is multiplied by its input. So the columns that meet an
# outlier count far more, though they are rounded no more finely.
#
# Balance
# -------
# Divide an input by some number, and multiply its column of the weight by the same, and the product doesn't
# change. Taking the square root of each input's size moves half of the unevenness into the weight. There, the
# columns that matter most have grown, and so are rounded most finely.

balance = rms(samples).sqrt()
balanced = x / balance, weight * balance

# %%
# Rotate
# ------
# The entries of a *Hadamard matrix* all have the same size, and differ only in sign. Multiplying 64 values by
# it, or *rotating* them, gives 64 different sums and differences of them all. So one large value is spread
# thinly over its whole block. Doing it twice gives the values back, so if both the inputs and the weight are
# rotated, the product is again unchanged.

block = torch.ones(1, 1)
for _ in range(6):
    block = torch.kron(block, torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5)
H = torch.block_diag(*[block] * (x.shape[1] // 64))
rotated = balanced[0] @ H, balanced[1] @ H

forms = {"as they are": (x, weight), "balanced": balanced, "balanced and rotated": rotated}


# %% plot

fig, axes = lab.figure(
    "The size of each of the 576 inputs. At first a few spikes tower over the rest. Balancing shortens them, "
    "and after rotating, all inputs have about the same size.",
    nrows=3,
    height=4.8,
    sharex=True,
    sharey=True,
)
for ax, (name, (inputs, _)), color in zip(
    axes, forms.items(), (lab.ORANGE, lab.GREEN, lab.BLUE), strict=True
):
    ax.plot(rms(inputs) / rms(inputs).median(), color=color, linewidth=1)
    ax.set(title=name.capitalize(), ylim=0 if ax is axes[-1] else None)
axes[1].set(ylabel="size, over the median input's")
axes[2].set(xlabel="input")
plt.show()


# %% checks

assert all(torch.allclose(a @ w.T, x @ weight.T, atol=1e-3) for a, w in forms.values()), (
    "all three forms should compute the same product"
)
assert rms(rotated[0]).max() < 2 * rms(rotated[0]).median(), "the rotated inputs should be even"

# %%
# What it does to the error
# -------------------------
# Now quantize each form, and compare its output with the float layer's. The last row is the library. It finds
# a balance and rotates as we did, inside the kernel, and also chooses the codes with the samples' help.

exact = x @ weight.T


def error(output):
    return float((output - exact).norm() / exact.norm())


def by_hand(inputs, matrix, bits):
    return error(
        torch.nn.functional.linear(inputs, stow.IntxTensor.from_float(matrix, stow.IntxConfig(bits)))
    )


def by_library(bits):
    stow.quantize_(twin := copy.deepcopy(layer), stow.IntxConfig(bits, rotate=True), calibration=[samples])
    return error(twin(x))


errors = {
    bits: {name: by_hand(*form, bits) for name, form in forms.items()} | {"rotate=True": by_library(bits)}
    for bits in (4, 8)
}


# %% plot

fig, axes = lab.figure(
    "The layer's error at 4 and at 8 bits. In both, balancing and rotating lower it.",
    ncols=2,
    height=2.6,
    sharey=True,
)
for ax, (bits, values) in zip(axes, errors.items(), strict=True):
    percent, colors = (
        {name: 100 * v for name, v in values.items()},
        [lab.ORANGE, lab.GREEN, lab.BLUE, lab.BLUE],
    )
    lab.bars(
        ax, percent, title=f"{bits}-bit weights", xlabel="error (%)", colors=colors, label="{:.1f}".format
    )
plt.show()


# %% checks

assert all(each["balanced and rotated"] < 0.85 * each["as they are"] for each in errors.values()), (
    f"balancing and rotating should lower the error: {errors}"
)
assert all(each["rotate=True"] < 1.1 * each["balanced and rotated"] for each in errors.values()), (
    f"the library should do at least as well: {errors}"
)

# %%
# A whole model
# -------------
# A language model can write its own samples, so ``torchstow.hf.quantize_(model, IntxConfig(4, rotate=True))``
# is the whole recipe. It takes a few minutes. Any other model needs ``calibration=``, a list of real inputs.
# The gains of all the layers add up, as :doc:`plot_13_quality` shows next. Or turn rotation on and off
# yourself, in :doc:`the language model that runs in your browser </playground/language-model>`.
#
# Exercise
# --------
# Why the square root? We balanced by ``rms(samples) ** power``, with a power of 0.5. Which power moves all of
# the unevenness into the weight? Would that be better?

# %% exercise

from torchstow.lab.exercises.quantization import check_power

power = ...
check_power(power)

# %% solution
# It is worse. The inputs are now even, but the weight has the outliers, and each one stretches its group's
# scale.

power = 1
check_power(power)
scales = rms(samples) ** power
all_moved = by_hand(x / scales, weight * scales, 4)
print(f"{all_moved:.1%} error, against {errors[4]['balanced']:.1%} with the root")

# %% checks

assert rms(samples / scales).std() < 0.01, "the inputs should be even"
assert all_moved > errors[4]["balanced"], "it should be worse"

# %% trials

wrong = {"still uneven": 0.5}
