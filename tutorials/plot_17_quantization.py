"""
Quantization from scratch
=========================

Store each weight in four bits, in a few lines of plain PyTorch, and see where the error comes from.

**tl;dr** To quantize is to replace each weight by a small whole number, its *code*, times a shared *scale*.
The error depends on the largest weight that shares the scale, so scales are shared by small groups. Each
extra bit halves the error.

.. lesson::
   :track: quantization
   :order: 1
   :seconds: 5
   :read-first: plot_00_first_model

   - what codes, scales, groups and zero points are
   - why one large weight hurts its neighbours
   - why a layer's inputs are quantized too
"""

# %%
# Why it can work
# ---------------
# A weight in float32 takes 32 bits, which can tell four billion values apart. A trained model needs nothing
# like that. Here are 4,096 real weights from a small language model. They crowd around zero, in a narrow
# range.

import matplotlib.pyplot as plt
import torch

import torchstow as stow
from torchstow import lab

weight = lab.sample_weights()
print(weight.shape, f"from {weight.min():.2f} to {weight.max():.2f}")


# %% plot

fig, ax = lab.figure("Histogram of real weights. It is a bell around zero, with thin tails.", height=2.4)
ax.hist(weight.flatten(), bins=60, color=lab.BLUE)
ax.set(title="The weights of a trained layer", xlabel="value", ylabel="count")
plt.show()


# %% checks

assert weight.abs().max() < 1, "the weights should lie in a narrow range"

# %%
# A scale, and rounding
# ---------------------
# Four bits can hold the whole numbers from -8 to 7. To make the weights fit, divide them by a *scale*, chosen
# so that the largest becomes 7. Then round. The results are the *codes*, and they are what we store, along
# with the scale.
#
# To use the weights, multiply back. That is called *dequantizing*. What was rounded off is gone for good: up
# to half a scale for each weight. In the picture, each grey line is a value that a code can stand for. Dots
# are the weights, and orange is how far each one moves.


def quantize(values, bits):
    """Codes, and one scale for each run of values along the last dimension."""
    scale = values.abs().amax(dim=-1, keepdim=True) / (2 ** (bits - 1) - 1)
    return (values / scale).round(), scale


def rounded(values, bits):
    codes, scale = quantize(values, bits)
    return codes * scale


def error(approximate, exact):
    """The size of the difference, as a share of the size of the original."""
    return ((approximate - exact).norm() / exact.norm()).item()


some = weight[0, :32]
codes, scale = quantize(some, bits=4)
print("weights:", some[:6])
print("codes:  ", codes[:6], f"times {scale.item():.3f}")
print(f"error: {error(codes * scale, some):.1%}")

# %% plot


def draw_grid(ax, exact, approximate, levels, title):
    ax.hlines(levels, -1, len(exact), color=lab.GREY, linewidth=0.5)
    ax.vlines(range(len(exact)), exact, approximate, color=lab.ORANGE)
    ax.plot(exact, "o", color=lab.BLUE, markersize=3.5)
    ax.set(title=title, xlabel="position", ylabel="value")
    ax.grid(False)


fig, ax = lab.figure(
    "32 weights as dots among 15 evenly spaced lines. A short stroke joins each dot to the nearest line.",
    height=3,
)
draw_grid(ax, some, codes * scale, scale * torch.arange(-7, 8), "Each weight moves to the nearest line")
plt.show()

# %% checks

assert (codes * scale - some).abs().max() <= scale / 2 + 1e-6, (
    "no weight should move by more than half a scale"
)

# %%
# Each bit halves the error
# -------------------------
# One more bit doubles the number of lines, so each weight is half as far from one.

by_bits = {bits: error(rounded(weight, bits), weight) for bits in (3, 4, 5, 6, 7, 8)}


# %% plot

