"""Files written by each format version must open for ever. Never rewrite them; add new ones."""

from collections import OrderedDict
from pathlib import Path

import pytest
import torch

import torchstow as stow
from sample_trees import assert_same, sharing

GOLDEN = Path(__file__).parents[1] / "golden" / "trees"


def version_1():
    base, line = torch.arange(12.0).view(3, 4), torch.arange(100, dtype=torch.int16)
    state = OrderedDict(
        base=base, tied=base.detach(), same=base, column=base[:, 1], a=line[5:9], b=line[7:12]
    )
    state._metadata = OrderedDict({"": {"version": 2}})
    parameter = torch.nn.Parameter(torch.tensor([0.5, -2.0], dtype=torch.bfloat16))
    parameter.note = "kept"
    plain = [None, True, 2**70, float("inf"), "é", b"\0", bytearray(b"a"), 1j, (1, [2]), {3}, frozenset({4})]
    return {
        "model": state,
        7: parameter,
        "plain": plain,
        "torch": [torch.Size([1]), torch.int8, torch.device("cpu")],
    }


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "name", ["v1.pt", "v1.safetensors", "v1-sharded.safetensors", "v1-sharded.bin", "v1-fingerprints.bin"]
)
def test_version_1(name):
    tree = stow.load(GOLDEN / name)
    assert_same(tree, version_1())
    assert sharing(tree["model"].values()) == sharing(version_1()["model"].values())
