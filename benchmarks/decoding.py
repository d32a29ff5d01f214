"""``Decoder`` at 4 bits: beside other runtimes, with a batch, and with guesses.

python -m benchmarks.decoding [peers] [large] [batch] [guessing]

All parts run by default. ``make bench BENCH=decoding`` installs the peers first.
"""

import argparse
import itertools
import operator
import random
import statistics
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers

import torchstow as stow
from benchmarks import llama, prompts, random_llama, results, runtimes, smollm
from benchmarks.kernels.timing import Memory
from benchmarks.runtimes import Timer, timer_of
from torchstow.hf import TorchstowConfig
from torchstow.llm import tokenizing

MAX_LENGTH, NEW_TOKENS, PROMPT, BATCH = 2304, 16, 512, 8
#: Products of bytes that a core can start in a cycle, with the widest instruction that a path uses.
PEAK = {"avx2": 64, "avx512": 128, "avx512_vnni": 128, "amx": 1024}

one_billion = cache(partial(random_llama.build, "1B"))


def summary(ratios: list[float]) -> str:
    spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
    return f"{statistics.median(ratios):.2f}{spread}"


def decoding_rate(timer: Timer, prompt: list[int]) -> float:
    times = timer(prompt, NEW_TOKENS + 1)
    return NEW_TOKENS / (times[-1] - times[0])


def prompt_rate(timer: Timer) -> float:
    prompt = torch.randint(40_000, (PROMPT,)).tolist()  # a new one, so that no cache has any of it
    start = time.perf_counter()
    return PROMPT / (timer(prompt, 1)[0] - start)


_TEXT = torch.randint(40_000, (2000,)).tolist()
TASKS: dict[str, Callable[[Timer], float]] = {
    "After 5 tokens": partial(decoding_rate, prompt=_TEXT[:5]),
    "After 2,000 tokens": partial(decoding_rate, prompt=_TEXT),
    f"A prompt of {PROMPT}": prompt_rate,
}


def peers(rounds: int) -> None:
    file = random_llama.as_gguf(model := one_billion(), "1B")
    timers = {
        "llama.cpp": timer_of(llama.Llama(file, MAX_LENGTH).stream),
        "llama.cpp, flash attention": timer_of(llama.Llama(file, MAX_LENGTH, flash_attention=True).stream),
    }
    for size in (32, 128, 256):
        timers[f"ONNX Runtime GenAI, groups of {size}"] = runtimes.onnxruntime("1B", size, MAX_LENGTH)
    timers["OpenVINO GenAI, groups of 128"] = runtimes.openvino("1B", 128)
    timers["OpenVINO GenAI, per channel"] = runtimes.openvino("1B", -1)
    for task in TASKS:
        race("decoding", model, timers, task, rounds)


def large(rounds: int) -> None:
    """The other peers' converters would need the 8B model in float, which takes too much memory."""
    peer = llama.Llama(
        random_llama.as_gguf(model := random_llama.build("8B"), "8B"), 1024, flash_attention=True
    )
    for task in ("After 5 tokens", f"A prompt of {PROMPT}"):
        race("decoding-8B", model, {"llama.cpp, flash attention": timer_of(peer.stream)}, task, rounds)


