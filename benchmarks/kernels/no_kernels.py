"""One token through a large 4-bit layer in plain PyTorch, as where the kernels could not be compiled."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

import torchstow as stow
from benchmarks import results
from torchstow import lab
from torchstow.quant.backends import reference

SIZE = 8192


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def plain(rounds: int) -> None:
    x, floats = torch.randn(1, SIZE), torch.randn(SIZE, SIZE)
    weight = stow.IntxTensor.from_float(floats, stow.IntxConfig(bits=4))
    ours = partial(reference.linear, x, weight.codes, weight.scales, None, None, 4, 32, SIZE, SIZE)
    times = [(_seconds(ours), _seconds(partial(F.linear, x, floats))) for _ in range(3 * rounds)]
    packed, float32 = (statistics.median(column) * 1e3 for column in zip(*times, strict=True))
    cells = {
        "Shape, tokens": f"{SIZE} x {SIZE}, 1",
        "4 bits (ms)": f"{packed:.1f}",
        "float32 (ms)": f"{float32:.1f}",
        "Ratio": f"{statistics.median(own / peer for own, peer in times):.1f}",
        "Memory (MiB)": f"{lab.probe(ours).peak / 2**20:.0f}",
    }
    results.record("no-kernels", cells)
