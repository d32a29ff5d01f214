"""
GPUs and other devices
======================

Open a GPU's checkpoint on a laptop, and resume on a GPU without running out of its memory.

**tl;dr** A file remembers the device that each tensor was on, and ``torch.load`` puts it back there. So pass
``map_location="cpu"``, and move the model to its device before you load the optimizer. :func:`torchstow.load`
and :func:`torchstow.restore` don't depend on where a file was saved.

.. lesson::
   :track: start
   :order: 5
   :seconds: 5
   :read-first: plot_18_resume

   - what a file records about devices, and what ``map_location`` does
   - why a run that fitted on a GPU can stop fitting when it resumes
   - why an optimizer can be left on the CPU
"""

# %%
# Your device
# -----------
# This lesson uses your GPU if you have one. If not, PyTorch's ``meta`` device plays the GPU: tensors move to
# it in the same way, and have sizes, but no values.

import warnings
from pathlib import Path
from unittest import mock

import matplotlib.pyplot as plt
import torch
from torch import nn

import torchstow as stow
from torchstow import lab

folder = Path("saved/devices")
folder.mkdir(parents=True, exist_ok=True)
accelerator = torch.accelerator.current_accelerator(check_available=True)
gpu = accelerator or torch.device("meta")
warnings.filterwarnings("ignore", ".* to a meta parameter")  # we know that it keeps no values
print("the GPU is", gpu)

# %%
# A file from someone else's GPU
# ------------------------------
# ``torch.save`` copies each tensor's values to the file, with a *tag* such as ``cuda:0`` that names the
# device it was on. The values are the same on any device. To play a colleague, we write the tag of a GPU that
# this machine doesn't have.

their_gpu = f"cuda:{torch.cuda.device_count()}"
with mock.patch("torch.serialization.location_tag", return_value=their_gpu):
    torch.save({"weight": torch.ones(3)}, folder / "theirs.pt")

try:
    torch.load(folder / "theirs.pt")
except RuntimeError as error:
    complaint = str(error)
    print(complaint.split(". ")[0])

# %%
# ``map_location`` overrules the tags. ``"cpu"`` works on every machine, and you can move the tensors on from
# there. :func:`torchstow.load` does that unless you give it a ``device``.

print(torch.load(folder / "theirs.pt", map_location="cpu"))
print(stow.load(folder / "theirs.pt"))


# %% checks

assert "Attempting to deserialize object on" in complaint, "the missing GPU should stop torch.load"
assert stow.load(folder / "theirs.pt")["weight"].is_cpu, "stow.load should ignore the tag"

# %%
# Resuming takes more memory than starting
# ----------------------------------------
# Here is a small run. Adam keeps two numbers for each weight, so between steps the run takes three times the
# size of the model.

width = 1000  # try 100


def start(device):
    model = nn.Sequential(nn.Linear(width, width), nn.Linear(width, width)).to(device)
    return model, torch.optim.Adam(model.parameters())


def step(model, optimizer):
    model(torch.ones(width, device=model[0].weight.device)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


model, optimizer = start("cpu")
step(model, optimizer)
torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "run.pt")

# %%
# Had it been saved from a GPU, a plain ``torch.load`` would put all of it on that GPU, as
# ``map_location=gpu`` does here. The model's ``load_state_dict`` then *copies* the weights, and the loaded
# ones stay for as long as ``checkpoint`` does. In a training script, that is the whole run.


def on_gpu(*states):
    """The bytes that these dicts keep on the GPU. Memory that two tensors share counts once."""
    storages, waiting = set(), list(states)
    while waiting:
        item = waiting.pop()
        if isinstance(item, dict):
            waiting += item.values()
        elif torch.is_tensor(item) and item.device.type == gpu.type:
            storages.add(item.untyped_storage())
    return sum(storage.nbytes() for storage in storages)


def resume(map_location):
    model, optimizer = start(gpu)
    checkpoint = torch.load(folder / "run.pt", map_location=map_location)
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    return on_gpu(model.state_dict(), optimizer.state_dict(), checkpoint)


model, optimizer = start(gpu)
step(model, optimizer)
used = {
    "the run, as first started": on_gpu(model.state_dict(), optimizer.state_dict()),
    "resumed, loaded to the GPU": resume(gpu),
    "resumed, loaded to the CPU": resume("cpu"),
}


