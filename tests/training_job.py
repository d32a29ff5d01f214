"""A small training job with every kind of state. As a script, it kills the job again and again."""

import itertools
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DistributedSampler, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import torchstow as stow
from torchstow.formats.sink import Sink
from torchstow.storage import atomic
from torchstow.training import record

EPOCHS, BATCHES = 3, 4


def network():
    return nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.3), nn.Tanh(), nn.Linear(32, 2))


def build(seed=0, workers=0, wrap=lambda model: model, **loading):
    torch.manual_seed(0)
    count = dist.get_world_size() if dist.is_initialized() else 1
    data = TensorDataset(torch.randn(4 * BATCHES * count, 8), torch.randn(4 * BATCHES * count, 2))
    model, ema = wrap(network()), AveragedModel(network(), multi_avg_fn=get_ema_multi_avg_fn(0.9))
    for seeder in (torch.manual_seed, random.seed, np.random.seed):
        seeder(seed)
    order = {"sampler": DistributedSampler(data)} if count > 1 else {"shuffle": True}
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return {  # in the worst order
        "rng": stow.RandomState(),
        "scheduler": torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=EPOCHS * BATCHES + 1),
        "optimizer": optimizer,
        "loader": StatefulDataLoader(data, batch_size=4, num_workers=workers, **order, **loading),
        "scaler": torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=3),
        "model": model,
        "ema": ema,
        "epoch": 0,
        "losses": [],
    }


def train(state, after_step=lambda step: None):
    model, optimizer, scaler, loader = (state[key] for key in ("model", "optimizer", "scaler", "loader"))
    while state["epoch"] < EPOCHS:
        if isinstance(loader.sampler, DistributedSampler):
            loader.sampler.set_epoch(state["epoch"])
        for inputs, targets in loader:
            loss = (model(inputs + random.random() + np.random.rand()) - targets).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            state["scheduler"].step()
            state["ema"].update_parameters(gathered(model))
            if dist.is_initialized():
                dist.all_reduce(loss := loss.detach())
            state["losses"].append(loss.item())
            after_step(len(state["losses"]))
        state["epoch"] += 1


def gathered(model):
    with torch.random.fork_rng():
        whole = network()
    for own, theirs in zip(whole.parameters(), model.parameters(), strict=True):
        own.data = theirs.full_tensor().detach() if hasattr(theirs, "full_tensor") else theirs.detach()
    return whole


def outcome(state):
    weights = [*gathered(state["model"]).parameters(), *state["ema"].parameters()]
    return [weight.tolist() for weight in weights], state["losses"], state["scaler"].get_scale()


def job(folder, seed=0, after_save=lambda step: None, **options):
    state = build(seed, **options)
    with stow.Run(folder, keep_last=2) as run:
        start = run.restore(state)
        train(state, lambda step: (run.save(step, state, score=state["losses"][-1]), after_save(step)))
    return start, outcome(state)


def die_in(owner, name, call):
    """Have this process killed when a function is called for the ``call``-th time."""
    function, calls = getattr(owner, name), itertools.count(1)

    def dying(*args, **kwargs):
        if next(calls) == call:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*args, **kwargs)

    setattr(owner, name, dying)


def forked(work):
    if not (child := os.fork()):
        try:
            work()
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        os._exit(0)
    return child


def kill_and_resume(root, trials):
    """Only the main process is killed. Its loader's workers live on for a while, as they really do."""
    torch.set_num_threads(1)
    choices = random.Random(0)
    unbroken = build(workers=2)
    began = time.perf_counter()
    train(unbroken)
    seconds, wanted = time.perf_counter() - began, outcome(unbroken)
    in_mid_save = [(Sink, "write_block", 200), (atomic, "publish", 20), (record, "_remove", 6)]
    for trial in range(trials):
        folder = root / str(trial)
        if trial % 2:
            owner, name, most = in_mid_save[trial // 2 % 3]
            doom = (owner, name, choices.randint(1, most))
            child = forked(lambda: (die_in(*doom), job(folder, workers=2)))  # noqa: B023
        else:  # it waits at its last step, so that a slow signal still finds it
            stay = lambda step: step == EPOCHS * BATCHES and time.sleep(60)  # noqa: E731
            child = forked(lambda: job(folder, after_save=stay, workers=2))  # noqa: B023
            time.sleep(choices.uniform(0, 2 * seconds))
            os.kill(child, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL, trial
        has_saved = any(folder.glob("step-*"))
        start, result = job(folder, seed=int(has_saved), workers=2)  # another seed must not matter
        assert result == wanted, f"trial {trial}, resumed from step {start}"
        assert len(os.listdir(folder)) <= 4, os.listdir(folder)
        print(start)


if __name__ == "__main__":
    kill_and_resume(Path(sys.argv[1]), int(sys.argv[2]))
