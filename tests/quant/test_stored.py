import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import torchstow as stow
from torchstow import IntxConfig, IntxTensor
from torchstow.quant import stored

GOLDEN = Path(__file__).parents[1] / "golden"


@pytest.mark.parametrize("name", ["intx-1.pt", "intx-1.safetensors", "intx-1-torch-save.pt"])
def test_version_1_files_keep_their_meaning(name):
    tree = stow.load(GOLDEN / name)
    assert {weight.config.bits for weight in tree["quantized"]} == set(range(1, 9))
    for weight, values in zip(tree["quantized"], tree["values"], strict=True):
        assert torch.equal(weight.dequantize(), values)


@pytest.mark.parametrize("name", ["intx-2.pt", "intx-2.safetensors"])
def test_version_2_files_keep_their_meaning(name):
    tree = stow.load(GOLDEN / name)
    kinds = {(weight.ndim, weight.config.rotate) for weight in tree["quantized"]}
    assert kinds == {(2, True), (3, False), (3, True)}
    for weight, values in zip(tree["quantized"], tree["values"], strict=True):
        assert torch.equal(weight.dequantize(), values)


def test_a_plain_matrix_of_version_2_keeps_its_meaning():
    tree = stow.load(GOLDEN / "intx-2-plain.pt")
    assert torch.equal(tree["quantized"].dequantize(), tree["values"])


@pytest.mark.parametrize("name", ["intx-3.pt", "intx-3.safetensors"])
def test_version_3_files_keep_their_meaning(name):
    tree = stow.load(GOLDEN / name)
    kinds = [(weight.ndim, weight.flattened) for weight in tree["quantized"]]
    assert kinds == [(3, False), (3, True), (4, True), (5, True)]
    for weight, values in zip(tree["quantized"], tree["values"], strict=True):
        assert torch.equal(weight.dequantize(), values)


def test_only_the_newest_version_is_written():
    assert torch.load(GOLDEN / "intx-3.pt")["quantized"][0][stored.MARKER] == encoded()[stored.MARKER] == 3


def test_stock_load_opens_the_version_1_pickle():
    tree = torch.load(GOLDEN / "intx-1-torch-save.pt", weights_only=True)
    assert torch.equal(tree["quantized"][3].dequantize(), tree["values"][3])


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
@pytest.mark.parametrize("bits", range(1, 9))
def test_a_file_costs_at_most_065_bits_more_than_its_codes(tmp_path, bits, suffix):
    layer = nn.Linear(512, 512, bias=False)
    stow.quantize_(layer, IntxConfig(bits, 32))
    stow.save(layer, tmp_path / f"layer{suffix}")
    assert bits + 0.5 < (tmp_path / f"layer{suffix}").stat().st_size * 8 / 512**2 <= bits + 0.65


@pytest.mark.slow
def test_stock_torch_opens_the_file_without_torchstow(tmp_path):
    stow.save({"w": IntxTensor.from_float(torch.randn(16, 32), IntxConfig())}, tmp_path / "w.pt")
    code = (
        "import sys; sys.modules['torchstow'] = None; import torch;"
        "print(torch.load(sys.argv[1], weights_only=True, mmap=True)['w']['codes'].numel())"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "w.pt"], text=True) == "256\n"


def encoded():
    return stored.encode(IntxTensor.from_float(torch.randn(20, 40), IntxConfig(zero_point=True)))


def test_a_newer_version_is_refused_by_name(saved):
    with pytest.raises(stow.UnsupportedError, match=r"version 4.*Upgrade Torchstow"):
        stow.load(saved({"w": encoded() | {stored.MARKER: 4}}))


@pytest.mark.parametrize(
    "change",
    [
        {"bits": 5},
        {"bits": "4"},
        {"shape": [200, 40]},
        {"shape": [-1, 40]},
        {"shape": 3},
        {"dtype": "int8"},
        {"codes": None},
        {"scales": torch.ones(1)},
        {"zeros": torch.ones(2, 2, 16)},
        {"group_size": 8},
        {"transposed": 1},
        {stored.MARKER: "1"},
        {"flattened": True},
        {"flattened": True, "shape": [20, 8, 5], stored.MARKER: 2},
        {stored.MARKER: 1, "input_scales": torch.ones(40)},
        {"input_scales": torch.ones(39)},
    ],
)
def test_a_malformed_weight_is_refused(saved, change):
    with pytest.raises(stow.DamagedFileError, match="quantized weight is malformed"):
        stow.load(saved({"w": encoded() | change}))
