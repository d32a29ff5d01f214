"""The ``"torch"`` target: a ``torch.export`` archive that calls Torchstow's operators on packed tensors."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.fx import Node

from torchstow._torch import export
from torchstow.export.checks import Rounding, Runner
from torchstow.export.lowering import Builder, Weight
from torchstow.export.trace import Inputs, Traced

SUFFIX = ".pt2"
CPU_ONLY = False
ROUNDING = Rounding.GROUPS


def prepare(model: nn.Module) -> None:
    """This target needs nothing but torch."""


def linear(add: Builder, weight: Weight, x: Node, bias: Node | None) -> Node:
    return _call(add, weight, "linear", x, *_packed(add, weight), bias, *_geometry(weight))


def embedding(add: Builder, weight: Weight, indices: Node) -> Node:
    return _call(add, weight, "embedding", indices, *_packed(add, weight), *_geometry(weight))


def convolution(add: Builder, weight: Weight, call: Node) -> None:
    """As in eager, the kernel unpacks the weight for a float convolution."""


def _call(add: Builder, weight: Weight, op: str, *args: Any) -> Node:
    if (scales := weight.tensor.input_scales) is not None:
        args = (*args, add.constant(weight, "input_scales", scales.detach))
    return add(getattr(torch.ops.torchstow, op).default, *args)


def _packed(add: Builder, weight: Weight) -> list[Node | None]:
    parts: dict[str, Any] = {name: getattr(weight.tensor, name) for name in ("codes", "scales", "zeros")}
    return [None if part is None else add.constant(weight, name, part.detach) for name, part in parts.items()]


def _geometry(weight: Weight) -> tuple[int, ...]:
    return weight.tensor.config.bits, weight.tensor.config.group_size or 0, *weight.size


def notes(traced: Traced) -> list[str]:
    if not any(weight.uses for weight in traced.weights):
        return []
    return ["It calls Torchstow's kernels: import torchstow before loading it."]


class _ArchiveFile(io.BufferedWriter):
    """Keeps a failed write's error for later. PyTorch's zip writer would abort the process on it."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        if self.error is None:
            try:
                return super().write(data)
            except OSError as error:
                self.error = error
        return len(data)


@contextmanager
def archive_file(path: Path) -> Iterator[io.BufferedWriter]:
    """A file for PyTorch to write an archive into."""
    with _ArchiveFile(io.FileIO(path, "w")) as file:
        try:
            yield file
        finally:
            if file.error:
                raise file.error


def write(traced: Traced, path: Path) -> list[str]:
    # An archive holds its example inputs, which may be private. What reads them needs only their shapes.
    program = traced.program
    program.example_inputs = tuple(Inputs(*program.example_inputs).map(torch.zeros_like))
    with archive_file(path) as file:
        torch.export.save(program, file)
    return notes(traced)


def load(path: Path) -> Runner:
    with open(path, "rb") as file:
        module = torch.export.load(file).module()
    return lambda inputs: export.leaves(module(*inputs.args, **inputs.kwargs))
