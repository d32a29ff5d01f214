"""What the checks that run on real ranks share."""

import contextlib
import functools
import os
import re
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from torchstow.lab.model import Transformer, tiny_transformer

# No number of ranks divides the vocabulary, and three don't divide the width.
SIZES = {"vocab": 37, "width": 16, "depth": 1, "heads": 2}


@functools.cache
def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def spread(tensor, *placements, over=None):
    return distribute_tensor(tensor, over or mesh(), placements, src_data_rank=None)


def reference():
    return tiny_transformer(**SIZES)


def shard(model):
    for block in model.blocks:
        fully_shard(block, mesh=mesh())
    fully_shard(model, mesh=mesh())
    return model


def on_meta(**sizes):
    with torch.device("meta"):
        model = Transformer(**SIZES | sizes)
    model.frequencies = reference().frequencies
    return model


def meta_linear(*shape, **options):
    return fully_shard(nn.Linear(*shape, device="meta", **options), mesh=mesh())


def gathered(tree):
    """The tree with each DTensor whole, by PyTorch's own collectives."""
    if isinstance(tree, dict):
        return {key: gathered(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(map(gathered, tree))
    if isinstance(tree, torch.Tensor):
        return (tree.full_tensor() if isinstance(tree, DTensor) else tree).detach().clone()
    return tree


def assert_same(got, wanted, path=()):
    if isinstance(wanted, torch.Tensor):
        assert got.dtype == wanted.dtype, path
        assert torch.equal(got, wanted), path
    elif isinstance(wanted, dict):
        assert list(got) == list(wanted), path
        for key in wanted:
            assert_same(got[key], wanted[key], (*path, key))
    elif isinstance(wanted, list | tuple):
        assert (type(got), len(got)) == (type(wanted), len(wanted)), path
        for i, pair in enumerate(zip(got, wanted, strict=True)):
            assert_same(*pair, (*path, i))
    else:
        assert (type(got), got) == (type(wanted), wanted), path


def assert_holds(model, state):
    assert_same(gathered(model.state_dict()), dict(state))


@contextlib.contextmanager
def first_rank():
    """``with first_rank() as first: if first: ...`` while the others wait."""
    dist.barrier()
    try:
        yield dist.get_rank() == 0
    finally:
        dist.barrier()


def bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


def run(folder, *checks):
    """Run each check on this rank. One that fails ends the process, as the others may be waiting for it."""
    for check in checks:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", module="rank_.*")
                check(Path(folder))
            dist.barrier()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    return [check.__name__ for check in checks]
