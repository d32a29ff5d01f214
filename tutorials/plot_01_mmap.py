"""
Loading with mmap
=================

Open a checkpoint of any size at once, and pay only for the tensors that you touch.

**tl;dr** Pass ``mmap=True`` to ``torch.load``. The tensors then point into the file, and the operating
system reads each page when it is first used. The price is that they depend on that file for as long as they
live, and that nothing checks them. So :func:`torchstow.load` maps only when you ask, and checks first.

.. lesson::
   :track: loading
   :order: 1
   :seconds: 10
   :read-first: plot_00_first_model plot_03_views

   - the two kinds of memory, and which one runs out
   - what ``mmap=True`` saves, and what it still copies
   - when to map a file, and when to read it
"""

# %%
# Two kinds of memory
# -------------------
# Whatever is read from a disk passes through the *page cache*: memory in which the operating system keeps
# recently used pieces of files. An ordinary load copies from there into the program. *mmap*, short for memory
# mapping, skips the copy. The file appears as memory, and each piece is read when it is first used.
#
# .. diagram:: mapping
#
# So a program has two kinds of memory. *Anonymous* memory is what it allocates, and it stays in use until the
# program frees it. *File-backed* memory is the page cache: programs share it, and the system drops it when it
# needs the room. Only anonymous memory can make a program run out.
#
# ``lab.probe`` runs a function in a fresh process and reports both. Here is an ordinary load.

import shutil
import struct
import zipfile

import matplotlib.pyplot as plt
import torch

import torchstow as stow
from torchstow import lab

folder = lab.scratch("mmap")  # temporary, as the files are large
path = folder / "model.pt"
depth = 8  # try 3
torch.save(lab.tiny_transformer(width=512, depth=depth).state_dict(), path)
size = path.stat().st_size


def describe(usage):
    anonymous, file_backed = lab.human(usage.anonymous), lab.human(usage.file_backed)
    return f"{anonymous} anonymous, {file_backed} file-backed, {usage.seconds * 1000:.0f} ms"


copied = lab.probe(lambda: torch.load(path))
print(f"a file of {lab.human(size)}: {describe(copied)}")


# %% checks

assert copied.anonymous > 0.95 * size, "an ordinary load should allocate the whole file"

# %%
# With ``mmap=True``, the same call reads only the description of the tensors.

mapped = lab.probe(lambda: torch.load(path, mmap=True))
print(describe(mapped))


# %% checks

assert mapped.anonymous + mapped.file_backed < 0.1 * size, "a mapped load should read next to nothing"

# %%
# Why the file can be mapped
# --------------------------
# A checkpoint is a zip archive. One file in it, ``data.pkl``, describes the tensors. Each under ``data/`` is
# the raw memory of one storage, uncompressed, and padded to start at a multiple of 64 bytes. So the bytes in
# the file are already a well-aligned array.


def data_start(record):
    """A record's data follows a header of 30 bytes, its name and its padding."""
    with open(path, "rb") as file:
        file.seek(record.header_offset + 26)
        return record.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))


with zipfile.ZipFile(path) as archive:
    records = archive.infolist()
print(f"{'record':<26}{'starts at':>10}{'bytes':>11}")
for record in records[:8]:
    print(f"{record.filename:<26}{data_start(record):>10,}{record.file_size:>11,}")


# %% checks

assert all(record.compress_type == zipfile.ZIP_STORED for record in records), (
    "torch.save should compress nothing"
)
assert all(data_start(record) % 64 == 0 for record in records), "each record should start at a multiple of 64"

# %%
# One tensor at a time
# --------------------
# Mapping pays when you work through a checkpoint tensor by tensor. This loop makes a bfloat16 copy of each
# one. Each ``yield`` takes a reading.


def halve(mmap):
    state, halves = torch.load(path, mmap=mmap), {}
    yield 0
    for name, tensor in state.items():
        halves[name] = tensor.bfloat16()
        yield len(halves)
    return state, halves


runs = {"torch.load(path)": lab.probe(halve, False), "torch.load(path, mmap=True)": lab.probe(halve, True)}


# %% plot

fig, axes = lab.figure(
    "Memory while converting tensors one by one. Without mmap, anonymous memory starts at 100 MB and "
    "ends at 150. With mmap it grows from zero to 50 MB, and the other 100 MB is file-backed.",
    ncols=2,
    sharey=True,
)
for ax, (title, run) in zip(axes, runs.items(), strict=True):
    ax.stackplot(
        list(run.steps),
        [step.anonymous / 1e6 for step in run.steps.values()],
        [step.file_backed / 1e6 for step in run.steps.values()],
        labels=["anonymous", "file-backed"],
        colors=[lab.ORANGE, lab.BLUE],
    )
    ax.set(title=title, xlabel="tensors converted")
    ax.margins(x=0)
axes[0].set_ylabel("memory (MB)")
axes[1].legend(loc="upper left", reverse=True)
plt.show()

# %%
# The totals end alike, which is why a monitor such as ``top`` makes mapping look useless. But with mmap only
# the results are anonymous. The rest is cache, so the input may be larger than the machine's memory.

# %% checks

plain, lazy = runs.values()

assert plain.anonymous > 1.4 * size, "without mmap, the weights and their halves should both be allocated"
assert lazy.anonymous < 0.6 * size and lazy.file_backed > 0.5 * size, (
    "with mmap, only the halves should be allocated"
)