fig, ax = lab.figure("Bar chart of the error from 3 to 8 bits. Each bar is half the one before.", height=2.6)
shares = {f"{bits} bits": 100 * value for bits, value in by_bits.items()}
lab.bars(ax, shares, title="With one scale for each row", xlabel="error (%)", label="{:.1f}%".format)
plt.show()


# %% checks

assert all(1.8 < by_bits[bits] / by_bits[bits + 1] < 2.5 for bits in by_bits if bits + 1 in by_bits), (
    f"each bit should about halve the error: {by_bits}"
)

# %%
# One outlier spoils the rest
# ---------------------------
# The scale must reach the largest weight. If that one is far larger than the others, an *outlier*, the lines
# spread out, and most of the other weights round to zero. Real models have such weights, so let's plant one.

outlier = 4.0  # try 0.5 or -50.0

row = weight[0, :64].clone()
row[5] = outlier
whole_row = rounded(row, bits=4)
print(f"{(whole_row == 0).sum()} of {len(row)} weights became zero")


# %% checks

assert (whole_row == 0).sum() > len(row) / 2, "most weights beside the outlier should become zero"

# %%
# Groups limit the damage
# -----------------------
# Cut the row into *groups*, and give each its own scale. The outlier then spoils only its own group. The
# price is the scales themselves: at 16 bits each, groups of 32 add half a bit to every weight. We compare
# the weights outside the outlier's group. The outlier itself is far above the top of the picture.

group_size = 16  # try 8 or 32
in_groups = rounded(row.view(-1, group_size), bits=4).flatten()
clean = slice(group_size, None)
print(f"error with one scale: {error(whole_row[clean], row[clean]):.0%}")
print(f"error with groups:    {error(in_groups[clean], row[clean]):.0%}")


# %% plot

fig, axes = lab.figure(
    "The same row twice. With one scale the lines are far apart and the errors large. In groups, only the "
    "outlier's group has large errors.",
    ncols=2,
    sharey=True,
)
draw_grid(axes[0], row, whole_row, quantize(row, 4)[1] * torch.arange(-7, 8), "One scale")
draw_grid(axes[1], row, in_groups, [], f"A scale for each {group_size}")
for number, each in enumerate(quantize(row.view(-1, group_size), 4)[1]):
    ends = number * group_size - 0.4, (number + 1) * group_size - 0.6
    axes[1].hlines(each * torch.arange(-7, 8), *ends, color=lab.GREY, linewidth=0.5)
axes[0].set_ylim(-0.7, 0.7)  # the outlier is far above
plt.show()


# %% checks

assert error(in_groups[clean], row[clean]) < error(whole_row[clean], row[clean]) / 3, (
    "groups should cut the other weights' error to under a third"
)

# %%
# A zero point shifts the grid
# ----------------------------
# So far the lines have been centred on zero. If the values are all on one side, half of the lines go unused.
# The fix is to spread the lines from the least value to the greatest, and to store which code stands for
# zero. That number is the *zero point*. A value is then ``scale * (code - zero_point)``.


def with_zero_point(values, bits):
    """The rounded values, and the lines that they were rounded to."""
    least, most = values.amin(-1, keepdim=True).clamp(max=0), values.amax(-1, keepdim=True).clamp(min=0)
    scale = (most - least) / (2**bits - 1)
    zero_point = (-least / scale).round()
    codes = (values / scale + zero_point).round().clamp(0, 2**bits - 1)
    return scale * (codes - zero_point), scale * (torch.arange(2**bits) - zero_point)


lopsided = some.abs()
shifted, lines = with_zero_point(lopsided, bits=4)
print(f"error: {error(rounded(lopsided, 4), lopsided):.1%} centred, {error(shifted, lopsided):.1%} shifted")


# %% plot

fig, axes = lab.figure(
    "Positive values on two grids. The centred grid has half of its lines below zero, unused. The shifted "
    "grid has all of its lines among the values.",
    ncols=2,
    sharey=True,
)
draw_grid(
    axes[0], lopsided, rounded(lopsided, 4), quantize(lopsided, 4)[1] * torch.arange(-7, 8), "Centred on zero"
)
draw_grid(axes[1], lopsided, shifted, lines, "With a zero point")
plt.show()


