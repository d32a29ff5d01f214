"""
Converting a model larger than memory
=====================================

Cast, quantize, shard and merge a checkpoint while holding one tensor at a time.

**tl;dr** Load, change, save needs memory for the whole model, and more. Nothing about the job requires
that: a file's header can be worked out from shapes alone, and the tensors streamed after it.
:func:`torchstow.convert` holds at most one tensor at a time.

.. lesson::
   :track: loading
   :order: 4
   :seconds: 5
   :read-first: plot_01_mmap plot_05_dtype

   - why converting needs no more memory than one tensor
   - how to cast, quantize, split and merge a file
"""

# %%
# The usual way holds everything
# ------------------------------
# These float32 checkpoints have 8, 16 and 32 matrices of 4 MB. To make a bfloat16 safetensors file of one,
# the usual recipe builds a dict of all the cast tensors. Mapping the source helps less than you might think:
# the system can take those pages back, but the cast copies are the process's own.

import json
import struct
import warnings

import matplotlib.pyplot as plt
import safetensors.torch
import torch

import torchstow as stow
from torchstow import lab

folder = lab.scratch("convert")  # temporary, as the files are large


def build(layers):
    return torch.nn.Sequential(*(torch.nn.Linear(1000, 1000, bias=False) for _ in range(layers)))


sources = {megabytes: folder / f"{megabytes}MB.pt" for megabytes in (32, 64, 128)}
for megabytes, source in sources.items():
    torch.save(build(layers=megabytes // 4).state_dict(), source)


def all_at_once(source, target):
    state = torch.load(source, mmap=True)
    safetensors.torch.save_file({name: tensor.bfloat16() for name, tensor in state.items()}, target)


def peaks(convert):
    """How far peak resident memory grows, in MB, for each source. Each runs in a fresh process."""
    target = folder / f"{convert.__name__}.safetensors"
    grown = {size: lab.probe(convert, source, target).peak / 1e6 for size, source in sources.items()}
    print(", ".join(f"{size} MB file: {peak:.0f} MB" for size, peak in grown.items()))
    return grown


usual = peaks(all_at_once)


# %% checks

assert all(peak > 1.3 * size for size, peak in usual.items()), (
    f"the usual way should grow with the file: {usual}"
)

# %%
# Header first, then one tensor at a time
# ---------------------------------------
# A safetensors header needs only names, shapes and dtypes (see :doc:`plot_08_inside`), so you can write it
# before any data. Mapped pages stay resident for as long as the mapping lasts, so this version maps the
# source afresh for each tensor.


def by_hand(source, target):
    header, end = {}, 0
    for name, tensor in torch.load(source, map_location="meta").items():
        begin, end = end, end + 2 * tensor.numel()
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(target, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name in header:
            file.write(torch.load(source, mmap=True)[name].bfloat16().view(torch.uint8).numpy())


streamed = peaks(by_hand)


# %% checks

assert streamed[128] < usual[128] / 4, "streaming should take under a quarter of that"
assert stow.diff(folder / "by_hand.safetensors", folder / "all_at_once.safetensors") == [], (
    "both ways should write the same values"
)

# %%
# One call
# --------
# That loop suits these files and few others: it would cast integers, store tied weights twice, and copy
# damage along unnoticed. :func:`torchstow.convert` streams in the same way from any format. It keeps ties,
# checks each tensor's checksum as it reads it, and puts the target in place only when it is whole. It also
# warns that a cast rounds the values, which is what we want here.


def with_stow(source, target):
    with warnings.catch_warnings(action="ignore", category=stow.PrecisionWarning):
        stow.convert(source, target, dtype=torch.bfloat16)


ours = peaks(with_stow)


# %% plot

fig, ax = lab.figure(
    "Line chart of peak memory against checkpoint size. Load, cast and save grows to one and a half times "
    "the file's size. Streaming, by hand or with stow.convert, stays flat near the bottom."
)
lines = {
    "load, cast, save": (usual, lab.ORANGE),
    "by hand": (streamed, lab.GREY),
    "stow.convert": (ours, lab.BLUE),
}
for label, (grown, color) in lines.items():
    width = 6 if label == "by hand" else 2  # wide, to show behind the line that lies on it
    ax.plot(list(grown), list(grown.values()), marker="o", linewidth=width, color=color, label=label)
ax.set(title="Converting to bfloat16", xlabel="checkpoint (MB)", ylabel="growth of peak memory (MB)", ylim=0)
ax.set_xticks(list(sources))
ax.legend()
plt.show()


# %% checks

assert ours[128] < usual[128] / 4, "convert should take under a quarter too"
assert stow.diff(folder / "with_stow.safetensors", folder / "all_at_once.safetensors") == [], (
    "convert should write the same values"
)

# %%
# Quantize and shard on the way
# -----------------------------
# A model that does not fit in memory as floats may fit at 4 bits. Quantizing the file gives exactly the
# weights that quantizing the loaded model does. ``max_shard_size`` splits the result over several files, or
# *shards*, with an index that says which tensor is where. That is how large models come from the Hub.

config = stow.IntxConfig(bits=4)  # try stow.IntxConfig(bits=8) or stow.IntxConfig(bits=2)
largest = "2MB"  # try "1MB" or "5GB"
stow.convert(folder / "32MB.pt", folder / "small", quantize=config, max_shard_size=largest, progress=True)
for file in sorted((folder / "small").iterdir()):
    print(f"{file.name:<32}{lab.human(file.stat().st_size):>7}")

# %% checks

from_file = stow.load_model(lambda: build(8), folder / "small")
in_memory = stow.load_model(lambda: build(8), sources[32])
stow.quantize_(in_memory, config)

x = torch.randn(2, 1000)
assert torch.equal(from_file(x), in_memory(x)), "quantizing the file should equal quantizing the model"
assert stow.inspect(folder / "small").file_bytes < sources[32].stat().st_size / 6, (
    "the 4-bit files should be under a sixth of the size"
)

# %%
# The command line does the same:
#
# .. code-block:: bash
#
#     torchstow convert 32MB.pt small --bits 4 --max-shard-size 2MB

# %%
# Exercise
# --------
# Merge the shards in ``folder / "small"`` into one ``.pt`` file.

# %% exercise

from torchstow.lab.exercises.loading import check_merged

merged = ...  # the new file's path
check_merged(merged, shards=folder / "small")

# %% solution
# Converting without ``max_shard_size`` merges. :func:`torchstow.diff` compares any two checkpoints, and also
# streams.

merged = stow.convert(folder / "small", folder / "merged.pt")
print(stow.diff(folder / "small", merged))
check_merged(merged, shards=folder / "small")

# %% trials

wrong = {"ends in .pt": folder / "small", "values differ": sources[32]}
right = [str(merged)]
