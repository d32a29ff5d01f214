"""
Saved programs across versions
==============================

What a saved model promises to a later PyTorch, shown on files that torch 1.4 wrote.

**tl;dr** Weights outlive programs. TorchScript kept old programs working by upgrading their operators on
load, until torch 2.16 removed it. Run a saved program with the version that produced it, and keep the
weights and the source so that you can export again. :func:`torchstow.load` gets the weights out of a
TorchScript archive on any version.

.. lesson::
   :track: shipping
   :order: 5
   :seconds: 3
   :read-first: plot_06_compile

   - why weights outlive saved programs
   - how to rescue a model from a TorchScript archive
"""

# %%
# Script against trace
# --------------------
# TorchScript saved a model's code with its weights, and had two ways to get that code. *Tracing* runs the
# function once and records the operators, so it bakes in the branch that the example took. *Scripting*
# compiles the source, branches included.
#
# The cells that need TorchScript itself run on torch 2.13, and say so where it is gone.

import re
import warnings
import zipfile
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import nn

import torchstow as stow
from torchstow import lab

folder = Path("saved/versions")
folder.mkdir(parents=True, exist_ok=True)
has_torchscript = hasattr(torch.jit, "load")
not_run = f"Not run: torch {torch.__version__} has no TorchScript."
warnings.filterwarnings("ignore", message=".*torch.jit.* is deprecated")
warnings.filterwarnings("ignore", message="The given buffer is not writable")  # from torch 2.11's loader


def magnitude(x):
    if x.sum() > 0:
        return x
    return -x


x = torch.tensor([-3.0])  # try torch.tensor([2.0])

if has_torchscript:
    scripted = torch.jit.script(magnitude)
    with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
        traced = torch.jit.trace(magnitude, torch.tensor([1.0]))

    print("scripted:", scripted(x))
    print("traced on a positive example:", traced(x))
else:
    print(not_run)


# %% checks

if has_torchscript:
    assert scripted(x) == 3 and traced(x) == -3, "scripting should keep the branch, and tracing lose it"

# %%
# Operators change their meaning
# ------------------------------
# A program names *operators*, PyTorch's basic steps, and what a name means can change. These three archives
# each call one. They are zip files, with a version number and readable source.

old = {name: lab.old_file(f"{name}.torchscript.pt") for name in ("div", "full", "linspace", "affine")}


def record(path, ending):
    with zipfile.ZipFile(path) as archive:
        return archive.read(next(name for name in archive.namelist() if name.endswith(ending))).decode()


for name in ("div", "full", "linspace"):
    call = re.search(rf"torch\.{name}\(.*", record(old[name], ".py"))[0]
    print(f"version {record(old[name], '/version').strip()}: {call}")


# %% checks

assert all(int(record(path, "/version")) == 1 for path in old.values()), (
    "the old archives should have version 1"
)

# %%
# In torch 1.4, dividing integers dropped the fraction, ``full`` gave floats, and ``linspace`` defaulted to
# 100 points, which the archive has spelt out. None of that holds today.

a, b = torch.tensor([5, -5]), torch.tensor([3, 3])
print(torch.div(a, b), torch.full([2], 7))
try:
    points = torch.linspace(0, 1)
except TypeError:
    points = None
    print("linspace demands a number of steps")


# %% checks

assert torch.div(a, b).is_floating_point() and torch.full([2], 7).dtype == torch.int64 and points is None, (
    "each of the three operators should mean something else today"
)

# %%
# Versioned symbols and upgraders
# -------------------------------
# So each operator's name, or *symbol*, is read as of the archive's version. When the loader meets one whose
# meaning has changed since, it puts in an *upgrader*: a few lines that get the old behaviour from today's
# operators. Here is the one for division, as it stands in the loaded program.

if has_torchscript:
    div, full, linspace = (torch.jit.load(old[name]) for name in ("div", "full", "linspace"))
    print(div.code)
    print(div(a, b), full(), len(linspace()))
else:
    print(not_run)


# %% checks

if has_torchscript:
    assert 'rounding_mode="trunc"' in div.code and div(a, b).tolist() == [1, -1], (
        "the upgrader should truncate, as torch 1.4 did"
    )
    assert full().dtype == torch.float32 and len(linspace()) == 100, (
        "the other upgraders should give the old results too"
    )

# %%
# Dynamic versioning
# ------------------
# The other direction matters too: an old runtime must refuse a program that it would misread. If every
# archive carried the newest version, it would refuse them all. So an archive carries the lowest version that
# its operators need.

if has_torchscript:
    calls = ["x + x", "torch.div(x, x)", "torch.full([2], 7)", "torch.linspace(0, 1, 5)"]
    versions = {}
    for call in calls:
        program = torch.jit.CompilationUnit(f"def f(x):\n    return {call}\n").f
        torch.jit.save(program, str(folder / "program.pt"))
        versions[call] = int(record(folder / "program.pt", "/version"))
else:
    print(not_run)

# %% plot

