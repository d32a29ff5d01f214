"""
Saving without stalling
=======================

Let training go on while a checkpoint is written, to a disk or to a bucket.

**tl;dr** Don't hand live tensors to a thread: training changes them as they are written. Copy them first,
which is quick, and write the copy. :func:`torchstow.save_async` and :class:`torchstow.Run` do that, to a
path or a URL.

.. lesson::
   :track: machines
   :order: 1
   :seconds: 10
   :read-first: plot_18_resume

   - why a save in a thread silently mixes two steps, and how to do it right
   - how to write frozen weights once, and keep a run in object storage
   - when to read a file, rather than map it
"""

# %%
# What a save costs
# -----------------
# While ``torch.save`` runs, training stands still. That is the *stall*. To be safe from a power cut, the file
# must also reach the disk, which :term:`fsync` waits for. Our state is 128 MB, all zeros, and a training step
# adds one to every value. So a good checkpoint has the same number everywhere.

import io
import os
import threading
import time

import matplotlib.pyplot as plt
import torch

import torchstow as stow
from torchstow import lab

folder = lab.scratch("background")  # temporary, as the files are large
state = {f"layer{i}": torch.zeros(1000, 1000) for i in range(32)}


def train_step():
    for tensor in state.values():
        tensor += 1


def steps_in(checkpoint):
    """The steps that a checkpoint's values come from."""
    return sorted({int(value) for tensor in checkpoint.values() for value in tensor.aminmax()})


def save_and_sync(tensors, path):
    with open(path, "wb") as file:
        torch.save(tensors, file)
        file.flush()
        os.fsync(file.fileno())


# %%
# A thread is not enough
# ----------------------
# The obvious cure is to save in a thread. But a state dict holds no copies: its tensors are the model's own.
# The thread writes the first layers, training takes a step, and the thread writes the rest. The file loads
# without complaint, and holds a model that never existed. To show it every time, we use a disk that pauses
# half way.


class PausingFile(io.BytesIO):
    def __init__(self):
        super().__init__()
        self.half_way, self.go_on = threading.Event(), threading.Event()

    def write(self, data):
        if self.tell() > 64_000_000:
            self.half_way.set()
            self.go_on.wait()
        return super().write(data)


def save_while_training(tensors):
    file = PausingFile()
    thread = threading.Thread(target=torch.save, args=(tensors, file))
    thread.start()
    file.half_way.wait()
    train_step()
    file.go_on.set()
    thread.join()
    file.seek(0)
    return steps_in(torch.load(file))


mixed = save_while_training(state)
whole = save_while_training({name: tensor.clone() for name, tensor in state.items()})
print("saving the live tensors: the file has values from steps", mixed)
print("saving a copy of them:   the file has values from step", whole)


# %% checks

assert len(mixed) == 2 and len(whole) == 1, "only the copy should be of one step"

# %%
# Copy, then write
# ----------------
# So the stall can't be less than a copy. :func:`torchstow.save_async` makes that copy and returns a *future*,
# whose ``result()`` waits for the write and raises if it failed. It keeps its buffers, because memory that is
# used for the first time is slower to fill. The price is CPU memory for one checkpoint.

before = steps_in(state)
future = stow.save_async(state, folder / "last.pt")
train_step()
future.result()
print("saved:", steps_in(stow.load(folder / "last.pt")), "now:", steps_in(state))


# %% checks

assert steps_in(stow.load(folder / "last.pt")) == before, "the later step should not reach the file"

# %%
# How long does training stand still with each?


