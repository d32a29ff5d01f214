"""A run writes frozen weights once, and every checkpoint still gives the whole state."""

import argparse
import shutil
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from torch import nn

import torchstow as stow
from torchstow.storage import atomic
from torchstow.training import frozen

pytestmark = pytest.mark.filterwarnings("error::torchstow.TorchstowWarning")


def build(device="cpu"):
    model = nn.Sequential(*(nn.Linear(160, 160) for _ in range(3)), nn.Linear(160, 1)).to(device)
    model[2].weight = model[0].weight
    model[:3].requires_grad_(False)
    return {"model": model, "optimizer": torch.optim.AdamW(model[3].parameters()), "epoch": 0}


def weights(state):
    return {key: value.tolist() for key, value in state["model"].state_dict().items()}


def saved_weights(run, step):
    return {key: value.tolist() for key, value in stow.load(run.path(step))["model"].items()}


@pytest.fixture
def written(monkeypatch):
    """The frozen shards that have been written."""
    files, write = [], frozen.write_file

    def noted(job, file):
        files.extend([file] * file.name.startswith("frozen"))
        return write(job, file)

    monkeypatch.setattr(frozen, "write_file", noted)
    return files


@pytest.mark.parametrize("place", ["disk", "s3", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_each_version_of_a_frozen_layer_is_written_once(request, tmp_path, written, place):
    folder = f"{request.getfixturevalue('s3') if place == 's3' else tmp_path}/run"
    device, wanted = "cuda" if place == "cuda" else "cpu", {}
    for steps in ((1, 2), (3, 4), (5,)):
        with stow.Run(folder, keep_last=2) as run:
            run.restore(state := build(device))
            for step in steps:
                state["model"][3].bias.data += 1
                if step == 4:
                    state["model"][1].weight.data[5, 5] += 1  # this leaves no trace in the tensor's version
                run.save(step, state)
                wanted[step] = weights(state)
            assert all(saved_weights(run, step) == wanted[step] for step in run.steps)
    assert len(written) == 3
    fs, path = fsspec.core.url_to_fs(folder)
    fs.invalidate_cache()
    assert len(fs.find(path)) == 1 + 2 * 2 + 2  # the record, two indexes with a shard each, and two layers


def test_every_verb_reads_the_whole_state(tmp_path):
    stow.quantize_((state := build())["model"][:2], stow.IntxConfig(bits=8))
    state["model"][2].weight = state["model"][0].weight
    state |= {"args": argparse.Namespace(rate=0.1), "history": [np.ones(2), {3: None}]}
    with stow.Run(tmp_path / "run") as run:
        run.save(1, state)
    stow.save(state, tmp_path / "wanted.pt")
    stow.convert(run.path(1), tmp_path / "alone.pt")
    assert run.path(1).name == "step-00000001.pt.index.json"
    assert stow.verify(run.path(1))
    for path in (run.path(1), tmp_path / "run" / "step-00000001.pt", tmp_path / "alone.pt"):
        assert not stow.diff(path, tmp_path / "wanted.pt")
    back = stow.load(run.path(1))
    assert (list(back), back["args"]) == (list(state), state["args"])
    assert back["model"]._metadata == state["model"].state_dict()._metadata
    assert back["model"]["0.weight"].codes.data_ptr() == back["model"]["2.weight"].codes.data_ptr()


def test_a_state_with_little_frozen_stays_one_file(tmp_path):
    with stow.Run(tmp_path) as run:
        run.save(1, build() | {"large": torch.zeros(600_000)})
    assert "large" in torch.load(run.path(1))


@pytest.mark.parametrize("reopened", [False, True])
def test_a_spoiled_shard_is_written_again_and_not_built_on(tmp_path, written, reopened):
    run = stow.Run(tmp_path)
    run.save(1, state := build())
    run.wait()
    data = bytearray(written[0].read_bytes())
    data[len(data) // 2] ^= 1
    atomic.replace_bytes(written[0], data)
    written[1].unlink()
    if reopened:
        run.close()
        run = stow.Run(tmp_path)
    with run:
        run.save(2, state)
    assert saved_weights(run, 1) == saved_weights(run, 2) == weights(state)


def test_shards_stay_for_a_checkpoint_that_the_record_has_lost(tmp_path):
    with stow.Run(tmp_path) as run:
        run.save(1, state := build())
    (tmp_path / "run.json").unlink()
    with stow.Run(tmp_path, keep_last=1) as run:
        run.save(2, state)
        run.save(3, build())
    assert (run.steps, saved_weights(run, 1)) == ([1, 3], weights(state))


def test_the_golden_run_resumes(tmp_path):
    """Step n has n for its trained weight and 7 for its frozen one. Step 4 is NaN, and one page is full."""
    shutil.copytree(Path(__file__).parents[1] / "golden" / "run-2", tmp_path / "run")
    model = nn.Sequential(nn.Linear(64, 64, bias=False).requires_grad_(False), nn.Linear(1, 1, bias=False))
    with stow.Run(tmp_path / "run") as run:
        assert (run.steps, run.scores) == ([1, 3, 4], {1: 0.9, 3: 0.5})
        with pytest.warns(stow.TorchstowWarning, match="diverged"):
            assert run.restore({"model": model}) == 3
        assert [layer.weight.unique().tolist() for layer in model] == [[7], [3]]
        run.save(5, {"model": model})
        assert (run.steps, run.best) == ([1, 5], 1)
