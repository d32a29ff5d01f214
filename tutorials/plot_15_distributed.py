"""
Models larger than one machine
==============================

Load, save and resume a sharded model so that no process ever holds all of it.

**tl;dr** Build on the meta device, shard, and only then load. :func:`torchstow.load_model` has each rank
read its own slices from any checkpoint. :class:`torchstow.Run` on every rank writes a standard
``torch.distributed.checkpoint`` folder, and replaces the old one only when all have finished. Any number
of ranks can resume from it, and one process can merge it.

.. lesson::
   :track: machines
   :order: 2
   :seconds: 30
   :read-first: plot_02_meta plot_20_background

   - how to load and save a model that no process holds whole
   - how to resume on another number of ranks, and merge for release
"""

# %%
# Ranks and shards
# ----------------
# A model that is too large for one device is spread over several processes, each called a *rank*. With
# ``fully_shard``, also known as FSDP2, each rank holds only some rows of every weight: its *shard*. The
# weight is then a *DTensor*, which knows its full shape. Just before a layer runs, the ranks put its weights
# together, and afterwards they drop them again.
#
# .. diagram:: shards
#
# The ranks on this page are real processes on this machine. ``lab.on_ranks`` starts them, as ``torchrun``
# would, and calls a function on each. That takes some seconds, so we write the steps as functions first and
# then run them in one job. The model starts as an ordinary file.

import matplotlib.pyplot as plt
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import torchstow as stow
from torchstow import lab

folder = lab.scratch("distributed")  # temporary, as the files are large


def build():
    return lab.Transformer(vocab=512, width=384, depth=8)


def shard(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))  # the devices to spread over
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


pretrained = build()
torch.save(pretrained.state_dict(), folder / "pretrained.pt")
size = sum(parameter.nbytes for parameter in pretrained.parameters())
print(f"the model is {lab.human(size)}")


# %% checks

assert pretrained.head.weight is pretrained.embed.weight, "the model should have a tied weight"

# %%
# Three ways to load
# ------------------
# The obvious way loads the model and then shards it. Every rank holds all of it, twice, so it only works for
# a model that needed no sharding.
#
# PyTorch's own recipe builds on the meta device, shards, and allocates the slices with ``to_empty``. Rank 0
# then opens the file and sends each tensor to the others. That bounds the other ranks' memory, but the whole
# model still passes through rank 0. And ``to_empty`` leaves junk in any buffer that the file doesn't have,
# here the rotary frequencies.
#
# :func:`torchstow.load_model` runs the same constructor with only the parameters on meta, so the buffers are
# real. Each rank works out which rows are its own and reads those. Nothing is sent.


def load_then_shard():
    model = build()
    model.load_state_dict(torch.load(folder / "pretrained.pt"))
    return shard(model)


def broadcast():
    with torch.device("meta"):
        model = build()
    shard(model).to_empty(device="cpu")
    state = torch.load(folder / "pretrained.pt", mmap=True) if dist.get_rank() == 0 else {}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, state, options=options)
    return model


def read_slices():
    return stow.load_model(lambda: shard(build()), folder / "pretrained.pt")


def compare_loading():
    read_slices()  # the first use imports more of PyTorch, which is not what we want to measure
    return {way.__name__: lab.measure(way).peak for way in (read_slices, broadcast, load_then_shard)}


# %%
# Train and save
# --------------
# Plain PyTorch saves with ``dcp.save``: each rank writes its slices to a file of its own, and rank 0 adds
# ``.metadata``, which says where every slice lies. It writes straight into the folder. If a rank fails half
# way, the files of the previous checkpoint have already been overwritten. :func:`torchstow.save` runs the
# same engine in a hidden folder, and swaps that in when every rank has finished. So does a
# :class:`torchstow.Run`, in the background. The calls are those of one process, made on every rank.
#
# We need something to save, and a sample of it to compare with later.


def train(model, optimizer, steps):
    for step in steps:
        batch = lab.tokens(seed=step * dist.get_world_size() + dist.get_rank())
        logits = model(batch[:, :-1])
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()


def sample(model, optimizer):
    """One weight and its Adam moments, gathered from all ranks."""
    weight = model.blocks[0].up.weight
    moments = optimizer.state[weight]
    return torch.stack(
        [t.full_tensor() for t in (weight.detach(), moments["exp_avg"], moments["exp_avg_sq"])]
    )


# %%
# To see the difference, we save twice with each, and let rank 1's disk fill up the second time.

