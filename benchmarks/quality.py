"""KL divergence from float32 and file size of quantized SmolLM2, beside llama.cpp and torchao.

python -m benchmarks.quality [135M] [360M] [--only PATTERN]
"""

import argparse
import copy
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torchstow as stow
from benchmarks import llama, results, smollm
from torchstow import IntxConfig, hf
from torchstow.lab import quality

WINDOWS, WINDOW = 8, 256
LLAMA_TYPES = ("pure Q4_0", "Q4_0", "IQ4_NL", "Q4_K_M", "Q8_0")
FOUR, FIVE = IntxConfig(4, 64, rotate=True), IntxConfig(5, 64, rotate=True)
ROTATED: dict[str, Any] = {f"{bits} bits": IntxConfig(bits, rotate=True) for bits in (4, 5, 8)} | {
    "4 and 5 bits": {"*": FOUR, "k_proj": FIVE, "v_proj": FIVE, "o_proj": FIVE, "lm_head": FIVE}
}

#: A method yields, for each of its rows, what to add to its name, a model and the size of its file.
Made = Iterator[tuple[str, Callable[[Tensor], Any], int]]


def saved_size(model: Any, scratch: Path) -> int:
    """With whatever is still in float in the checkpoint's own dtype, which is bfloat16."""
    stow.save(stow.to_dtype(copy.deepcopy(model), torch.bfloat16), path := scratch / "model.pt")
    return path.stat().st_size


@cache
def own_text(size: str) -> list[Tensor]:
    return hf.sample_batches(smollm.load(size))


@cache
def importance(size: str) -> dict[str, Tensor]:
    return llama.importance(smollm.load(size), own_text(size))


def by_torchao(size: str, scratch: Path, zero_point: bool) -> Made:
    import torchao.quantization as ao

    config = ao.Int8DynamicActivationIntxWeightConfig(
        weight_dtype=torch.int4,  # type: ignore[attr-defined]
        weight_granularity=ao.PerGroup(32),
        weight_mapping_type=ao.MappingType.ASYMMETRIC if zero_point else ao.MappingType.SYMMETRIC,
    )
    ao.quantize_(narrow := smollm.load(size).bfloat16(), config)
    torch.save(narrow.state_dict(), path := scratch / "model.pt")
    ao.quantize_(model := smollm.load(size), config)
    yield "", model, path.stat().st_size


def by_llama_cpp(size: str, scratch: Path, kind: str, weighted: bool) -> Made:
    matrix = importance(size) if weighted else None
    path = llama.quantize(smollm.float_gguf(size), scratch / "model.gguf", kind, matrix)
    yield "", llama.Llama(path, WINDOW), path.stat().st_size


def without_data(size: str, scratch: Path, config: IntxConfig) -> Made:
    stow.quantize_(model := smollm.load(size), config)
    yield "", model, saved_size(model, scratch)


def calibrated(size: str, scratch: Path, recipe: Any) -> Made:
    stow.quantize_(model := smollm.load(size), recipe, calibration=own_text(size))
    yield "", model, saved_size(model, scratch)
    if recipe == IntxConfig():
        path = smollm.as_gguf(model, size, scratch / "model.gguf")
        yield ", run by llama.cpp", llama.Llama(path, WINDOW), path.stat().st_size


def recommended(size: str, scratch: Path) -> Made:
    """As a user would call it, and timed. The decoding benchmark gets the result."""
    model, start = smollm.load(size), time.perf_counter()
    hf.quantize_(model, smollm.RECOMMENDED)
    results.record("quantizing-time", {"Model": size, "Seconds": f"{time.perf_counter() - start:.0f}"})
    model.save_pretrained(smollm.kept(f"{size}-rotated"))
    yield "", model, saved_size(model, scratch)


def methods() -> dict[str, Callable[[str, Path], Made]]:
    found: dict[str, Callable[[str, Path], Made]] = {
        "torchao, symmetric": partial(by_torchao, zero_point=False),
        "torchao, zero points": partial(by_torchao, zero_point=True),
    }
    for kind in LLAMA_TYPES:
        found[f"llama.cpp {kind}"] = partial(by_llama_cpp, kind=kind, weighted=False)
        if kind != "Q8_0":  # which makes no use of one
            found[f"llama.cpp {kind}, importance matrix"] = partial(by_llama_cpp, kind=kind, weighted=True)
    for bits in (4, 5, 8):
        found[f"{bits} bits, no data"] = partial(without_data, config=IntxConfig(bits))
    found["4 bits, calibrated"] = partial(calibrated, recipe=IntxConfig())
    for name, recipe in ROTATED.items():
        found[f"{name}, rotated"] = recommended if name == "4 bits" else partial(calibrated, recipe=recipe)
    return found


def compare(size: str, only: str) -> None:
    batches = quality.token_batches(smollm.tokenizer(size), quality.evaluation_text(), WINDOWS, WINDOW)
    reference = quality.log_probabilities(smollm.load(size), batches)
    for label, method in methods().items():
        if re.search(only, label):
            with tempfile.TemporaryDirectory() as scratch:
                for suffix, model, nbytes in method(size, Path(scratch)):
                    kl, top1 = quality.agreement(model, batches, reference)
                    row = {"Method": label + suffix, "File (MB)": f"{nbytes / 1e6:.1f}", "KL": f"{kl:#.3g}"}
                    results.record(f"quality-{size}", row | {"Same top token": f"{top1:.1%}"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=smollm.SIZES)
    parser.add_argument("--only", default="", help="run only the methods whose names match this expression")
    arguments = parser.parse_args()
    for size in arguments.sizes:
        compare(size, arguments.only)


if __name__ == "__main__":
    main()
