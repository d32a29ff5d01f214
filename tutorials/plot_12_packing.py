"""
Packed bits and the speed of memory
===================================

How 3-bit numbers fit into bytes, and how to predict a model's speed from its size.

**tl;dr** To generate one token, a model reads every weight once and does almost nothing with it. So it
takes at least its bytes divided by the memory's speed, and fewer bits are faster until arithmetic becomes the
limit. That needs code that reads the *packed* bytes. :class:`torchstow.IntxTensor` runs on such code,
with the same layout in memory as in the file.

.. lesson::
   :track: quantization
   :order: 8
   :seconds: 10
   :read-first: plot_17_quantization plot_04_quantized

   - how codes of any width fit into bytes
   - how to predict a model's speed from its size
"""

# %%
# Two codes in a byte
# -------------------
# Quantizing turns each weight into a small integer, its *code*, and keeps one scale for each group of 32.
# PyTorch has no usable 4-bit dtype, so each code still takes a whole byte, half of it empty. *Packing* shifts
# a second code into the empty half.

import statistics
import time

import matplotlib.pyplot as plt
import matplotlib.ticker
import torch
from torch import nn

import torchstow as stow
from torchstow import lab

weight = torch.randn(2048, 2048)

groups = weight.view(2048, -1, 32)
scales = groups.abs().amax(-1, keepdim=True) / 7
codes = ((groups / scales).round() + 8).to(torch.uint8)  # from 1 to 15
packed = codes[..., :16] | codes[..., 16:] << 4


def unpack(packed):
    return torch.cat([packed & 15, packed >> 4], dim=-1)


print(
    f"floats {lab.human(weight.nbytes)}, codes {lab.human(codes.nbytes)}, packed {lab.human(packed.nbytes)}"
)


# %% checks

assert packed.nbytes == weight.nbytes // 8, "two codes should share each byte"
assert torch.equal(unpack(packed), codes), "unpacking should give the codes back"

# %%
# Smaller, but slower
# -------------------
# No matrix product in PyTorch knows our bytes, so each call must first rebuild the float matrix. That writes
# out all the bytes that packing saved, and then reads them.


def race(contenders, rounds=7):
    """Median seconds for each function. They take turns, so that noise falls on all alike."""
    seconds = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in seconds.items()}


def rebuild():
    return ((unpack(packed).float() - 8) * scales).view(2048, 2048)


x = torch.randn(1, 2048)
for name, seconds in race({"float": lambda: x @ weight.T, "unpack first": lambda: x @ rebuild().T}).items():
    print(f"{name:>12}: {seconds * 1e3:5.1f} ms")


# %% checks

assert rebuild().nbytes == weight.nbytes, "unpacking first should write a whole float matrix"
assert torch.cosine_similarity(x @ rebuild().T, x @ weight.T) > 0.99, (
    "its result should be close to the float one's"
)

# %%
# One layout for every width
# --------------------------
# The remedy is a *kernel*, a routine written for the CPU at hand, that unpacks inside the CPU's registers,
# and a layout that makes that cheap. Torchstow joins eight codes into one string of bits. Eight codes of 3
# bits are exactly 3 bytes, and the same holds at any width, so no bit is wasted.

lab.explore_packing()

# %%
# A CPU can shift and mask up to 64 bytes in one instruction. To make use of that, 64 strings are interleaved:
# first comes byte 0 of each, then byte 1 of each, and so on. One shift and one mask then unpack a code from
# every string. Those 64 codes cover 16 rows by 4 columns, which is the order that the CPU's instructions for
# multiplying bytes want.
#
# Here is the first string of a real weight, read from every 64th byte. It holds columns 0, 4, 8 and so on of
# row 0. Each code is stored plus 4, so that none is negative.

from torchstow.quant import packing

three = stow.IntxTensor.from_float(weight, stow.IntxConfig(bits=3))
string = int.from_bytes(three.codes[0, 0, :: packing.LINE_BYTES].tolist(), "little")
by_hand = [(string >> 3 * j & 0b111) - 4 for j in range(8)]
print(f"{string:024b} holds {by_hand}")


# %% checks

assert by_hand == three.unpack()[0][0, :32:4].tolist(), "the string should hold the codes of those columns"
assert three.nbytes * 8 / weight.numel() == 3.5, (
    "a weight should cost 3.5 bits"
)  # a 16-bit scale for 32 weights is the other half bit

# %%
# Predict, then measure
# ---------------------
# For one token, each weight is fetched for a single multiplication, and a CPU multiplies much faster than it
# fetches. So measure how fast this machine reads memory, and divide each width's bytes by that.
#
# One trap: a layer that is called again and again stays in the CPU's cache, which is far faster than memory.
# A real model is too large for that, so we cycle through 128 MB of copies.


