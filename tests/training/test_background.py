import errno
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from torch import nn

import torchstow as stow
from sample_trees import SUFFIXES
from torchstow.formats.sink import Sink
from torchstow.training.background import Buffers


@pytest.fixture
def gate(monkeypatch):
    """Background writes wait until this is set."""
    opened, write = threading.Event(), Sink.write_block

    def held(sink, block):
        assert threading.current_thread() is threading.main_thread() or opened.wait(60)
        return write(sink, block)

    monkeypatch.setattr(Sink, "write_block", held)
    yield opened
    opened.set()


@pytest.mark.parametrize("shard", [None, 300])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_what_happens_next_never_reaches_the_file(tmp_path, gate, monkeypatch, suffix, shard, device):
    table, model = torch.rand(40, 8), nn.Linear(8, 8).to(device)
    state = {
        "model": model,
        "row": table[3],
        "column": table[:, 2],
        "all": table.T,
        "log": [1],
        "n": np.ones(2) if suffix == ".pt" and not shard else torch.ones(2),
    }
    (tmp_path / "other").mkdir()
    monkeypatch.chdir(tmp_path)
    stow.save(state, tmp_path / f"wanted{suffix}")
    future = stow.save_async(state, f"x{suffix}", max_shard_size=shard)
    table += 1
    model.weight.data += 1
    state["log"].append(2)
    state["n"] += 1
    os.chdir("other")
    assert not future.done()
    gate.set()
    future.result()
    assert not stow.diff(tmp_path / f"x{suffix}", tmp_path / f"wanted{suffix}")


def test_saves_keep_their_order_and_reuse_their_memory(tmp_path, monkeypatch):
    take = Buffers.take
    kept = []  # so that a new buffer can't get an old address
    monkeypatch.setattr(Buffers, "take", lambda *args: kept.append(take(*args)) or kept[-1])
    futures = [stow.save_async({"w": torch.full((999,), i)}, tmp_path / "x.pt") for i in range(5)]
    futures[-1].result()
    addresses = {buffer.data_ptr() for buffer in kept}
    assert (stow.load(tmp_path / "x.pt")["w"][0], len(addresses)) == (4, 1)


def test_a_failure_is_raised_by_the_future_and_logged(tmp_path, monkeypatch, capsys):
    stow.save({"w": torch.ones(2)}, path := tmp_path / "x.pt")

    def full(sink, block):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Sink, "write_block", full)
    monkeypatch.setattr("logging.root.handlers", [])  # some libraries add one as they are imported
    with pytest.raises(OSError, match="No space"):
        stow.save_async({"w": torch.zeros(2)}, path).result()
    assert "x.pt failed" in capsys.readouterr().err
    assert stow.load(path)["w"].all()
    assert os.listdir(tmp_path) == ["x.pt"]


def test_what_cannot_be_saved_is_refused_at_once(tmp_path):
    with pytest.raises(stow.UnsupportedError, match="'f'"):
        stow.save_async({"f": lambda: 0}, tmp_path / "x.pt")


EXITING = """
import sys, time, torch, torchstow as stow
from torchstow.formats.sink import Sink
write = Sink.write_block
Sink.write_block = lambda *args: time.sleep(1) or write(*args)
stow.save_async({"w": torch.ones(2)}, sys.argv[1] + "/x.pt")
stow.Run(sys.argv[1] + "/run").save(3, {"w": torch.ones(2)})
"""


@pytest.mark.slow
def test_an_exit_waits_even_for_an_upload(s3, server):
    endpoint = {"FSSPEC_S3_ENDPOINT_URL": f"http://localhost:{server.server.port}"}  # a name needs a thread
    keys = {"FSSPEC_S3_KEY": "test", "FSSPEC_S3_SECRET": "test", "NO_PROXY": "localhost"}
    subprocess.run(
        [sys.executable, "-c", EXITING, s3], env=os.environ | endpoint | keys, check=True, timeout=300
    )
    assert stow.verify(f"{s3}/x.pt")
    assert stow.Run(f"{s3}/run", read_only=True).steps == [3]
