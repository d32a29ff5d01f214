"""What saving costs a training loop, and loading from a cold disk.

python -m benchmarks.training [stall] [growth] [cold]
"""

import os
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import torchstow as stow
from benchmarks import results
from benchmarks.files import race, synced
from torchstow.storage import atomic
from torchstow.training.record import SINGLE, Entry, Record

ROUNDS, COUNT, SHAPE = 7, 256, (1024, 1024)
KEPT, SAVES = (100, 10_000), 200


def bench_stall(folder: Path) -> None:
    """Each write ends before the next contender starts. The first round, which allocates, is left out."""
    state = {f"{i}.weight": torch.randn(SHAPE) for i in range(COUNT)}
    spare = {name: tensor.clone() for name, tensor in state.items()}
    warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)|Detected an existing")
    with stow.Run(folder / "run", keep_last=1) as run:
        ways: dict[str, Callable[[int], Any]] = {
            "a plain copy into spare memory": lambda step: [spare[k].copy_(t) for k, t in state.items()],
            "stow.save_async": lambda step: stow.save_async(state, folder / "ours.pt"),
            "Run.save": lambda step: run.save(step, state),
            "dcp.async_save": lambda step: dcp.async_save(state, checkpoint_id=folder / "dcp"),
            "torch.save and fsync": lambda step: synced(torch.save, state, folder / "stock.pt"),
        }
        stalls: dict[str, list[float]] = {name: [] for name in ways}
        for step in range(ROUNDS + 1):
            for name, way in ways.items():
                start = time.perf_counter()
                pending = way(step)
                stalls[name].append(time.perf_counter() - start)
                pending.result() if hasattr(pending, "result") else run.wait()
                os.sync()
    medians = {name: statistics.median(seconds[1:]) for name, seconds in stalls.items()}
    for name, seconds in medians.items():
        figures = {"Stall (ms)": f"{seconds * 1e3:,.0f}", "First time (ms)": f"{stalls[name][0] * 1e3:,.0f}"}
        ratio = seconds / next(iter(medians.values()))
        results.record("stall", {"Method": name, **figures, "Times the copy": f"{ratio:.2f}"})


def long_run(folder: Path, steps: int, sample: Path) -> stow.Run:
    """The folder that this many saves would leave, made without waiting for the disk at each."""
    folder.mkdir()
    with mock.patch.object(atomic, "replace_bytes", Path.write_bytes):
        (record := Record(folder)).take_over(keep_last=steps, keep_best=1, mode="min")
        for step in range(steps):
            shutil.copyfile(sample, folder / (name := record.free_name(step, SINGLE)))
            record.confirm(Entry(name, score=1 / (step + 1)))
    return stow.Run(folder)


def bench_growth(folder: Path) -> None:
    """The state is tiny, so that all the time is the run's own. Each timed save also deletes the oldest."""
    state = {"w": torch.zeros(16)}
    stow.save(state, sample := folder / "sample.pt")
    runs = {kept: long_run(folder / str(kept), kept, sample) for kept in KEPT}
    os.sync()
    times: dict[int, list[float]] = {kept: [] for kept in KEPT}
    for step in range(max(KEPT), max(KEPT) + SAVES):
        for kept, run in runs.items():
            start = time.perf_counter()
            run.save(step, state, score=1 / (step + 1))
            run.wait()
            times[kept].append(time.perf_counter() - start)
    for kept, run in runs.items():
        run.close()
        mean = statistics.mean(times[kept])
        figures = {"Save (ms)": f"{mean * 1e3:.1f}", "Slowest (ms)": f"{max(times[kept]) * 1e3:.1f}"}
        ratio = mean / statistics.mean(times[KEPT[0]])
        results.record("growth", {"Steps kept": f"{len(run.steps):,}", **figures, "Ratio": f"{ratio:.2f}"})


def evict(folder: Path) -> None:
    """Take the folder's files out of the page cache."""
    for path in folder.glob("cold.*"):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bench_cold(folder: Path) -> None:
    def build() -> nn.Module:
        return nn.Sequential(*(nn.Linear(*SHAPE, bias=False) for _ in range(COUNT)))

    def one_pass(load: Callable[[], Any]) -> None:
        loaded = load()
        for weight in (loaded.state_dict() if isinstance(loaded, nn.Module) else loaded).values():
            weight @ torch.ones(SHAPE[1])

    zipped, flat, state = folder / "cold.pt", folder / "cold.safetensors", build().state_dict()
    stow.save(state, zipped)
    stow.save(state, flat)
    del state
    loads: dict[str, Callable[[], Any]] = {
        "torch.load": partial(torch.load, zipped),
        "torch.load(mmap=True)": partial(torch.load, zipped, mmap=True),
        "load_file": partial(safetensors.torch.load_file, flat),
        "stow.load (zip)": partial(stow.load, zipped),
        "stow.load (safetensors)": partial(stow.load, flat),
        "stow.load(mmap=True)": partial(stow.load, zipped, mmap=True),
        "stow.load_model": partial(stow.load_model, build, zipped),
    }
    runners: dict[str, Callable[[], Any]] = {name: partial(one_pass, load) for name, load in loads.items()}
    cold = race(runners, ROUNDS, partial(evict, folder))
    for name, warm in race(runners, 3).items():
        results.record("cold", {"Method": name, "Cold (s)": f"{cold[name]:.2f}", "Warm (s)": f"{warm:.2f}"})


if __name__ == "__main__":
    for part in sys.argv[1:] or ["stall", "growth", "cold"]:
        with tempfile.TemporaryDirectory() as name:
            {"stall": bench_stall, "growth": bench_growth, "cold": bench_cold}[part](Path(name))
