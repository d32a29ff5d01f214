"""The quantized kernels beside their peers.

python -m benchmarks.kernels [tokens] [shapes] [widths] [plain] [eager] [memory]

All parts run by default. They need onnxruntime and onnx.
"""

import argparse
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

import torchstow as stow
from benchmarks import results
from benchmarks.kernels import layers, no_kernels, timing, whole_model

LARGE = (4096, 4096)
# (outputs, inputs): Llama-3-8B's MLP, SmolLM2-135M's head, MLP and attention, then odd and tiny ones.
SHAPES = [
    (14336, 4096),
    (49152, 576),
    (1536, 576),
    (576, 1536),
    (576, 576),
    (192, 576),
    (1001, 333),
    (100, 100),
    (64, 64),
]


def compare(
    table: str,
    contenders: timing.Contenders,
    cases: Sequence[tuple[tuple[int, int], Sequence[int]]],
    rounds: int,
) -> None:
    """Microseconds a call. The first contender is ours, and is compared with the fastest others."""
    memory = timing.Memory()
    for (rows, columns), token_counts in cases:
        for tokens, times in timing.compare(contenders, (rows, columns), token_counts, memory, rounds):
            seconds, (ours, *others) = timing.medians(times), times.values()
            cells = {name: f"{seconds[name] * 1e6:,.1f}" if name in seconds else "" for name in contenders}
            own = timing.lead(ours, (times[name] for name in layers.PYTORCH if name in times))
            leads = {"Lead": f"{timing.lead(ours, others):.2f}", "Over PyTorch": f"{own:.2f}"}
            results.record(table, {"Shape, tokens": f"{rows} x {columns}, {tokens}", **cells, **leads})
            if tokens == 1:
                speed = rows * columns * next(iter(contenders.values()))[1] / statistics.median(ours)
                print(f"  {speed / 1e9:.1f} GB/s, {speed / memory.bandwidth():.0%} of the bandwidth")


def tokens(folder: Path, rounds: int) -> None:
    compare(
        "layer-tokens",
        {"Torchstow": layers.width(4), **layers.PEERS},
        [(LARGE, (1, 8, 32, 128, 512))],
        rounds,
    )


def shapes(folder: Path, rounds: int) -> None:
    peers = {name: peer for name, peer in layers.PEERS.items() if name != "torchao"}
    compare(
        "layer-shapes",
        {"Torchstow": layers.width(4), **peers},
        [(shape, (1, 32)) for shape in SHAPES],
        rounds,
    )


def widths(folder: Path, rounds: int) -> None:
    contenders = {f"{bits}-bit": layers.width(bits) for bits in range(1, 9)}
    memory = timing.Memory()
    contenders |= {name: layers.PEERS[name] for name in ("bf16", "fp32")}
    for count, times in timing.compare(contenders, LARGE, (1, 8, 128), memory, rounds):
        cells = {name: f"{time * 1e3:.2f}" for name, time in timing.medians(times).items()}
        results.record("layer-widths", {"Tokens": str(count), **cells})


def main() -> None:
    parts = {
        f.__name__: f
        for f in (tokens, shapes, widths, no_kernels.plain, whole_model.eager, whole_model.memory)
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="part", help=", ".join(parts))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--folder", type=Path, help="keep the converted models here, for the next run")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    if stow.kernel_path() == "reference":
        parser.error("the native kernels did not load; reinstall torchstow")

    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    print(f"torch {torch.__version__}, {stow.kernel_path()} path, {options.threads} threads")
    with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
        folder = options.folder or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        for name in options.parts or parts:
            print(f"\n{name}")
            parts[name](folder, options.rounds)


if __name__ == "__main__":
    main()
