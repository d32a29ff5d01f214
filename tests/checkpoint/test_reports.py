import json
import math

import pytest
import torch

import torchstow as stow
from sample_trees import SUFFIXES, tied_model
from torchstow.index.blocks import FileBlock


def test_inspect_counts_without_reading_data(tmp_path, monkeypatch):
    table, weight = torch.randn(100, 10), stow.IntxTensor.from_float(torch.randn(16, 32), stow.IntxConfig())
    tree = {"row": table[0], "part": table[0, :2], "far": table[50], "q": weight, "epoch": 3, "hook": print}
    torch.save(tree, tmp_path / "x.pt")
    chunks = FileBlock.chunks
    monkeypatch.setattr(FileBlock, "read", None)
    monkeypatch.setattr(FileBlock, "map", None)
    monkeypatch.setattr(
        FileBlock, "chunks", lambda block: None if block.nbytes in (4000, 256, 32) else chunks(block)
    )
    report = stow.inspect(tmp_path / "x.pt")
    assert [(t.name, t.shape, t.shares, t.quantization) for t in report.tensors] == [
        ("row", (10,), None, None),
        ("part", (2,), "row", None),
        ("far", (10,), None, None),
        ("q", (16, 32), None, "4-bit, group 32"),
    ]
    assert (report.memory_bytes, report.wasted_bytes, report.copied_bytes) == (4288, 3920, 0)
    assert report.dtypes == {"4-bit, group 32": 288, "float32": 80}
    assert (report.format, report.foreign, report.values["epoch"]) == ("zip", ["builtins.print"], "3")
    assert json.loads(report.to_json()) == report.to_dict()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_ties_count_once(tmp_path, suffix):
    stow.save(tied_model(), tmp_path / f"x{suffix}")
    report = stow.inspect(tmp_path / f"x{suffix}")
    assert (report.elements, report.wasted_bytes) == (40 + 4 * 4 + 1 + 10, 0)


def test_names_stay_text(tmp_path):
    name = "<script>\x1b[2J\u202e\n"
    torch.save({name: torch.ones(1), f"{name}2": name}, tmp_path / "x.pt")
    report = stow.inspect(tmp_path / "x.pt")
    assert report.tensors[0].name == name
    assert "<script>\\x1b[2J\\u202e\\n" in str(report)
    assert all(line.isprintable() for line in str(report).split("\n"))
    assert "<script>" not in report._repr_html_()
    assert "&lt;script&gt;" in report._repr_html_()
    assert report.to_json().isascii()


@pytest.fixture
def diff(tmp_path):
    def compare(first, second, **options):
        torch.save(first, tmp_path / "a.pt")
        stow.save(second, tmp_path / "b.pt")
        return [
            (d.name, d.kind, d.largest) for d in stow.diff(tmp_path / "a.pt", tmp_path / "b.pt", **options)
        ]

    return compare


def test_each_kind_of_difference(diff):
    ones = torch.ones(2)
    first = {
        "gone": 1,
        "shape": ones,
        "dtype": ones,
        "value": ones,
        "nan": ones * math.nan,
        "lr": 0.1,
        "kind": ones,
    }
    second = first | {
        "new": 1,
        "shape": ones[None],
        "dtype": ones.half(),
        "value": ones * 1.5,
        "lr": 0.2,
        "kind": 1,
    }
    del second["gone"]
    assert diff(first, second) == [
        ("gone", "removed", None),
        ("new", "added", None),
        ("shape", "shape", None),
        ("dtype", "dtype", None),
        ("value", "value", 0.5),
        ("lr", "value", None),
        ("kind", "value", None),
    ]


def test_tolerances_and_hard_values(diff):
    x = torch.randn(100)
    assert diff(x, x.bfloat16(), rtol=2**-8, ignore_dtype=True) == []
    assert diff(x, x + 0.01, atol=0.02) == []
    assert diff(torch.tensor(1.0), torch.tensor(math.nan), atol=9) == [("", "value", None)]
    assert len(diff(torch.tensor(2**60), torch.tensor(2**60 + 1))) == 1
    assert diff(torch.eye(3).to_sparse(), torch.eye(3).flip(0).mul(2).to_sparse()) == [("", "value", 2.0)]
    assert diff({"a": {"b": x}}, {"a.b": x}) == []
    assert diff({"model": {"w": x}}, {"w": x}, keys=("model", None)) == []
