"""
Views and storages
==================

Why five values can save as 999, and how to shrink a checkpoint without losing what its tensors share.

**tl;dr** ``torch.save`` writes the whole storage behind a tensor, not the part that you see. Cloning
shrinks the file but unties shared tensors. :func:`torchstow.save` writes the least storage that keeps
both the values and the sharing.
"""

# %%
# Five values that save 999
# -------------------------
# A tensor is a window on a flat array called its *storage*. The window is an offset, a shape and
# strides. Slicing makes a new window on the same storage, called a *view*, and copies nothing.
# ``torch.save`` writes storages whole, so the values outside the window travel with it.

import matplotlib.pyplot as plt
import torch

import torchstow as stow
from torchstow import lab

folder = lab.scratch()

numbers = torch.arange(1, 1000)
torch.save(numbers[:5], folder / "five.pt")
five = torch.load(folder / "five.pt")
hidden = five.as_strided((999,), (1,))  # widen the window again

print("saved:    ", five)
print("also there:", hidden[-5:], "and", len(hidden) - 10, "more")

assert five.untyped_storage().nbytes() == 999 * 8
assert torch.equal(hidden, numbers)

# %%
# That is a leak as well as a waste: one row of a table of user embeddings carries every other user.
# ``contiguous()`` does not help, because a row is contiguous already and comes back unchanged.

table = torch.randn(2000, 512)
row = table[7]


def saved(save, obj):
    """Save with the given function; return the file's size and what stock PyTorch loads from it."""
    path = folder / "trial.pt"
    save(obj, path)
    return path.stat().st_size, torch.load(path)


size, _ = saved(torch.save, row.contiguous())
print(f"a row of {lab.human(row.nbytes)} makes a file of {lab.human(size)}")

assert row.contiguous() is row
assert size > table.nbytes

# %%
# Clone to shrink
# ---------------
# ``clone()`` copies the visible values to a storage of their own. For one tensor, that is the whole fix.

size, _ = saved(torch.save, row.clone())
print(f"the cloned row makes a file of {lab.human(size)}")

assert size < 2 * row.nbytes

# %%
# What cloning loses
# ------------------
# PyTorch saves storages for a reason: tensors that shared memory still share it after loading. Cloning
# every tensor in a checkpoint throws that away. Here ``first`` is a part of ``rows``, and ``mask``
# repeats one row 2,000 times with a stride of zero. Cloned, the first two drift apart, and the third is
# written out in full.

state = {"rows": table[:4], "first": table[0], "mask": torch.ones(512).expand(2000, 512)}
cloned = {name: tensor.clone() for name, tensor in state.items()}


def still_shared(loaded):
    loaded["first"].fill_(42)
    return bool((loaded["rows"][0] == 42).all())


plain_size, plain_back = saved(torch.save, state)
cloned_size, cloned_back = saved(torch.save, cloned)
print(f"as it is: {lab.human(plain_size)}, shared: {still_shared(plain_back)}")
print(f"cloned:   {lab.human(cloned_size)}, shared: {still_shared(cloned_back)}")

assert still_shared(plain_back) and plain_size > table.nbytes
assert not still_shared(cloned_back) and cloned_size > state["mask"].numel() * 4

# %%
# Small and still shared
# ----------------------
# The right fix copies each group of overlapping tensors once, into a storage just large enough, and
# rebuilds the views on it. :func:`torchstow.save` does that as it writes, and the result is an ordinary
# PyTorch file. :func:`torchstow.compact` does the same in memory.

stow_size, stow_back = saved(stow.save, state)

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
    title="Three views that hold 10 kB of distinct values",
    xlabel="file size (MB)",
    colors=[lab.ORANGE, lab.ORANGE, lab.BLUE],
    label=lambda megabytes: lab.human(megabytes * 1e6),
)
plt.show()

assert all(torch.equal(stow_back[name], state[name]) for name in state)
assert still_shared(stow_back) and stow_size < 15_000
assert stow.compact(state)["rows"].untyped_storage().nbytes() == 4 * 512 * 4

# %%
# Try other slices
# ----------------
# In the notebook, the sliders choose a slice of a small table. Watch which of its values each way of saving
# puts in the file.

lab.explore_slices()

# %%
# Exercise
# --------
# A column of ``table`` shows 2,000 values. How many does ``torch.save`` write for it, and does
# ``contiguous()`` help this time?
#
# Solution
# ~~~~~~~~
# It writes the whole table. A column is not contiguous, so here ``contiguous()`` does copy it. That it
# works for some slices is what makes it a trap.

column = table[:, 3]

assert saved(torch.save, column)[1].untyped_storage().nbytes() == table.nbytes
assert saved(torch.save, column.contiguous())[1].untyped_storage().nbytes() == 2000 * 4
assert saved(stow.save, column)[1].untyped_storage().nbytes() == 2000 * 4
