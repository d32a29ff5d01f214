"""Checks of saving and resuming. Each runs on every rank: see distributed/test_ranks.py."""

import contextlib
import os
import signal
import threading
from argparse import Namespace
from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import torchstow as stow
from rank_tools import (
    SIZES,
    assert_holds,
    assert_same,
    first_rank,
    gathered,
    mesh,
    on_meta,
    reference,
    shard,
    spread,
)
from torchstow._torch import dtensors as private
from torchstow.errors import KeyMatchError, TorchstowWarning, UnsupportedError
from torchstow.formats.sink import Sink
from torchstow.lab.model import tokens


def adam(model, lr=0.01):
    matrices, rest = ([p for p in model.parameters() if (p.ndim == 2) is wanted] for wanted in (True, False))
    return torch.optim.AdamW([{"params": matrices}, {"params": rest, "weight_decay": 0.0}], lr=lr)


def step(model, optimizer):
    optimizer.zero_grad()
    model(tokens(vocab=SIZES["vocab"])).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def named(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def train_and_save(folder):
    model = shard(reference())
    optimizer = adam(model)
    for _ in range(3):
        step(model, optimizer)
    stow.save({"model": model, "optimizer": optimizer, "step": 3}, folder / "ours")
    stow.save(named(model, optimizer), folder / "named")
    dcp.save(named(model, optimizer), checkpoint_id=folder / "stock-named")
    dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=folder / "stock")
    truth = gathered({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 3})
    step(model, optimizer)
    after = gathered(model.state_dict())
    if dist.get_rank() == 0:
        torch.save(truth, folder / "truth.pt")
        torch.save(after, folder / "after.pt")


def assert_resumed(model, optimizer, folder):
    truth = torch.load(folder / "truth.pt")
    assert_holds(model, truth["model"])
    state = gathered(optimizer.state_dict())
    assert_same(dict(sorted(state["state"].items())), dict(sorted(truth["optimizer"]["state"].items())))
    assert state["param_groups"] == truth["optimizer"]["param_groups"]
    assert model.head.weight is model.embed.weight
    step(model, optimizer)
    # Adding three ranks' gradients rounds otherwise than adding two.
    torch.testing.assert_close(
        gathered(model.state_dict()), torch.load(folder / "after.pt"), atol=1e-4, rtol=0
    )


def resume(folder):
    for name in ("ours", "named", "stock", "stock-named", "truth.pt"):
        model = shard(on_meta())
        optimizer = adam(model, lr=1.0)  # made before the load, and with another rate
        stow.load_model(model, folder / name)
        stow.load_optimizer(optimizer, folder / name)
        assert_resumed(model, optimizer, folder)
    assert stow.load(folder / "ours", key="step") == 3


def stock_code_resumes_from_ours(folder):
    model = shard(reference())
    optimizer = adam(model, lr=1.0)
    state = named(model, optimizer)
    dcp.load(state, checkpoint_id=folder / "named")
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    assert_resumed(model, optimizer, folder)
    dcp.load({"model": model, "optimizer": optimizer}, checkpoint_id=folder / "ours")
    assert_resumed(model, optimizer, folder)


def an_optimizer_of_other_parameters_is_refused(folder):
    model = shard(reference())
    with pytest.raises(KeyMatchError, match=r"groups of \[5, 8\] parameters, and this one of \[13\]"):
        stow.load_optimizer(torch.optim.AdamW(model.parameters()), folder / "ours")
    optimizer = adam(model)
    optimizer.param_groups[0]["params"].reverse()
    with pytest.raises(KeyMatchError, match="same order"):
        stow.load_optimizer(optimizer, folder / "ours")
    assert not optimizer.state
    with pytest.raises(ValueError, match="load_model first"):
        stow.load_optimizer(adam(shard(on_meta())), folder / "ours")


