"""
Opening files that you don't trust
==================================

How a checkpoint can run code, what PyTorch's safe mode refuses, and how to get the weights anyway.

**tl;dr** A ``.pt`` file is a program. Keep ``weights_only=True``, which is the default, and never turn it
off to make an error go away. :func:`torchstow.load` runs nothing, and still opens files that safe mode
refuses: whatever it does not know comes back as an inert placeholder.

.. lesson::
   :track: files
   :order: 2
   :seconds: 3
   :read-first: plot_08_inside

   - how a checkpoint can run code on your machine
   - why safe mode refuses honest files too, and how to get their weights
"""

# %%
# A checkpoint is a program
# -------------------------
# A ``.pt`` file describes its contents in a *pickle*, Python's format for objects. A pickle rebuilds an
# object by naming a function and its arguments, and the loader calls it. Nothing says that the function must
# be a constructor. This file's function only makes a folder, but it could as well start a shell.

import argparse
import os
import pickle
import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch

import torchstow as stow
from torchstow import lab

folder = Path("saved/untrusted")
folder.mkdir(parents=True, exist_ok=True)
trace = folder / "i_was_here"


class Surprise:
    def __reduce__(self):
        return os.makedirs, (str(trace), 0o777, True)


layer = torch.nn.Linear(4, 2)
weights = layer.state_dict()
torch.save({"model": weights, "note": Surprise()}, folder / "gift.pt")

torch.load(folder / "gift.pt", weights_only=False)  # only ever on a file that you made
ran = trace.exists()
trace.rmdir()
print("the file ran its code:", ran)


# %% checks

assert ran, "with weights_only=False the file should run its code"

# %%
# Safe mode allows a list of names
# --------------------------------
# By default, ``torch.load`` is in *safe mode* (``weights_only=True``). It calls only the functions that
# tensors and plain containers need. It refuses the whole file at the first other name. You can list those
# names without loading anything.


def opens_in_safe_mode(path):
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.load(path)
    except pickle.UnpicklingError:
        return False
    return True


names = torch.serialization.get_unsafe_globals_in_checkpoint(folder / "gift.pt")
print(names)


# %% checks

assert not opens_in_safe_mode(folder / "gift.pt") and not trace.exists(), (
    "safe mode should refuse the file, and run nothing"
)
assert names == ["os.makedirs"], "the file's one unsafe name should be makedirs"

# %%
# Honest files are refused too
# ----------------------------
# Trainers save their arguments, a best score from NumPy, an output path, or the whole module. Safe mode
# refuses each of these, and also a plain state dict in a newer pickle protocol.

files = {
    "state dict": ({"model": weights}, {}),
    "with a Namespace": ({"model": weights, "args": argparse.Namespace(lr=0.1)}, {}),
    "with a NumPy score": ({"model": weights, "best": np.float64(0.9)}, {}),
    "with a Path": ({"model": weights, "out": Path("runs/a")}, {}),
    "pickle protocol 4": ({"model": weights}, {"pickle_protocol": 4}),
    "a whole module": ({"model": layer}, {}),
    "with a payload": ({"model": weights, "note": Surprise()}, {}),
}
for name, (tree, options) in files.items():
    torch.save(tree, folder / name, **options)

safe_mode = {name: opens_in_safe_mode(folder / name) for name in files}
print("opens:", [name for name in files if safe_mode[name]])


# %% checks

assert [name for name in files if safe_mode[name]] == ["state dict"], (
    "safe mode should open only the plain state dict"
)

# %%
# What about the values that your own checkpoints hold?

value = np.zeros(3)  # try {1, 2, 3} or range(3)
torch.save({"value": value}, folder / "yours.pt")
print("safe mode opens it:", opens_in_safe_mode(folder / "yours.pt"))

# %%
# The stock remedy is to allow a class by name. That is sound for a class that you know to be harmless,
# because the file may then call it with any arguments. You need the class installed, and a new decision for
# each name.

with torch.serialization.safe_globals([argparse.Namespace]):
    allowed = torch.load(folder / "with a Namespace")
print(allowed["args"])


# %% checks

assert allowed["args"].lr == 0.1, "an allowed class should load"

# %%
# Read everything, run nothing
# ----------------------------
# :func:`torchstow.load` imports and calls nothing that a file names. It builds tensors and ordinary values
# itself, takes a pickled module's state dict from its attributes, and leaves a :class:`torchstow.Foreign`
# placeholder for anything else.

loaded = {name: stow.load(folder / name) for name in files}
ours = {name: torch.equal(tree["model"]["weight"], layer.weight) for name, tree in loaded.items()}
print(loaded["with a Namespace"]["args"], loaded["with a payload"]["note"], sep="\n")


# %% plot

fig, ax = lab.figure(
    "Grid of seven files against two loaders. Safe mode opens only the plain state dict. stow.load gets "
    "the weights from all seven.",
    height=3.2,
)
for column, results in enumerate([safe_mode, ours]):
    for row, opened in enumerate(results.values()):
        ax.barh(row, 0.94, left=column - 0.47, color=lab.GREEN if opened else lab.RED, alpha=0.25)
        ax.text(column, row, "weights" if opened else "refused", ha="center", va="center")
ax.set_xticks([0, 1], ["torch.load", "stow.load"])
ax.set_yticks(range(len(files)), list(files))
ax.set_title("What each gets from a file without running it")
ax.invert_yaxis()
ax.grid(False)
plt.show()


# %% checks

assert all(ours.values()) and not trace.exists(), "stow.load should get every file's weights, and run nothing"
assert isinstance(loaded["with a payload"]["note"], stow.Foreign), "the payload should be a placeholder"

# %%
# Pass on a clean copy
# --------------------
# :func:`torchstow.inspect` lists the names that were not run. Torchstow refuses to write a placeholder, so a
# payload cannot travel on in a converted file. Pick the part that you want instead.

print(stow.inspect(folder / "gift.pt").foreign)
try:
    stow.convert(folder / "gift.pt", folder / "passed_on.pt")
except stow.CheckpointError as error:
    print(error)

clean = stow.convert(folder / "gift.pt", folder / "clean.pt", key="model")


# %% checks

assert not (folder / "passed_on.pt").exists(), "a placeholder should never be written"
assert opens_in_safe_mode(folder / "clean.pt"), "the clean copy should open in safe mode"
assert stow.inspect(folder / "clean.pt").foreign == [], "the clean copy should name no code"

# %%
# No loader can tell you whether the weights themselves are honest: a model can be trained to misbehave.

# %%
# Exercise
# --------
# Without running it, find out which folder ``gift.pt`` would have made. A placeholder has the attributes
# ``name``, ``args`` and ``state``.

# %% exercise

from torchstow.lab.exercises.files import check_target

target = ...
check_target(target, path=folder / "gift.pt")

# %% solution
# A placeholder keeps the arguments that the file would have passed.

target = stow.load(folder / "gift.pt")["note"].args[0]
check_target(target, path=folder / "gift.pt")

# %% trials

wrong = {"first argument": folder}
right = [trace]
