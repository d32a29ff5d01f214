"""What the tests and the docstrings' examples share."""

import sys

import pytest
import torch

import torchstow
from torchstow import lab


@pytest.fixture(autouse=True)
def _docstring_examples(request: pytest.FixtureRequest) -> None:
    """They run as a reader would run them: in an empty folder, after the usual imports."""
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("doctest_namespace").update(torch=torch, nn=torch.nn, stow=torchstow, lab=lab)
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Some markers name what a test needs of the machine."""
    lacking = {
        "posix": sys.platform == "win32",
        "linux": sys.platform != "linux",
        "cuda": not torch.cuda.is_available(),
    }
    for item in items:
        for need in (need for need, lacks in lacking.items() if lacks and item.get_closest_marker(need)):
            item.add_marker(pytest.mark.skip(reason=f"needs {need}"))
