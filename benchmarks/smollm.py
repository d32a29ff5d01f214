"""The SmolLM2 models that several benchmarks use. Files that take minutes to make are kept in build/."""

import tempfile
from collections.abc import Callable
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


def kept(file: str, write: Callable[[Path], object]) -> Path:
    """A file or folder in build/, which ``write`` makes if it is missing. An unfinished one is never kept."""
    (folder := results.ROOT / "build" / "benchmarks").mkdir(parents=True, exist_ok=True)
    if not (path := folder / file).exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            write(unfinished := Path(scratch, file))
            unfinished.rename(path)
    return path


def as_gguf(model: Any, size: str, path: Path) -> Path:
    return stow.export(model, torch.arange(1, 9)[None], path, target="gguf", tokenizer=tokenizer(size)).path


def float_gguf(size: str) -> Path:
    return kept(f"{size}-float.gguf", lambda path: as_gguf(load(size), size, path))
