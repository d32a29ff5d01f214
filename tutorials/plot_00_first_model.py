"""
Saving and loading your first model
===================================

Train a small model, save it, load it again, and make sure that you got the same model back.

**tl;dr** Save ``model.state_dict()``, not the model. To load, build the model with the same code, call
``load_state_dict``, and then call ``eval()``. Keep a few inputs with their outputs, and compare after
loading.

.. lesson::
   :track: start
   :order: 1
   :seconds: 5

   - what a state dict is, and why you save it in place of the model
   - what ``eval()`` and ``map_location`` are for
   - how to check that a loaded model is the one that you saved
"""

# %%
# A model worth saving
# --------------------
# We need a model that has learned something, so that we can tell if we lose it. The task is to say which of
# two spirals a point lies on.
#
# Besides its linear layers, the model has two that behave differently in training and in use. *Dropout* sets
# random values to zero while training. *Batch normalization* keeps running averages of what it has seen. Both
# will matter later. Wherever a comment says ``# try``, change the value and run the cells again.

from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import nn

import torchstow as stow
from torchstow import lab

folder = Path("saved/first_model")
folder.mkdir(parents=True, exist_ok=True)

torch.manual_seed(0)
labels = torch.arange(400) % 2
radius = torch.rand(400)
angle = 7 * radius + torch.pi * labels
points = (radius + 0.15)[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)


def build():
    return nn.Sequential(
        nn.Linear(2, 64),
        nn.BatchNorm1d(64),
        nn.ReLU(),
        nn.Linear(64, 64),
        nn.ReLU(),
        nn.Dropout(0.3),
        nn.Linear(64, 2),
    )


def accuracy(model):
    return (model(points).argmax(dim=1) == labels).float().mean().item()


steps = 200  # try 10 or 500

model = build()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(steps):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(points), labels).backward()
    optimizer.step()

model.eval()
print(f"{accuracy(model):.0%} of the points are right")


# %% checks

assert accuracy(model) > 0.95, "training should get nearly all points right"

# %%
# What there is to save
# ---------------------
# A model is two things: code, which says how to compute, and tensors, which hold what was learned. The code
# is already in your program. So only the tensors need saving, and ``state_dict()`` gives them as a dict, by
# name.
#
# .. diagram:: state_dict
#
# Most of them are :term:`parameters <parameter>`, which the optimizer trains. The running averages are
# :term:`buffers <buffer>`: no optimizer touches them, but the model needs them all the same. The number in
# each name is the layer's position.

for name, tensor in model.state_dict().items():
    print(f"{name:24}{list(tensor.shape)}")


# %% checks

assert "1.running_mean" in model.state_dict() and "1.running_mean" not in dict(model.named_parameters()), (
    "the running averages should be saved, though they are no parameters"
)

# %%
# Save, build, load
# -----------------
# ``torch.save`` writes the dict to a file, which is called a :term:`checkpoint`. To get the model back, build
# a new one, whose weights are random, and copy the saved tensors into it. In the picture, a dot's colour is
# its spiral, and the shade behind it is the model's answer there.

torch.save(model.state_dict(), folder / "spirals.pt")

untrained = build().eval()
loaded = build()
loaded.load_state_dict(torch.load(folder / "spirals.pt"))
loaded.eval()
print(f"a new model: {accuracy(untrained):.0%}; the loaded one: {accuracy(loaded):.0%}")


# %% plot

fig, axes = lab.figure(
    "Two spirals of points, over the regions that a model gives to each. A new model's regions ignore the "
    "spirals. The loaded model's regions follow them.",
    ncols=2,
)
side = torch.linspace(-1.3, 1.3, 120)
grid = torch.cartesian_prod(side, side)
for ax, (title, each) in zip(axes, {"A new model": untrained, "After loading": loaded}.items(), strict=True):
    guesses = each(grid).argmax(dim=1).view(120, 120).T
    ax.contourf(side, side, guesses, [-0.5, 0.5, 1.5], colors=[lab.BLUE, lab.ORANGE], alpha=0.2)
    ax.scatter(*points.T, c=[(lab.BLUE, lab.ORANGE)[label] for label in labels], s=6)
    ax.set(title=title, xticks=[], yticks=[], aspect="equal")
plt.show()


# %% checks

assert accuracy(untrained) < 0.8 and accuracy(loaded) == accuracy(model), (
    "loading should turn a useless model into the trained one"
)

