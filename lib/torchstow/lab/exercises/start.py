"""The checks for the track "Start here"."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import torchstow as stow
from torchstow.lab.exercises import checker


def _has_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> bool:
    state = model.state_dict()
    return state.keys() == weights.keys() and all(torch.equal(state[k].cpu(), weights[k]) for k in state)


@checker
def check_reload(reload: Callable[[Path], Any], *, path: Path) -> None:
    model = reload(path)
    assert isinstance(model, nn.Module), "Return the model itself. Make one with build()."
    assert _has_weights(model, torch.load(path)["model"]), 'Load the weights: they are under the key "model".'
    assert not model.training, "The weights are right, but dropout is still on."


@checker
def check_best(model: Any, *, run: stow.Run) -> None:
    assert isinstance(model, nn.Module), 'Give the model itself. start()["model"] makes one to fill.'
    assert run.best is not None, "This run has no scores. Run the cells above again."
    assert _has_weights(model, stow.load(run.path(run.best), key="model")), "Load the step finished.best."
    assert not model.training, "The weights are right, but dropout is still on."


@checker
def check_averaged(averaged: Callable[[list[Path]], Any]) -> None:
    def mean_of(weights: Tensor) -> Tensor:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            paths = [Path(folder, f"{step}.pt") for step in range(len(weights))]
            for path, weight in zip(paths, weights, strict=True):
                torch.save({"model": {"weight": weight.clone()}}, path)
            result = averaged(paths)
            assert list(result) == ["weight"], 'Return one state dict, with the keys of what is in "model".'
            return result["weight"].double()

    weights = 1 + torch.rand(20, 256, generator=torch.Generator().manual_seed(0)) / 20
    assert mean_of(weights).allclose(weights.double().mean(0)), "Add them up, and divide by their number."
    halves = weights.bfloat16()
    one_rounding = 0.51 * torch.finfo(torch.bfloat16).eps
    assert (mean_of(halves) - halves.double().mean(0)).abs().max() < one_rounding, (
        "That is right for float32. With bfloat16 weights each sum is rounded, and the small differences are "
        "lost. Add them up in a wider dtype."
    )


@checker
def check_column(as_it_is: int, after_contiguous: int, *, table: Tensor) -> None:
    assert as_it_is == table.numel(), "A column is a view. What does torch.save write for a view?"
    assert after_contiguous == len(table), "Unlike a row, a column has gaps between its values."


@checker
def check_open_anywhere(open_anywhere: Callable[[Path], Any], *, path: Path) -> None:
    try:
        loaded = open_anywhere(path)
    except RuntimeError as error:
        if "deserialize" in str(error):
            raise AssertionError("Tell torch.load where the tensors should go.") from None
        raise
    assert isinstance(loaded, dict), "Return what torch.load gives."
    assert loaded["weight"].is_cpu, "Not every machine has that device. Which one do they all have?"
