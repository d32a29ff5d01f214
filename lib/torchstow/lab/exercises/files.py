"""The checks for the track "Safe files"."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import torchstow as stow
from torchstow.lab.exercises import checker


@checker
def check_shapes(shapes: Callable[[Path], Any]) -> None:
    tensors = {"weight": torch.ones(30, 20), "bias": torch.ones(30)}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        stow.save(tensors, path := Path(folder, "cut-short.safetensors"))
        os.truncate(path, path.stat().st_size - tensors["weight"].nbytes)  # only the header is whole
        try:
            found = shapes(path)
        except KeyError as error:
            if error.args != ("shape",):
                raise
            found = ["__metadata__"]
    assert "__metadata__" not in found, 'A header may have one entry, "__metadata__", that is no tensor.'
    assert {name: list(shape) for name, shape in found.items()} == {"weight": [30, 20], "bias": [30]}, (
        'Each entry has a "shape".'
    )


@checker
def check_target(target: str | Path, *, path: Path) -> None:
    expected = Path(stow.load(path)["note"].args[0])
    assert not expected.exists(), "The file's code ran! Delete the folder that it made, and use stow.load."
    assert Path(target) == expected, 'Load the file, and look at the first argument of its "note".'


@checker
def check_resume(resume: Callable[[Path], Any]) -> None:
    weight = torch.arange(4096.0)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name)
        for number in (1, 2, 3, 4):
            stow.save({"model": {"weight": weight}, "epoch": number}, folder / f"epoch-{number:03}.pt")
        os.truncate(folder / "epoch-004.pt", 5000)
        third, values = folder / "epoch-003.pt", weight.numpy().tobytes()
        third.write_bytes(third.read_bytes().replace(values, values[::-1]))
        try:
            epoch = resume(folder)["epoch"]
        except stow.CheckpointError:
            raise AssertionError("A file is damaged. Catch the error, and go on to the next.") from None
    assert epoch != 3, "That file opens, but one of its tensors is damaged. Use stow.load, which checks."
    assert epoch == 2, "A newer one is whole. Begin with the newest."