def a_tree_comes_back_as_it_was_saved(folder):
    values = torch.arange(35.0).view(5, 7)
    weight = spread(values, Shard(1))
    versioned = OrderedDict(z=weight, a=weight.detach())
    versioned._metadata = {"": {"version": 2}}
    tree = {
        "state": versioned,
        7: {"empty": {}, "none": None, "list": [], (1, "a"): "text"},
        "pair": (spread(values.to(torch.bfloat16), Replicate()), 2.5),
        "mixed": [torch.tensor(3), {}, [1, 2], (torch.ones(2), b"x")],
        "args": Namespace(lr=0.1),
        "column": values[:, 2],
    }
    stow.save(tree, folder / "tree")
    back = stow.load(folder / "tree")
    assert_same(back, gathered(tree))
    assert back["state"]._metadata == versioned._metadata
    assert back["state"]["z"].data_ptr() == back["state"]["a"].data_ptr()
    stow.save(tree, folder / "again")
    for file in (folder / "tree").iterdir():
        assert file.read_bytes() == (folder / "again" / file.name).read_bytes(), file
    quantized = stow.IntxTensor.from_float(values, stow.IntxConfig(bits=8))
    stow.save([weight, quantized, torch.eye(3).to_sparse()], folder / "list")
    whole, packed, sparse = stow.load(folder / "list")
    assert_same(
        [whole, packed.dequantize(), sparse.to_dense()], [values, quantized.dequantize(), torch.eye(3)]
    )
    stow.save(weight, folder / "bare")
    assert_same(stow.load(folder / "bare"), values)


def values_that_differ_between_ranks_are_reported(folder):
    rank, weight = dist.get_rank(), spread(torch.ones(4), Shard(0))
    tree = {"w": weight, "seed": rank, "noise": torch.full((2,), rank), "rng": {rank: torch.tensor(rank)}}
    if rank:
        stow.save(tree, folder / "unequal")
    else:
        with pytest.warns(TorchstowWarning, match="different values for 'seed', 'noise'"):
            stow.save(tree, folder / "unequal")
    back = stow.load(folder / "unequal")
    assert (back["seed"], back["noise"].tolist()) == (0, [0, 0])
    assert_same(back["rng"], {rank: torch.tensor(rank) for rank in range(dist.get_world_size())})


def a_save_replaces_the_checkpoint_and_keeps_other_files(folder):
    target = folder / "new" / "run"
    stow.save({"w": spread(torch.zeros(4), Shard(0))}, target)
    mapped = stow.load(target, mmap=True)
    with first_rank() as first:
        if first:
            (target / "logs").mkdir()
            for name in ("config.json", "logs/loss.txt", "__9_0.distcp"):
                (target / name).write_text(name)
    stow.save({"w": spread(torch.full((4,), 2.0), Shard(0))}, target)
    assert (mapped["w"].tolist(), stow.load(target)["w"].tolist()) == ([0] * 4, [2] * 4)
    assert sorted(os.listdir(target)) == [".metadata", "__0_0.distcp", "__1_0.distcp", "config.json", "logs"]
    assert (target / "logs/loss.txt").read_text() == "logs/loss.txt"
    assert os.listdir(target.parent) == ["run"]


def one_process_and_the_ranks_never_delete_each_others_save(folder):
    target, both = folder / "mixed", "different checkpoints: .*model.safetensors"
    stow.save({"w": spread(torch.zeros(4), Shard(0))}, target)
    with first_rank() as first:
        if first:
            with pytest.warns(TorchstowWarning, match=both):
                stow.save({"w": torch.ones(4)}, target)
    with pytest.warns(TorchstowWarning, match=both):
        assert stow.load(target)["w"].tolist() == [1] * 4
    with pytest.warns(TorchstowWarning, match=both) if dist.get_rank() == 0 else contextlib.nullcontext():
        stow.save({"w": spread(torch.full((4,), 2.0), Shard(0))}, target)
    with pytest.warns(TorchstowWarning, match=both):
        assert stow.load(target)["w"].tolist() == [2] * 4
    assert stow.load(target / "model.safetensors")["w"].tolist() == [1] * 4


def shards_inside_other_objects_are_saved_whole_or_refused(folder):
    weight = spread(torch.arange(4.0), Shard(0))

    class App:
        state_dict, load_state_dict = (lambda self: {"w": weight}), (lambda self, state: None)

    stow.save({"app": App()}, folder / "app")
    assert stow.load(folder / "app")["app"]["w"].tolist() == [0, 1, 2, 3]
    places = [f"rank:{rank}/cpu" for rank in range(dist.get_world_size())]
    older = sharded_tensor.ones(ChunkShardingSpec(0, places), 4, 4)
    for extra in ({}, {"w": weight}):
        with pytest.raises(UnsupportedError, match="'old' is or holds a ShardedTensor"):
            stow.save({"old": older, **extra}, folder / "older")
    assert not (folder / "older").exists()


