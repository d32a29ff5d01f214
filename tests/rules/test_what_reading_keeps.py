"""Rule 6: reading drops nothing, and "good" means good."""

import itertools
import shutil
import warnings

import pytest
import safetensors.torch
import torch
from safetensors import safe_open
from torch import nn

import torchstow as stow
from sample_trees import SUFFIXES, assert_same


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mobile", [False, True])
def test_frozen_torchscript_gives_its_packed_weights(tmp_path, mobile):
    paths = tmp_path / "a.ptl", tmp_path / "b.ptl"
    for path in paths:
        model = torch.ao.quantization.quantize_dynamic(
            nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 8)).eval()
        )
        frozen = torch.jit.freeze(torch.jit.script(model))
        (frozen._save_for_lite_interpreter if mobile else frozen.save)(str(path))
    report = stow.inspect(paths[0])
    assert sorted(info.shape for info in report.tensors) == [(8,), (8, 32), (32,), (32, 16)]
    assert report.wasted_bytes == 0
    assert len(stow.diff(*paths)) == 4


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_any_mix_of_two_saves_is_damaged(tmp_path, suffix):
    for value in range(2):
        (tmp_path / str(value)).mkdir()
        tree = {name: torch.full((100,), value + ord(name)) for name in "ab"}
        stow.save(tree, tmp_path / str(value) / f"m{suffix}", max_shard_size=900)
    names = sorted(file.name for file in (tmp_path / "0").iterdir())
    for choice in set(itertools.product("01", repeat=3)) - {("0",) * 3, ("1",) * 3}:
        for folder, name in zip(choice, names, strict=True):
            shutil.copy(tmp_path / folder / name, tmp_path)
        with pytest.raises(stow.DamagedFileError, match="different saves"):
            stow.load(tmp_path / f"m{suffix}")


@pytest.mark.parametrize("name", ["m.safetensors", "m.safetensors.index.json"])
def test_no_flipped_bit_in_a_header_changes_what_a_default_load_gives(tmp_path, name):
    tree, path = {"w": torch.ones(4), "step": 123456}, tmp_path / name
    stow.save(tree, path)
    good = path.read_bytes()
    for at in range(len(good) - 16):
        path.write_bytes(good[:at] + bytes([good[at] ^ 1 << at % 5]) + good[at + 1 :])
        try:
            back = stow.load(path)
        except stow.CheckpointError:
            continue
        assert_same(back, tree)


def edited(path, edit):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = {name: value.clone() for name, value in safetensors.torch.load_file(path).items()}
    edit(tensors)
    # The library orders metadata by chance. With this much of it, ours is unlikely to come first.
    safetensors.torch.save_file(tensors, path, metadata | {str(i): "" for i in range(300)})


def test_a_file_that_another_program_edited(tmp_path):
    path = tmp_path / "m.safetensors"
    stow.save({"a": torch.ones(2)}, path)
    edited(path, lambda tensors: tensors.update(b=torch.zeros(2)))
    with pytest.warns(stow.TorchstowWarning, match="edited it"):
        assert set(stow.load(stow.convert(path, path))) == {"a", "b"}
    assert stow.verify(path)
    edited(path, lambda tensors: tensors["a"].zero_())
    with pytest.raises(stow.DamagedFileError, match=r"edited it.*load_file"):
        stow.verify(path)
    stow.save({"nested": {"a": torch.ones(2), "b": torch.ones(2)}}, path)
    edited(path, lambda tensors: tensors.pop("nested.a"))
    with pytest.raises(stow.UnsupportedError, match=r"edited it.*load_file"):
        stow.load(path)


@pytest.mark.posix
def test_more_shards_than_descriptors(tmp_path):
    import resource

    stow.save({str(i): torch.full((100,), float(i)) for i in range(200)}, tmp_path, max_shard_size=400)
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (160, limit[1]))
    try:
        assert stow.load(tmp_path)["199"][0] == 199
        assert not stow.diff(tmp_path, stow.convert(tmp_path, tmp_path / "copy.pt", max_shard_size=400))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limit)


def test_zero3s_empty_weights_are_explained(saved, tmp_path):
    path = saved({"module": {"a.weight": torch.empty(0), "a.bias": torch.empty(0)}, "ds_version": "0.15"})
    with pytest.warns(stow.TorchstowWarning, match="zero_to_fp32"):
        stow.convert(path, tmp_path / "x.pt")
    assert "ZeRO-3" in stow.inspect(path).notes[0]
    with warnings.catch_warnings(action="error"):
        stow.load(saved({"a.weight": torch.ones(2), "cache": torch.empty(0)}))