import errno
from unittest import mock


def errors_on_a_full_disk(saves):
    """Call each save while rank 1 can open its file, which empties it, but can't write to it."""
    real_open = open

    def full(file, mode="r", *args, **kwargs):
        if dist.get_rank() == 1 and str(file).endswith(".distcp") and "w" in mode:
            real_open(file, mode).close()
            raise OSError(errno.ENOSPC, "No space left on device")
        return real_open(file, mode, *args, **kwargs)

    errors = {}
    with mock.patch("builtins.open", full), mock.patch("io.open", full):
        for name, save in saves.items():
            try:
                save()
            except BaseException as error:  # what dcp.save raises is not an Exception
                errors[name] = type(error).__name__
    return errors


def first_job():
    peaks = compare_loading()
    model = read_slices()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    train(model, optimizer, range(2))

    run = stow.Run(folder / "checkpoints")

    def save_in_run():
        run.save(2, {"model": model, "optimizer": optimizer})
        run.wait()

    saves = {
        "dcp.save": lambda: dcp.save(model.state_dict(), checkpoint_id=folder / "stock"),
        "run.save": save_in_run,
    }
    for save in saves.values():
        save()
    errors = errors_on_a_full_disk(saves)
    run.close()
    return {"peaks": peaks, "saved": sample(model, optimizer), "errors": errors}


ranks = lab.on_ranks(2, first_job)
checkpoint = stow.Run(folder / "checkpoints", read_only=True).path(2)
print(*sorted(file.name for file in checkpoint.iterdir()))


# %% checks

assert all(set(rank["errors"]) == {"dcp.save", "run.save"} for rank in ranks), (
    "both saves should fail on both ranks"
)

# %%
# Memory per rank
# ---------------
# The bars are the most that each rank's resident memory grew while it loaded, mapped pages included. Half of
# the model is the least that two ranks can do.

# %% plot

ways = {"load_then_shard": "load, then shard", "broadcast": "broadcast", "read_slices": "stow.load_model"}
shares = {
    f"{label}, rank {number}": rank["peaks"][way] / size
    for way, label in ways.items()
    for number, rank in enumerate(ranks)
}
fig, ax = lab.figure(
    "Bar chart of each rank's peak memory. Loading and then sharding takes twice the model on both ranks. "
    "With a broadcast rank 0 takes more than the whole model. With stow.load_model both take half of it."
)
lab.bars(
    ax,
    shares,
    title="Two ranks load one file",
    xlabel="peak growth, as a multiple of the model's size",
    colors=[lab.ORANGE] * 4 + [lab.BLUE] * 2,
    label="{:.2f}".format,
)
plt.show()


# %% checks

assert all(rank["peaks"]["load_then_shard"] > 1.5 * size for rank in ranks), (
    "loading and then sharding should hold the model twice"
)
assert ranks[0]["peaks"]["broadcast"] > size, "a broadcast should pass the whole model through rank 0"
assert all(rank["peaks"]["read_slices"] < 0.7 * size for rank in ranks), (
    "load_model should hold little more than a rank's half"
)

# %%
# After the disk filled up
# ------------------------
# Both saves raised on both ranks. Only one of them left a checkpoint behind. :func:`torchstow.verify` opens
# such a folder in one process, and reads ``.metadata``, which is a pickle, without running it.

print("rank 0 saw:", ranks[0]["errors"])
try:
    stock = stow.verify(folder / "stock")
except stow.CheckpointError as error:
    stock = None
    print("dcp.save: ", str(error).replace(f"{folder}/", ""))
print("run.save: ", stow.verify(checkpoint).status)


# %% checks

assert stock is None, "the failed dcp.save should have destroyed its checkpoint"
assert stow.verify(checkpoint), "the failed run.save should have kept its checkpoint"

# %%
# Resume on three ranks
# ---------------------
# The folder records where each slice lies in its tensor, not who owned it. The middle rank of three reads the
# end of the first saved slice and the start of the second. ``restore`` does that for the model and
# the optimizer alike. Random states and data loaders are different: each rank saves its own, and gets it back
# if there are as many ranks as before. With another number they are left out, with a warning.


def second_job():
    model = read_slices()
    optimizer = torch.optim.AdamW(model.parameters())
    with stow.Run(folder / "checkpoints") as run:
        step = run.restore({"model": model, "optimizer": optimizer})
    return {
        "resumed": sample(model, optimizer),
        "rows": len(model.blocks[0].up.weight.to_local()),
        "settings": (step, optimizer.param_groups[0]["lr"]),
    }


