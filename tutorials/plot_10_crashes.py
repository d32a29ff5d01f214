"""
Surviving crashes and corruption
================================

Why a failed save destroys the last good checkpoint, and why a damaged one loads without a word.

**tl;dr** ``torch.save`` empties the old file before it writes the new one, and ``torch.load`` never looks
at a checksum. Write to a temporary name, sync, and rename; check the bytes when you resume.
:func:`torchstow.save` and :func:`torchstow.load` do both.

.. lesson::
   :track: files
   :order: 3
   :seconds: 3
   :read-first: plot_08_inside

   - how to save so that a crash never costs the previous checkpoint
   - how to notice a damaged file before you train on it
"""

# %%
# A failed save takes the old file with it
# ----------------------------------------
# A job can be killed, a disk can fill, or, as here, the state can hold something that cannot be pickled. By
# then ``torch.save`` has already emptied the file.

import os
import random
import threading
import zipfile
from collections import Counter
from pathlib import Path

import matplotlib.pyplot as plt
import safetensors.torch
import torch

import torchstow as stow
from torchstow import lab

folder = Path("saved/crashes")
folder.mkdir(parents=True, exist_ok=True)
path = folder / "last.pt"
weights = torch.nn.Linear(64, 64).state_dict()


def survives_a_failed_save(save):
    save({"model": weights, "epoch": 1}, path)
    try:
        save({"model": weights, "epoch": 2, "logger": threading.Lock()}, path)
    except Exception as error:
        print("saving: ", error)
    try:
        return torch.load(path)["epoch"] == 1
    except RuntimeError as error:
        print("loading:", str(error).partition(". ")[0])
        return False


in_place = survives_a_failed_save(torch.save)
print("the old checkpoint survived:", in_place)


# %% checks

assert not in_place, "a failed torch.save should destroy the old file"

# %%
# Write, sync, rename
# -------------------
# A rename within one folder is *atomic*: it can't happen by halves, so the name points to the old file or to
# the new one.
#
# .. diagram:: atomic
#
# The system keeps what you write in memory for a while. The first ``fsync`` puts the data on the disk before
# the name changes, which matters in a power cut. The second makes the rename itself last.


