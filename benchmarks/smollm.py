"""The SmolLM2 models that several benchmarks use. Files that take minutes to make are kept in build/."""

from pathlib import Path
from typing import Any

import torch
import transformers

import torchstow as stow
from benchmarks import results

SIZES = ("135M", "360M")
RECOMMENDED = {"**": stow.IntxConfig(bits=4, rotate=True)}

transformers.logging.disable_progress_bar()


def name(size: str) -> str:
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def load(size: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(name(size), dtype=torch.float32)


def tokenizer(size: str) -> Any:
    return transformers.AutoTokenizer.from_pretrained(name(size))


def kept(file: str) -> Path:
    (folder := results.ROOT / "build" / "benchmarks").mkdir(parents=True, exist_ok=True)
    return folder / file


def as_gguf(model: Any, size: str, path: Path) -> Path:
    return stow.export(model, torch.arange(1, 9)[None], path, target="gguf", tokenizer=tokenizer(size)).path


def float_gguf(size: str) -> Path:
    path = kept(f"{size}-float.gguf")
    return path if path.exists() else as_gguf(load(size), size, path)
