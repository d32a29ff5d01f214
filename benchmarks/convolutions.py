"""Quantized convolutions and recurrent layers, beside float32. Run with ``make bench BENCH=convolutions``."""

import copy
import statistics
import time
from collections.abc import Callable

import torch
import transformers
from torch import Tensor, nn

import torchstow as stow
from benchmarks import results

#: Each layer, and the shape of its input.
LAYERS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "ResNet-50, whole": (lambda: transformers.ResNetModel(transformers.ResNetConfig()), (1, 3, 224, 224)),
    "3 x 3, 64 channels, on 56 x 56": (lambda: nn.Conv2d(64, 64, 3, padding=1), (1, 64, 56, 56)),
    "3 x 3, 256 channels, on 14 x 14": (lambda: nn.Conv2d(256, 256, 3, padding=1), (1, 256, 14, 14)),
    "3 x 3, 512 channels, on 7 x 7": (lambda: nn.Conv2d(512, 512, 3, padding=1), (1, 512, 7, 7)),
    "1 x 1, 2048 to 512, on 7 x 7": (lambda: nn.Conv2d(2048, 512, 1), (1, 2048, 7, 7)),
    "32 groups, on 28 x 28": (lambda: nn.Conv2d(256, 256, 3, padding=1, groups=32), (1, 256, 28, 28)),
    "Transposed, on 16 x 16": (lambda: nn.ConvTranspose2d(256, 128, 4, 2, 1), (1, 256, 16, 16)),
    "1-D, 384 channels, 1,500 steps": (lambda: nn.Conv1d(384, 384, 3, padding=1), (1, 384, 1500)),
    "1-D, 512 channels, one step": (lambda: nn.Conv1d(512, 512, 3), (1, 512, 3)),
    "3-D, 64 channels, on 8 x 14 x 14": (lambda: nn.Conv3d(64, 64, 3, padding=1), (1, 64, 8, 14, 14)),
    "LSTM of 512, 50 steps": (lambda: nn.LSTM(512, 512), (50, 1, 512)),
    "GRU of 512, 50 steps": (lambda: nn.GRU(512, 512), (50, 1, 512)),
    "GRU of 512, one step": (lambda: nn.GRU(512, 512), (1, 1, 512)),
}
#: The time that each layer is given, for at least ``ROUNDS`` rounds.
SECONDS, ROUNDS = 0.6, 7


def seconds(layer: nn.Module, x: Tensor) -> float:
    start = time.perf_counter()
    layer(x)
    return time.perf_counter() - start


@torch.no_grad()
def main() -> None:
    for label, (build, shape) in LAYERS.items():
        layers, x = [build().eval()], torch.randn(shape)
        for bits in (8, 4):
            layers.append(copy.deepcopy(layers[0]))
            stow.quantize_(layers[-1], {"**": stow.IntxConfig(bits)})
        rounds: list[list[float]] = []
        while len(rounds) <= ROUNDS or sum(map(sum, rounds[1:])) < SECONDS:
            rounds.append([seconds(layer, x) for layer in layers])
        del rounds[0]  # it warmed up
        row = {"Layer": label, "float32 (ms)": f"{1000 * statistics.median(each[0] for each in rounds):.3g}"}
        for i, column in enumerate(("8 bits", "4 bits"), 1):
            row[column] = f"{statistics.median(each[0] / each[i] for each in rounds):.2f}"
        results.record("convolutions", row)


if __name__ == "__main__":
    main()