# %%
# What still copies
# -----------------
# Reading is free of copies. Writing is not: the mapping is private, so each page that you write to becomes
# anonymous, and the file stays as it was. A change of dtype makes a new tensor, as above.
#
# .. unverified:: Moving a mapped tensor to a GPU copies it, as any change of device does. Mapping then
#    saves the host's copy, not the GPU's.
#    :test: test_a_mapped_tensor_is_copied_to_the_gpu


def edit():
    state = torch.load(path, mmap=True)
    for tensor in state.values():
        tensor.zero_()
    return state


edited = lab.probe(edit)
print(describe(edited))


# %% checks

assert edited.anonymous > 0.95 * size, "writing to every page should copy the whole file"
assert torch.load(path, mmap=True)["embed.weight"].any(), "the file should be unchanged"

# %%
# What mapping costs
# ------------------
# A mapped tensor *is* the file, so whatever happens to the file happens to the tensor. ``torch.save`` and
# ``cp`` write over a file in place, as the copy below does. The weights change under the running program.
# If the new file is shorter, the program dies instead (:doc:`plot_10_crashes`). Windows refuses to cut a
# mapped file short, so there it is the save that fails.

torch.save(torch.full((3,), 1.0), folder / "best.pt")
torch.save(torch.full((3,), 9.0), folder / "next.pt")
window, copy = torch.load(folder / "best.pt", mmap=True), torch.load(folder / "best.pt")

with open(folder / "best.pt", "r+b") as old, open(folder / "next.pt", "rb") as new:
    shutil.copyfileobj(new, old)
print("mapped:", window, " read:", copy)


# %% checks

assert window.tolist() == [9, 9, 9], "the mapped tensor should follow its file"
assert copy.tolist() == [1, 1, 1], "the tensor that was read should keep its values"

# %%
# Nor does anything look at the bytes. ``torch.load`` takes for granted that the records are uncompressed.
# Unzip a checkpoint and zip it again, as some upload tools do, and it maps compressed bytes as if they were
# weights, without an error. :func:`torchstow.load` maps what can be mapped, and reads the rest.

original = {"first": torch.arange(4.0).repeat(50), "second": torch.randn(1000)}
torch.save(original, folder / "small.pt")
with (
    zipfile.ZipFile(folder / "small.pt") as source,
    zipfile.ZipFile(folder / "rezipped.pt", "w", zipfile.ZIP_DEFLATED) as target,
):
    for name in source.namelist():
        target.writestr(name, source.read(name))

stock = torch.load(folder / "rezipped.pt", mmap=True)["first"]
ours = stow.load(folder / "rezipped.pt", mmap=True)["first"]
print("torch.load:", stock[:4])
print("stow.load: ", ours[:4])


# %% checks

assert not torch.equal(stock, original["first"]), "torch.load should misread the compressed file"
assert torch.equal(ours, original["first"]), "stow.load should read it right"

# %%
# Read, or map?
# -------------
# Both mistakes are silent, and a model that fits in memory gains little from mapping: its first forward pass
# touches every page anyway. So :func:`torchstow.load` reads by default, and compares each tensor with the
# checksum that the zip format keeps. You give up one guarantee at a time, by name.

choices = {
    "stow.load(path)": lab.probe(lambda: stow.load(path)),
    "mmap=True": lab.probe(lambda: stow.load(path, mmap=True)),
    "mmap=True, verify=False": lab.probe(lambda: stow.load(path, mmap=True, verify=False)),
}
for name, usage in choices.items():
    print(f"{name:<24}{describe(usage)}")


# %% checks

owned, checked, unchecked = choices.values()

assert owned.anonymous > 0.95 * size, "the default should own its tensors"
assert all(each.anonymous + each.file_backed < 0.1 * size for each in (checked, unchecked)), (
    "a mapped load should keep next to nothing, checked or not"
)

# %%
# .. list-table::
#    :header-rows: 1
#
#    * - Options
#      - Finds damage
#      - The file may change
#      - Use it for
#    * - none
#      - yes
#      - yes
#      - anything that fits in memory
#    * - ``mmap=True``
#      - yes
#      - no
#      - a file larger than memory, or one that several processes share
#    * - ``mmap=True, verify=False``
#      - no
#      - no
#      - a few tensors of a large file, or a quick start from a file that was checked before
#
# The check of a mapped file passes it through a small buffer, so it takes time but no memory. And you needn't
# guess whether a file fits: if it doesn't, the default stops at once and tells you to map it.
#
# Plan your own
# -------------
# Choose a model in the memory calculator, and see what each way of loading would take. The next lesson
# explains the meta device. A :term:`rank` is one process of a job that runs as several.

lab.explore_memory()

# %%
# Exercise
# --------
# Write ``largest(path)``, which returns the largest value in the tensor ``"embed.weight"`` without reading
# the rest of the file. The check measures its memory.

# %% exercise

from torchstow.lab.exercises.loading import check_largest


def largest(path):
    raise NotImplementedError


check_largest(largest, path=path)

# %% solution
# With the file mapped, only the pages of that one tensor are read.


def largest(path):
    return torch.load(path, mmap=True)["embed.weight"].max().item()


check_largest(largest, path=path)

# %% trials

wrong = {
    "Return the max()": lambda path: 0,
    "Map the file": lambda path: torch.load(path)["embed.weight"].max(),
}
right = [lambda path: stow.load(path, key="embed.weight").max()]
