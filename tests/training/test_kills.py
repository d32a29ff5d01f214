"""Whenever a job is killed, it ends with the bits of an unbroken one."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp

import rank_training
import torchstow as stow
import training_job
from torchstow import lab

pytestmark = [pytest.mark.slow, pytest.mark.posix]


def test_twenty_kills(tmp_path):
    command = [
        sys.executable,
        "-W",
        "error::torchstow.TorchstowWarning",
        training_job.__file__,
        tmp_path,
        "20",
    ]
    with open(tmp_path / "log", "w") as log:  # not a pipe, which orphaned workers would hold open
        status = subprocess.run(command, stdout=log, stderr=log, timeout=900).returncode
    output = (tmp_path / "log").read_text()
    assert status == 0, output
    starts = [int(line) for line in output.splitlines() if line.isdecimal()]
    assert len(starts) == 20
    assert len(set(starts)) >= 5


@pytest.mark.parametrize("kind", ["fsdp", "ddp"])
def test_two_ranks_and_one_kill(tmp_path, kind):
    folder = tmp_path / "run"
    with pytest.raises(RuntimeError, match="A rank failed"):
        lab.on_ranks(2, rank_training.resume, kind, folder, True)
    assert (tmp_path / "killed").exists()
    for start, resumed, unbroken in lab.on_ranks(2, rank_training.resume, kind, folder, False):
        assert start in (6, 7)
        assert resumed == unbroken
    run = stow.Run(folder, read_only=True)
    assert len(os.listdir(folder)) == len(run.steps) + 1 <= 4
    key = "module.0.weight" if kind == "ddp" else "0.weight"
    stock = {"model": {key: torch.zeros(32, 8)}}
    dcp.load(stock, checkpoint_id=run.path(12), no_dist=True)
    assert stock["model"][key].tolist() == unbroken[0][0]
    state = training_job.build()
    with pytest.warns(stow.TorchstowWarning, match="'rng', 'loader'.* stay as they are"):
        assert run.restore(state) == 12
    assert state["model"][0].weight.tolist() == unbroken[0][0]