def stall(save):
    """The least of three, in milliseconds."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        pending = save()
        times.append(1000 * (time.perf_counter() - start))
        if hasattr(pending, "result"):
            pending.result()
    return min(times)


spare = {name: tensor.clone() for name, tensor in state.items()}
stalls = {
    "torch.save and fsync": stall(lambda: save_and_sync(state, folder / "stock.pt")),
    "stow.save_async": stall(lambda: stow.save_async(state, folder / "last.pt")),
    "only a copy": stall(lambda: [spare[name].copy_(tensor) for name, tensor in state.items()]),
}

# %% plot

fig, ax = lab.figure(
    "Bar chart of how long training stands still. An ordinary save takes many times as long as a background "
    "one, which takes about as long as a copy.",
    height=2.2,
)
colors = [lab.ORANGE, lab.BLUE, lab.GREY]
lab.bars(
    ax, stalls, title="The stall, for 128 MB", xlabel="milliseconds", colors=colors, label="{:.0f}".format
)
plt.show()

# %%
# A new save waits for the one before, so leave a write's time between two. Python's exit waits for the last,
# also after Ctrl-C. ``Run.save`` works in the same way.
#
# A thread has one more trap: its error reaches nobody, and a job can train for days on a full disk. So if you
# don't ask the future, the error is logged at once and the next call raises it. With no next call, the
# process ends with a failing exit status.

stow.save_async(state, folder / "no such folder" / "last.pt")
try:
    failure = stow.save_async(state, folder / "last.pt")
except FileNotFoundError as error:
    failure = error
    print("the next call raised:", error.strerror)


# %% checks

assert isinstance(failure, FileNotFoundError), "the next call should raise the failure"

# %%
# Frozen weights
# --------------
# In fine-tuning with LoRA, nearly all weights are frozen, and a plain save writes them again every time. A
# ``Run`` writes each frozen layer to a file that is named for a hash of its bytes, and later checkpoints
# refer to that file. A frozen weight that does change gets a new name, so no checkpoint is ever out of date.

model = torch.nn.Sequential(torch.nn.Linear(1000, 1000).requires_grad_(False), torch.nn.Linear(1000, 10))

tuning = lab.scratch()  # an empty folder, as a run refuses to start again in one that has later steps
with stow.Run(tuning, keep_last=None) as run:
    for step in range(1, 11):
        model[1].weight.data += 1
        run.save(step, {"model": model})

one = sum(parameter.nbytes for parameter in model.parameters())
ten = sum(file.stat().st_size for file in tuning.rglob("*") if file.is_file())
print(f"the model is {lab.human(one)}, and its ten checkpoints take {lab.human(ten)}")
print("each gives all of it:", list(stow.load(run.path(10))["model"]))


# %% checks

assert ten < 1.2 * one, "the frozen layer should be written once"
assert torch.equal(stow.load(run.path(1))["model"]["0.weight"], model[0].weight), "step 1 should be whole"

# %%
# In a bucket
# -----------
# A rented machine takes its disk with it, so checkpoints go to :term:`object storage` such as S3. Uploading
# is slow, and all the more worth hiding. Give a URL where you gave a path. We use ``memory://``, a pretend
# store. For ``s3://``, install s3fs and change nothing else.

bucket = f"memory://{lab.scratch().name}/run"
small = {"layer0": state["layer0"]}
keep = 2  # try 1 or None

with stow.Run(bucket, keep_last=keep) as run:
    for step in range(run.restore(small) + 1, 5):
        train_step()
        run.save(step, small)

elsewhere = {"layer0": torch.empty(1000, 1000)}
with stow.Run(bucket) as run:
    print("kept:", run.steps, "resuming after step", run.restore(elsewhere))


# %% checks

assert run.steps == [3, 4] and torch.equal(elsewhere["layer0"], small["layer0"]), (
    "the last two should be kept, and the newest restored"
)

# %%
# An object appears whole or not at all, so an interrupted upload leaves the old checkpoints as they were.
# :doc:`/howto/remote` has the other stores, and what differs from a disk.
#
# Reading from a slow disk
# ------------------------
# A resumed job often starts on another machine, where nothing is in the page cache yet. There,
# :doc:`mapping <plot_01_mmap>` loses its edge. A mapped file is fetched a little at a time, as each page is
# first touched, and each fetch waits for the one before. On a network disk, where every request is slow,
# people report loads that take 30 to 50 times as long as plain reading.
#
# So map when you need only a part of a file, or when processes share it. When you need all of it from a
# network disk, read it. :func:`torchstow.load`, :func:`torchstow.restore` and :func:`torchstow.load_model` do
# so by default, and fetch ahead, several pieces at once. The
# :doc:`benchmarks </benchmarks>` compare the ways on a cold local disk.
#
# .. unverified:: Reading ahead removes most of what mapping loses on a network disk.
#    :needs: a network disk
#
# Exercise
# --------
# In plain PyTorch, write ``snapshot(checkpoint)``, which returns something that is safe to hand to a thread.
# It is given a dict like ``{"model": model.state_dict(), "losses": [0.9, 0.7]}``.

# %% exercise

from torchstow.lab.exercises.machines import check_snapshot


def snapshot(checkpoint):
    raise NotImplementedError


check_snapshot(snapshot)

# %% solution
# A deep copy takes in every level, and keeps tied tensors tied. It leaves each tensor on its device, though,
# and a GPU seldom has room for a second copy. ``save_async`` copies to the CPU.

import copy

snapshot = copy.deepcopy
check_snapshot(snapshot)

# %% trials

wrong = {
    "one level further down": copy.copy,
    "appends to its lists": lambda checkpoint: {**checkpoint, "model": copy.deepcopy(checkpoint["model"])},
}
