"""What the ranks do in the tests of training."""

import errno
import os
import signal
import warnings

import fsspec
import pytest
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import torchstow as stow
import training_job
from torchstow.formats.sink import Sink
from torchstow.storage import locks


class Position:
    """A loader of the user's own, and an average of the sharded weights."""

    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def raised(call):
    try:
        call()
    except Exception as error:
        return type(error).__name__


def save_and_fail(folder, s3_options):
    warnings.simplefilter("error", stow.TorchstowWarning)
    fsspec.config.conf["s3"], locks.HEARTBEAT = s3_options, 1
    rank, mesh, seen = dist.get_rank(), init_device_mesh("cpu", (2,)), {}

    def build(value):
        model = fully_shard(nn.Linear(3, 5), mesh=mesh)
        nn.init.constant_(model.weight, value)
        average = Position(model.weight.detach() * 2)
        return {"model": model, "at": Position(value + rank), "average": average, "rng": stow.RandomState()}

    def values(state):
        sharded = (state["model"].weight, state["average"].value)
        return [t.to_local().mean().item() for t in sharded] + [state["at"].value - rank]

    path = f"{folder}/last"
    stow.save(build(5), path)
    future = stow.save_async(state := build(1), path)
    nn.init.zeros_(state["model"].weight)
    future.result()
    stow.restore(state := build(0), path)
    seen["background"] = values(state)

    def full(sink, block):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        if rank:
            patch.setattr(Sink, "write_block", full)
        seen["full disk"] = raised(stow.save_async(build(2), path).result)
    state = build(0) | ({"at": nn.Linear(1, 1)} if rank else {})
    seen["misfit"] = raised(lambda: stow.restore(state, path)), state["model"].weight.to_local().any().item()

    with stow.Run(f"{folder}/run", keep_last=1) as run:
        seen["second writer"] = raised(lambda: stow.Run(f"{folder}/run"))
        for step in (1, 2, 3):
            run.save(step, build(step), score=step)
        seen["run"] = run.steps, run.restore(state := build(0)), values(state)
        if rank:
            state["model"].bias.to_local().data.fill_(float("nan"))
        run.save(4, state)
        with pytest.warns(stow.TorchstowWarning, match="diverged"):
            seen["one rank diverges"] = run.restore(state)
        run.save(3, state)
    return seen


def tune(folder):
    """Under DDP and FSDP: how many copies of its frozen weights four checkpoints have, and their values."""
    mesh, seen = init_device_mesh("cpu", (2,)), []
    for number, wrap in enumerate((DistributedDataParallel, lambda model: fully_shard(model, mesh=mesh))):
        model = wrap(nn.Sequential(nn.Linear(4, 4, bias=False).requires_grad_(False), nn.Linear(4, 2)))
        base, *_ = model.parameters()
        with stow.Run(path := folder / f"tuning-{number}", keep_last=None) as run:
            for step, value in enumerate([7, 7, 8, 8], 1):
                nn.init.constant_(base, value)
                run.save(step, {"model": model, "step": step})
            values = []
            for step in run.steps:
                assert stow.verify(run.path(step))
                run.restore({"model": model, "step": 0}, step)
                values.append(getattr(base, "to_local", base.detach)().mean().item())
        seen.append((len({file.stat().st_ino for file in path.glob("*/__0_1.distcp")}), values))
    return seen


def resume(kind, folder, killed):
    """Returns the step that it resumed from, its outcome, and that of an unbroken job."""
    warnings.simplefilter("error", stow.TorchstowWarning)
    mesh, rank = init_device_mesh("cpu", (2,)), dist.get_rank()
    wrap = DistributedDataParallel if kind == "ddp" else lambda model: fully_shard(model, mesh=mesh)

    def die(step):  # while the seventh save is being written
        if step == 7 and rank:
            (folder.parent / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    if killed:
        training_job.job(folder, rank, die, wrap=wrap, workers=2)
    unbroken = training_job.build(rank, wrap=wrap, workers=2)
    training_job.train(unbroken)
    wanted = training_job.outcome(unbroken)
    return *training_job.job(folder, seed=99, wrap=wrap, workers=2), wanted
