"""
Building on the meta device
===========================

Build a model without allocating its weights, hand it a checkpoint's tensors, and avoid the traps.

**tl;dr** Build under ``torch.device("meta")``, load with ``assign=True``, and make the optimizer last.
That recipe empties every buffer that the checkpoint lacks, and unties tied weights, without a word.
:func:`torchstow.load_model` saves the same memory and gets those right.

.. lesson::
   :track: loading
   :order: 2
   :seconds: 5
   :read-first: plot_01_mmap

   - how to build a model that takes no memory, and fill it from a file
   - three traps in that recipe, two of which raise no error
"""

# %%
# A tensor without data
# ---------------------
# The usual way to load does its work twice. The constructor allocates every weight and fills it with random
# numbers, and then ``load_state_dict`` overwrites them all.
#
# A tensor on the *meta* device avoids that. It keeps a shape, a dtype, strides and ``requires_grad``, and has
# no values, so this terabyte costs nothing. Operations work out the shape of their result. Asking for a value
# is an error.

import matplotlib.pyplot as plt
import torch
from torch import nn

import torchstow as stow
from torchstow import lab

huge = torch.empty(500_000, 500_000, device="meta", requires_grad=True)
print(huge.T, huge.T.stride(), lab.human(huge.nbytes))

try:
    huge[0, 0].item()
except RuntimeError as error:
    refusal = str(error)
    print(refusal)


# %% checks

assert (huge.dtype, huge.T.stride(), huge.requires_grad) == (torch.float32, (1, 500_000), True), (
    "a meta tensor should keep its dtype, strides and flag"
)
assert (huge @ huge[0]).shape == (500_000,) and "meta" in refusal, (
    "operations should give shapes, and a value should be refused"
)

# %%
# The context manager sets a default
# ----------------------------------
# Inside ``with torch.device("meta")``, whatever names no device goes to meta. An explicit ``device=`` wins,
# which is how a constructor keeps one tensor real.

with torch.device("meta"):
    default = nn.Linear(4, 4)
    explicit = nn.Linear(4, 4, device="cpu")
print(default.weight.device, explicit.weight.device)


# %% checks

assert default.weight.is_meta and not explicit.weight.is_meta, (
    "an explicit device should win over the default"
)

# %%
# Assign, don't copy
# ------------------
# ``load_state_dict`` normally copies values into the model's tensors, and a meta tensor has nowhere to put
# them. With ``assign=True`` the model takes the checkpoint's tensors themselves, so the weights are in memory
# once. If those tensors are mapped (:doc:`plot_01_mmap`), almost nothing is allocated.
#
# .. diagram:: meta

width = 512  # try 128
SIZES = {"vocab": 8192, "width": width, "depth": 6}
path = lab.scratch("meta") / "model.pt"  # in a temporary folder, as the file is large
original = lab.tiny_transformer(**SIZES)
torch.save(original.state_dict(), path)


def build():
    return lab.Transformer(**SIZES)


def usual():
    model = build()
    model.load_state_dict(torch.load(path))
    return model


def assigned(mmap=False):
    with torch.device("meta"):
        model = build()
    model.load_state_dict(torch.load(path, mmap=mmap), assign=True)
    return model


def warm_up():
    """The first meta operations import a large part of PyTorch. Keep that out of the measurement."""
    with torch.device("meta"):
        lab.Transformer()


runs = {
    "build, then copy": lab.probe(usual),
    "meta, then assign": lab.probe(assigned, setup=warm_up),
    "stow.load_model": lab.probe(lambda: stow.load_model(build, path)),
    "meta, then assign, mapped": lab.probe(assigned, True, setup=warm_up),
    "stow.load_model, mapped": lab.probe(lambda: stow.load_model(build, path, mmap=True)),
}
size = path.stat().st_size


# %% plot

fig, ax = lab.figure(
    "Bar chart of peak memory while loading a 92 MB model. Building and copying takes twice its size. "
    "Building on meta and assigning, and stow.load_model, take its size once. With the file "
    "mapped, both take almost nothing.",
    height=3.2,
)
lab.bars(
    ax,
    {name: run.peak / 1e6 for name, run in runs.items()},
    title=f"Loading a model of {lab.human(size)}",
    xlabel="peak memory (MB)",
    colors=[lab.ORANGE, lab.ORANGE, lab.BLUE, lab.ORANGE, lab.BLUE],
    label=lambda megabytes: lab.human(megabytes * 1e6),
)
plt.show()


# %% checks

twice, *once, stock_mapped, ours_mapped = runs.values()

assert twice.peak > 1.8 * size, "building and copying should hold the model twice"
assert all(0.95 * size < run.peak < 1.2 * size for run in once), "assigning should hold it once"
assert max(stock_mapped.anonymous, ours_mapped.anonymous) < 0.1 * size, (
    "assigning mapped tensors should allocate next to nothing"
)

