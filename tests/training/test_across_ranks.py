"""Saving and restoring on two real ranks: in the background, to a bucket, and when one of them fails."""

import os

import fsspec
import pytest
import torch

import rank_training
import torchstow as stow
from torchstow import lab

pytestmark = pytest.mark.slow


def test_on_a_disk_and_in_a_bucket(tmp_path, s3):
    def both(options):
        saved = [rank_training.save_and_fail(folder, options) for folder in (tmp_path, s3)]
        return saved, rank_training.tune(tmp_path)

    wanted = {
        "background": [1, 2, 1],
        "full disk": "OSError",
        "misfit": ("KeyMatchError", False),
        "second writer": "BusyError",
        "run": ([1, 3], 3, [3, 6, 3]),
        "one rank diverges": 3,
    }
    assert lab.on_ranks(2, both, fsspec.config.conf["s3"]) == [([wanted] * 2, [(2, [7, 7, 8, 8])] * 2)] * 2
    fs = fsspec.filesystem("s3")
    fs.invalidate_cache()
    assert len(fs.find(s3)) == 3 * 3 + 1, fs.find(s3)  # three checkpoints, and the run's record
    assert sorted(os.listdir(tmp_path / "run")) == ["run.json", "step-00000001", "step-00000003-2"]
    assert torch.equal(stow.load(f"{s3}/last", key="model.weight"), torch.ones(5, 3))
