"""The docstrings' examples run as a reader would run them: in an empty folder, after the usual imports."""

import pytest
import torch

import torchstow
from torchstow import lab


@pytest.fixture(autouse=True)
def _docstring_examples(request: pytest.FixtureRequest) -> None:
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("doctest_namespace").update(torch=torch, nn=torch.nn, stow=torchstow, lab=lab)
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
