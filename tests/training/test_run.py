import contextlib
import errno
import json
import math
import os
import shutil
from pathlib import Path

import fsspec
import pytest
import torch
from torch import nn

import torchstow as stow
from torchstow.formats.sink import Sink
from torchstow.storage import locks, system
from torchstow.training import record
from torchstow.training import run as run_module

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
        run.save(run.restore(state(), 2), state())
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
    monkeypatch.setattr(system, "locked", lambda file, wait: contextlib.nullcontext(False))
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


def value_at(run, step):
    return stow.load(run.path(step))["w"][0].item()


def test_the_folder_remembers_what_it_keeps(tmp_path):
    stow.Run(tmp_path / "all", keep_last=None).close()
    fill(tmp_path / "all", [None] * 5)
    assert fill(tmp_path / "all", [None]).steps == [1, 2, 3, 4, 5, 6]
    fill(tmp_path / "best", [1, 2, 3, 4], keep_last=1, keep_best=2)
    assert fill(tmp_path / "best", [5]).steps == [1, 2, 5]
    assert fill(tmp_path / "best", [6], keep_last=2).steps == [1, 2, 5, 6]


@pytest.mark.parametrize("again", [None, 9.0])
def test_the_best_weights_survive_a_second_save_of_their_step(tmp_path, again):
    fill(tmp_path, [5, 1], keep_last=1)
    with stow.Run(tmp_path) as run:  # with no restore, as a job that starts over would
        run.save(2, state(20), score=again)
        assert (run.restore(live := state()), live["w"][0]) == (2, 20)
        run.save(3, state(3), score=2)
        assert (run.best, run.scores, value_at(run, 2)) == (2, {2: 1, 3: 2}, 2)
        run.save(4, state(4), score=0)
    assert names(tmp_path) == ["run.json", "step-00000004.pt"]


def test_the_best_weights_survive_going_back_past_them(tmp_path):
    fill(tmp_path, [5, 4, 1])
    with stow.Run(tmp_path) as run:
        for step in range(run.restore(state(), 1) + 1, 9):
            run.save(step, state(10 * step), score=3)
    assert (run.restore(live := state(), run.best), live["w"][0]) == (3, 3)


def trained(device="cpu"):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(device)
    model.register_buffer("mask", torch.zeros(2, device=device))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(3, 4, device=device)).square().sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer, "metric": torch.zeros(2)}


