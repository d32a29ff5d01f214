"""``Decoder`` at 4 bits: beside other runtimes, with a batch, and with guesses.

python -m benchmarks.decoding [peers] [batch] [guessing]

All parts run by default. The peers are llama-cpp-python, compiled for the machine, and openvino-genai.
"""

import argparse
import itertools
import operator
import statistics
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import psutil
import torch
import transformers

import torchstow as stow
from benchmarks import llama, random_llama, results, runtimes, smollm
from benchmarks.kernels.timing import Memory
from benchmarks.runtimes import Timer, timer_of
from torchstow.hf import TorchstowConfig
from torchstow.llm import tokenizing

MAX_LENGTH, NEW_TOKENS, PROMPT, BATCH = 2304, 16, 512, 8
#: Products of bytes that a core can start in a cycle, with the widest instruction that a path uses.
PEAK = {"avx2": 64, "avx512": 128, "avx512_vnni": 128, "amx": 1024}

PROSE = (
    "The harbour town woke slowly in winter. Before sunrise the fishermen walked down to there boats, "
    "carrying lamps and flasks of tea, and the baker opened her shutters to let the heat escape. By eight "
    "the children were climbing the hill to school, past the old lighthouse, which had not been lit for "
    "twenty years. Most visiters came in summer and saw none of this. They bought postcards, ate ice cream "
    "on the pier, and left on the evening train, convinced that nothing ever happend there."
)
REQUESTS = {
    "Replacing a word": f"{PROSE}\n\nRepeat that text word for word, but with 'bus' in place of 'train'.",
    "Correcting a text": f"Correct the spelling of this text. Change nothing else.\n\n{PROSE}",
    "Writing a story": "Write a short story about a robot that learns to paint.",
}

one_billion = cache(random_llama.build)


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


def peers(rounds: int) -> None:
    print(llama.features())
    model, memory = one_billion(), Memory()
    file, decoder = random_llama.as_gguf(model), stow.Decoder(model, MAX_LENGTH, guess=False)
    timers = {
        "Decoder": timer_of(partial(decoder.stream, stop=())),
        "llama.cpp": timer_of(llama.Llama(file, MAX_LENGTH).stream),
        "llama.cpp, flash attention": timer_of(llama.Llama(file, MAX_LENGTH, flash_attention=True).stream),
        "OpenVINO GenAI": runtimes.openvino(file),
    }
    text = torch.randint(40_000, (2000,)).tolist()
    tasks: dict[str, Callable[[Timer], float]] = {
        "After 5 tokens": partial(decoding_rate, prompt=text[:5]),
        "After 2,000 tokens": partial(decoding_rate, prompt=text),
        f"A prompt of {PROMPT}": prompt_rate,
    }
    for task, measure in tasks.items():
        is_prompt, rates = measure is prompt_rate, {name: list[float]() for name in timers}
        for timer in [] if is_prompt else timers.values():  # which fills its cache
            measure(timer)
        for turn in range(-(-rounds // 3) if is_prompt else rounds):
            memory.sweep()
            for name in list(timers)[:: -1 if turn % 2 else 1]:
                time.sleep(0.05)  # until the last one's threads have stopped spinning
                rates[name].append(measure(timers[name]))
        medians = {name: statistics.median(measured) for name, measured in rates.items()}
        best = max(medians.keys() - {"Decoder"}, key=medians.__getitem__)
        row = {"Task": task, **{name: f"{rate:.1f}" for name, rate in medians.items()}}
        row["Lead"] = summary([*map(operator.truediv, rates["Decoder"], rates[best])])
        if is_prompt:
            row["Share of the limit"] = share_of_peak(model, medians["Decoder"])
        else:
            weights = sum(weight.nbytes for weight in model.parameters())
            row["Share of the limit"] = (
                f"{medians['Decoder'] * weights / memory.bandwidth():.0%} of bandwidth"
            )
        results.record("decoding", row)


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

    alone, together = zip(*[(rate(1), rate(BATCH)) for _ in range(-(-rounds // 3))], strict=True)
    row = {"Texts": str(BATCH), "One at a time": f"{statistics.median(alone):.1f}"}
    row |= {"As a batch": f"{statistics.median(together):.1f}"}
    results.record("decoding-batch", row | {"Ratio": summary([*map(operator.truediv, together, alone)])})


def four_bits(size: str) -> Any:
    load = transformers.AutoModelForCausalLM.from_pretrained
    if not (folder := smollm.kept(f"{size}-4-bits")).exists():
        config = TorchstowConfig(stow.IntxConfig(bits=4))
        load(smollm.name(size), quantization_config=config, dtype=torch.float32).save_pretrained(folder)
    return load(folder)


def writing_rates(decoders: dict[str, stow.Decoder], prompt: list[int]) -> dict[str, float]:
    """All write the same answer, and take turns every few tokens. The prompt is not timed."""
    streams = {name: decoder.stream(prompt, 128, temperature=0) for name, decoder in decoders.items()}
    texts = {name: [next(stream)] for name, stream in streams.items()}
    seconds = dict.fromkeys(streams, 0.0)
    for _ in range(128 // 8):
        for name, stream in streams.items():
            start = time.perf_counter()
            texts[name] += itertools.islice(stream, 8)
            seconds[name] += time.perf_counter() - start
    if len(set(map(tuple, texts.values()))) > 1:
        raise RuntimeError("guessing changed the text")
    return {name: (len(texts[name]) - 1) / seconds[name] for name in streams}


def guessing(rounds: int) -> None:
    model, tokenizer = four_bits("360M"), smollm.tokenizer("360M")
    ways = {"Without": False, "Guessing": True, "With a draft": four_bits("135M")}
    decoders = {name: stow.Decoder(model, guess=guess) for name, guess in ways.items()}
    for task, request in REQUESTS.items():
        prompt = tokenizing.chat_tokens(tokenizer, [{"role": "user", "content": request}])
        measured = [writing_rates(decoders, prompt) for _ in range(-(-rounds // 3))]
        row = {"Task": task, "Without": f"{statistics.median(each['Without'] for each in measured):.1f}"}
        for name in ("Guessing", "With a draft"):
            row[name] = summary([each[name] / each["Without"] for each in measured])
        results.record("guessing", row)


def main() -> None:
    parts = {part.__name__: part for part in (peers, batch, guessing)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="part", help=", ".join(parts))
    parser.add_argument("--rounds", type=int, default=9, help="of short tasks; long ones get a third")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    for name in options.parts or parts:
        parts[name](options.rounds)


if __name__ == "__main__":
    main()
