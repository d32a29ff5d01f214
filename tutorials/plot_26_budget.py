"""
Shrink a model to a budget
==========================

Find out which layers need their bits, spend a fixed number of bytes on those, and measure what it cost.

**tl;dr** Layers differ a hundredfold in what a byte buys them, so one width for all is a waste.
``stow.shrink_(model, examples, size="80kB")`` measures each layer, gives it its own width, and reports how
far the outputs moved. With ``error=0.02`` it finds the smallest file within 2% instead.

.. lesson::
   :track: quantization
   :order: 2
   :seconds: 15
   :read-first: plot_17_quantization

   - how to measure what rounding does to a model's answers
   - how to choose each layer's width for a given size
   - how to do both in one call, for any model
"""

# %%
# A model, and examples
# ---------------------
# We train a small network to read handwritten digits. The images come with scikit-learn. Besides those for
# training, we keep two sets: *examples* that guide our choices, and *fresh* ones that only ever judge them.
# Neither needs labels, as we will compare the small model with the original.

import copy
import json
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import nn

import torchstow as stow
from torchstow import lab

lab.require("sklearn")

from sklearn.datasets import load_digits

digits = load_digits()
images, labels = torch.tensor(digits.images).float()[:, None] / 16, torch.tensor(digits.target)
examples, fresh = images[1200:1500], images[1500:]


def build():
    return nn.Sequential(
        nn.Conv2d(1, 32, 3),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(1024, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )


torch.manual_seed(0)
model = build()
optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
for batch in torch.randint(1200, (150, 64)):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
    optimizer.step()

model.eval().zero_grad()
weights = {name: weight for name, weight in model.named_parameters() if weight.ndim > 1}
accuracy = (model(fresh).argmax(1) == labels[1500:]).float().mean()
print(f"{accuracy:.0%} correct, with {lab.human(sum(each.nbytes for each in weights.values()))} of weights")


# %% checks

assert accuracy > 0.85, "the model should have learned to read digits"

# %%
# Measure the outputs
# -------------------
# What counts is not how far the weights move, but how far the outputs do. ``error`` rounds the weights that
# it is given a width for, as in :doc:`the last lesson <plot_17_quantization>`, and runs the model with them.
# ``functional_call`` does that without changing the model. ``size`` counts the codes, and two bytes for each
# group's scale.


def rounded(weight, bits):
    groups = weight.view(-1, 32)
    scale = groups.abs().amax(dim=1, keepdim=True) / (2 ** (bits - 1) - 1)
    return ((groups / scale).round() * scale).view_as(weight)


@torch.no_grad()
def error(widths, inputs):
    changed = {name: rounded(weights[name], bits) for name, bits in widths.items()}
    exact = model(inputs)
    return ((torch.func.functional_call(model, changed, inputs) - exact).norm() / exact.norm()).item()


def size(widths):
    return sum(weights[name].numel() * (bits / 8 + 2 / 32) for name, bits in widths.items())


alike = {bits: dict.fromkeys(weights, bits) for bits in range(2, 9)}
for bits in (3, 4, 5):
    print(f"{bits} bits everywhere: {lab.human(size(alike[bits]))}, error {error(alike[bits], fresh):.1%}")

# %%
# Layers differ
# -------------
# Now round one layer at a time, to each width. Here the smallest layers do the most harm. One more bit
# halves any layer's error. In the first layer that bit costs 36 bytes, and in the largest, 16,384.

alone = {name: {bits: error({name: bits}, examples) for bits in range(2, 9)} for name in weights}


# %% plot

fig, (left, right) = lab.figure(
    "Two bar charts of the four layers. The first and the last have the largest errors at 4 bits, though "
    "they are a hundred times smaller than the third.",
    ncols=2,
    sharey=True,
    height=2.6,
)
errors = {name: 100 * alone[name][4] for name in weights}
lab.bars(left, errors, title="Error, with only it at 4 bits", xlabel="%", label="{:.1f}%".format)
sizes = {name: size({name: 4}) / 1e3 for name in weights}
lab.bars(right, sizes, title="Its size", xlabel="kB", colors=lab.GREY, label=lambda kB: lab.human(kB * 1e3))
plt.show()


# %% checks

worth = [alone[name][4] ** 2 / weights[name].numel() for name in weights]
assert max(worth) > 100 * min(worth), f"a byte should buy one layer 100 times what it buys another: {worth}"
assert min(errors["0.weight"], errors["7.weight"]) > errors["5.weight"], (
    "the small layers should do most harm"
)

# %%
# Errors add as squares
# ---------------------
# Each layer's rounding pushes the outputs in a direction of its own. Steps in unrelated directions add up as
# the sides of a right triangle do: errors of 3% and 4% make 5%. So we call the square of a layer's error its
# *damage*. Damages add, and that lets us foretell any mix of widths without running it.


def foretold(widths):
    return sum(alone[name][bits] ** 2 for name, bits in widths.items()) ** 0.5


print(f"5 bits everywhere: foretold {foretold(alike[5]):.1%}, measured {error(alike[5], examples):.1%}")


# %% checks

assert 0.6 < foretold(alike[5]) / error(alike[5], examples) < 1.6, "the damages should about add up"

# %%
# Spend the bytes
# ---------------
# Start every layer at 2 bits. Then give one more bit to the layer where it removes the most damage for each
# byte, and do so again until nothing more fits. Change the budget, and see which layers get the bits.


def search(budget):
    widths = dict.fromkeys(weights, 2)

    def gain(name):
        bits = widths[name]
        return (alone[name][bits] ** 2 - alone[name][bits + 1] ** 2) / weights[name].numel()

    while fitting := [n for n in widths if widths[n] < 8 and size(widths | {n: widths[n] + 1}) <= budget]:
        widths[max(fitting, key=gain)] += 1
    return widths


budget = 80_000  # try 60_000 or 120_000
chosen = search(budget)
print(chosen)
print(f"{lab.human(size(chosen))}, error {error(chosen, fresh):.1%}")


# %% checks

assert size(chosen) <= budget < size(alike[4]) and chosen["0.weight"] > chosen["5.weight"] + 2, (
    f"the small first layer should get far more bits than the large one: {chosen}"
)
assert error(chosen, fresh) < error(alike[4], fresh), "the mix should beat 4 bits everywhere, in fewer bytes"

# %%
# One backward pass measures every layer
# --------------------------------------
# That took a run for each layer and width: 28 here, and 1,500 for a small language model. Gradients do it
# all at once. Take the outputs along a random direction, and their gradient says how far each single weight
# moves them. A layer's damage is then the sum of ``(gradient * rounding error) ** 2``. We average over a few
# directions, as each one is noisy. It is an estimate, but a bit is worth a factor of two, so it will do.

outputs = model(examples)
squared = {name: torch.zeros_like(weight) for name, weight in weights.items()}
for _ in range(8):
    direction = torch.randn_like(outputs) / outputs.detach().norm()
    gradients = torch.autograd.grad(outputs, list(weights.values()), direction, retain_graph=True)
    for name, gradient in zip(weights, gradients, strict=True):
        squared[name] += gradient**2 / 8

estimates = {}
for name, weight in weights.items():
    estimates[name] = (squared[name] * (rounded(weight, 4) - weight) ** 2).sum().sqrt().item()
    print(f"{name}: estimated {estimates[name]:.1%}, measured {alone[name][4]:.1%}")


# %% checks

assert all(0.5 < estimates[name] / alone[name][4] < 2 for name in weights), (
    f"each estimate should be within a bit of the truth: {estimates}"
)

# %%
# The same in one call
# --------------------
# :func:`torchstow.shrink_` does this for any model. It also chooses each layer's groups, and it *calibrates*:
# it rounds a layer's weights in turn, and lets each make up for the errors of those before. Its budget is for
# the whole file, with biases and headers. It changes the model in place, so we give it a copy.

small = copy.deepcopy(model)
report = stow.shrink_(small, examples, size=budget)
print(report)

# %%
# The last line comes from a quarter of the examples, which it held back from the search. An error of 1% means
# that the outputs moved by a hundredth of their size. Whether that matters depends on your task, so look at
# how often the top choice stayed the same. :func:`torchstow.compare` measures both for any two models.

folder = Path("saved/budget")
folder.mkdir(parents=True, exist_ok=True)
stow.save(small, folder / "digits.safetensors")
print(f"{(folder / 'digits.safetensors').stat().st_size:,} bytes")

loaded = stow.load_model(build, folder / "digits.safetensors")
result = stow.compare(model, loaded, fresh)
print(result)


# %% checks

assert 0.93 * budget < (folder / "digits.safetensors").stat().st_size <= budget, "the file should just fit"
assert result.error < 0.6 * error(chosen, fresh), f"calibration should beat our own search: {result}"
assert result.agreement > 0.98, f"nearly every digit should be read the same: {result}"

# %%
# What would another budget give?
# -------------------------------
# ``report.plot()`` draws this model on the curve of all other budgets. Here it is beside our own two methods.
# Lower is better, and so is further left.

mixes = [search(each) for each in range(50_000, 170_000, 5_000)]


# %% plot

fig, ax = lab.figure(
    "Error against size, on a log scale. Three lines fall as the size grows. One width for all layers is the "
    "highest, our search lies below it, and shrink_ is the lowest.",
    height=4,
)
report.plot(ax)
for label, found, color in [
    ("one width for all", alike.values(), lab.GREY),
    ("our search", mixes, lab.PURPLE),
]:
    ax.plot([size(each) for each in found], [error(each, fresh) for each in found], color=color, label=label)
ax.set(title="shrink_, and the search by hand")
ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2))
plt.show()