def race(table: str, model: Any, others: dict[str, Timer], task: str, rounds: int) -> None:
    """Fill one column of a table. The contenders take turns, and every other round in reverse."""
    decoder, memory, measure = stow.Decoder(model, MAX_LENGTH, guess=False), Memory(), TASKS[task]
    timers = {"Decoder": timer_of(partial(decoder.stream, stop=())), **others}
    is_prompt, rates = measure is prompt_rate, {name: list[float]() for name in timers}
    for timer in [] if is_prompt else timers.values():  # which fills its cache
        measure(timer)
    for turn in range(-(-rounds // 3) if is_prompt else rounds):
        memory.sweep()
        for name in list(timers)[:: -1 if turn % 2 else 1]:
            time.sleep(0.3)  # until the last one's threads have stopped spinning
            rates[name].append(measure(timers[name]))
    medians = {name: statistics.median(measured) for name, measured in rates.items()}
    cells = {name: f"{rate:.1f}" for name, rate in medians.items()}
    fastest = max(others, key=medians.__getitem__)
    cells[results.LEAD] = summary([*map(operator.truediv, rates["Decoder"], rates[fastest])])
    if is_prompt:
        cells["Share of the limit"] = share_of_peak(model, medians["Decoder"])
    else:
        read = sum(weight.nbytes for weight in (*model.model.layers.parameters(), model.lm_head.weight))
        cells["Share of the limit"] = f"{medians['Decoder'] * read / memory.bandwidth():.0%} of bandwidth"
    for name, cell in cells.items():
        results.record(table, {"Runtime": name, task: cell})


def share_of_peak(model: Any, rate: float) -> str:
    if stow.kernel_path() not in PEAK:
        return ""
    products = sum(weight.numel() for weight in model.model.layers.parameters())
    peak = PEAK[stow.kernel_path()] * psutil.cpu_freq().current * 1e6 * torch.get_num_threads()
    return f"{rate * products / peak:.0%} of integer peak"


def batch(rounds: int) -> None:
    decoder = stow.Decoder(one_billion(), guess=False)

    def rate(texts: int) -> float:
        """With the time for the prompts, which have one token each."""
        start = time.perf_counter()
        decoder.generate_batch([[i] for i in range(texts)], 2 * NEW_TOKENS, stop=())
        return texts * 2 * NEW_TOKENS / (time.perf_counter() - start)

    alone, together = zip(*[(rate(1), rate(BATCH)) for _ in range(rounds)], strict=True)
    row = {"Texts": str(BATCH), "One at a time": f"{statistics.median(alone):.1f}"}
    row |= {"As a batch": f"{statistics.median(together):.1f}"}
    results.record("decoding-batch", row | {"Ratio": summary([*map(operator.truediv, together, alone)])})


def four_bits(size: str) -> Any:
    load = transformers.AutoModelForCausalLM.from_pretrained
    config = TorchstowConfig(stow.IntxConfig(bits=4))

    def write(folder: Path) -> None:
        load(smollm.name(size), quantization_config=config, dtype=torch.float32).save_pretrained(folder)

    return load(smollm.kept(f"{size}-4-bits", write))


def writing_times(decoders: dict[str, stow.Decoder], prompt: list[int]) -> tuple[int, dict[str, float]]:
    """The tokens of an answer, and each one's seconds. They take turns, and the prompt is not timed."""
    streams = {name: decoder.stream(prompt, 128, temperature=0) for name, decoder in decoders.items()}
    texts = {name: [next(stream)] for name, stream in streams.items()}
    seconds = dict.fromkeys(streams, 0.0)
    for _ in range(128 // 8):
        for name in random.sample([*streams], len(streams)):
            start = time.perf_counter()
            texts[name] += itertools.islice(streams[name], 8)
            seconds[name] += time.perf_counter() - start
    if len(set(map(tuple, texts.values()))) > 1:
        raise RuntimeError("guessing changed the text")
    return len(texts["Without"]) - 1, seconds


def guessing(rounds: int) -> None:
    model, tokenizer = four_bits("360M"), smollm.tokenizer("360M")
    ways = {"Without": False, "Guessing": True, "With a draft": four_bits("135M")}
    decoders = {name: stow.Decoder(model, guess=guess) for name, guess in ways.items()}
    tokens, times = {}, {}  # for each task. The times are a list of rounds.
    for task, request in (prompts.EDITS | prompts.FREE_WRITING).items():
        prompt = tokenizing.chat_tokens(tokenizer, [{"role": "user", "content": request}])
        (tokens[task], *_), times[task] = zip(
            *(writing_times(decoders, prompt) for _ in range(rounds)), strict=True
        )
    rows = {task: [task] for task in prompts.EDITS} | {"All five edits": [*prompts.EDITS]}
    for label, tasks in (rows | {task: [task] for task in prompts.FREE_WRITING}).items():
        total = {way: [sum(times[task][i][way] for task in tasks) for i in range(rounds)] for way in ways}
        rate = sum(tokens[task] for task in tasks) / statistics.median(total["Without"])
        row = {"Task": label, "Without": f"{rate:.1f}"}
        for way in ("Guessing", "With a draft"):
            row[way] = summary([*map(operator.truediv, total["Without"], total[way])])
        results.record("guessing", row)


def main() -> None:
    parts = {part.__name__: part for part in (peers, large, batch, guessing)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="part", help=", ".join(parts))
    parser.add_argument("--rounds", type=int, default=9, help="of short tasks; long ones get a third")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    print(llama.features())
    for name in options.parts or parts:
        parts[name](options.rounds)


if __name__ == "__main__":
    main()