SPOILS = {
    "weight": lambda s: s["model"][0].weight.data[1, 1:2].fill_(math.nan),
    "infinite weight": lambda s: s["model"][0].bias.data.fill_(math.inf),
    "statistics": lambda s: s["model"][1].running_var.fill_(math.nan),
    "moment": lambda s: s["optimizer"].state[s["model"][0].bias]["exp_avg"].fill_(math.nan),
    "view": lambda s: setattr(
        s["model"][0].bias, "data", torch.full((9,), math.nan).to(s["model"].mask)[2:6]
    ),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("spoil", SPOILS)
def test_a_run_that_diverges_resumes_from_before(tmp_path, spoil, device):
    with stow.Run(tmp_path, keep_last=1, keep_best=0) as run:
        run.save(1, live := trained(device))
        SPOILS[spoil](live)
        run.save(2, live)
        run.save(3, live)
    with stow.Run(tmp_path) as run:
        assert run.steps == [1, 3]
        with pytest.warns(stow.TorchstowWarning, match="step 1, as training diverged.*step 3"):
            assert run.restore(live) == 1
        run.save(2, live)
        assert (run.steps, run.restore(live)) == ([2], 2)


def test_what_is_not_finite_in_a_healthy_run_is_not_divergence(tmp_path):
    with stow.Run(tmp_path, keep_last=1) as run:
        run.save(1, live := trained())
        live["model"].mask.fill_(-math.inf)
        live["metric"].fill_(math.nan)
        live["model"][0].weight.grad.fill_(math.nan)  # as in a step that a GradScaler skips
        run.save(2, live)
        assert (run.steps, run.restore(live)) == ([2], 2)


def test_a_model_that_always_has_an_infinite_weight_is_protected_too(tmp_path):
    with stow.Run(tmp_path, keep_last=1) as run:
        for step, value in enumerate([-math.inf, -math.inf, math.nan], 1):
            run.save(step, state(value), score=-step)
        assert (run.steps, run.best) == ([2, 3], 2)


def test_a_step_counter_that_restarts_is_refused(tmp_path):
    fill(tmp_path, [None] * 3)
    with stow.Run(tmp_path) as run:
        run.restore(state())
        with pytest.raises(stow.CheckpointError, match=r"has reached step 3.*Count on from"):
            run.save(1, state())
        assert run.steps == [1, 2, 3]


@pytest.mark.parametrize(("mode", "unbeatable"), [("min", -math.inf), ("max", math.inf)])
def test_a_score_that_nothing_could_beat_is_refused(tmp_path, mode, unbeatable):
    with pytest.raises(ValueError, match="best for ever"):
        fill(tmp_path, [unbeatable], mode=mode)
    assert fill(tmp_path, [-unbeatable, 1]).scores == {2: 1}


def test_the_best_of_no_scores_is_refused(tmp_path):
    run = fill(tmp_path, [None])
    with pytest.raises(stow.CheckpointError, match="no checkpoint has a score"):
        run.restore(state(), step=run.best)
    assert fill(tmp_path, [1, 2]).restore(state(), step=None) == 3


def test_a_reader_moves_on_from_what_is_pruned_under_it(folder, monkeypatch):
    restore, later = run_module.restore_with, iter([2, 3, None, 4])

    def overtaken(*args):
        if step := next(later):
            writer.save(step, state(step))
            writer.wait()
        restore(*args)

    with stow.Run(folder, keep_last=1) as writer:
        writer.save(1, state(1))
        writer.wait()
        monkeypatch.setattr(run_module, "restore_with", overtaken)
        reader, live = stow.Run(folder, read_only=True), state()
        assert (reader.restore(live), live["w"][0]) == (3, 3)
        with pytest.raises(stow.CheckpointError, match="no checkpoint of step 3"):
            reader.restore(live, 3)


def test_a_reader_beside_a_busy_writer_always_finds_a_checkpoint(tmp_path):
    with stow.Run(tmp_path, keep_last=1) as writer:
        writer.save(1, state(1))
        writer.wait()
        reader = stow.Run(tmp_path, read_only=True)
        for step in range(2, 40):
            writer.save(step, state(step))
            while reader.steps[-1] < step:
                found = reader.restore(live := state())
                assert found == live["w"][0] >= step - 1


def test_a_save_reads_and_writes_no_more_as_the_run_grows(tmp_path, monkeypatch):
    written, replace = [], record.atomic.replace_bytes
    monkeypatch.setattr(record, "PAGE", 4)
    monkeypatch.setattr(record.atomic, "sync", lambda path: None)
    monkeypatch.setattr(record.atomic, "replace_bytes", lambda *a: written.append(len(a[1])) or replace(*a))
    with stow.Run(tmp_path, keep_last=None) as run, monkeypatch.context() as patch:
        for name in ("listdir", "scandir"):
            real = getattr(os, name)
            patch.setattr(
                os, name, lambda at, real=real: pytest.fail("listed") if at == tmp_path else real(at)
            )
        for step in range(1, 61):
            run.save(step, state(step), score=float(step % 7))
        run.wait()
    assert max(written[-20:]) < 1.1 * max(written[:20])
    assert len(written) < 2.5 * 60
    assert run.scores == {step: step % 7 for step in range(1, 61)}
    assert fill(tmp_path, [None] * 12, keep_last=2).steps == [7, 71, 72]
    assert len(names(tmp_path)) <= 3 + 4  # the pages don't pile up


def test_a_released_run_that_kept_everything_still_does(tmp_path):
    saved = [{"name": f"step-{step:08}.pt", "score": None, "damaged": False} for step in range(1, 8)]
    saved[0]["score"], saved[1]["score"] = -math.inf, 0.5
    for step, entry in enumerate(saved, 1):
        stow.save(state(step), tmp_path / entry["name"])
    head = {"torchstow.run": 1, "mode": "min", "saved": saved[:5], "coming": saved[5:6], "going": saved[6:]}
    (tmp_path / "run.json").write_text(json.dumps(head))
    run = fill(tmp_path, [None])
    assert (run.steps, run.best, value_at(run, 7)) == ([1, 2, 3, 4, 5, 6, 7], 2, 7)
    assert json.loads((tmp_path / "run.json").read_text())["torchstow.run"] == 2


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