def layers(weight):
    stack = nn.ModuleList()
    for _ in range(128_000_000 // weight.nbytes + 1):
        stack.append(nn.Linear(2048, 2048, bias=False, device="meta"))
        stack[-1].weight = nn.Parameter(weight.clone(), requires_grad=False)
    return stack


def through(stack, x):
    return lambda: [layer(x) for layer in stack]


widths = range(1, 9)
stacks = {bits: layers(stow.IntxTensor.from_float(weight, stow.IntxConfig(bits=bits))) for bits in widths}
stacks[16] = layers(weight.bfloat16())
buffer = torch.ones(64_000_000)

passes = {bits: through(stack, x.to(stack[0].weight.dtype)) for bits, stack in stacks.items()}
seconds = race({"read": buffer.sum, **passes})
bandwidth = buffer.nbytes / seconds["read"]
predicted = {bits: stack[0].weight.nbytes / bandwidth * 1e6 for bits, stack in stacks.items()}
measured = {bits: seconds[bits] / len(stack) * 1e6 for bits, stack in stacks.items()}
print(f"{stow.kernel_path()} kernels, {torch.get_num_threads()} threads, reading {bandwidth / 1e9:.0f} GB/s")


# %% plot

fig, ax = lab.figure("Time for one token against bits per weight, measured and predicted from the bytes.")
labels = [*map(str, widths), "bf16"]
ax.bar(labels[:-1], [measured[bits] for bits in widths], color=lab.BLUE, label="measured, packed")
ax.bar(labels[-1:], [measured[16]], color=lab.ORANGE, label="measured, PyTorch")
ax.plot(
    labels, list(predicted.values()), "o", color="black", mec="white", label="predicted: bytes / bandwidth"
)
ax.set(title="One token through a 2048 x 2048 layer", xlabel="bits per weight", ylabel="microseconds")
ax.grid(axis="x", visible=False)
ax.legend()
plt.show()


# %% checks

assert stow.kernel_path() != "reference", "the native kernels should be in use"
assert all(stacks[bits][0].weight.nbytes == weight.numel() * (bits + 0.5) / 8 for bits in widths), (
    "each width should cost its bits and a half"
)

# %%
# Where a bar stands above its dot, something other than memory sets the pace. Every call costs some
# microseconds of Python. And at the narrowest widths there are so few bytes that the arithmetic, which does
# not shrink, takes over.
#
# Many tokens change the rules
# ----------------------------
# A prompt or a batch uses each fetched weight many times, so memory stops being the limit. The gain now comes
# from arithmetic. The kernels round each token's values to int8 as well, and a vector register holds four
# times as many of those as it does floats.

stacks[32] = layers(weight)
counts, per_token = [1, 4, 16, 64], {}
for bits in (32, 4):
    seconds = race({count: through(stacks[bits], torch.randn(count, 2048)) for count in counts}, rounds=3)
    per_token[bits] = [seconds[count] / len(stacks[bits]) / count * 1e6 for count in counts]


# %% plot

fig, ax = lab.figure("Time per token against the number of tokens in a call, for float32 and for 4 bits.")
for bits, label, color in [(32, "float32", lab.ORANGE), (4, "4 bits", lab.BLUE)]:
    ax.plot(list(map(str, counts)), per_token[bits], "o-", color=color, label=label)
ax.set(title="Tokens share the cost of fetching", xlabel="tokens in a call", ylabel="microseconds a token")
ax.set_yscale("log")
ax.yaxis.set_major_locator(matplotlib.ticker.LogLocator(subs=(1, 2, 5)))
ax.yaxis.set_major_formatter("{x:g}")
ax.minorticks_off()
ax.legend()
plt.show()

# %%
# Rounding the tokens adds a little error of its own, far less than 4-bit weights do. Any shape works: rows
# and columns are padded to whole blocks.

odd = torch.randn(37, 301)  # try torch.randn(1, 5)
four = stow.IntxTensor.from_float(odd, stow.IntxConfig(bits=4))
tokens = torch.randn(5, odd.shape[1])
exact, same_weights = tokens @ odd.T, tokens @ four.dequantize().T
from_weights = (same_weights - exact).norm() / exact.norm()
from_tokens = (nn.functional.linear(tokens, four) - same_weights).norm() / exact.norm()
print(f"error from rounding the weights {from_weights:.1%}, from rounding the tokens {from_tokens:.1%}")


# %% checks

assert 0 < from_tokens < from_weights / 5, "rounding the tokens should add far less than rounding the weights"

# %%
# A whole model at this speed
# ---------------------------
# Once the layers are this fast, a small model spends most of each token in Python, between them.
# :class:`torchstow.Decoder` removes that for Llama-style models, by running all of their layers in one native
# call. :doc:`plot_07_real_model` uses it, and the :doc:`benchmarks </benchmarks>` time it beside llama.cpp.

# %%
# Exercise
# --------
# A model has 8 billion weights, at 4 bits in groups of 32. Your laptop reads 60 GB a second. At most how many
# tokens a second can it generate?

# %% exercise

from torchstow.lab.exercises.quantization import check_rate

tokens_a_second = ...
check_rate(tokens_a_second)

# %% solution
# The model is 4.5 GB with its scales, so about 13 tokens a second. In bfloat16 it would be under 4.

tokens_a_second = 60e9 / (8e9 * 4.5 / 8)
check_rate(tokens_a_second)

# %% trials

wrong = {"scales are read too": 15, "Divide the speed": 7.5}
right = [13, 13.3]
