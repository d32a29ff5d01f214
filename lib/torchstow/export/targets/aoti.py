"""The ``"aoti"`` target: the ``"torch"`` target's program, compiled to a shared library by AOTInductor."""

import os
import shutil
import sys
from pathlib import Path

from torch import nn

from torchstow._torch import export
from torchstow.errors import ExportError
from torchstow.export.checks import Runner
from torchstow.export.targets.pt2 import (
    CPU_ONLY,
    ROUNDING,
    SUFFIX,
    archive_file,
    convolution,
    embedding,
    linear,
    notes,
)
from torchstow.export.trace import Traced

__all__ = ["CPU_ONLY", "ROUNDING", "SUFFIX", "convolution", "embedding", "linear", "load", "prepare", "write"]


def prepare(model: nn.Module) -> None:
    compiler = os.environ.get("CXX", {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++"))
    if not shutil.which(compiler):
        raise ExportError(
            f"AOTInductor needs a C++ compiler, and {compiler!r} was not found. Install one, name it in the "
            f"environment variable CXX, or use target='torch', which compiles nothing."
        )


def write(traced: Traced, path: Path) -> list[str]:
    with archive_file(path) as file:
        export.compile_package(traced.program, file)
    return notes(traced)


def load(path: Path) -> Runner:
    with open(path, "rb") as file:
        model = export.load_package(file)
    return lambda inputs: export.leaves(model(*inputs.args, **inputs.kwargs))
