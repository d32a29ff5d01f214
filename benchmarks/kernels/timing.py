"""Interleaved timing of layers whose weights come from memory, not from a cache."""

import math
import operator
import random
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from benchmarks.kernels.layers import Pass, Runner

PASS_BYTES = 128e6  # of weights, in a pass of one token
MOST_COPIES = 256
SLOW_SECONDS = 1.0  # a contender that has used this much on a case sits out its remaining rounds

Contenders = Mapping[str, tuple[Callable[[Tensor, int], Runner | None], float]]
Times = dict[str, list[float]]  # for each contender, the seconds a call in each round


class Memory:
    """A buffer much larger than the cache. Reading it empties the cache, and measures the bandwidth."""

    def __init__(self, size: int = 256 << 20) -> None:
        self.buffer = torch.ones(size // 4)
        self.readings: dict[str, list[float]] = {"sum": [], "max": [], "dot": []}

    def sweep(self) -> None:
        how = min(self.readings, key=lambda name: len(self.readings[name]))
        start = time.perf_counter()
        if how == "dot":
            torch.dot(*self.buffer.chunk(2))
        else:
            getattr(self.buffer, how)()
        self.readings[how].append(self.buffer.nbytes / (time.perf_counter() - start))

    def bandwidth(self) -> float:
        """Bytes a second since the last call: the median of whichever way of reading was fastest."""
        best = max(statistics.median(readings) for readings in self.readings.values() if readings)
        self.readings = {how: [] for how in self.readings}
        return best


def compare(
    contenders: Contenders, shape: tuple[int, int], token_counts: Sequence[int], memory: Memory, rounds: int
) -> Iterator[tuple[int, Times]]:
    """For each number of tokens, the times of every contender that takes the shape."""
    weight = torch.randn(shape)
    built: dict[tuple[str, int], Runner | None] = {}
    for tokens in token_counts:
        x = torch.randn(tokens, shape[1])
        expected = x[-1] @ weight.T
        passes = {}
        for name, (build, weight_bytes) in contenders.items():
            # More tokens make a call longer, so fewer copies make a pass; the sweep keeps them cold.
            copies = math.ceil(min(PASS_BYTES / (weight.numel() * weight_bytes), MOST_COPIES) / tokens)
            if name == "torchao":  # a hundred times slower than the rest
                copies = math.ceil(copies / 16)
            if (name, copies) not in built:
                built[name, copies] = build(weight, copies)
            if runner := built[name, copies]:
                passes[name] = runner(x), copies
                _check(name, runner(x[-1:]), expected)
        yield tokens, _race(passes, memory, rounds * 3 if tokens == 1 else rounds)  # short passes are noisier


def _check(name: str, run: Pass, expected: Tensor) -> None:
    """A contender that was set up wrongly could be fast for that reason."""
    similarity = torch.cosine_similarity(torch.as_tensor(run())[0].float(), expected, dim=0)
    if not similarity > 0.6:  # 1 bit gives about 0.8
        raise RuntimeError(f"{name} does not compute the layer: its cosine similarity is {similarity:.2f}")


def _race(passes: Mapping[str, tuple[Pass, int]], memory: Memory, rounds: int) -> Times:
    seconds: Times = {name: [] for name in passes}
    order = random.Random(0)  # whoever follows ONNX Runtime runs about 2% slower on a tiny layer
    for _ in range(rounds):
        for name, (run, _) in order.sample(list(passes.items()), len(passes)):
            if sum(seconds[name]) > SLOW_SECONDS:
                continue
            memory.sweep()
            if name == "ONNX Runtime":  # it has its own threads, so wait until PyTorch's stop spinning
                time.sleep(0.02)
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return {name: [each / copies for each in seconds[name]] for name, (_, copies) in passes.items()}


def medians(times: Times) -> dict[str, float]:
    return {name: statistics.median(rounds) for name, rounds in times.items()}


def lead(ours: list[float], others: Iterable[list[float]]) -> float:
    """The median of another's time over ours, round by round, for whichever other comes closest."""
    return min(statistics.median(map(operator.truediv, theirs, ours)) for theirs in others)
