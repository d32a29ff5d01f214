"""
What is inside a checkpoint
===========================

Take a ``.pt`` and a ``.safetensors`` file apart by hand, and learn what a file holds without loading it.

**tl;dr** Both formats are a small description followed by raw bytes. In a ``.pt`` file the description
is a pickle inside a zip; in safetensors it is JSON. :func:`torchstow.inspect` reads only the description,
and reports tensors, sharing, wasted bytes and the memory that you will need.

.. lesson::
   :track: files
   :order: 1
   :seconds: 3
   :read-first: plot_03_views

   - how a ``.pt`` file and a safetensors file are laid out
   - how to see what a file holds, and wastes, without loading it
"""

# %%
# A zip of one pickle and many storages
# -------------------------------------
# A ``.pt`` file and a ``.safetensors`` file hold the same two things, in different ways.
#
# .. diagram:: formats
#
# Here is a checkpoint as a trainer might write it: a model, its optimizer, and a few rows kept from a large
# batch for debugging. Any zip tool opens it. Each storage is a *record*, or file in the zip, under ``data/``,
# named by a number and not compressed.

import json
import pickletools
import zipfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import safetensors.torch
import torch

import torchstow as stow
from torchstow import lab

folder = Path("saved/inside")
folder.mkdir(parents=True, exist_ok=True)

model = torch.nn.Linear(256, 256)
optimizer = torch.optim.Adam(model.parameters())
batch = torch.randn(4096, 256)  # try torch.randn(4, 256)
model(batch).square().mean().backward()
optimizer.step()

state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "sample": batch[:4], "epoch": 3}
torch.save(state, folder / "run.pt")

with zipfile.ZipFile(folder / "run.pt") as archive:
    records = archive.infolist()
for record in records:
    print(f"{record.filename:<30}{record.file_size:>10,}")


# %% checks

assert all(record.compress_type == zipfile.ZIP_STORED for record in records), (
    "torch.save should compress nothing"
)
assert zipfile.ZipFile(folder / "run.pt").read("run/data/0") == model.weight.detach().numpy().tobytes(), (
    "the first record should be the weight's raw bytes"
)

# %%
# The pickle says what the bytes mean
# -----------------------------------
# A storage has no name, dtype or shape. Those are in ``data.pkl``. It is a *pickle*: Python's format for
# objects, which is a list of instructions for rebuilding them. ``pickletools`` lists a pickle without running
# it. The one below, for a single tensor, reads: call ``_rebuild_tensor_v2`` on float storage ``'0'``, at
# offset 0, with shape (2, 3) and strides (3, 1).

torch.save(torch.ones(2, 3), folder / "one.pt")
program = pickletools.optimize(zipfile.ZipFile(folder / "one.pt").read("one/data.pkl"))
steps = [(op.name, argument) for op, argument, _ in pickletools.genops(program)]
for name, argument in steps:
    print(f"{name:<12}{'' if argument is None else repr(argument)}")


# %% checks

assert ("GLOBAL", "torch._utils _rebuild_tensor_v2") in steps, (
    "the pickle should name the function that rebuilds a tensor"
)
assert [argument for name, argument in steps if name == "BININT1"] == [6, 0, 2, 3, 3, 1], (
    "its numbers should be the size, the offset, the shape and the strides"
)

# %%
# Safetensors is a table of contents
# ----------------------------------
# A safetensors file begins with the length of a JSON header, in eight bytes. The header gives each tensor's
# dtype, shape and byte range, which is enough to read one with NumPy alone.

safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
data = (folder / "model.safetensors").read_bytes()

length = int.from_bytes(data[:8], "little")
header = json.loads(data[8 : 8 + length])
begin, end = header["weight"]["data_offsets"]
weight = np.frombuffer(data[8 + length :][begin:end], "<f4").reshape(header["weight"]["shape"])
print(header)
print("the same values:", np.array_equal(weight, model.weight.detach().numpy()))


# %% checks

