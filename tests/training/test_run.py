import errno
import os
import shutil
from pathlib import Path

import fsspec
import pytest
import torch

import torchstow as stow
from torchstow.formats.sink import Sink
from torchstow.storage import locks

pytestmark = pytest.mark.filterwarnings("error::torchstow.TorchstowWarning")


@pytest.fixture(autouse=True)
def _quick_leases(monkeypatch):
    monkeypatch.setattr(locks, "HEARTBEAT", 0.4)


@pytest.fixture(params=["disk", "s3"])
def folder(request, tmp_path):
    return f"{request.getfixturevalue('s3') if request.param == 's3' else tmp_path}/run"


def names(folder):
    fs, path = fsspec.core.url_to_fs(str(folder))
    fs.invalidate_cache()
    return sorted(Path(name).name for name in fs.ls(path, detail=False))


def state(value=-1):
    return {"w": torch.full((500,), float(value))}


def fill(folder, scores, **options):
    with stow.Run(folder, **options) as run:
        for step, score in enumerate(scores, run.restore(state()) + 1):
            run.save(step, state(step), score=score)
    return run


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def test_the_last_and_the_best_are_kept_across_a_restart(folder):
    fill(folder, [float("nan"), torch.tensor(1.0, requires_grad=True), 5, None], keep_last=2)
    run = fill(folder, [1, float("nan"), 3], keep_last=2)
    assert (run.steps, run.best, run.scores) == ([2, 6, 7], 2, {2: 1, 7: 3})
    assert names(folder) == ["run.json", "step-00000002.pt", "step-00000006.pt", "step-00000007.pt"]
    with fsspec.open(str(run.path(6))) as file:
        assert torch.load(file)["w"][0] == 6
    assert (run.restore(live := state(), run.best), live["w"][0]) == (2, 2)


def test_the_mode_is_remembered(tmp_path):
    fill(tmp_path, [1, 9, 2], keep_last=1, mode="max")
    assert fill(tmp_path, [0], keep_last=1).steps == [2, 4]
    with pytest.raises(ValueError, match="were saved with mode='max'"):
        stow.Run(tmp_path, mode="min")
    assert fill(tmp_path, [0], keep_last=None).steps == [2, 4, 5]


def test_other_files_are_never_deleted_or_replaced(tmp_path):
    stow.save(state(2), tmp_path / "step-00000002.pt")
    (tmp_path / "notes.txt").write_text("mine")
    assert fill(tmp_path, [None] * 3, keep_last=1).steps == [2, 5]
    with stow.Run(tmp_path) as run, pytest.raises(stow.CheckpointError, match="not written by this run"):
        run.save(2, state())
    assert names(tmp_path) == ["notes.txt", "run.json", "step-00000002.pt", "step-00000005.pt"]


@pytest.mark.parametrize(
    "spoil",
    [flip, Path.unlink, lambda path: os.truncate(path, 900), lambda path: path.write_bytes(bytes(900))],
)
def test_a_damaged_checkpoint_is_passed_over_and_not_counted(tmp_path, spoil):
    spoil(fill(tmp_path, [3, 2, 1], keep_last=2).path(3))
    with stow.Run(tmp_path, keep_last=2) as run:
        with pytest.warns(stow.TorchstowWarning, match=r"Resuming from step 2.*step-00000003"):
            step = run.restore(live := state())
        assert (step, live["w"][0]) == (2, 2)
        run.save(4, live)
        assert (run.steps, run.best) == ([2, 4], 2)
    spoil(run.path(4)), spoil(tmp_path / "step-00000002.pt")
    with pytest.raises(stow.DamagedFileError, match="None of the checkpoints"):
        fill(tmp_path, [])


def test_a_state_that_does_not_fit_is_not_taken_for_damage(tmp_path):
    with pytest.raises(stow.KeyMatchError, match="step-00000002"):
        fill(tmp_path, [1, 2]).restore({"other": 1})


