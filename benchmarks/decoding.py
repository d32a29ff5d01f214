"""``Decoder`` on rotated 4-bit weights, beside llama.cpp.

python -m benchmarks.decoding [135M] [360M]
"""

import argparse
import itertools
import operator
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import transformers

import torchstow as stow
from benchmarks import llama, results, smollm
from benchmarks.kernels.timing import Memory
from torchstow.lab import quality

Stream = Callable[[list[int]], Iterator[int]]

MAX_LENGTH, NEW_TOKENS, PROMPT = 2048, 64, 512
READY = """
import sys, time, transformers, torchstow.hf
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
start = time.perf_counter()
torchstow.Decoder(model).generate([1, 2, 3], 2, stop=())
print(time.perf_counter() - start)
"""


def decoding_rate(stream: Stream, prompt: list[int]) -> float:
    next(tokens := stream(prompt))
    start = time.perf_counter()
    return len(list(itertools.islice(tokens, NEW_TOKENS))) / (time.perf_counter() - start)


def prompt_rate(stream: Stream, prompt: list[int]) -> float:
    next(stream([1, 2]))  # so that none of the prompt is in the cache
    start = time.perf_counter()
    next(stream(prompt))
    return len(prompt) / (time.perf_counter() - start)


def contenders(size: str, folder: Path) -> dict[str, Stream]:
    decoder = stow.Decoder(transformers.AutoModelForCausalLM.from_pretrained(folder), MAX_LENGTH)
    streams: dict[str, Stream] = {"Decoder": partial(decoder.stream, stop=(), temperature=0)}
    for kind in ("pure Q4_0", "Q4_0"):
        file = llama.quantize(smollm.float_gguf(size), smollm.kept(f"{size}-{kind}.gguf"), kind)
        for flash in (False, True):
            peer = llama.Llama(file, MAX_LENGTH, flash_attention=flash)
            streams[f"{kind}{', flash attention' * flash}"] = peer.stream
    return streams


def compare(size: str, rounds: int) -> None:
    folder, memory = smollm.rotated_folder(size), Memory()
    streams, text = contenders(size, folder), smollm.tokenizer(size)(quality.evaluation_text()[:20_000])
    tasks = {
        f"after {n:,} tokens": partial(decoding_rate, prompt=text["input_ids"][:n]) for n in (5, 1500)
    } | {f"a prompt of {PROMPT}": partial(prompt_rate, prompt=text["input_ids"][:PROMPT])}
    for task, measure in tasks.items():
        rates: dict[str, list[float]] = {name: [] for name in streams}
        for turn in range(rounds + 1):
            memory.sweep()
            for name in list(streams)[:: -1 if turn % 2 else 1]:
                rates[name].append(measure(streams[name]))
        rates = {name: measured[1:] for name, measured in rates.items()}  # the first round only warms up
        ours = rates.pop("Decoder")
        best = max(rates, key=lambda name: statistics.median(rates[name]))
        leads = sorted(map(operator.truediv, ours, rates[best]))
        share = statistics.median(ours) * (folder / "model.safetensors").stat().st_size / memory.bandwidth()
        row = {
            "Model, task": f"{size}, {task}",
            "Decoder": f"{statistics.median(ours):.0f}",
            "llama.cpp": f"{statistics.median(rates[best]):.0f}",
            "Its best setting": best,
            "Lead": f"{statistics.median(leads):.2f} ({leads[0]:.2f} to {leads[-1]:.2f})",
            "Share of bandwidth": f"{share:.0%}" if task.startswith("after") else "",
        }
        results.record("decoding", row)
    seconds = float(subprocess.run([sys.executable, "-c", READY, folder], capture_output=True).stdout)
    results.record("decoder-ready", {"Model": size, "Seconds": f"{seconds:.2f}"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=smollm.SIZES)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print(llama.features())
    for size in options.sizes:
        compare(size, options.rounds)


if __name__ == "__main__":
    main()