assert np.array_equal(weight, model.weight.detach().numpy()), "the header should lead to the weight's values"

# %%
# The header has no place for strides, nesting or plain values, so safetensors refuses the training state.

try:
    safetensors.torch.save_file(state, folder / "refused.safetensors")
except ValueError as error:
    print(error)


# %% checks

assert not (folder / "refused.safetensors").exists(), "safetensors should refuse the nested state"

# %%
# Looking without loading
# -----------------------
# ``map_location="meta"`` gives a ``.pt`` file's shapes and dtypes without its data. Adding up those tensors
# does not explain this file's size, though.

outline = torch.load(folder / "run.pt", map_location="meta")
moments = [tensor for entry in outline["optimizer"]["state"].values() for tensor in entry.values()]
shown = sum(tensor.nbytes for tensor in [*outline["model"].values(), *moments, outline["sample"]])
size = (folder / "run.pt").stat().st_size
print(f"the tensors add up to {lab.human(shown)}, and the file is {lab.human(size)}")


# %% checks

assert size > 5 * shown, "the file should be far larger than its tensors"

# %%
# One call for any format
# -----------------------
# :func:`torchstow.inspect` reads the description of any checkpoint, and works out which stored bytes no
# tensor uses. From a shell, it is ``torchstow inspect run.pt``.

report = stow.inspect(folder / "run.pt")
report

# %%
# The waste is the rest of the batch, which came along with the four rows (see :doc:`plot_03_views`). Adam's
# two running averages take twice the model's size.

parts = {
    part: sum(info.nbytes for info in report.tensors if info.name.startswith(part))
    for part in ("model", "optimizer", "sample")
}
parts["used by no tensor"] = report.wasted_bytes
parts["pickle and zip"] = report.file_bytes - report.memory_bytes


# %% plot

fig, ax = lab.figure(
    "Bar chart of where a checkpoint's 5 MB go. Over 4 MB is used by no tensor; the optimizer takes "
    "twice as much as the model, and the description a few kB.",
    height=2.8,
)
lab.bars(
    ax,
    {name: nbytes / 1e6 for name, nbytes in parts.items()},
    title="Where the bytes of run.pt go",
    xlabel="size (MB)",
    colors=[lab.BLUE, lab.BLUE, lab.BLUE, lab.ORANGE, lab.GREY],
    label=lambda megabytes: lab.human(megabytes * 1e6),
)
plt.show()


# %% checks

assert report.wasted_bytes == batch[4:].nbytes, "the waste should be the rest of the batch"
assert round(parts["optimizer"] / parts["model"], 2) == 2, "Adam's state should be twice the model"
assert sum(parts.values()) == size, "the parts should add up to the file"

# %%
# Try your own
# ------------
# Drop one of your own files on the file inspector, which checks its data too. In a notebook,
# ``lab.explore_checkpoint()`` does the same for a path on the machine that runs Python, in any format.

lab.explore_file()

# %%
# Exercise
# --------
# Write ``shapes(path)``, which gives a dict from each tensor's name to its shape, as a list, for a
# safetensors file. Use only ``json``, and read nothing past the header.

# %% exercise

from torchstow.lab.exercises.files import check_shapes


def shapes(path):
    raise NotImplementedError


check_shapes(shapes)

# %% solution
# Eight bytes give the header's length. Its ``__metadata__`` entry is free text, and is where
# :func:`torchstow.save` keeps nesting and plain values.


def shapes(path):
    with open(path, "rb") as file:
        entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    return {name: entry["shape"] for name, entry in entries.items() if name != "__metadata__"}


check_shapes(shapes)

# %% trials

wrong = {
    "that is no tensor": lambda path: {}["shape"],
    "may have one entry": lambda path: {**shapes(path), "__metadata__": None},
    "Each entry has": lambda path: dict.fromkeys(shapes(path), ()),
}
right = [lambda path: {name: tuple(shape) for name, shape in shapes(path).items()}]
