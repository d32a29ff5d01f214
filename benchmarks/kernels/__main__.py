"""The quantized kernels beside their peers.

python -m benchmarks.kernels [tokens] [shapes] [widths] [paths] [plain]

All parts run by default. They need onnxruntime and onnx.
"""

import argparse
import statistics
from collections.abc import Sequence
from functools import partial

import torch

import torchstow as stow
from benchmarks import results
from benchmarks.kernels import layers, no_kernels, timing
from torchstow.quant.backends import native

LARGE = (4096, 4096)
# (outputs, inputs): SmolLM2-135M's head and MLP, then an odd and a tiny one.
SHAPES = [(49152, 576), (1536, 576), (1001, 333), (64, 64)]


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


def tokens(rounds: int) -> None:
    compare(
        "layer-tokens",
        {"Torchstow": layers.width(4), **layers.PEERS},
        [(LARGE, (1, 8, 32, 128, 512))],
        rounds,
    )


def shapes(rounds: int) -> None:
    peers = {name: peer for name, peer in layers.PEERS.items() if name != "torchao"}
    compare(
        "layer-shapes",
        {"Torchstow": layers.width(4), **peers},
        [(shape, (1, 32)) for shape in SHAPES],
        rounds,
    )


def widths(rounds: int) -> None:
    contenders = {f"{bits}-bit": layers.width(bits) for bits in range(1, 9)}
    contenders["4-bit weight_only"], memory = layers.width(4, weight_only=True), timing.Memory()
    contenders |= {name: layers.PEERS[name] for name in ("bf16", "fp32")}
    for count, times in timing.compare(contenders, LARGE, (1, 8, 128), memory, rounds):
        cells = {name: f"{time * 1e3:.2f}" for name, time in timing.medians(times).items()}
        results.record("layer-widths", {"Tokens": str(count), **cells})


def paths(rounds: int) -> None:
    """Print the time of each instruction set that this CPU has. The first should be the fastest."""

    def on(path: str, weight: torch.Tensor, copies: int) -> layers.Runner:
        runner = layers.ours(weight, copies)
        return lambda x: native.using_path(path)(runner(x))

    contenders = {path: (partial(on, path), layers.width(4)[1]) for path in native.available_paths()[:-1]}
    for count, times in timing.compare(contenders, LARGE, (1, 8, 16, 32, 144), timing.Memory(), rounds):
        print(
            count,
            "tokens:",
            *(f"{path} {time * 1e3:.2f} ms;" for path, time in timing.medians(times).items()),
        )


def main() -> None:
    parts = {f.__name__: f for f in (tokens, shapes, widths, paths, no_kernels.plain)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="part", help=", ".join(parts))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    if stow.kernel_path() == "reference":
        parser.error("the native kernels did not load; reinstall torchstow")

    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    print(f"torch {torch.__version__}, {stow.kernel_path()} path, {options.threads} threads")
    with torch.no_grad():
        for name in options.parts or parts:
            print(f"\n{name}")
            parts[name](options.rounds)


if __name__ == "__main__":
    main()