# %%
# These are two separate savings. The meta device removes the second copy, and the model is as safe as before.
# Mapping removes the first, and the model then depends on its file: a ``torch.save`` to the same path, which
# is how many training scripts end an epoch, changes its weights or kills the process. So
# :func:`torchstow.load_model` always builds on meta, and maps only with ``mmap=True``. Ask for that when the
# model doesn't fit in memory, or when several processes serve it.
#
# The optimizer comes after
# -------------------------
# Assigning replaces the model's ``Parameter`` objects. An optimizer made earlier still holds the old ones, so
# it trains nothing and raises nothing. Make it after loading. If you can't, ask PyTorch to swap the contents
# of the existing objects instead.


def early_optimizer_trains():
    layer = nn.Linear(4, 1, device="meta")
    optimizer = torch.optim.SGD(layer.parameters(), lr=1)
    layer.load_state_dict({"weight": torch.zeros(1, 4), "bias": torch.zeros(1)}, assign=True)
    layer(torch.ones(4)).backward()
    optimizer.step()
    return bool(layer.weight.any())


by_default = early_optimizer_trains()
torch.__future__.set_swap_module_params_on_conversion(True)
with_swapping = early_optimizer_trains()
torch.__future__.set_swap_module_params_on_conversion(False)
print(f"it trains by default: {by_default}; with swapping: {with_swapping}")


# %% checks

assert with_swapping and not by_default, "an early optimizer should train only with swapping"

# %%
# Three traps
# -----------
# The model from ``assigned()`` loaded without an error, and yet it is broken in two ways. A third trap stops
# some models from being built at all.
#
# **Buffers stay empty.** A :term:`buffer` is a tensor of the model that is not trained. This model has one,
# its rotary ``frequencies``, with which it tells positions apart. It is a *non-persistent buffer*: the
# constructor computes it, so no checkpoint has it. It is still on meta. ``to_empty`` is no cure, as it gives
# memory but no values.
#
# **Ties come apart.** The model uses one matrix both to look up its input tokens (the embedding) and to score
# its output (the head). Such *tied weights* were one ``Parameter``, and are now two over the same memory. The
# model counts that matrix twice, and an optimizer steps it twice.
#
# **Constructors can't compute.** One that calls ``.item()``, as many do for a schedule of dropout rates,
# fails with the error from the first section.


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


broken = assigned()
print("frequencies:", broken.frequencies)
print(f"parameters: {count(broken):,} instead of {count(original):,}")


# %% checks

assert broken.frequencies.is_meta, "the unsaved buffer should still be on meta"
assert broken.head.weight is not broken.embed.weight, "the tie should have come apart"
assert broken.head.weight.data_ptr() == broken.embed.weight.data_ptr(), (
    "the two parameters should share their memory"
)
assert count(broken) == count(original) + original.embed.weight.numel(), (
    "the tied matrix should be counted twice"
)

# %%
# Only the parameters on meta
# ---------------------------
# The remedy is to put nothing but parameters on meta, and to assign one ``Parameter`` for each tie.
# :func:`torchstow.load_model` does so for any module. Give it a function that builds the model.


def build_with_schedule():
    model = build()
    model.rates = [rate.item() for rate in torch.linspace(0, 0.5, 3)]
    return model


model = stow.load_model(build_with_schedule, path)
print(f"{count(model):,} parameters; frequencies on {model.frequencies.device}; rates {model.rates}")


# %% checks

assert model.head.weight is model.embed.weight and count(model) == count(original), "the tie should be kept"
assert model.rates == [0, 0.25, 0.5], "the constructor should be able to compute"
assert torch.equal(model(lab.tokens()), original(lab.tokens())), "the outputs should be the original's"

# %%
# Exercise
# --------
# Write ``repair(model)``, which mends a model from ``assigned()`` in plain PyTorch. The frequencies depend
# only on the width, so any model of the same width has the right ones, such as
# ``lab.Transformer(width=width, depth=0)``.

# %% exercise

from torchstow.lab.exercises.loading import check_repair


def repair(model):
    raise NotImplementedError


check_repair(repair, assigned=assigned, original=original)

# %% solution
# Tie the head again, and borrow the buffer. Both need knowledge of this particular model, which is why a
# general loader keeps buffers real in the first place.


def repair(model):
    model.head.weight = model.embed.weight
    model.frequencies = lab.Transformer(width=width, depth=0).frequencies


check_repair(repair, assigned=assigned, original=original)

# %% trials

wrong = {
    "still on meta": lambda model: model,
    "still two Parameters": lambda model: setattr(model, "frequencies", original.frequencies),
    "wrong values": lambda model: (repair(model), model.frequencies.zero_()),
}