# %%
# Don't forget ``eval()``
# -----------------------
# A checkpoint doesn't record whether the model was training or in use, and a new model starts in training
# mode. Leave out ``eval()``, and dropout is still on: the same input gives another answer each time. Worse,
# batch normalization goes on updating its averages, so the model itself changes. Nothing raises an error.

forgot = build()
forgot.load_state_dict(torch.load(folder / "spirals.pt"))
print("first call: ", forgot(points[:4])[0].detach())
print("second call:", forgot(points[:4])[0].detach())
print("with eval():", loaded(points[:4])[0].detach())


# %% checks

assert not torch.equal(forgot(points[:4]), forgot(points[:4])), "in training mode, two calls should differ"
assert not torch.equal(forgot[1].running_mean, model[1].running_mean), (
    "in training mode, the running averages should drift"
)

# %%
# Check that the reload is right
# ------------------------------
# Because such mistakes are silent, save a few inputs and the outputs that they gave, beside the weights. A
# checkpoint can be any nesting of dicts, lists, tensors, numbers and strings. After loading, compare.
# ``assert_close`` allows for the tiny differences between one machine and another, and raises on anything
# more.

with torch.no_grad():
    checkpoint = {"model": model.state_dict(), "inputs": points[:8].clone(), "outputs": model(points[:8])}
torch.save(checkpoint, folder / "checked.pt")

saved = torch.load(folder / "checked.pt")
reloaded = build()
reloaded.load_state_dict(saved["model"])
torch.testing.assert_close(reloaded.eval()(saved["inputs"]), saved["outputs"])
print("the outputs match")

# %%
# From a GPU to a laptop
# ----------------------
# Each tensor is saved with the name of its :term:`device`, and ``torch.load`` puts it back there. A file from
# a GPU therefore fails on a machine without one. Pass ``map_location="cpu"`` and it opens anywhere.
# ``load_state_dict`` then copies the values to wherever the model is.

device = torch.accelerator.current_accelerator(check_available=True) or "cpu"

anywhere = build().to(device).eval()
anywhere.load_state_dict(torch.load(folder / "spirals.pt", map_location="cpu"))
print(anywhere[0].weight.device)


# %% checks

assert torch.equal(anywhere[0].weight.cpu(), model[0].weight), (
    "the weights should arrive on the device unchanged"
)

# %%
# Why not save the whole model?
# -----------------------------
# ``torch.save(model, path)`` looks simpler. But it stores no code either, only the *names* of your classes,
# so the file breaks when you rename or move one. And opening it means calling whatever it names, which
# ``torch.load`` refuses by default. :doc:`plot_09_untrusted` shows why.

import pickle

torch.save(model, folder / "whole.pt")
try:
    torch.load(folder / "whole.pt")
except pickle.UnpicklingError as error:
    refusal = str(error).partition(".")[0]
    print(refusal)


# %% checks

assert refusal == "Weights only load failed", "safe mode should refuse a whole model"

# %%
# The same with Torchstow
# -----------------------
# For a model of this size, plain PyTorch is all that you need. The rest of the course shows where that stops:
# with large models, crashes, and other people's files. These two calls handle those cases too. The file is an
# ordinary PyTorch checkpoint, and you still call ``eval()`` yourself.

stow.save(model, folder / "stowed.pt")
again = stow.load_model(build, folder / "stowed.pt").eval()
print(f"{accuracy(again):.0%}")


# %% checks

assert torch.equal(again(points), model(points)), "the loaded model should give the same outputs"
assert torch.load(folder / "stowed.pt").keys() == model.state_dict().keys(), (
    "plain PyTorch should open the file"
)

# %%
# Exercise
# --------
# Write ``reload(path)``. It takes a file like ``checked.pt`` above, and returns a model that is ready to use.

# %% exercise

from torchstow.lab.exercises.start import check_reload


def reload(path):
    raise NotImplementedError


check_reload(reload, path=folder / "checked.pt")

# %% solution
# Build, load the part that holds the weights, and switch to eval mode.


def reload(path):
    result = build()
    result.load_state_dict(torch.load(path, map_location="cpu")["model"])
    return result.eval()


check_reload(reload, path=folder / "checked.pt")

# %% trials

wrong = {
    "Return the model itself": torch.load,
    "Load the weights": lambda path: build().eval(),
    "dropout is still on": lambda path: reload(path).train(),
}
right = [lambda path: stow.load_model(build, path, key="model").eval()]
