import os

import pytest
import torch
from torch import nn

import torchstow as stow
from torchstow.checkpoint import reader
from torchstow.storage import read_ahead

pytestmark = pytest.mark.linux


def build():
    return nn.Linear(4096, 3072, bias=False)  # 48 MiB


@pytest.fixture
def moved(monkeypatch):
    """The size of each step of reading ahead, with nothing taken for cached."""
    sizes, splice = [], os.splice

    def noting(source, target, count, offset=None):
        done = splice(source, target, count, offset)
        sizes.append(done if offset is not None else 0)
        return done

    monkeypatch.setattr(os, "splice", noting)
    monkeypatch.setattr(read_ahead, "_is_cached", lambda fd, piece: False)
    monkeypatch.setattr(
        reader, "read_ahead", lambda wanted: [t.join() for t in read_ahead.read_ahead(wanted)]
    )
    return sizes


@pytest.mark.parametrize(
    ("load", "mebibytes"),
    [
        (lambda path: stow.load_model(build, path, key="model"), 48),
        (lambda path: stow.restore({"model": build(), "other": None}, path), 96),
        (lambda path: stow.load(path, key="other"), 48),
        (lambda path: stow.load(path, mmap=True, verify=False), 0),
        (stow.inspect, 0),
    ],
)
def test_only_what_will_be_needed_is_read_ahead(tmp_path, moved, load, mebibytes):
    stow.save({"model": build(), "other": torch.ones(12 << 20)}, tmp_path / "x.pt")
    load(tmp_path / "x.pt")
    assert sum(moved) == mebibytes << 20


def test_a_file_that_has_gone_or_shrunk_is_no_error(tmp_path, moved):
    (tmp_path / "short").write_bytes(b"12345")
    reader.read_ahead({tmp_path / "gone": [(0, 40 << 20)], tmp_path / "short": [(0, 40 << 20)]})
    assert sum(moved) == 5
