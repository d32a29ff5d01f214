"""
Saving and loading a quantized model
====================================

What a quantized weight is, what goes into the file, and what you need to get it back.

**tl;dr** :func:`torchstow.quantize_` swaps weights for packed ones and leaves the modules alone. Save with
:func:`torchstow.save`, and load with :func:`torchstow.load_model` and the *float* model's constructor. At 4
bits the file is under a sixth of the size, and plain PyTorch can open it.

.. lesson::
   :track: quantization
   :order: 3
   :seconds: 5
   :read-first: plot_17_quantization plot_02_meta

   - how a packed weight can stand where a float one stood
   - how to save a quantized model, and load it without ever holding the float one
"""

# %%
# A tensor subclass
# -----------------
# In :doc:`plot_17_quantization` we turned a weight into codes and scales. But ``nn.Linear`` expects one float
# matrix, and would not know what to do with those.
#
# A *tensor subclass* solves that. It is an object that passes for a tensor: it reports a shape and a dtype,
# keeps its data however it likes, and is asked what to do whenever PyTorch meets it in an operation.
# :class:`torchstow.IntxTensor` is one.
#
# .. diagram:: subclass
#
# So only the weights are replaced. Every layer keeps its class, and every key its name. ``quantize_`` returns
# a report, whose error is how far each weight moved, as a share of its size. The embedding, which is also
# this model's head, stays at 8 bits: its errors would go straight into the answers.

import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import nn

import torchstow as stow
from torchstow import lab

folder = Path("saved/quantized")
folder.mkdir(parents=True, exist_ok=True)
config = stow.IntxConfig(bits=4, group_size=32)  # try stow.IntxConfig(bits=2, group_size=None)

model = lab.tiny_transformer(width=256)
keys, weight = list(model.state_dict()), model.blocks[0].up.weight
print(stow.quantize_(model, config))

layer = model.blocks[0].up
print(layer.weight)


# %% checks

assert type(layer) is nn.Linear and list(model.state_dict()) == keys, (
    "the layers and their keys should be unchanged"
)
assert (layer.weight.shape, layer.weight.dtype) == (weight.shape, weight.dtype), (
    "the packed weight should pass for the float one"
)
assert model.embed.weight.config.bits == 8, "the embedding should be spared"
assert 8 * layer.weight.nbytes / weight.numel() == config.bits + 16 / (config.group_size or 256), (
    "a weight should cost its code, and its share of a 16-bit scale"
)

# %%
# Is the file smaller?
# --------------------
# Yes, by as much as the memory. Each weight costs its bits, plus half a bit for its share of a 16-bit scale.
# Biases and norms stay in float and add a little. To see that plainly we spare no weight here, which is what
# the pattern ``"**"`` asks for.

count = sum(parameter.numel() for parameter in model.parameters())
stow.save(lab.tiny_transformer(width=256), folder / "float.pt")
sizes = {"float32": (folder / "float.pt").stat().st_size}
for bits in (8, 6, 4, 3, 2, 1):
    candidate = lab.tiny_transformer(width=256)
    stow.quantize_(candidate, {"**": stow.IntxConfig(bits)})
    stow.save(candidate, folder / f"{bits}.pt")
    sizes[f"{bits}-bit"] = (folder / f"{bits}.pt").stat().st_size


# %% plot

fig, ax = lab.figure("Bar chart of file size, from 6.8 MB in float32 to 1 MB at 4 bits and 0.4 MB at 1 bit.")
lab.bars(
    ax,
    {name: size / 1e6 for name, size in sizes.items()},
    title=f"The same {count / 1e6:.1f} million parameters",
    xlabel="file size (MB)",
    colors=[lab.GREY] + [lab.BLUE] * 6,
    label=lambda megabytes: f"{megabytes:.2f} MB, {8e6 * megabytes / count:.1f} bits each",
)
ax.margins(x=0.4)
plt.show()


# %% checks

assert all(
    0.5 < 8 * size / count - int(name[0]) < 0.75 for name, size in sizes.items() if name != "float32"
), f"each file should cost a little over its bits and a half: {sizes}"
assert round(sizes["float32"] / sizes["4-bit"]) == 7, "the 4-bit file should be a seventh of the float one"

# %%
# What is swapped at load
# -----------------------
# You load into the float model's constructor, and each float ``Parameter`` is swapped for a packed one. With
# plain PyTorch that takes ``assign=True``. Without it, the values are *copied* into the float weights: the
# model is rounded, and as large as ever.