def save_by_rename(state, path):
    temporary = path.with_name(path.name + ".tmp")
    with open(temporary, "wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(temporary, path)
    if os.name == "posix":  # Windows can't open a folder
        parent = os.open(path.parent, os.O_RDONLY)
        os.fsync(parent)
        os.close(parent)


by_rename = survives_a_failed_save(save_by_rename)
print("the old checkpoint survived:", by_rename)
print("in the folder:", *sorted(file.name for file in folder.glob("last*")))


# %% checks

assert by_rename, "saving by rename should keep the old file"
assert (folder / "last.pt.tmp").exists(), "the recipe should leave its temporary file"

# %%
# The recipe has loose ends. It leaves its temporary file behind. It also resets the file's permissions, and
# replaces a symbolic link instead of its target. :func:`torchstow.save` sees to those, and names the value
# that it could not save.

(folder / "last.pt.tmp").unlink(missing_ok=True)
with_stow = survives_a_failed_save(stow.save)
print("the old checkpoint survived:", with_stow)


# %% checks

assert with_stow and not list(folder.glob("*tmp")), (
    "stow.save should keep the old file, and leave nothing behind"
)

for save, keeps_them in [(save_by_rename, False), (stow.save, True)] if os.name == "posix" else []:
    link = folder / "link.pt"
    link.symlink_to(path.name)
    save({"step": 1}, link)
    assert link.is_symlink() == keeps_them, "only stow.save should keep a link"
    link.unlink()
    path.chmod(0o740)  # no new file is executable
    save({"step": 1}, path)
    assert (path.stat().st_mode & 0o777 == 0o740) == keeps_them, "only stow.save should keep the permissions"

# %%
# Saving over a mapped file
# -------------------------
# A resume loop maps a checkpoint (see :doc:`plot_01_mmap`) and later saves to the same name. ``torch.save``
# empties the file that the tensors live in, and the process dies with a bus error, so the next cell tries it
# in another process. A rename leaves the old file's data in place for as long as anything maps it.
# Windows refuses to empty a mapped file, so there ``torch.save`` raises an error.


def resume_with_torch(path):
    torch.save(torch.load(path, mmap=True), path)


big = {"table": torch.randn(1000, 1000)}
torch.save(big, path)
try:
    lab.probe(resume_with_torch, path)
except RuntimeError as error:
    print(error)
size_after_crash = path.stat().st_size
print(f"of 4 MB, {lab.human(size_after_crash)} is left")

stow.save(big, path)
mapped = stow.load(path, mmap=True)
stow.save(mapped, path)
stow.save({"table": torch.zeros(1)}, path)
print("after two stow.save over it, the mapped values are right:", torch.equal(mapped["table"], big["table"]))


# %% checks

assert size_after_crash < big["table"].nbytes or os.name == "nt", (
    "torch.save over a mapped file should destroy it"
)
assert torch.equal(mapped["table"], big["table"]), "mapped tensors should keep their values through stow.save"

# %%
# One flipped bit
# ---------------
# Disks, memory and networks flip bits now and then. A *checksum* is a number worked out from the data and
# stored beside it, which shows such a change. A zip has one for each record, but ``torch.load`` does not
# check it, and safetensors has none. Flip one random bit in a file 200 times, and count what each loader
# makes of it.

flips = 200  # try 20


def flip_and_load(save, load, name):
    save(weights, folder / name)
    good, rng, outcomes = (folder / name).read_bytes(), random.Random(0), Counter()
    for _ in range(flips):
        bad = bytearray(good)
        bad[rng.randrange(len(bad))] ^= 1 << rng.randrange(8)
        (folder / name).write_bytes(bad)
        try:
            back = load(folder / name)
        except Exception:
            outcomes["refused"] += 1
        else:
            same = back.keys() == weights.keys() and all(torch.equal(back[k], weights[k]) for k in weights)
            outcomes["loaded right" if same else "loaded wrong"] += 1
            del back  # safetensors maps the file, and Windows won't rewrite a mapped file
    return outcomes


results = {
    "torch.load": flip_and_load(torch.save, torch.load, "a.pt"),
    "safetensors": flip_and_load(safetensors.torch.save_file, safetensors.torch.load_file, "b.safetensors"),
    "stow.load\n.pt": flip_and_load(stow.save, stow.load, "c.pt"),
    "stow.load\n.safetensors": flip_and_load(stow.save, stow.load, "d.safetensors"),
}


# %% plot

fig, ax = lab.figure(
    "Stacked bars of 200 bit flips for each loader. torch.load and safetensors load most of them wrong "
    "without an error. With stow.load, none is wrong.",
    height=3.2,
)
left = torch.zeros(len(results))
for outcome, color in [("loaded wrong", lab.RED), ("refused", lab.BLUE), ("loaded right", lab.GREY)]:
    counts = torch.tensor([outcomes[outcome] for outcomes in results.values()])
    ax.barh(list(results), counts, left=left, color=color, label=outcome)
    left += counts
ax.set(title="After one flipped bit", xlabel=f"files, of {flips}")
ax.invert_yaxis()
ax.grid(False, axis="y")
ax.legend(loc="center left", bbox_to_anchor=(1, 0.5))
plt.show()


# %%
# A few damaged files load right. Their flipped bit lay in something that no tensor depends on, such as
# padding.

# %% checks

wrong = [outcomes["loaded wrong"] for outcomes in results.values()]
assert min(wrong[:2]) > 150 and wrong[2:] == [0, 0], (
    f"most flips should go unnoticed without checksums, and none with: {wrong}"
)

# %%
# Which tensor is damaged?
# ------------------------
# The standard library can check a ``.pt`` file, and names a record. :func:`torchstow.verify` names the
# tensor. A file without checksums is *unverifiable*, which is not the same as good.

torch.save(weights, path)
data = bytearray(path.read_bytes())
data[data.index(weights["bias"].numpy().tobytes())] ^= 1
path.write_bytes(data)

record, message = zipfile.ZipFile(path).testzip(), ""
try:
    stow.verify(path)
except stow.CheckpointError as error:
    message = str(error).removeprefix(f"{path}: ")
print(record, message, sep="\n")

safetensors.torch.save_file(weights, folder / "plain.safetensors")
print("a stock safetensors file is", stow.verify(folder / "plain.safetensors").status)


# %% checks

assert record == "last/data/1" and "'bias'" in message, (
    "zipfile should name the record, and verify the tensor"
)
assert stow.verify(folder / "plain.safetensors").status == "unverifiable", (
    "a file without checksums should be unverifiable"
)

# %%
# Exercise
# --------
# Write ``resume(folder)``. Of the files ``epoch-001.pt``, ``epoch-002.pt`` and so on, it returns the contents
# of the newest that is whole. Every refusal of a file is a :class:`torchstow.CheckpointError`.

# %% exercise

from torchstow.lab.exercises.files import check_resume


def resume(folder):
    raise NotImplementedError


check_resume(resume)

# %% solution
# Try them from the newest down, and say which you skip. If none is whole, raise: starting from scratch in
# silence would hide the loss.


def resume(folder):
    for candidate in sorted(folder.glob("epoch-*.pt"), reverse=True):
        try:
            return stow.load(candidate)
        except stow.CheckpointError:
            print("skipped", candidate.name)
    raise FileNotFoundError("no whole checkpoint")


check_resume(resume)

# %% trials

wrong = {
    "Catch the error": lambda folder: stow.load(max(folder.iterdir())),
    "one of its tensors is damaged": lambda folder: torch.load(folder / "epoch-003.pt"),
    "Begin with the newest": lambda folder: stow.load(min(folder.iterdir())),
}