def test_starting_again_by_mistake_is_refused_and_going_back_is_not(tmp_path):
    fill(tmp_path, [1, 2, 3, 4])
    with stow.Run(tmp_path, keep_last=1) as run:
        with pytest.raises(stow.CheckpointError, match="has reached step 4"):
            run.save(1, state())
        run.save(run.restore(state(), step=1) + 1, state(20))
    assert (run.restore(live := state()), live["w"][0]) == (2, 20)


def test_a_failed_write_is_raised_by_the_next_call_and_deletes_nothing(tmp_path, monkeypatch):
    def full(sink, block):
        raise OSError(errno.ENOSPC, "No space left on device")

    run = stow.Run(tmp_path, keep_last=1)
    run.save(1, state(1))
    run.wait()
    monkeypatch.setattr(Sink, "write_block", full)
    for next_call in (lambda: run.save(3, state()), lambda: run.restore(state()), run.close):
        run.save(2, state(2))
        with pytest.raises(OSError, match="No space"):
            next_call()
    assert names(tmp_path) == ["run.json", "step-00000001.pt"]


def test_a_failed_upload_deletes_nothing(s3, server):
    fill(s3 + "/run", [1], keep_last=1)
    server.fails = lambda method, path: (
        ("403 Forbidden", "AccessDenied") if "02.pt" in path and method == "PUT" else None
    )
    with pytest.raises(PermissionError):
        fill(s3 + "/run", [0], keep_last=1)
    assert fill(s3 + "/run", []).steps == [1]


def test_a_second_writer_is_refused_and_a_reader_is_not(folder):
    with stow.Run(folder) as run:
        run.save(1, state(1))
        run.wait()
        with pytest.raises(stow.CheckpointError, match="in use by another Run"):
            stow.Run(folder)
        reader = stow.Run(folder, read_only=True)
        assert reader.restore(state()) == 1
        with pytest.raises(ValueError, match="read-only"):
            reader.save(2, state())
    assert fill(folder, [1]).steps == [1, 2]


def test_without_locks_a_dead_writers_lease_runs_out_and_an_ousted_writer_stops(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_flock", lambda fd, wait: locks.Lock.UNAVAILABLE)
    (lease := tmp_path / ".stow-lease").write_text("left by a crash")
    run = stow.Run(tmp_path)
    while lease.read_text() != "a newcomer's":  # the heartbeat may write over the first attempt
        lease.write_text("a newcomer's")
    run.save(1, state())
    with pytest.raises(stow.CheckpointError, match="in use by another Run"):
        run.close()
    assert not list(tmp_path.glob("step*"))


@pytest.mark.parametrize("text", ["", "[]", '{"torchstow.run": 1, "saved": [{"name": "../x"}]}'])
def test_a_damaged_record_says_what_to_do_and_that_works(tmp_path, text):
    fill(tmp_path, [1, 2])
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(stow.UnsupportedError, match="Move it away"):
        stow.Run(tmp_path)
    (tmp_path / "run.json").unlink()
    assert fill(tmp_path, [3, 4], keep_last=1, keep_best=0).steps == [1, 2, 4]


def test_the_golden_run_resumes(tmp_path):
    """Two ranks wrote it, each with ``random.Random(rank)`` under "own"."""
    shutil.copytree(Path(__file__).parents[1] / "golden" / "run-1", tmp_path / "run")
    with stow.Run(tmp_path / "run") as run:
        assert (run.steps, run.best) == ([1, 2], 1)
        state = {"model": torch.nn.Linear(2, 2), "rng": stow.RandomState(), "own": None}
        with pytest.warns(stow.TorchstowWarning, match="'rng', 'own' stay as they are"):
            assert run.restore(state) == 2
        assert state["model"].weight.tolist() == [[2, 2], [2, 2]]
        assert [g.random() for g in stow.load(run.path(2), key="own")["states"].values()] == [
            0.8444218515250481,
            0.13436424411240122,
        ]
