"""The checks for the track "Many machines"."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import torchstow as stow
from torchstow.lab.exercises import checker


@checker
def check_snapshot(snapshot: Callable[[dict[str, Any]], Any]) -> None:
    bias, losses = torch.zeros(2), [0.9]
    copied = snapshot({"model": {"bias": bias}, "losses": losses})
    bias += 1
    losses.append(0.7)
    assert not copied["model"]["bias"].any(), "The tensors are still the model's own, one level further down."
    assert copied["losses"] == [0.9], "Training appends to its lists, too."


@checker
def check_share(share: float, *, checkpoint: Path) -> None:
    report = stow.inspect(checkpoint)
    moments = sum(tensor.nbytes for tensor in report.tensors if "exp_avg" in tensor.name)
    assert 0 <= share <= 1, "Give a number between 0 and 1."
    assert abs(share - moments / report.memory_bytes) < 0.04, (
        "AdamW keeps two numbers for each weight. The gradients were cleared before the save."
    )