# %%
# A budget that can't be met is refused, and the model stays as it was.

try:
    stow.shrink_(copy.deepcopy(model), examples, size="10kB")
except stow.BudgetError as refusal:
    print(refusal)

# %%
# Keep the recipe
# ---------------
# The report's *recipe* lists each weight's config. After more training, :func:`torchstow.quantize_` applies
# it with no search, and the file has the same size.

(folder / "recipe.json").write_text(report.recipe_json())

again = copy.deepcopy(model)
recipe = json.loads((folder / "recipe.json").read_text())
replayed = stow.quantize_(again, recipe, calibration=examples)
print(stow.compare(model, again, fresh))


# %% checks

assert replayed.bytes_after == report.bytes_after, "the recipe should give the same size"

# %%
# Exercise
# --------
# Now the outputs may move by up to 2%. Make the smallest copy of ``model`` that keeps to that.

# %% exercise

from torchstow.lab.exercises.quantization import check_within_error

smallest = ...
check_within_error(smallest, model=model, fresh=fresh)

# %% solution
# Give ``shrink_`` an error in place of a size. It tries a few sizes, and measures each on the examples that
# it held back.

smallest = copy.deepcopy(model)
print(stow.shrink_(smallest, examples, error=0.02).summary())
check_within_error(smallest, model=model, fresh=fresh)

# %% trials

stow.quantize_(ruined := copy.deepcopy(model), {"**": stow.IntxConfig(bits=2)})
wrong = {"not the report": report, "more than 2%": ruined, "can be smaller": small}
