"""
Saving and loading a quantized model
====================================

What a quantized weight is, what goes into the file, and what you need to get it back.

**tl;dr** :func:`torchstow.quantize_` swaps weights for packed ones and leaves the modules alone. Save with
:func:`torchstow.save`, and load with :func:`torchstow.load_model` and the *float* model's constructor. At 4
bits the file is a seventh of the size, and plain PyTorch can open it.
"""

# %%
# Quantizing by hand
# ------------------
# To quantize a weight, cut each row into groups. Keep one float *scale* per group, and for each value a
# small integer *code* that says how many scales it is. Codes from -8 to 7 need 4 bits.
#
# PyTorch's smallest usable integer has 8, though, so this saves half of what it should. And no
# ``nn.Linear`` can multiply by the result.

import subprocess
import sys

import matplotlib.pyplot as plt
import torch
from torch import nn

import torchstow as stow
from torchstow import lab

folder = lab.scratch()
model = lab.tiny_transformer(width=256)
weight = model.blocks[0].up.weight.detach()

groups = weight.unflatten(1, (-1, 32))
scales = (groups.abs().amax(-1, keepdim=True) / 7).bfloat16()
codes = (groups / scales).round().to(torch.int8)
bits_per_weight = 8 * (codes.nbytes + scales.nbytes) / weight.numel()
print(codes[0, 0, :8], "times", scales[0, 0].item())
print(bits_per_weight, "bits a weight")

assert codes.abs().max() == 7 and bits_per_weight == 8.5
assert (codes * scales.float() - groups).norm() < 0.1 * groups.norm()

# %%
# A tensor subclass
# -----------------
# A *tensor subclass* is an object that passes for a tensor. It reports a shape and a dtype, keeps its data
# however it likes, and is asked what to do whenever PyTorch meets it in an operation.
#
# :class:`torchstow.IntxTensor` is one. It looks like the float matrix and holds two codes to a byte. When a
# linear layer multiplies by it, it runs an integer kernel. So only the weights are replaced: every layer
# keeps its class and every key its name.

keys = list(model.state_dict())
report = stow.quantize_(model, stow.IntxConfig(bits=4, group_size=32))
print(report)

layer = model.blocks[0].up
print(layer.weight)

assert type(layer) is nn.Linear and list(model.state_dict()) == keys
assert (layer.weight.shape, layer.weight.dtype) == (weight.shape, weight.dtype)
assert 8 * layer.weight.nbytes / weight.numel() == 4.5

# %%
# Is the file smaller?
# --------------------
# Yes, by as much as the memory. Each weight costs its bits, plus half a bit for its share of a 16-bit
# scale. Biases and norms stay in float and add a little.

count = sum(parameter.numel() for parameter in model.parameters())
stow.save(lab.tiny_transformer(width=256), folder / "float.pt")
sizes = {"float32": (folder / "float.pt").stat().st_size}
for bits in (8, 6, 4, 3, 2, 1):
    candidate = lab.tiny_transformer(width=256)
    stow.quantize_(candidate, stow.IntxConfig(bits))
    stow.save(candidate, folder / f"{bits}.pt")
    sizes[f"{bits}-bit"] = (folder / f"{bits}.pt").stat().st_size
    assert bits + 0.5 < 8 * sizes[f"{bits}-bit"] / count < bits + 0.75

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

assert round(sizes["float32"] / sizes["4-bit"]) == 7

# %%
# What is swapped at load
# -----------------------
# You load into the float model's constructor, and each float ``Parameter`` is swapped for a packed one.
# With plain PyTorch that takes ``assign=True``. Without it, the values are *copied* into the float
# weights: the model is rounded, and as large as ever.

torch.save(model.state_dict(), folder / "stock.pt")

swapped, copied = lab.Transformer(width=256), lab.Transformer(width=256)
swapped.load_state_dict(torch.load(folder / "stock.pt"), assign=True)
copied.load_state_dict(torch.load(folder / "stock.pt"))

assert isinstance(swapped.head.weight, stow.IntxTensor) and type(copied.head.weight) is nn.Parameter
assert torch.equal(swapped(lab.tokens()), model(lab.tokens()))

# %%
# Why meta, and not the CPU first
# -------------------------------
# That code built the whole float model just to throw it away. So does building on the CPU on the way to a
# GPU. If you quantized because the float model doesn't fit, neither will work. Build on the meta device
# (:doc:`plot_02_meta`), as :func:`torchstow.load_model` does, and the float weights never exist.
#
# .. unverified:: With ``device="cuda"``, only the packed bytes are copied to the GPU.


def build():
    return lab.Transformer(width=256)


def on_the_cpu():
    built = build()
    built.load_state_dict(torch.load(folder / "stock.pt", mmap=True), assign=True)
    return built


cpu_first = lab.probe(on_the_cpu)
on_meta = lab.probe(lambda: stow.load_model(build, folder / "4.pt"))
print(f"peak memory: {lab.human(cpu_first.peak)} CPU first, {lab.human(on_meta.peak)} on meta")

assert cpu_first.peak > 0.9 * sizes["float32"] and on_meta.peak < 0.5 * sizes["float32"]
assert torch.equal(stow.load_model(build, folder / "4.pt")(lab.tokens()), model(lab.tokens()))

# %%
# Is the library needed?
# ----------------------
# To *run* the packed weights, yes. To *open* the file, it depends on who wrote it. ``torch.save`` records
# the name of the code that rebuilds a subclass, so its file opens only once Torchstow is imported.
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
command = [sys.executable, "-c", script, folder / "stock.pt", folder / "4.pt"]
from_torch, from_stow = subprocess.check_output(command, text=True).splitlines()
print("torch.save:", from_torch)
print("stow.save: ", from_stow)

assert from_torch == "refused" and "'codes', 'scales'" in from_stow

# %%
# Try other settings
# ------------------
# In the notebook, the sliders choose the bits and the group size. Watch the error and the bytes.

lab.explore_quantization()

# %%
# Exercise
# --------
# How many bits does a weight cost with 3-bit codes, groups of 64, and an 8-bit zero point per group?
#
# Solution
# ~~~~~~~~
# Each group of 64 adds a 16-bit scale and the zero point.

packed = stow.IntxTensor.from_float(weight, stow.IntxConfig(bits=3, group_size=64, zero_point=True))

assert 8 * packed.nbytes / weight.numel() == 3 + (16 + 8) / 64