if has_torchscript:
    fig, ax = lab.figure(
        "Bar chart of the version written into four one-line programs by the same torch: 3 for addition, "
        "4 for div, 5 for full and 8 for linspace.",
        height=2.8,
    )
    lab.bars(ax, versions, title="One torch writes four archive versions", xlabel="version in the archive")
    plt.show()

# %% checks

if has_torchscript:
    assert list(versions.values()) == [3, 4, 5, 8], (
        "each program should carry the lowest version that it needs"
    )

# %%
# What still opens
# ----------------
# That promise lasted as long as the loader did. torch 2.16 has no ``torch.jit.load``, and its safe mode
# refuses even plain weights from before 1.6. :func:`torchstow.load` needs neither: it reads the tensors, and
# runs none of the archive's code.

files = {"state dict": lab.old_file("state_dict.pt"), "TorchScript archive": old["affine"]}
loaders = {
    "torch.load\n(safe mode)": torch.load,
    "torch.jit.load": lambda path: torch.jit.load(path),
    "stow.load": stow.load,
}


def opens(load, path):
    try:
        with warnings.catch_warnings(action="ignore"):
            load(path)
    except Exception:
        return False
    return True


results = {kind: [opens(load, path) for load in loaders.values()] for kind, path in files.items()}


# %% plot

fig, ax = lab.figure(
    "Grid of which loader opens which file from torch 1.4. Only stow.load opens both the state dict and "
    "the TorchScript archive.",
    height=2.3,
)
for y, row in enumerate(results.values()):
    for x, opened in enumerate(row):
        ax.barh(y, 0.95, 0.9, left=x - 0.475, color=lab.BLUE if opened else lab.ORANGE, alpha=0.3)
        ax.text(x, y, "opens" if opened else "fails", ha="center", va="center", weight="bold")
ax.set_xticks(range(3), list(loaders))
ax.set_yticks(range(2), [kind.replace(" ", "\n") for kind in files])
ax.set_title(f"Files from torch 1.4, on torch {torch.__version__.partition('+')[0]}")
ax.spines[:].set_visible(False)
ax.tick_params(length=0)
ax.grid(False)
plt.show()


# %% checks

assert results["state dict"] == [has_torchscript, False, True], (
    "the old state dict should open only where TorchScript remains, or with stow.load"
)
assert results["TorchScript archive"] == [False, has_torchscript, True], (
    "the archive should open only with torch.jit.load or stow.load"
)

# %%
# Moving to torch.export
# ----------------------
# To rescue a model, read its source out of the archive, write it again as a module, and load the weights.
# Mind the operators whose meaning has changed: no upgrader helps you now.

print(record(old["affine"], ".py"))

# %%
# That is a matrix product and a sum. Here it is as a module.


class Affine(nn.Module):
    def __init__(self, outputs, inputs):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.register_buffer("shift", torch.empty(outputs))

    def forward(self, x):
        return x @ self.weight.T + self.shift


weights = stow.load(old["affine"])
model = stow.load_model(lambda: Affine(*weights["weight"].shape), old["affine"]).eval()

x = torch.randn(4, model.weight.shape[1])
if has_torchscript:  # while you still can, compare with the original
    torch.testing.assert_close(model(x), torch.jit.load(old["affine"])(x))
    print("the rescued model matches the archive")


# %% checks

assert torch.equal(model.weight, weights["weight"]) and torch.equal(model.shift, weights["shift"]), (
    "the rescued model should have the archive's weights"
)

# %%
# ``torch.export`` is the successor. Its archive records the version of torch that wrote it.

torch.export.save(torch.export.export(model, (x,)), folder / "affine.pt2")
reloaded = torch.export.load(folder / "affine.pt2").module()

torch.testing.assert_close(reloaded(x), model(x))
print("the exported program matches the model")

# %% checks

assert torch.__version__ in record(folder / "affine.pt2", "models/model.json"), (
    "the archive should record this torch's version"
)

# %%
# It traces too. Write a branch on a tensor's value with ``torch.cond``, and both sides are exported.


class Magnitude(nn.Module):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: x.clone(), lambda x: -x, (x,))


both_sides = torch.export.export(Magnitude(), (torch.tensor([1.0]),)).module()
print(both_sides(torch.tensor([-3.0])))


# %% checks

assert both_sides(torch.tensor([-3.0])) == 3, "the exported program should take the other branch too"

# %%
# Treat an exported program as a build product. Consume it with the version that produced it, pin that version
# where it is deployed, and export again when you upgrade. What you archive is the source, the weights, and a
# few inputs with their outputs to check the next export against.

# %%
# Exercise
# --------
# Write ``divide(a, b)``, which divides integers as torch 1.4 did. The upgrader above shows how.

# %% exercise

from torchstow.lab.exercises.shipping import check_divide


def divide(a, b):
    raise NotImplementedError


check_divide(divide)

# %% solution
# ``a // b`` would be wrong for negative numbers: it rounds down, and the old division rounded toward zero.


def divide(a, b):
    return torch.div(a, b, rounding_mode="trunc")


check_divide(divide)

# %% trials

wrong = {"rounds down": lambda a, b: a // b, "rounding_mode": lambda a, b: a / b}
