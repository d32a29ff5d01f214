"""The checks for the track "Loading big models"."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import torchstow as stow
from torchstow.lab.exercises import checker
from torchstow.lab.memory import probe
from torchstow.lab.model import Transformer, tokens
from torchstow.lab.plots import human


@checker
def check_largest(largest: Callable[[Path], Any], *, path: Path) -> None:
    expected = stow.load(path, key="embed.weight").max().item()
    assert largest(path) == expected, 'Return the max() of "embed.weight".'
    peak = probe(largest, path).peak
    assert peak < 0.5 * path.stat().st_size, (
        f"The value is right, but finding it took {human(peak)}. Map the file."
    )


@checker
def check_repair(
    repair: Callable[[Transformer], Any], *, assigned: Callable[[], Transformer], original: Transformer
) -> None:
    repair(model := assigned())
    assert not model.frequencies.is_meta, "model.frequencies is still on meta. Give it real values."
    assert model.head.weight is model.embed.weight, "The head and the embedding are still two Parameters."
    assert torch.equal(model(tokens()), original(tokens())), "The frequencies have the wrong values."


@checker
def check_dtype(dtype: torch.dtype) -> None:
    assert dtype in (torch.float16, torch.bfloat16), "Choose between torch.float16 and torch.bfloat16."
    assert torch.tensor(1e-10).to(dtype) > 0, "It becomes zero in that one. You need range here, not digits."


@checker
def check_merged(path: str | Path, *, shards: Path) -> None:
    assert stow.inspect(path).format == "zip", "Convert to a name that ends in .pt, without max_shard_size."
    assert stow.diff(shards, path) == [], "Its values differ from the shards'."