resumed = lab.on_ranks(3, second_job)
print("rows of one weight on each rank:", [rank["rows"] for rank in resumed])
print("the values that two ranks saved:", torch.equal(resumed[0]["resumed"], ranks[0]["saved"]))


# %% checks

assert all(torch.equal(rank["resumed"], ranks[0]["saved"]) for rank in resumed), (
    "three ranks should get exactly what two saved"
)
assert all(rank["settings"] == (2, 1e-4) for rank in resumed), (
    "the step and the learning rate should be restored"
)

# %%
# Merge for release
# -----------------
# PyTorch's ``dcp_to_torch_save`` puts the whole checkpoint together in memory, optimizer and all, and then
# writes it. :func:`torchstow.convert` holds one tensor at a time. It can also keep only the weights
# (``key="model"``), cast or quantize them, and write shards for the Hugging Face Hub.

stock_merge = lab.measure(dcp_to_torch_save, checkpoint, folder / "stock.pt")
our_merge = lab.measure(stow.convert, checkpoint, folder / "merged.pt")
print("peak memory of dcp_to_torch_save:", lab.human(stock_merge.peak))
print("peak memory of stow.convert:", lab.human(our_merge.peak))

stow.convert(checkpoint, folder / "release", key="model", max_shard_size="40MB")
print(*sorted(file.name for file in (folder / "release").iterdir()), sep="\n")
released = stow.load_model(build, folder / "release")


# %% checks

assert stock_merge.peak > 2.5 * size and our_merge.peak < size / 2, (
    "the stock merge should hold everything, and convert one tensor"
)
assert torch.equal(released.blocks[0].up.weight, ranks[0]["saved"][0]), (
    "the released weights should be the trained ones"
)

# %%
# Several hosts
# -------------
# Put the body of ``second_job`` and a training loop in ``train.py``, after a call to
# ``dist.init_process_group()``. For GPUs, make the mesh with ``"cuda"``. Then run this on each of eight
# hosts, with the name of one of them for ``host0``:
#
# .. code-block:: bash
#
#    torchrun --nnodes=8 --nproc-per-node=8 \
#        --rdzv-backend=c10d --rdzv-endpoint=host0:29400 --rdzv-id=my-run train.py
#
# The folder must be a URL, or on a file system that all hosts share. If a rank can't see it, the save is
# refused on all of them.
#
# .. unverified:: The same script runs on several hosts, and with NCCL on GPUs.
#    :needs: several hosts

# %%
# A 70B model, on paper
# ---------------------
# Training with AdamW keeps four float32 numbers for each parameter: its value, its gradient and two moments.
# That is 16 bytes, divided among the ranks. A checkpoint has all but the gradient. The figures below are
# arithmetic for a model shaped like Llama 3 70B; activations and the block that is being gathered come on
# top.

parameters = 70.6e9
largest = 128_256 * 8192  # the embedding

for count in (8, 16, 32, 64):
    print(
        f"{count:2} ranks: each loads {lab.human(2 * parameters / count):>7} of bfloat16 weights, "
        f"trains in {lab.human(16 * parameters / count):>7} and saves {lab.human(12 * parameters / count):>7}"
    )
print("load, then shard, on a host with 8 ranks:", lab.human(8 * 2 * 2 * parameters))
print("merging with dcp_to_torch_save:          ", lab.human(12 * parameters))
print("merging one tensor at a time:            ", lab.human(4 * largest))


# %% checks

assert 16 * parameters / 8 > 80e9 > 16 * parameters / 16, (
    "the state should overflow eight devices, and fit sixteen"
)

# %%
# So eight 80 GB devices can't train it, and sixteen can just hold its state. The old checkpoint stays until
# the new one is whole, so the disk needs room for two: 1.7 TB.

# %%
# Exercise
# --------
# What share of the tensors' bytes in ``checkpoint`` is the optimizer's? Work it out, or ask
# :func:`torchstow.inspect`.

# %% exercise

from torchstow.lab.exercises.machines import check_share

share = ...  # between 0 and 1
check_share(share, checkpoint=checkpoint)

# %% solution
# AdamW keeps two moments for each weight. The tied matrix is stored once, so it changes nothing.

share = 2 / 3
check_share(share, checkpoint=checkpoint)

# %% trials

wrong = {"two numbers for each weight": 0.5, "between 0 and 1": 67}
right = [0.67, 0.7]
