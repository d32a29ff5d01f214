"""Decoding SmolLM2-135M in eager transformers, and the memory it takes."""

import functools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download

import torchstow as stow
from benchmarks import results
from torchstow import lab

NAME = "HuggingFaceTB/SmolLM2-135M"
PROMPT = "The capital of France is"


def load(path: Path | str, dtype: torch.dtype | None = None) -> Any:
    config = transformers.AutoConfig.from_pretrained(NAME)
    return stow.load_model(lambda: transformers.LlamaForCausalLM(config), path, dtype=dtype, mmap=True).eval()


def original(dtype: torch.dtype) -> Any:
    return load(hf_hub_download(NAME, "model.safetensors"), dtype)


def quantized_file(folder: Path) -> Path:
    path = folder / "smollm2-4bit.pt"
    if not path.exists():
        model = original(torch.float32)
        stow.quantize_(model, stow.IntxConfig(bits=4, group_size=32))
        stow.save(model, path)
    return path


def _prompt() -> list[int]:
    return transformers.AutoTokenizer.from_pretrained(NAME)(PROMPT).input_ids


def _generate_rate(model: Any, prompt: list[int], count: int) -> float:
    """Tokens a second through ``generate``, not counting the prompt."""
    times = []

    def note_time(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        times.append(time.perf_counter())
        return scores

    options = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0, "logits_processor": [note_time]}
    model.generate(torch.tensor([prompt]), max_new_tokens=count + 1, **options)
    return (len(times) - 1) / (times[-1] - times[0])


def _race(table: str, contenders: dict[str, Callable[[], float]], ours: str, rounds: int) -> None:
    """Record median rates, and each contender's rate as a multiple of that of ``ours`` in the same round."""
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds + 1):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            rates[name].append(contenders[name]())
    for name, (_warm_up, *theirs) in rates.items():
        ratios = sorted(b / a for a, b in zip(rates[ours][1:], theirs, strict=True))
        spread = f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        row = {"Method": name, "Tokens a second": f"{statistics.median(theirs):.1f}"}
        results.record(table, row | {"Speed beside the first row": "" if name == ours else spread})


def eager(folder: Path, rounds: int) -> None:
    print("model.generate(), 16 tokens")
    models = {
        "4 bits, fp32 activations": load(quantized_file(folder)),
        "4 bits, bf16 activations": load(quantized_file(folder), torch.bfloat16),
        "bf16": original(torch.bfloat16),
        "fp32": original(torch.float32),
    }
    prompt = _prompt()
    contenders = {
        name: functools.partial(_generate_rate, model, prompt, 16) for name, model in models.items()
    }
    _race("decode-eager", dict(contenders), "4 bits, fp32 activations", rounds)


def memory(folder: Path, rounds: int) -> None:
    path, prompt = quantized_file(folder), _prompt()

    def warm_up() -> None:
        """Run a toy of the same class, so that lazy imports are not counted as weights."""
        config = transformers.AutoConfig.from_pretrained(NAME, num_hidden_layers=1, vocab_size=64)
        toy = transformers.LlamaForCausalLM(config)
        stow.quantize_(toy, stow.IntxConfig())
        _generate_rate(toy, [1, 2], 2)

    def load_and_run() -> Any:
        model = load(path)
        _generate_rate(model, prompt, 8)
        return model

    usage = lab.probe(load_and_run, setup=warm_up)
    print(
        f"loading and generating 8 tokens adds {usage.anonymous / 2**20:.1f} MiB of anonymous memory, "
        f"and {usage.file_backed / 2**20:.1f} MiB backed by the file"
    )
