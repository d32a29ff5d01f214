"""A 4-bit layer on an NVIDIA GPU, beside float16. Run with ``make bench BENCH=gpu``."""

import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import torchstow as stow
from benchmarks import results

#: A round goes through this many weights, so that none is still in the GPU's cache when its turn comes.
LAYERS = 16
ROUNDS = 21


def one_pass(x: Tensor, weights: list[Tensor], graphed: bool) -> Callable[[], object]:
    def run() -> None:
        for weight in weights:
            F.linear(x, weight)

    run()
    if not graphed:
        return run
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()
    return graph.replay


def microseconds(run: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(10):
        run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / (10 * LAYERS) * 1e6


def main(size: int = 8192) -> None:
    floats = [torch.randn(size, size, dtype=torch.float16, device="cuda") for _ in range(LAYERS)]
    packed: list[Tensor] = [stow.IntxTensor.from_float(each, stow.IntxConfig(bits=4)) for each in floats]
    for tokens, graphed in ((1, True), (4, True), (16, True), (512, True), (1, False)):
        x = torch.randn(tokens, size, dtype=torch.float16, device="cuda")
        runs = [one_pass(x, weights, graphed) for weights in (packed, floats)]
        rounds = [[microseconds(run) for run in runs] for _ in range(ROUNDS)]
        ours, theirs = (statistics.median(column) for column in zip(*rounds, strict=True))
        cells = {
            "Tokens": f"{tokens}, {'in a CUDA graph' if graphed else 'eager'}",
            "Torchstow": f"{ours:,.1f}",
            "float16": f"{theirs:,.1f}",
            "Lead": f"{statistics.median(peer / own for own, peer in rounds):.2f}",
        }
        results.record("gpu", cells, torch.cuda.get_device_name())


if __name__ == "__main__":
    main()
