"""Loading, saving and merging a sharded model, beside the stock recipes.

python -m benchmarks.distributed [--gib 1] [--rounds 5]
"""

import argparse
import shutil
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import torchstow as stow
from benchmarks import results
from torchstow import lab
from torchstow.storage import atomic

MIB = 1 << 20
ROWS, COLUMNS = 2048, 4096
TENSOR = ROWS * COLUMNS * 4
RANKS = 2

Readings = dict[str, list[lab.Usage]]


def _layers(count: int) -> nn.Module:
    return nn.Sequential(*(nn.Linear(COLUMNS, ROWS, bias=False, device="meta") for _ in range(count)))


def _stock_file(model: nn.Module, path: Path, *, broadcast: bool) -> None:
    model.to_empty(device="cpu")
    state = torch.load(path, mmap=True) if dist.get_rank() == 0 or not broadcast else {}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
    set_model_state_dict(model, state, options=options)


def _stock_folder(model: nn.Module, path: Path) -> None:
    dcp.load(model.to_empty(device="cpu").state_dict(), checkpoint_id=path)


def _stock_save(model: nn.Module, path: Path) -> None:
    """As durable as ours: the old checkpoint goes only when the new one is whole."""
    new, old = path.with_name("new"), path.with_name("old")
    dcp.save(model.state_dict(), checkpoint_id=new)
    if dist.get_rank() == 0:
        if path.exists():
            path.rename(old)
        new.rename(path)
        atomic.sync(path.parent)
        shutil.rmtree(old, ignore_errors=True)
    dist.barrier()


def _stock_merge(source: Path, target: Path) -> None:
    dcp_to_torch_save(source, target)
    atomic.sync(target)


def _on_a_rank(folder: Path, count: int, rounds: int) -> Readings:
    mesh = init_device_mesh("cpu", (RANKS,))
    readings: Readings = {}

    def sharded() -> Any:
        model = _layers(count)
        for layer in model.children():
            fully_shard(layer, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    def record(name: str, work: Callable[..., Any], *args: Any) -> None:
        dist.barrier()
        readings.setdefault(name, []).append(lab.measure(work, *args))

    file, ours, stock = folder / "model.pt", folder / "ours", folder / "stock"
    model, pending = stow.load_model(sharded(), file), list[Any]()
    stow.save_async(model, ours).result()  # so that each timed save replaces a checkpoint
    _stock_save(model, stock)
    for _ in range(rounds):
        record("save: stow.save", stow.save, model, ours)
        record("save: dcp.save", _stock_save, model, stock)
        record("stall: stow.save_async", lambda: pending.append(stow.save_async(model, ours)))
        pending.pop().result()
        record(
            "stall: dcp.async_save",
            lambda: pending.append(dcp.async_save(model.state_dict(), checkpoint_id=stock)),
        )
        pending.pop().result()
    loaders: dict[str, tuple[Callable[..., Any], Path]] = {
        "file: stow.load_model": (stow.load_model, file),
        "file: stow.load_model(verify=False)": (partial(stow.load_model, verify=False), file),
        "file: torch.load(mmap=True) on each rank": (partial(_stock_file, broadcast=False), file),
        "file: rank 0 loads and broadcasts": (partial(_stock_file, broadcast=True), file),
        "folder: stow.load_model": (stow.load_model, ours),
        "folder: dcp.load": (_stock_folder, ours),
    }
    for _ in range(rounds):
        for name, (load, path) in loaders.items():
            model = sharded()
            record(name, load, model, path)
            for i, parameter in enumerate(model.parameters()):
                if (
                    not parameter.to_local()[[0, -1], -1]
                    .eq(_marks(i).chunk(RANKS)[dist.get_rank()][[0, -1]])
                    .all()
                ):
                    raise AssertionError(f"{name} loaded wrong values")
    return readings


def _marks(layer: int) -> torch.Tensor:
    """A value for each row, which no other row of the model has."""
    return torch.arange(float(ROWS)) + layer * ROWS


def _merges(folder: Path, rounds: int) -> Readings:
    source, target = folder / "ours", folder / "merged.pt"
    mergers: dict[str, Callable[..., Any]] = {
        "merge: stow.convert": stow.convert,
        "merge: dcp_to_torch_save": _stock_merge,
    }
    readings: Readings = {}
    for _ in range(rounds):
        for name, merge in mergers.items():
            usage = lab.probe(merge, source, target, setup=lambda: warnings.simplefilter("ignore"))
            readings.setdefault(name, []).append(usage)
            if stow.diff(target, folder / "model.pt"):
                raise AssertionError(f"{name} wrote wrong values")
            target.unlink()
    return readings


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gib", type=float, default=1, help="the model's size")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    count = max(1, round(options.gib * 1024 * MIB / TENSOR))
    size = count * TENSOR
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        state = {f"{i}.weight": _marks(i)[:, None].repeat(1, COLUMNS) for i in range(count)}
        stow.save(state, folder / "model.pt")
        del state
        ranks = lab.on_ranks(RANKS, _on_a_rank, folder, count, options.rounds)
        readings = {name: [usage for rank in ranks for usage in rank[name]] for name in ranks[0]}
        readings |= _merges(folder, options.rounds)

    print(f"{size // MIB} MiB in {count} tensors, {RANKS} ranks, torch {torch.__version__}")
    peaks = {name: max(usage.peak for usage in usages) for name, usages in readings.items()}
    for name, usages in readings.items():
        seconds = statistics.median(usage.seconds for usage in usages)
        memory = {"Growth (MiB)": f"{peaks[name] / MIB:,.0f}", "Of the model": f"{peaks[name] / size:.0%}"}
        results.record("distributed", {"Task and method": name, **memory, "Seconds": f"{seconds:.2f}"})
    targets = {
        "a rank grows by at most 60% of the model": max(
            peaks["file: stow.load_model"], peaks["folder: stow.load_model"]
        )
        <= 0.6 * size,
        "a merge stays within 256 MiB and one tensor": peaks["merge: stow.convert"] <= 256 * MIB + TENSOR,
    }
    for target, met in targets.items():
        print(f"{'met' if met else 'MISSED'}: {target}")
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