# %% plot

fig, ax = lab.figure(
    "Bar chart of GPU memory. The run takes 24 MB when it first starts, 32 MB when it resumes from a "
    "checkpoint that was loaded to the GPU, and 24 MB when the checkpoint was loaded to the CPU.",
    height=2.4,
)
lab.bars(
    ax,
    {name.replace(", ", ",\n"): size / 1e6 for name, size in used.items()},
    title=f"A model of {lab.human(on_gpu(model.state_dict()))} with Adam, between steps",
    xlabel="tensors on the GPU (MB)",
    colors=[lab.GREY, lab.ORANGE, lab.BLUE],
    label=lambda megabytes: lab.human(megabytes * 1e6),
)
plt.show()


# %% checks

first, to_gpu, to_cpu = used.values()
size = on_gpu(model.state_dict())
assert first == to_cpu == 3 * size, "the run should take three times the model"
assert round(to_gpu / size) == 4, "the loaded weights should be a fourth copy"

# %%
# A run that nearly filled its GPU has no room for that extra copy of the model, and stops with "out of
# memory" in its first step. Loaded to the CPU, the checkpoint costs the GPU nothing: each
# ``load_state_dict`` moves only what it keeps.
#
# .. unverified:: On an NVIDIA GPU, ``torch.cuda.memory_allocated()`` grows by the same amounts.
#    :test: test_resuming_takes_no_more_gpu_memory_than_the_run
#
# The optimizer that stayed behind
# --------------------------------
# An optimizer's ``load_state_dict`` puts its state on the device where each weight is *at that moment*. And
# ``model.to`` moves only the model. So the order matters.


def devices(model, optimizer):
    state = next(iter(optimizer.state.values()))
    return {"weights": model[0].weight.device.type, "Adam's state": state["exp_avg"].device.type}


checkpoint = torch.load(folder / "run.pt", map_location="cpu")

model, optimizer = start("cpu")
optimizer.load_state_dict(checkpoint["optimizer"])
model.to(gpu)
too_late = devices(model, optimizer)
print("load, then move:", too_late)

model, optimizer = start(gpu)
optimizer.load_state_dict(checkpoint["optimizer"])
in_time = devices(model, optimizer)
print("move, then load:", in_time)


# %% checks

assert list(too_late.values()) == [gpu.type, "cpu"], "the state should have stayed on the CPU"
assert list(in_time.values()) == [gpu.type, gpu.type], "the state should have joined the weights"

# %%
# .. unverified:: On an NVIDIA GPU, the first order fails at the next step, for mixing devices.
#    :test: test_an_optimizer_that_is_loaded_before_the_move_fails
#
# With Torchstow
# --------------
# Build the run on its device, and call :func:`torchstow.restore`. It ignores the file's tags, puts each value
# where its weight is, and leaves no second copy behind. That takes real values, so without a GPU this cell
# uses the CPU.

model, optimizer = start(accelerator or "cpu")
stow.restore({"model": model, "optimizer": optimizer}, folder / "run.pt")
step(model, optimizer)
print(devices(model, optimizer))


# %% checks

assert len(set(devices(model, optimizer).values())) == 1, "the state should be with the weights"

# %%
# To run a model and not train it, pass ``device=`` to :func:`torchstow.load_model`. :doc:`/guide/devices` has
# the other forms of ``map_location``, and says what runs on which GPU.
#
# Exercise
# --------
# A colleague sends you ``theirs.pt``, and will send more files like it. Write a function that opens one with
# ``torch.load``, on any machine.

# %% exercise

from torchstow.lab.exercises.start import check_open_anywhere


def open_anywhere(path):
    raise NotImplementedError


check_open_anywhere(open_anywhere, path=folder / "theirs.pt")

# %% solution
# The CPU is the one device that every machine has.


def open_anywhere(path):
    return torch.load(path, map_location="cpu")


check_open_anywhere(open_anywhere, path=folder / "theirs.pt")

# %% trials

wrong = {
    "where the tensors should go": torch.load,
    "Not every machine": lambda path: torch.load(path, map_location="meta"),
}