torch.save(model.state_dict(), folder / "stock.pt")

swapped, copied = lab.Transformer(width=256), lab.Transformer(width=256)
swapped.load_state_dict(torch.load(folder / "stock.pt"), assign=True)
copied.load_state_dict(torch.load(folder / "stock.pt"))
print(f"assigned: {lab.human(swapped.head.weight.nbytes)}; copied: {lab.human(copied.head.weight.nbytes)}")


# %% checks

assert isinstance(swapped.head.weight, stow.IntxTensor) and type(copied.head.weight) is nn.Parameter, (
    "only assign=True should keep the weight packed"
)
assert torch.equal(swapped(lab.tokens()), model(lab.tokens())), (
    "the assigned model should give the same outputs"
)

# %%
# Why meta, and not the CPU first
# -------------------------------
# That code built the whole float model just to throw it away. So does building on the CPU on the way to a
# GPU. If you quantized because the float model doesn't fit, neither will work. Build on the meta device
# (:doc:`plot_02_meta`), as :func:`torchstow.load_model` does, and the float weights never exist.
#
# .. unverified:: With ``device="cuda"``, only the packed bytes are copied to the GPU.
#    :test: test_only_packed_bytes_reach_the_gpu


def build():
    return lab.Transformer(width=256)


def on_the_cpu():
    built = build()
    built.load_state_dict(torch.load(folder / "stock.pt", mmap=True), assign=True)
    return built


stow.save(model, folder / "ours.pt")
cpu_first = lab.probe(on_the_cpu)
on_meta = lab.probe(lambda: stow.load_model(build, folder / "ours.pt"))
print(f"peak memory: {lab.human(cpu_first.peak)} CPU first, {lab.human(on_meta.peak)} on meta")


# %% checks

assert cpu_first.peak > 0.9 * sizes["float32"] and on_meta.peak < 0.5 * sizes["float32"], (
    "building on the CPU should allocate the float model, and meta should not"
)
assert (folder / "ours.pt").stat().st_size < sizes["float32"] / 6, "the file should be under a sixth"
assert torch.equal(stow.load_model(build, folder / "ours.pt")(lab.tokens()), model(lab.tokens())), (
    "the loaded model should give the same outputs"
)

# %%
# Is the library needed?
# ----------------------
# To *run* the packed weights, yes. To *open* the file, it depends on who wrote it. ``torch.save`` records the
# name of the code that rebuilds a subclass, so its file opens only once Torchstow is imported.
# :func:`torchstow.save` writes plain tensors and numbers, which any PyTorch opens in safe mode. Here is a
# process that never imports Torchstow.

script = """
import pickle, sys, torch
for path in sys.argv[1:]:
    try:
        print("opens:", list(torch.load(path, weights_only=True)["head.weight"]))
    except pickle.UnpicklingError:
        print("refused")
"""
command = [sys.executable, "-c", script, folder / "stock.pt", folder / "ours.pt"]
from_torch, from_stow = subprocess.check_output(command, text=True).splitlines()
print("torch.save:", from_torch)
print("stow.save: ", from_stow)


# %% checks

assert from_torch == "refused" and "'codes', 'scales'" in from_stow, (
    "only stow.save's file should open without Torchstow"
)

# %%
# Exercise
# --------
# Write a *recipe* that gives 6 bits to the layers called ``down``, and 4 to all else, the embedding too. A
# recipe is a dict from a part of a layer's name to a config, and the longest match wins. ``"*"`` matches
# every layer, but spares the fragile ones as a plain config does.

# %% exercise

from torchstow.lab.exercises.quantization import check_recipe

recipe = ...
check_recipe(recipe)

# %% solution
# Naming a layer overrules the sparing, and so does ``"**"``. The head is tied to the embedding, so they stay
# one copy. :func:`torchstow.shrink_` writes such recipes from measurements.

recipe = {"**": stow.IntxConfig(bits=4), "down": stow.IntxConfig(bits=6)}
check_recipe(recipe)

# %% trials

four, six = stow.IntxConfig(4), stow.IntxConfig(6)
wrong = {
    "called down got 4": four,
    "other layers got 32": {"down": six},
    "embedding got 8": {"*": four, "down": six},
}
right = [{"*": four, "embed": four, "down": six}]
