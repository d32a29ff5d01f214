"""
The roofline, and how to get past it
====================================

Why fewer bits speed up writing and not prompts, and why guessing ahead beats the speed of memory.

**tl;dr** A layer waits either for memory or for arithmetic. With one token it waits for memory, so fewer bits
help. With many it waits for arithmetic, and they don't. In between, a second token is nearly free, so
:class:`torchstow.Decoder` guesses the next few, and checks them all in one pass.

.. lesson::
   :track: quantization
   :order: 9
   :seconds: 10
   :read-first: plot_12_packing plot_07_real_model

   - how to tell whether memory or arithmetic limits a layer on your machine
   - how guesses and batches get more tokens from each read of the weights
"""

# %%
# Two limits
# ----------
# A processor can fetch only so many bytes a second, and do only so many operations. Summing a large tensor
# measures the first, and multiplying two square matrices the second.

import time

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F

import torchstow as stow
from torchstow import lab

lab.require("transformers", hub="HuggingFaceTB/SmolLM2-135M-Instruct")


def seconds(function, *arguments):
    """The best of three tries, as other programs can only slow one down."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        function(*arguments)
        times.append(time.perf_counter() - start)
    return min(times)


large, square = torch.ones(64_000_000), torch.randn(1024, 1024)
bandwidth = large.nbytes / seconds(large.sum)
float_peak = 2 * 1024**3 / seconds(torch.mm, square, square)  # a product and a sum for each term
print(f"{bandwidth / 1e9:.0f} GB a second, and {float_peak / 1e9:.0f} billion float32 operations a second")

# %%
# Operations for each byte
# ------------------------
# A layer does two operations for each weight and token, and fetches each weight once, however many tokens
# there are. Its operations divided by its bytes are its *intensity*. Its speed can't pass
# ``intensity * bandwidth``, nor the peak. Drawn against intensity, those two limits make a *roofline*.
#
# We time one layer in float32, packed, and packed with ``weight_only``, which keeps its inputs as exact as
# float32. Each runs through many copies, so that its weights come from memory and not from a cache.

bits = 4  # try 2 or 8
floats = torch.randn(2048, 2048)
weights = {
    "float32": floats,
    f"{bits} bits": stow.IntxTensor.from_float(floats, stow.IntxConfig(bits)),
    f"{bits} bits, weight_only": stow.IntxTensor.from_float(floats, stow.IntxConfig(bits, weight_only=True)),
}
counts = [1, 2, 4, 8, 16, 64]


def through(copies, x):
    for weight in copies:
        F.linear(x, weight)


intensities, speeds = {}, {}
for name, weight in weights.items():
    copies = [weight.clone() for _ in range(100_000_000 // weight.nbytes + 1)]
    intensities[name] = [2 * weight.numel() * count / weight.nbytes for count in counts]
    speeds[name] = []
    for count in counts:
        some = copies if count <= 8 else copies[:4]  # with many tokens, the cache no longer matters
        each = seconds(through, some, torch.randn(count, 2048)) / len(some)
        speeds[name].append(2 * weight.numel() * count / each)

for name in list(weights)[1:]:
    gains = [ours / theirs for ours, theirs in zip(speeds[name], speeds["float32"], strict=True)]
    print(f"{name}: {gains[0]:.1f} times float32's speed for one token, and {gains[-1]:.1f} times for 64")


# %% plot

fig, ax = lab.figure(
    "A roofline plot of speed against operations for each byte. With few tokens, each kind of layer follows "
    "the slope of the memory's bandwidth. With many, it levels off at its own arithmetic's limit.",
    height=4.2,
)
edges = torch.tensor([0.3, 600])
ax.plot(edges, edges * bandwidth / 1e9, color=lab.GREY, label="the limit of memory")
ax.axhline(float_peak / 1e9, color=lab.GREY, linestyle="--", label="the limit of float32 arithmetic")
for name, color in zip(weights, [lab.ORANGE, lab.BLUE, lab.GREEN], strict=True):
    ax.plot(intensities[name], [speed / 1e9 for speed in speeds[name]], "o-", color=color, label=name)
for count, intensity, speed in zip(counts, intensities[f"{bits} bits"], speeds[f"{bits} bits"], strict=True):
    ax.annotate(count, (intensity, speed / 1e9), (0, 7), textcoords="offset points", ha="center")
everything = [speed / 1e9 for each in speeds.values() for speed in each]
ax.set(xscale="log", yscale="log", xlim=edges.tolist(), ylim=(min(everything) / 2, max(everything) * 2.5))
ax.set(title="From 1 to 64 tokens a call", xlabel="operations a byte", ylabel="billion operations a second")
for axis in (ax.xaxis, ax.yaxis):
    axis.set_major_formatter("{x:g}")
ax.legend(loc="lower right")
plt.show()


# %% checks

assert stow.kernel_path() != "reference", "the native kernels should be in use"
assert intensities["float32"][0] == 0.5, "one token should do two operations for four bytes"
assert intensities[f"{bits} bits"][0] == 16 / (bits + 0.5), "fewer bits should raise the intensity"

# %%
# Writing is the left end of each line: one token at a time, on the slope. Fewer bits move that point to the
# right, and so up. A prompt is the right end, under a flat roof, where moving right gains nothing. The
# ``weight_only`` line shows that: it has the same few bytes, and ends near float32's roof. The other
# packed line ends higher for another reason: it rounds its inputs to int8, which has a higher roof.
#
# A second token is nearly free
# -----------------------------
# On the slope, two tokens need take no longer than one. But a model can't start on its next token before it
# has chosen this one. The way out is to *guess*. A pass gives the model's choice after every position, so it
# checks a whole run of guesses. Those that it agrees with are tokens that it would have written anyway.

import transformers

from torchstow.hf import TorchstowConfig

transformers.logging.disable_progress_bar()

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
model = transformers.AutoModelForCausalLM.from_pretrained(
    NAME, quantization_config=TorchstowConfig(stow.IntxConfig(bits=4)), dtype=torch.float32
)

text = tokenizer.encode("Monday, Tuesday, Wednesday,")
guessed = tokenizer.encode(" Thursday, Friday, banana, Sunday")
with torch.no_grad():
    choices = model(torch.tensor([text + guessed])).logits[0, len(text) - 1 :].argmax(-1).tolist()

right = 0
while right < len(guessed) and choices[right] == guessed[right]:
    right += 1
written = choices[: right + 1]  # the choice in place of the first wrong guess counts too
print(f"One pass wrote {len(written)} tokens: {tokenizer.decode(written)!r}")


# %% checks

assert 1 < len(written) <= len(guessed), "some guesses should be right, and the banana wrong"
assert written == stow.Decoder(model, guess=False).generate(text, len(written), temperature=0), (
    "these should be the tokens that the model writes one at a time"
)

# %%
# Where guesses come from
# -----------------------
# An answer often repeats its prompt: edited code, a corrected letter, a quotation. So a decoder looks for the
# last few tokens earlier in the text, and guesses what followed them there. That is on by default. For text
# that is all new it finds little to guess, and runs at its plain speed.

sentence = "The ferry leaves at nine, calls at both islands, and is back in the harbour before dark."
prompt = f"Write it three times.\n1. {sentence}\n2. {sentence}\n3."
count = 20  # tokens to write

answers = {}
for guess in (False, True):
    decoder = stow.Decoder(model, tokenizer=tokenizer, guess=guess)
    answers[guess] = decoder.generate(prompt, count, temperature=0)  # after this, the prompt is in its cache
    taken = seconds(lambda decoder: decoder.generate(prompt, count, temperature=0), decoder)
    print(f"guess={guess}: {count / taken:.0f} tokens a second")
print(answers[True])
print(f"Memory allows {bandwidth / sum(weight.nbytes for weight in model.parameters()):.0f} passes a second")


# %% checks

assert answers[True] == answers[False], "guessing should not change the text"
assert "calls at both islands" in answers[True], f"the answer should repeat the prompt: {answers[True]}"

# %%
# Several texts at once
# ---------------------
# A *batch* fills a pass without guessing: it takes one token from each of several texts.

animals = ["cat", "dog", "horse", "whale", "bee", "crow", "frog", "goat"]
prompts = [f"The {animal} is" for animal in animals]

start = time.perf_counter()
one_by_one = [decoder.generate(each, 12, temperature=0) for each in prompts]
middle = time.perf_counter()
together = decoder.generate_batch(prompts, 12, temperature=0)
print(f"{(middle - start) / (time.perf_counter() - middle):.1f} times as fast as one after another")
print(prompts[3] + together[3])


# %% checks

assert together == one_by_one, "a batch should give each text as it would be alone"

# %%
# Neither gains without end. Once a pass reaches the flat roof, each further token costs its full arithmetic,
# and a wrong guess wastes that. So a decoder guesses at most seven tokens, and fewer when it is unsure.
# :doc:`/guide/decoding` has the rest, such as guessing with a smaller model.
#
# Exercise
# --------
# A laptop reads 50 GB a second, and does 800 billion int8 operations a second. Its model has 4 bits a weight,
# and a 16-bit scale for each 32. At how many tokens in a pass does the slope meet the roof?

# %% exercise

from torchstow.lab.exercises.quantization import check_ridge

tokens = ...
check_ridge(tokens)

# %% solution
# The two meet at an intensity of 800 / 50 operations a byte. Each token brings two operations for a weight's
# 4.5 bits.

tokens = (800 / 50) / (2 / (4.5 / 8))
check_ridge(tokens)

# %% trials

wrong = {"operations a byte": 16, "a product and a sum": 9, "scales": 4}
right = [4.51]