# %% checks

assert error(shifted, lopsided) < 0.7 * error(rounded(lopsided, 4), lopsided), (
    "a zero point should suit one-sided values much better"
)

# %%
# Activations too
# ---------------
# Small weights save memory. To save time as well, the multiplication itself should be of whole numbers, which
# a CPU does several times faster. So the layer's inputs, its *activations*, are quantized too, as they
# arrive. They get 8 bits, with a scale for each input row. The two scales are applied once, after all the
# adding up. Inputs have outliers too, so Torchstow's kernels go further, and give a scale to each 32.

torch.manual_seed(0)
inputs = torch.randn(8, 256)
input_codes, input_scales = quantize(inputs, bits=8)
weight_codes, weight_scales = quantize(weight, bits=4)

sums = input_codes.int() @ weight_codes.int().T  # only integers here
outputs = sums * input_scales * weight_scales.T

exact = inputs @ weight.T
causes = {
    "8-bit activations": error(rounded(inputs, 8) @ weight.T, exact),
    "4-bit weights": error(inputs @ rounded(weight, 4).T, exact),
    "both": error(outputs, exact),
}


# %% plot

fig, ax = lab.figure(
    "Bar chart of the error in a layer's outputs. Rounding the activations adds next to nothing to the error "
    "from the weights.",
    height=2.1,
)
shares = {cause: 100 * value for cause, value in causes.items()}
lab.bars(ax, shares, title="Error in the outputs", xlabel="error (%)", label="{:.1f}%".format)
plt.show()


# %% checks

assert causes["both"] < 1.05 * causes["4-bit weights"], (
    f"8-bit activations should add little to the error: {causes}"
)

# %%
# The same with Torchstow
# -----------------------
# Our codes are still held as floats, so we have saved nothing yet. :class:`torchstow.IntxTensor` packs two
# into each byte. It also tries several scales for each group and keeps the best, which lowers the error a
# little.

packed = stow.IntxTensor.from_float(weight, stow.IntxConfig(bits=4, group_size=32))
by_hand = rounded(weight.view(-1, 32), bits=4).view_as(weight)
print(f"{weight.nbytes:,} bytes became {packed.nbytes:,}")
print(f"error: {error(by_hand, weight):.1%} by hand, {error(packed.dequantize(), weight):.1%} packed")


# %% checks

assert error(packed.dequantize(), weight) < error(by_hand, weight), (
    "trying several scales should beat the simple one"
)
assert 8 * packed.nbytes / weight.numel() == packed.config.bits + 16 / packed.config.group_size, (
    "a weight should cost its code, and its share of a 16-bit scale"
)

# %%
# Try it
# ------
# These are the same weights. Add an outlier, and see which setting wins back the most.

lab.explore_quantization()

# %%
# To see what fewer bits do to a whole model's answers, try :doc:`the language model that runs in your browser
# </playground/language-model>`.
#
# Exercise
# --------
# How many bits does a weight cost with 3-bit codes, in groups of 64 that each have a 16-bit scale and an
# 8-bit zero point?

# %% exercise

from torchstow.lab.exercises.quantization import check_bits_per_weight

bits_per_weight = ...
check_bits_per_weight(bits_per_weight)

# %% solution
# Each weight has its own code, and a 64th of its group's scale and zero point.

bits_per_weight = 3 + (16 + 8) / 64
check_bits_per_weight(bits_per_weight)

# %% checks

real = stow.IntxTensor.from_float(weight, stow.IntxConfig(bits=3, group_size=64, zero_point=True))
assert 8 * real.nbytes / weight.numel() == bits_per_weight, "a real weight should cost that"

# %% trials

wrong = {"take room too": 3, "Add the zero point": 3.25, "Share what a group stores": 27}
right = [3.38, 3.37, 3.4]
