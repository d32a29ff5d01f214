"""Where the benchmarks' figures go. The site's tables and chart, and the README's table, all come from here.

Each table is a CSV file. A run replaces the rows that it measured, and notes the machine in each.
"""

import csv
import os
import platform
import re
from pathlib import Path
from typing import NamedTuple

import torch

import torchstow as stow

ROOT = Path(__file__).parents[1]
#: Set BENCH_RESULTS to another folder for a run whose figures are not to be published.
FOLDER = Path(os.environ.get("BENCH_RESULTS") or ROOT / "source" / "benchmarks" / "results")
MACHINE = "Measured on"
LEAD = "Lead"  # a row or a column: the median of the rounds' ratios to the fastest peer
_README_TABLE = re.compile(r"^\| Measure .*\n(\|.*\n)+", re.MULTILINE)


def read(table: str) -> list[dict[str, str]]:
    if not (path := FOLDER / f"{table}.csv").exists():
        return []
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def _by_label(table: str) -> dict[str, dict[str, str]]:
    return {next(iter(row.values())): row for row in read(table)}


class Headline(NamedTuple):
    """One comparison for the chart. Each side is a row's label and a column."""

    measure: str
    table: str
    ours: tuple[str, str]
    peer: str
    theirs: tuple[str, str]
    unit: str
    higher_wins: bool = False
    in_readme: bool = False

    def figures(self) -> list[str]:
        return [_by_label(self.table)[label][column] for label, column in (self.ours, self.theirs)]

    def lead(self) -> float:
        """Above 1 where Torchstow wins. A table's own lead, which pairs the rounds, comes first."""
        rows, (label, column) = _by_label(self.table), self.ours
        if lead := rows[label].get(LEAD) or rows.get(LEAD, {}).get(column):
            return float(lead.split()[0])
        ours, theirs = (float(figure.replace(",", "")) for figure in self.figures())
        return ours / theirs if self.higher_wins else theirs / ours


def _across(measure: str, table: str, row: str, ours: str, peer: str, unit: str) -> Headline:
    return Headline(measure, table, (row, ours), peer, (row, peer), unit)


def _down(
    measure: str, table: str, column: str, ours: str, peer: str, unit: str, **options: bool
) -> Headline:
    return Headline(measure, table, (ours, column), peer, (peer, column), unit, **options)


def _decoding(measure: str, task: str) -> Headline:
    """Against whichever peer was fastest."""
    cells = {name: row.get(task, "") for name, row in _by_label("decoding").items() if name != "Decoder"}
    rates = {name: float(cell) for name, cell in cells.items() if name != LEAD and cell[-1:].isdigit()}
    fastest = max(rates, key=rates.__getitem__, default="")
    peer = fastest.partition(",")[0]
    return Headline(measure, "decoding", ("Decoder", task), peer, (fastest, task), "tokens/s", True, True)


HEADLINES = [
    _down(
        "Loading 1 GiB, and checking it",
        "load",
        "In tensors of 32 MiB (ms)",
        "stow.load",
        "torch.load",
        "ms",
        in_readme=True,
    ),
    _down("Memory to load SmolLM2-135M", "models", "Peak (MiB)", "load_model", "meta, then assign", "MiB"),
    _down(
        "Memory to cast 1 GiB",
        "convert",
        "Memory (MiB)",
        "stow.convert to bfloat16, 1 GiB",
        "load, cast, save_file",
        "MiB",
        in_readme=True,
    ),
    _down(
        "KL divergence of SmolLM2-135M in 78 MB",
        "quality-135M",
        "KL",
        "shrink_ to 78 MB",
        "llama.cpp pure Q4_0, importance matrix",
        "",
        in_readme=True,
    ),
    _decoding("Decoding a 1B model at 4 bits", "After 5 tokens"),
    _decoding("Decoding after 2,000 tokens", "After 2,000 tokens"),
    _decoding("Reading a prompt", "A prompt of 512"),
    _down(
        "Stall of a background save",
        "stall",
        "Stall (ms)",
        "stow.save_async",
        "dcp.async_save",
        "ms",
        in_readme=True,
    ),
    _down("KL at 8 bits, uncalibrated", "quality-135M", "KL", "8 bits, no data", "llama.cpp Q8_0", ""),
    _across(
        "Mapping a .pt file, with nothing read yet",
        "open",
        "10,000",
        "stow.load (zip)",
        "torch.load(mmap=True)",
        "µs a tensor",
    ),
    _across("Saving large tensors", "save", "16 of 32 MiB", "stow.save (safetensors)", "save_file", "s"),
    _across("Saving 10,000 tiny tensors", "save", "10,000 of 1 KiB", "stow.save (zip)", "torch.save", "s"),
    _across(
        "A large layer, 128 tokens", "layer-tokens", "4096 x 4096, 128", "Torchstow", "ONNX Runtime", "µs"
    ),
    _across("A large layer, one token", "layer-tokens", "4096 x 4096, 1", "Torchstow", "ONNX Runtime", "µs"),
    _across("A tiny layer, one token", "layer-shapes", "64 x 64, 1", "Torchstow", "ONNX Runtime", "µs"),
    _down(
        "Ranks load one file",
        "distributed",
        "Seconds",
        "file: stow.load_model",
        "file: rank 0 loads and broadcasts",
        "s",
    ),
    _down(
        "Ranks load a folder", "distributed", "Seconds", "folder: stow.load_model", "folder: dcp.load", "s"
    ),
    _down("Ranks save", "distributed", "Seconds", "save: stow.save", "save: dcp.save", "s"),
    _down(
        "Merging the ranks' files",
        "distributed",
        "Seconds",
        "merge: stow.convert",
        "merge: dcp_to_torch_save",
        "s",
    ),
]


def _machine(gpu: str | None) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    name = re.sub(r" \d+-Core Processor", "", model[1]) if model else platform.machine()
    return f"{gpu or f'{name}, {stow.kernel_path()} kernels'}, torch {torch.__version__.partition('+')[0]}"


def record(table: str, cells: dict[str, str], gpu: str | None = None) -> None:
    """Print a row and keep it. Its first cell is its label. Cells that it doesn't have keep their values."""
    print("  " + "; ".join(f"{column}: {text}" for column, text in cells.items()), flush=True)
    rows = _by_label(table)
    label = next(iter(cells.values()))
    rows[label] = rows.get(label, {}) | cells | {MACHINE: _machine(gpu)}
    columns = [*dict.fromkeys(name for row in rows.values() for name in row if name != MACHINE), MACHINE]
    FOLDER.mkdir(parents=True, exist_ok=True)
    with open(FOLDER / f"{table}.csv", "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows.values())


def with_current_figures(readme: str) -> str:
    lines = ["| Measure | Torchstow | Peer | Lead |", "|---|---|---|---|"]
    for each in (headline for headline in HEADLINES if headline.in_readme):
        ours, theirs = (f"{figure} {each.unit}".rstrip() for figure in each.figures())
        lines.append(f"| {each.measure} | {ours} | {each.peer}: {theirs} | {each.lead():.3g}x |")
    return _README_TABLE.sub("\n".join(lines) + "\n", readme)


if __name__ == "__main__":
    path = ROOT / "README.md"
    path.write_text(with_current_figures(path.read_text(encoding="utf-8")), encoding="utf-8")
