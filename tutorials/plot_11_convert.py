"""
Converting a model larger than memory
=====================================

Cast, quantize, shard and merge a checkpoint while holding one tensor at a time.

**tl;dr** Load, change, save needs memory for the whole model, and more. Nothing about the job requires
that: a file's header can be worked out from shapes alone, and the tensors streamed after it.
:func:`torchstow.convert` holds at most one tensor at a time.
"""

# %%
# The usual way holds everything
# ------------------------------
# These float32 checkpoints have 8, 16 and 32 matrices of 4 MB. To make a bfloat16 safetensors file of one,
# the usual recipe builds a dict of all the cast tensors. Mapping the source helps less than you might
# think: the kernel can take those pages back, but the cast copies are the process's own.

import json
import struct
import warnings

import matplotlib.pyplot as plt
import safetensors.torch
import torch

import torchstow as stow
from torchstow import lab

folder = lab.scratch()


def build(layers):
    return torch.nn.Sequential(*(torch.nn.Linear(1000, 1000, bias=False) for _ in range(layers)))


sources = {}
for layers in (8, 16, 32):
    sources[layers * 4] = folder / f"{layers}.pt"
    torch.save(build(layers).state_dict(), sources[layers * 4])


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

assert all(peak > 1.3 * size for size, peak in usual.items())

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

assert streamed[128] < usual[128] / 4
assert stow.diff(folder / "by_hand.safetensors", folder / "all_at_once.safetensors") == []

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

assert ours[128] < usual[128] / 4
assert stow.diff(folder / "with_stow.safetensors", folder / "all_at_once.safetensors") == []

# %%
# Quantize and shard on the way
# -----------------------------
# A model that does not fit in memory as floats may fit at 4 bits. Quantizing the file gives exactly the
# weights that quantizing the loaded model does. ``max_shard_size`` writes a folder as the Hugging Face Hub
# has them: numbered shards and an index.

config = stow.IntxConfig(bits=4)
stow.convert(sources[32], folder / "small", quantize=config, max_shard_size="2MB")
for file in sorted((folder / "small").iterdir()):
    print(f"{file.name:<36}{lab.human(file.stat().st_size):>10}")

from_file = stow.load_model(lambda: build(8), folder / "small")
in_memory = stow.load_model(lambda: build(8), sources[32])
stow.quantize_(in_memory, config)

x = torch.randn(2, 1000)
assert torch.equal(from_file(x), in_memory(x))
assert stow.inspect(folder / "small").file_bytes < sources[32].stat().st_size / 6

# %%
# The command line does the same, with a progress bar:
#
# .. code-block:: bash
#
#     torchstow convert 8.pt small --bits 4 --max-shard-size 2MB
#
# Exercise
# --------
# Merge the shards into one ``.pt`` file, and show that nothing changed. Then find how far the 4-bit
# weights are from the originals.
#
# Solution
# ~~~~~~~~
# Converting without ``max_shard_size`` merges. :func:`torchstow.diff` compares across formats, and also
# streams.

merged = stow.convert(folder / "small", folder / "merged.pt")
differences = stow.diff(sources[32], merged, ignore_dtype=True)
print(differences[0].name, differences[0].detail)

assert stow.diff(folder / "small", merged) == []
assert len(differences) == 8 and max(each.largest for each in differences) < 0.005