class Broken(torch.nn.Module):
    def state_dict(self):
        raise LookupError(threading.Lock())  # it can't even be sent to another rank


def a_save_error_on_one_rank_is_raised_on_all(folder):
    target, last = folder / "errors" / "run", dist.get_rank() == 1
    weight = spread(torch.ones(1 << 16), Shard(0))
    stow.save({"w": weight}, target)

    def fails(kind, pattern, extra=None, path=target, **options):
        with pytest.raises(kind, match=pattern):
            stow.save({"w": weight * 2, "extra": extra}, path, **options)
        dist.barrier()
        assert torch.equal(stow.load(target)["w"], torch.ones(1 << 16))
        assert os.listdir(target.parent) == ["run"]
        dist.barrier()

    fails(UnsupportedError, "'extra' is a lock that can't be pickled", threading.Lock() if last else 0)
    fails((LookupError, stow.CheckpointError), "lock object", Broken() if last else 0)
    fails(UnsupportedError, "different things under 'extra'", torch.ones(1 + last))
    fails(UnsupportedError, "different things under 'extra'", {"a": 1} if last else 0)
    fails(UnsupportedError, "'extra.a.b' is the name of two values", {"a.b": 1, "a": {"b": 2}})
    fails(UnsupportedError, "'extra.w' is or holds a DTensor", SimpleNamespace(w=weight))
    fails(UnsupportedError, "on the meta device", spread(torch.ones(2, device="meta"), Shard(0)))
    fails(UnsupportedError, "Redistribute it", DTensor.from_local(torch.ones(2), mesh(), [Partial()]))
    fails(UnsupportedError, "Redistribute it", spread(torch.ones(8), _StridedShard(0, split_factor=2)))
    fails(UnsupportedError, "same path", path=target.with_name(f"run-{dist.get_rank()}"))
    fails(UnsupportedError, "names one file", path=target.with_name("model.safetensors"))
    fails(UnsupportedError, "working directory", path=".")
    fails(ValueError, "max_shard_size", max_shard_size="1GB")
    fails(NotADirectoryError, "in the way", path=target / ".metadata")
    import resource

    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    if last:  # its disk fills up in the middle of a tensor
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limit[1]))
    fails(OSError, "too large")
    resource.setrlimit(resource.RLIMIT_FSIZE, limit)


def private_apis_hold(folder):
    values = torch.arange(15.0).view(3, 5)
    boxes = [((0, 0), (3, 3)), ((0, 3), (3, 2))]
    assert private.local_box(spread(values, Shard(1))) == boxes[dist.get_rank()]
    model = shard(reference())
    model(tokens(vocab=SIZES["vocab"]))
    assert private.is_sharded(model)
    assert not private.is_sharded(reference())
    assert private.prefixes_with_load_hooks(model) == ()  # FSDP's own don't count
    assert private.offloaded(model) == set()
    offloading = fully_shard(
        torch.nn.Linear(4, 4), mesh=mesh(), offload_policy=CPUOffloadPolicy(pin_memory=False)
    )
    assert private.offloaded(offloading) == set(map(id, offloading.parameters()))
    assert private.spread_like(offloading.weight, torch.ones(2, 4)).full_tensor().sum() == 16
    assert model.norm._load_state_dict_post_hooks
    with private.fsdp_unaware(model):
        assert not model.norm._load_state_dict_post_hooks
    assert model.norm._load_state_dict_post_hooks


def die_in_mid_save(folder, victim, last_words):
    """Save over a checkpoint. One rank is killed after the first of its tensors is written."""
    write, calls = Sink.write_block, []

    def dying(sink, block):
        if calls:
            last_words.write_text(f"rank {dist.get_rank()}")
            os.kill(os.getpid(), signal.SIGKILL)
        calls.append(write(sink, block))
        return calls[0]

    if dist.get_rank() == victim:
        Sink.write_block = dying
    stow.save({name: spread(torch.ones(1 << 16), Shard(0)) for name in "abc"}, folder)
