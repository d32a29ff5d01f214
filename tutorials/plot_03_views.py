"""
Views and storages
==================

Why five values can save as 999, and how to shrink a checkpoint without losing what its tensors share.

**tl;dr** ``torch.save`` writes the whole storage behind a tensor, not the part that you see. Cloning
shrinks the file but unties shared tensors. :func:`torchstow.save` writes the least storage that keeps
both the values and the sharing.

.. lesson::
   :track: start
   :order: 4
   :seconds: 3
   :read-first: plot_00_first_model

   - how a tensor relates to the storage behind it
   - why a small tensor can make a large file, and how to prevent that
"""

# %%
# Five values that save 999
# -------------------------
# A tensor's values lie in a flat array called its *storage*. The tensor itself is only a window on that
# array: an offset at which it starts, a shape, and *strides*, which say how far to step for each dimension.
# Slicing makes a new window on the same storage, called a *view*, and copies nothing.
#
# .. diagram:: views
#
# ``torch.save`` writes storages whole, so the values outside the window travel with it.

from pathlib import Path

import matplotlib.pyplot as plt
import torch

import torchstow as stow
from torchstow import lab

folder = Path("saved/views")
folder.mkdir(parents=True, exist_ok=True)

numbers = torch.arange(1, 1000)
torch.save(numbers[:5], folder / "five.pt")
five = torch.load(folder / "five.pt")
hidden = five.as_strided((len(numbers),), (1,))  # widen the window again

print("saved:    ", five)
print("also there:", hidden[-5:], "and", len(hidden) - 10, "more")


# %% checks

assert five.untyped_storage().nbytes() == numbers.nbytes, "the five values should bring their whole storage"
assert torch.equal(hidden, numbers), "the hidden values should be readable"

# %%
# That is a leak as well as a waste: one row of a table of user embeddings carries every other user.
# ``contiguous()`` does not help, because it copies only a tensor whose values have gaps between them or are
# out of order. A row has neither, and comes back unchanged.

table = torch.randn(2000, 512)  # try torch.randn(10, 8) or torch.randn(100, 4096)
row = table[7]


def saved(save, obj):
    """Save with the given function; return the file's size and what stock PyTorch loads from it."""
    path = folder / "trial.pt"
    save(obj, path)
    return path.stat().st_size, torch.load(path)


size, _ = saved(torch.save, row.contiguous())
print(f"a row of {lab.human(row.nbytes)} makes a file of {lab.human(size)}")


# %% checks

assert row.contiguous() is row, "a row should be contiguous already"
assert size > table.nbytes, "the row's file should hold the whole table"

# %%
# Clone to shrink
# ---------------
# ``clone()`` copies the visible values to a storage of their own. For one tensor, that is the whole fix.

size, _ = saved(torch.save, row.clone())
print(f"the cloned row makes a file of {lab.human(size)}")


# %% checks

assert size < row.nbytes + 2000, "a clone's file should hold only the row, and a header"

# %%
# What cloning loses
# ------------------
# PyTorch saves storages for a reason: tensors that shared memory still share it after loading. Cloning every
# tensor in a checkpoint throws that away. Here ``first`` is a part of ``rows``, and ``mask`` repeats one row
# 2,000 times with a stride of zero. Cloned, the first two drift apart, and the third is written out in full.

state = {"rows": table[:4], "first": table[0], "mask": torch.ones(table.shape[1]).expand_as(table)}
cloned = {name: tensor.clone() for name, tensor in state.items()}


def still_shared(loaded):
    loaded["first"].fill_(42)
    return bool((loaded["rows"][0] == 42).all())


plain_size, plain_back = saved(torch.save, state)
cloned_size, cloned_back = saved(torch.save, cloned)
print(f"as it is: {lab.human(plain_size)}, shared: {still_shared(plain_back)}")
print(f"cloned:   {lab.human(cloned_size)}, shared: {still_shared(cloned_back)}")


# %% checks

assert still_shared(plain_back) and plain_size > table.nbytes, (
    "torch.save should keep the sharing, and the whole table"
)
assert not still_shared(cloned_back) and cloned_size > state["mask"].numel() * 4, (
    "cloning should lose the sharing, and write the mask in full"
)

# %%
# Small and still shared
# ----------------------
# The right fix copies each group of overlapping tensors once, into a storage just large enough, and rebuilds
# the views on it. :func:`torchstow.save` does that as it writes, and the result is an ordinary PyTorch file.
# :func:`torchstow.compact` does the same in memory.

stow_size, stow_back = saved(stow.save, state)
print(f"stow.save: {lab.human(stow_size)}, shared: {still_shared(stow_back)}")


# %% plot

fig, ax = lab.figure(
    "Bar chart of file sizes. torch.save takes 4 MB with or without cloning, and cloning loses the "
    "sharing. stow.save keeps the sharing in about 12 kB.",
    height=2.4,
)
lab.bars(
    ax,
    {
        "torch.save\n(shared)": plain_size / 1e6,
        "clone, torch.save\n(sharing lost)": cloned_size / 1e6,
        "stow.save\n(shared)": stow_size / 1e6,
    },
    title=f"Three views that hold {lab.human(5 * row.nbytes)} of distinct values",
    xlabel="file size (MB)",
    colors=[lab.ORANGE, lab.ORANGE, lab.BLUE],
    label=lambda megabytes: lab.human(megabytes * 1e6),
)
plt.show()


# %% checks

assert all(torch.equal(saved(stow.save, state)[1][name], state[name]) for name in state), (
    "stow.save should keep every value"
)
assert still_shared(stow_back) and stow_size < 5 * row.nbytes + 3000, (
    "stow.save should keep the sharing, and five rows in all"
)
assert stow.compact(state)["rows"].untyped_storage().nbytes() == state["rows"].nbytes, (
    "compact should keep only the rows in use"
)

# %%
# Try other slices
# ----------------
# Make the two slices overlap, and then move them apart. Watch which values each way of saving puts in the
# file.

lab.explore_slices()

# %%
# Exercise
# --------
# Take the column ``table[:, 3]``. How many values does ``torch.save`` write for it? And how many after
# ``contiguous()``?

# %% exercise

from torchstow.lab.exercises.start import check_column

as_it_is = ...
after_contiguous = ...
check_column(as_it_is, after_contiguous, table=table)

# %% solution
# It writes the whole table. A column has gaps, so here ``contiguous()`` does copy it. That it works for some
# slices is what makes it a trap.

as_it_is = table.numel()
after_contiguous = len(table)
check_column(as_it_is, after_contiguous, table=table)

# %% checks

for column, count in [(table[:, 3], as_it_is), (table[:, 3].contiguous(), after_contiguous)]:
    assert saved(torch.save, column)[1].untyped_storage().nbytes() == 4 * count, "that many should be written"

# %% trials

wrong = {"A column is a view": (2000, 2000), "has gaps": (1_024_000, 1_024_000)}
right = [(1_024_000, 2000)]
