import json
import os

import pytest
import safetensors.torch
import torch

import torchstow as stow
from sample_trees import SUFFIXES, assert_same, portable, sharing
from torchstow.text import parse_size

STATE = {name: torch.full((10,), float(i)) for i, name in enumerate(["a", "b", "é"])}


@pytest.fixture(params=[".bin", ".safetensors"])
def index(tmp_path, request):
    """A set as the Hub has them, written by the stock tools."""
    save = torch.save if request.param == ".bin" else safetensors.torch.save_file
    one, two = (f"m-0000{i}-of-00002{request.param}" for i in (1, 2))
    save({"a": STATE["a"], "b": STATE["b"]}, tmp_path / one)
    save({"é": STATE["é"]}, tmp_path / two)
    path = tmp_path / f"m{request.param}.index.json"
    path.write_text(
        json.dumps({"metadata": {"total_size": 120}, "weight_map": {"a": one, "b": one, "é": two}})
    )
    return path


def test_by_folder_index_or_name(index):
    for path in (index, index.parent, str(index).removesuffix(".index.json")):
        assert_same(stow.load(path), STATE)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_index_saved_by_an_editor(index, encoding):
    text = json.dumps(json.loads(index.read_text()), indent="\t", ensure_ascii=False)
    text = text.replace("120", "NaN")
    index.write_text("\n" + text.replace('"m-', '".\\\\m-'), encoding, newline="\r\n")
    assert_same(stow.load(index), STATE)


@pytest.mark.parametrize(
    ("edit", "says"),
    [
        (lambda names: names.update(c=names.pop("a")), "'c' in the shard 'm-00001.*lacks"),
        (lambda names: names.update(a=names["é"]), "'a' in the shard 'm-00002"),
        (lambda names: names.update(a="gone.bin"), "'a' in the shard 'gone.bin', which is missing"),
        (lambda names: names.update(a="../x.bin"), "not a file inside"),
        *[
            (lambda names, name=name: names.update(a=name), "not a file inside")
            for name in ("C:x", "sub/C:x", r"\\host\share\x", r"\x", ".. /x", "NUL", "x::file:///x")
        ],
        (lambda names: names.update(a=None), "not a file inside"),
        (lambda names: names.clear(), "no tensors"),
    ],
)
def test_an_index_that_disagrees(index, edit, says):
    document = json.loads(index.read_text())
    edit(document["weight_map"])
    index.write_text(json.dumps(document))
    with pytest.raises(stow.CheckpointError, match=says):
        stow.load(index.parent)


@pytest.mark.parametrize(
    ("edit", "says"),
    [
        (lambda names: names.update(c=names["a"]), "lists 'c', which no shard holds"),
        (lambda names: names.pop("é"), "omits 'é'"),  # and with it, a whole shard
        (lambda names: names.pop("b"), "omits 'b'"),
    ],
)
def test_an_index_with_a_key_too_many_or_too_few(index, edit, says):
    document = json.loads(index.read_text())
    edit(document["weight_map"])
    index.write_text(json.dumps(document))
    with pytest.warns(stow.TorchstowWarning, match=says):
        assert_same(stow.load(index.parent), STATE)


@pytest.mark.parametrize("before", ["// mine\n", "```json\n", "{'a': 1, "])
def test_an_index_that_is_not_quite_json(index, before):
    index.write_text(before + index.read_text())
    with pytest.raises(stow.CheckpointError, match=r"JSON.*line 1"):
        stow.load(index)


def test_a_bad_shard_or_a_missing_index_is_named(index):
    shard = next(index.parent.glob("m-00002*"))
    shard.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(stow.CheckpointError, match=f"^{shard}: .*Git LFS"):
        stow.load(index)
    index.unlink()
    with pytest.raises(stow.CheckpointError, match="no index"):
        stow.load(index.parent)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_any_tree_shards(tmp_path, suffix):
    tree = portable()
    stow.save(tree, tmp_path / f"x{suffix}", max_shard_size=100)
    back = stow.load(tmp_path)
    assert_same(back, tree)
    for name in ("views", "no base"):
        assert sharing(back[name].values()) == sharing(tree[name].values())


def test_the_hub_layout_and_its_neighbours(tmp_path):
    folder = tmp_path / "new" / "model-1.5b"
    for size, shards in [("80B", 2), (40, 3), (40, 3), ("1GB", 0), (80, 2)]:
        stow.save(STATE, folder, max_shard_size=size)
        (folder / "config.json").touch()
        names = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
        main = "model.safetensors" + ".index.json" * bool(shards)
        assert sorted(os.listdir(folder)) == ["config.json", *names, main]
    document = json.loads((folder / main).read_text())
    assert document["metadata"] == {"total_size": 120}
    assert_same(
        {
            key: safetensors.torch.load_file(folder / name)[key]
            for key, name in document["weight_map"].items()
        },
        STATE,
    )


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [
        ("5GB", 5 * 10**9),
        (" 500 MiB ", 500 << 20),
        ("1.5g", 15 * 10**8),
        ("2kb", 2000),
        ("1_000", 1000),
        (1e3, 1000),
        ("1e9", 10**9),
        ("5\xa0GB", 5 * 10**9),
    ],
)
def test_sizes(text, nbytes):
    assert parse_size(text) == nbytes


@pytest.mark.parametrize("text", ["", "GB", "1,5GB", "-1", 0, "5 XB", True, float("inf"), "0.1"])
def test_what_is_no_size(text):
    with pytest.raises(ValueError, match="not a size"):
        parse_size(text)
