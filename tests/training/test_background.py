import errno
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import wait
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import torchstow as stow
from sample_trees import SUFFIXES
from torchstow.formats.sink import Sink
from torchstow.storage.pending import PendingWrite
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


def filled(value):
    return {"w": torch.full((9,), float(value))}


def value_in(path):
    return stow.load(path)["w"][0].item()


def once_before(monkeypatch, owner, name, action):
    """Do something when the main thread first calls a method."""
    method, actions = getattr(owner, name), [action]

    def patched(*args):
        if actions and threading.current_thread() is threading.main_thread():
            actions.pop()()
        return method(*args)

    monkeypatch.setattr(owner, name, patched)


@pytest.mark.parametrize("verb", ["save", "convert"])
def test_a_later_write_to_the_same_place_lands_later(tmp_path, gate, monkeypatch, verb):
    older = stow.save_async(filled(1), f"{tmp_path}/model/")
    stow.save(filled(2), source := tmp_path / "elsewhere.pt")  # that one doesn't wait
    assert not older.done()
    once_before(monkeypatch, PendingWrite, "wait", gate.set)
    file = tmp_path / "model" / "model.safetensors"
    file.parent.mkdir(exist_ok=True)
    stow.save(filled(2), file) if verb == "save" else stow.convert(source, file)
    gate.set()
    older.result()
    assert value_in(file) == 2


def test_a_load_waits_for_a_save_of_its_file(tmp_path, gate, monkeypatch):
    stow.save(filled(1), path := tmp_path / "x.pt")
    stow.save_async(filled(2), path)
    once_before(monkeypatch, PendingWrite, "wait", gate.set)
    assert value_in(path) == 2


def test_a_failure_that_nobody_asks_about_is_raised_by_the_next_call(tmp_path):
    wait([stow.save_async(filled(1), tmp_path / "missing" / "x.pt")])
    with pytest.raises(FileNotFoundError, match="missing"):
        stow.save_async(filled(2), tmp_path / "x.pt")
    assert stow.save_async(filled(3), tmp_path / "missing" / "x.pt").exception()
    stow.save_async(filled(4), tmp_path / "x.pt").result()


def test_ctrl_c_during_the_copy_comes_after_it(tmp_path, monkeypatch):
    once_before(monkeypatch, Buffers, "take", lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt), stow.Run(tmp_path) as run:
        run.save(1, filled(1))
    assert value_in(run.path(1)) == 1


def test_a_run_keeps_its_folder_if_ctrl_c_ends_the_wait_to_close(tmp_path, gate, monkeypatch):
    once_before(monkeypatch, PendingWrite, "wait", lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt), stow.Run(tmp_path) as run:
        run.save(1, filled(1))
    with pytest.raises(stow.CheckpointError, match="in use"):
        stow.Run(tmp_path)
    gate.set()
    run.wait()
    with stow.Run(tmp_path) as again:
        assert again.steps == [1]


@pytest.mark.parametrize("how", ["save", "save_async", "Run"])
def test_a_signal_handler_saves_during_another_save(tmp_path, monkeypatch, how):
    run, path = stow.Run(tmp_path), tmp_path / "x.pt"

    def save(value):
        run.save(value, filled(value)) if how == "Run" else getattr(stow, how)(filled(value), path)

    inside = (Sink, "write_block") if how == "save" else (Buffers, "take")
    once_before(monkeypatch, *inside, lambda: signal.raise_signal(signal.SIGTERM))
    before = signal.signal(signal.SIGTERM, lambda *_: save(2))
    try:
        save(1)
    finally:
        signal.signal(signal.SIGTERM, before)
    stow.save_async({}, tmp_path / "last.pt").result()
    run.close()
    assert [value_in(run.path(step)) for step in run.steps] == [1, 2] if how == "Run" else value_in(path) == 2


@pytest.mark.cuda
def test_the_copy_of_a_gpu_is_of_the_moment_of_the_call(tmp_path):
    weight, work = torch.zeros(4096, 4096, device="cuda"), torch.randn(4096, 4096, device="cuda")
    with stow.Run(tmp_path, keep_last=None) as run:
        for step in (1, 2, 3):
            with torch.cuda.stream(stream := torch.cuda.Stream()):
                stream.wait_stream(torch.cuda.default_stream())
                for _ in range(20):  # so that the update is still queued when the save begins
                    work @ work
                weight.fill_(step)
                run.save(step, {"w": weight, "column": weight[:, 1]})
                weight.fill_(-1)
            torch.cuda.default_stream().wait_stream(stream)
    for step in (1, 2, 3):
        assert all((tensor == step).all() for tensor in stow.load(run.path(step)).values())


@pytest.mark.slow
@pytest.mark.posix
def test_how_a_process_ends(tmp_path):
    """One interpreter forks a child for each way, since starting one takes seconds."""
    script = Path(__file__).parents[1] / "process_endings.py"
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.stdout.splitlines() == [
        "ctrl_c_while_waiting -2 [1.0, 2.0]",
        "ctrl_c_during_the_exit 0 [1.0]",
        "save_in_an_exit_handler 0 [1.0]",
        "failure_unasked 120 []",
        "failure_of_a_run 120 []",
        "failure_handled 0 []",
        "failure_in_a_worker 1 []",
        "fork_while_writing 0 [1.0, 2.0, 3.0]",
    ], done.stderr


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
