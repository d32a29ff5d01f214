"""Whole jobs on the imitation of Windows."""

import gc
import importlib
import os
import sys
import time
from pathlib import Path

import pytest
import torch

import torchstow as stow
from mappings import is_mapped
from torchstow import cli, lab
from torchstow.storage import atomic, windows

windows._PAUSES = (0,)
gc.freeze()  # so that collecting is quick
LAYOUTS = [(name, shard) for name in ("a.pt", "é.safetensors") for shard in (None, 5000)]


def state(value):
    return {f"{i}.weight": torch.full((32, 32), float(value)) for i in range(3)}


def value_of(tree):
    (value,) = torch.stack(list(tree.values())).unique().tolist()
    return value


def hidden(folder="."):
    return sorted(path.name for path in Path(folder).rglob(".*"))


def check_the_imitation_refuses_what_windows_does():
    for name in "ab":
        Path(name).write_text("x\n", "utf-8")
    assert Path("a").read_bytes() == b"x\r\n"
    with open("a", "rb") as file:
        for refused in (
            lambda: os.replace("b", "a"),
            lambda: os.rename("a", "c"),
            lambda: os.unlink("a"),
            lambda: os.fsync(file.fileno()),
            lambda: os.symlink("a", "link"),
            lambda: Path("aux.pt").write_bytes(b""),
        ):
            with pytest.raises(OSError, match=r"denied|descriptor|privilege|Invalid"):
                refused()
    assert "torchstow.storage.posix" not in sys.modules
    assert not hasattr(windows.os, "pread")


def check_the_core_imports():
    library = Path(stow.__file__).parent
    for folder in ("storage", "formats", "checkpoint", "modules", "training", "quant", "llm", "cli", "lab"):
        for file in (library / folder).glob("[!_]*.py"):
            if file.stem != "posix":
                importlib.import_module(f"torchstow.{folder}.{file.stem}")


def check_saving_over_a_loaded_file():
    for name, shard in LAYOUTS:
        stow.save(state(1), name, max_shard_size=shard)
        loaded = stow.load(name)
        stow.save(state(2), name, max_shard_size=shard)
        assert (value_of(loaded), value_of(stow.load(name))) == (1, 2)
        assert cli.main(["verify", name]) == 0
    assert hidden() == []


def check_saving_over_a_mapped_file():
    for name, shard in LAYOUTS:
        stow.save(state(1), name, max_shard_size=shard)
        mapped = stow.load(name, mmap=True)
        assert is_mapped(mapped["0.weight"])
        stow.save(mapped, name, max_shard_size=shard)
        stow.save(state(2), name, max_shard_size=shard)
        assert (value_of(mapped), value_of(stow.load(name))) == (1, 2)
        assert ".stow-trash" in hidden()
        stow.load(name, mmap=True)["0.weight"].zero_()
        assert value_of(stow.load(name)) == 2
        del mapped
        gc.collect()
        stow.save(state(3), name, max_shard_size=shard)
        assert hidden() == []


def check_a_file_that_another_library_holds_stays_and_the_new_one_is_kept():
    stow.save(state(1), "a.pt")
    theirs = torch.load("a.pt", mmap=True)
    with pytest.raises(stow.UnsupportedError, match=r"in use.*new checkpoint is in"):
        stow.save(state(2), "a.pt")
    (kept,) = Path().glob("new-*")
    assert [value_of(tree) for tree in (theirs, stow.load("a.pt"), stow.load(kept))] == [1, 1, 2]
    assert hidden() == []


def check_a_virus_scanner_is_waited_for():
    stow.save(state(1), "a.pt")
    with open("a.pt", "rb") as scanner, pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "sleep", lambda seconds: scanner.close())
        stow.save(state(2), "a.pt")
    assert value_of(stow.load("a.pt")) == 2


def check_a_crash_between_the_two_renames_loses_nothing():
    stow.save(state(1), "a.pt")
    os.rename("a.pt", atomic.previous(Path("a.pt")))
    assert value_of(stow.load("a.pt")) == 1
    stow.save(state(2), "a.pt")
    assert os.listdir() == ["a.pt"]


def check_converting_in_place():
    for number, (name, shard) in enumerate([("a.pt", None), ("m/", None), ("n/", 5000)]):
        stow.save(state(number), name, max_shard_size=shard)
        stow.convert(name, name, dtype=torch.float16)
        back = stow.load(name)
        assert (value_of(back), back["0.weight"].dtype) == (number, torch.float16)
    assert (os.listdir("n"), hidden()) == (["model.safetensors"], [])


def check_a_run_prunes_what_is_mapped_and_has_one_writer():
    with stow.Run("run", keep_last=1) as run:
        with pytest.raises(stow.CheckpointError, match="in use by another Run"):
            stow.Run("run").save(9, state(9))
        run.save(1, state(1))
        run.wait()
        mapped = stow.load(run.path(1), mmap=True)
        for step in (2, 3):
            run.save(step, state(step))
    assert value_of(mapped) == 1
    with stow.Run("run") as run:
        run.restore(restored := state(0))
    assert (value_of(restored), len(list(Path("run").glob("step*")))) == (3, 1)


def check_save_async_and_load_model():
    stow.save_async(model := torch.nn.Linear(64, 64), "a.pt").result()
    for mmap in (False, True):
        assert torch.equal(
            stow.load_model(lambda: torch.nn.Linear(64, 64), "a.pt", mmap=mmap).weight, model.weight
        )
    with open("a.pt", "rb") as file:
        assert torch.equal(stow.load(file)["bias"], model.bias)


def check_a_folder_is_replaced_or_kept_beside_one_in_use():
    for value in (1, 2):
        with atomic.replace_folder("m") as new:
            stow.save(state(value), new)
    mapped = stow.load("m", mmap=True)
    with (
        pytest.raises(stow.UnsupportedError, match="new checkpoint is in"),
        atomic.replace_folder("m") as new,
    ):
        stow.save(state(3), new)
    assert (value_of(mapped), value_of(stow.load(next(Path().glob("new-*"))))) == (2, 3)


def check_reserved_names_are_refused_before_any_work():
    for name in ("aux.pt", "NUL", "12:30.pt", "best?.pt", "model."):
        with pytest.raises(stow.UnsupportedError, match="Windows does not allow"):
            stow.save(state(1), name)
    assert not os.listdir()


def check_a_private_file_stays_private():
    stow.save(state(1), "a.pt")
    os.chmod("a.pt", 0o640)
    stow.save(state(2), "a.pt")
    assert os.stat("a.pt").st_mode & 0o777 == 0o640


def check_a_dead_writers_work_is_swept():
    (dead := Path(".a.pt.stow-tmp/0123abcd")).mkdir(parents=True)
    (dead / "new").touch()
    with atomic.staging(Path("a.pt")) as live:
        stow.save(state(1), "a.pt")
        assert (dead.exists(), live.exists()) == (False, True)
    assert hidden() == []


def check_memory_is_measured():
    def work():
        kept, brief = torch.ones(10_000_000), torch.ones(10_000_000)
        time.sleep(0.3)  # for the thread that samples
        del brief
        return kept

    torch.ones(10_000_000)  # so that the code is resident
    usage = lab.measure(work)
    assert (usage.anonymous, usage.peak) == pytest.approx((40e6, 80e6), abs=4e6)
    assert lab.probe(lambda: os.getppid(), report=int).result == os.getpid()  # with no server between
