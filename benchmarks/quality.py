"""KL divergence from float32 and file size of quantized SmolLM2, beside llama.cpp and torchao.

python -m benchmarks.quality [135M | 360M] [--only PATTERN]
"""

import argparse
import copy
import re
import tempfile
import time
from collections.abc import Callable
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
#: For SmolLM2-135M: the sizes of llama.cpp's "pure Q4_0" and "IQ4_NL".
BUDGETS = {"shrink_ to 78 MB": ("78MB", None), "shrink_ to 92 MB of GGUF, run by llama.cpp": ("92MB", "gguf")}

#: What a method returns: a model, and the size of its file.
Made = tuple[Callable[[Tensor], Any], int]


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
    return model, path.stat().st_size


def by_llama_cpp(size: str, scratch: Path, kind: str, weighted: bool) -> Made:
    matrix = importance(size) if weighted else None
    path = llama.quantize(smollm.float_gguf(size), scratch / "model.gguf", kind, matrix)
    return llama.Llama(path, WINDOW), path.stat().st_size


def without_data(size: str, scratch: Path, bits: int) -> Made:
    stow.quantize_(model := smollm.load(size), {"**": IntxConfig(bits)})
    return model, saved_size(model, scratch)


def shrunk(size: str, scratch: Path, budget: str, target: Any) -> Made:
    """As a user would call it, and timed."""
    model, start, cpu_start = smollm.load(size), time.perf_counter(), time.process_time()
    hf.shrink_(model, size=budget, target=target)
    seconds = {"CPU seconds": f"{time.process_time() - cpu_start:.0f}"}
    if torch.get_num_threads() == 2:
        seconds["Seconds on two cores"] = f"{time.perf_counter() - start:.0f}"
    results.record("quantizing-time", {"Budget": budget + " of GGUF" * bool(target)} | seconds)
    if target:
        path = smollm.as_gguf(model, size, scratch / "model.gguf")
        return llama.Llama(path, WINDOW), path.stat().st_size
    model.save_pretrained(scratch)
    return model, (scratch / "model.safetensors").stat().st_size


def methods(size: str) -> dict[str, Callable[[str, Path], Made]]:
    found: dict[str, Callable[[str, Path], Made]] = {
        "torchao, symmetric": partial(by_torchao, zero_point=False),
        "torchao, zero points": partial(by_torchao, zero_point=True),
    }
    for kind in LLAMA_TYPES:
        found[f"llama.cpp {kind}"] = partial(by_llama_cpp, kind=kind, weighted=False)
        if kind != "Q8_0":  # which makes no use of one
            found[f"llama.cpp {kind}, importance matrix"] = partial(by_llama_cpp, kind=kind, weighted=True)
    for bits in (4, 5, 8):
        found[f"{bits} bits, no data"] = partial(without_data, bits=bits)
    for label, (budget, target) in BUDGETS.items() if size == "135M" else ():
        found[label] = partial(shrunk, budget=budget, target=target)
    return found


def compare(size: str, only: str) -> None:
    batches = quality.token_batches(smollm.tokenizer(size), quality.evaluation_text(), WINDOWS, WINDOW)
    reference = quality.log_probabilities(smollm.load(size), batches)
    for label, method in methods(size).items():
        if re.search(only, label):
            with tempfile.TemporaryDirectory() as scratch:
                model, nbytes = method(size, Path(scratch))
                kl, top1 = quality.agreement(model, batches, reference)
            row = {"Method": label, "File (MB)": f"{nbytes / 1e6:.1f}", "KL": f"{kl:#.3g}"}
            results.record(f"quality-{size}", row | {"Same top token": f"{top1:.1%}"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=["135M"])
    parser.add_argument("--only", default="", help="run only the methods whose names match this expression")
    arguments = parser.parse_args()
    for size in arguments.sizes:
        compare(size, arguments.only)


if __name__ == "__main__":
    main()
