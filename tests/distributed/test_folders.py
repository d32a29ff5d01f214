"""Distributed folders, read in one process."""

import json
import os
import pickle
import random
import shutil
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st

import torchstow as stow
from mappings import is_mapped
from rank_tools import assert_same
from torchstow.errors import DamagedFileError, KeyMatchError, UnsupportedError
from torchstow.formats.dcp import tiles
from torchstow.formats.sources import open_index
from torchstow.index import regions
from torchstow.index.regions import Box, read_box

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

# Saved by two ranks: "weight" in rows, "columns" in columns, and the rest on both.
GOLDEN = Path(__file__).parents[1] / "golden" / "distributed-1"
WEIGHT = torch.arange(160.0).view(5, 32)
TREE = {
    "model": {"embed.weight": WEIGHT, "columns": torch.arange(6).view(2, 3), "head.weight": WEIGHT},
    "state": {0: {"step": torch.tensor(3.0)}, 1: {}},
    "betas": (0.9, 0.99),
}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(GOLDEN, tmp_path / "run")


def edited(folder, change):
    """Rewrite ``.metadata`` as a stock tool would, which drops what we add to it."""
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    return folder


def test_the_first_release_s_folder_opens():
    tree = stow.load(GOLDEN)
    assert_same(tree, TREE)
    assert tree["model"]["head.weight"].data_ptr() == tree["model"]["embed.weight"].data_ptr()
    assert_same(stow.load(GOLDEN, key="model.columns"), TREE["model"]["columns"])


def test_stock_code_finds_both_keys_of_a_tie():
    state = {"model": {name: torch.empty_like(value) for name, value in TREE["model"].items()}, "betas": None}
    dcp.load(state, checkpoint_id=GOLDEN)
    assert_same(state, {"model": TREE["model"], "betas": TREE["betas"]})


@pytest.mark.parametrize("options", [{}, {"single_file_per_rank": False}, {"thread_count": 2}])
def test_a_stock_save_is_read(tmp_path, options):
    tree = {
        "a.b": torch.randn(3, 4).T,
        "deep": {
            "list": [{"x": torch.ones(2, dtype=torch.bfloat16)}, {}, 5],
            "pair": (torch.ones(1), "text"),
        },
        "empty": torch.ones(0, 3),
        "conj": torch.randn(2, dtype=torch.complex64).conj(),
        "mapped": torch.ones(9),
    }
    dcp.save(tree, storage_writer=dcp.FileSystemWriter(tmp_path, **options))
    assert_same(stow.load(tmp_path), tree)
    assert_same(stow.load(tmp_path, mmap=True), tree)
    if "single_file_per_rank" in options:  # and so it is aligned
        assert is_mapped(stow.load(tmp_path, mmap=True)["mapped"])


def test_inspect_diff_and_convert(folder, tmp_path):
    report = stow.inspect(folder)
    assert (report.format, report.files, report.checksums, report.wasted_bytes) == ("distributed", 3, True, 0)
    assert report.elements == 160 + 6 + 1
    assert not stow.diff(folder, stow.convert(folder, tmp_path / "all.pt"))
    assert_same(torch.load(tmp_path / "all.pt"), TREE)
    stow.save({**TREE, "model": {**TREE["model"], "columns": torch.ones(2, 3).long()}}, tmp_path / "other.pt")
    assert "model.columns" in str(stow.diff(folder, tmp_path / "other.pt"))
    index = stow.convert(folder, tmp_path / "hub", key="model", max_shard_size=650)
    assert len(set(json.loads(index.read_text())["weight_map"].values())) == 2
    assert_same(stow.load(tmp_path / "hub"), TREE["model"])
    config = stow.IntxConfig(bits=4)
    packed = stow.load(stow.convert(folder, tmp_path / "q.safetensors", key="model", quantize=config))
    assert torch.equal(packed["head.weight"].codes, stow.IntxTensor.from_float(WEIGHT, config).codes)


def flip(path, at, bit=0):
    data = bytearray(path.read_bytes())
    data[at] ^= 1 << bit
    path.write_bytes(data)


def test_a_damaged_tensor_is_named_and_is_not_read_unless_it_is_needed(folder, tmp_path):
    file = folder / "__1_0.distcp"
    flip(file, file.read_bytes().index(WEIGHT[4].numpy().tobytes()))
    for read in (stow.verify, stow.load, lambda path: stow.convert(path, tmp_path / "merged.pt")):
        with pytest.raises(
            DamagedFileError, match=r"__1_0\.distcp.*fails for 'model.embed.weight', 'model.head"
        ):
            read(folder)
    assert stow.load(folder, key="betas") == TREE["betas"]
    model = torch.nn.Module()
    model.register_buffer("columns", torch.empty(2, 3, dtype=torch.int64))
    stow.load_model(model, folder, rename={"embed.weight": None, "head.weight": None})
    assert torch.equal(model.columns, TREE["model"]["columns"])


def test_no_flipped_bit_or_cut_loads_wrong(folder):
    choose, refused = random.Random(0), 0
    for trial in range(300):
        file = folder / choose.choice(sorted(os.listdir(folder)))
        whole = file.read_bytes()
        if trial % 5:
            flip(file, choose.randrange(len(whole)), choose.randrange(8))
        else:
            file.write_bytes(whole[: choose.randrange(len(whole))])
        try:
            assert_same(stow.load(folder), TREE)
        except stow.CheckpointError:
            refused += 1
        file.write_bytes(whole)
    assert refused > 150  # the rest fell on padding


def test_a_stock_metadata_with_flipped_bits_never_crashes(folder):
    file, choose, refused = edited(folder, lambda metadata: None) / ".metadata", random.Random(0), 0
    whole = file.read_bytes()
    for _ in range(300):
        flip(file, choose.randrange(len(whole)), choose.randrange(8))
        try:
            stow.load(folder)
        except stow.CheckpointError:
            refused += 1
        file.write_bytes(whole)
    assert refused > 150


def test_a_file_from_another_save_is_refused(folder):
    flip(folder / "__1_0.distcp", -1)  # the same layout, another seal
    with pytest.raises(DamagedFileError, match=r"'__1_0\.distcp' is cut short, or comes from another save"):
        stow.load(folder)


@pytest.mark.parametrize(
    ("missing", "message"), [(".metadata", "save did not finish"), ("__1_0.distcp", "lacks '__1_0.distcp'")]
)
def test_an_incomplete_folder_says_what_it_lacks(folder, missing, message):
    (folder / missing).unlink()
    with pytest.raises(DamagedFileError, match=message):
        stow.load(folder)


def test_one_rank_s_file_is_no_checkpoint():
    with pytest.raises(UnsupportedError, match="Open its folder"):
        stow.load(GOLDEN / "__0_0.distcp")


def test_a_newer_trailer_is_refused_by_name(folder):
    magic = b"torchstow.distributed"
    data = (folder / ".metadata").read_bytes()[:-4].replace(magic + b"\1", magic + b"\2")
    (folder / ".metadata").write_bytes(data + struct.pack("<I", zlib.crc32(data)))
    with pytest.raises(UnsupportedError, match=r"version 2.*Upgrade"):
        stow.load(folder)


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_nothing_in_a_folder_is_run(folder, tmp_path):
    trap = MakesFolder(tmp_path / "ran")
    assert "model" in stow.load(edited(folder, lambda metadata: setattr(metadata, "storage_meta", trap)))
    dcp.save({"w": torch.ones(1), "trap": trap}, checkpoint_id=tmp_path / "value")
    assert isinstance(stow.load(tmp_path / "value")["trap"], stow.Foreign)
    (folder / ".metadata").write_bytes(pickle.dumps(trap))
    with pytest.raises(DamagedFileError, match=r"not torch\.distributed\.checkpoint's metadata"):
        stow.load(folder)
    assert not (tmp_path / "ran").exists()


def each_place(**changes):
    return lambda metadata: [vars(info).update(changes) for info in metadata.storage_data.values()]


def columns(metadata):
    return metadata.state_dict_metadata["model.columns"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (each_place(relative_path="../run/__0_0.distcp"), "outside its folder"),
        (each_place(offset=1 << 40), "truncated"),
        (each_place(offset=-1), "impossible place"),
        (each_place(transform_descriptors=["stream.zstd/1"]), "compressed"),
        (lambda metadata: columns(metadata).chunks.pop(), "'model.columns' leave gaps"),
        (lambda metadata: setattr(columns(metadata), "size", (1 << 20, 1 << 20)), "leave gaps"),
        (
            lambda metadata: setattr(columns(metadata).properties, "dtype", torch.float64),
            "not the torch.float64",
        ),
        (lambda metadata: metadata.planner_data.update(betas=("model",)), "place of another key"),
        (lambda metadata: metadata.planner_data.update(betas=("b", 1 << 40)), "past the limit"),
        (lambda metadata: setattr(metadata, "storage_data", None), "another storage writer"),
    ],
)
def test_inconsistent_metadata_is_refused(folder, change, message):
    with pytest.raises(stow.CheckpointError, match=message):
        stow.load(edited(folder, change))


def boxes_in(shape):
    spans = [st.lists(st.integers(0, n), min_size=2, max_size=2, unique=True).map(sorted) for n in shape]
    return st.tuples(*spans).map(lambda s: Box(tuple(a for a, _ in s), tuple(b - a for a, b in s)))


@given(st.lists(boxes_in((2, 2)), max_size=4))
def test_tiling_agrees_with_painting(boxes):
    painted = torch.zeros(2, 2)
    for box in boxes:
        box.of(painted).add_(1)
    assert tiles((2, 2), boxes) == bool((painted == 1).all())


@pytest.mark.parametrize(("band", "page"), [(4 << 20, 4096), (64, 8), (8, 1 << 20), (4 << 20, 4)])
def test_a_box_is_read_whatever_the_strides(saved, monkeypatch, band, page):
    monkeypatch.setattr(regions, "_BAND", band)
    monkeypatch.setattr(regions, "_PAGE", page)
    base = torch.randn(12, 10, 12)
    views = [
        base[:4, :5, :6].clone(),
        base[1:9:2, 5:, ::2],
        base.permute(2, 0, 1)[:4, :5, :6],
        base[0, :5, :1].expand(4, 5, 6),
        base.as_strided((4, 5, 6), (1, 2, 1), 7),
        torch.randn(4, 5, 6, dtype=torch.complex64).conj(),
    ]
    with open_index(saved(views)) as index:

        @given(boxes_in((4, 5, 6)))
        def check(box):
            for node, view in zip(index.tree, views, strict=True):
                out = torch.empty(box.sizes, dtype=view.dtype)
                read_box(node, box, out)
                assert torch.equal(out, box.of(view))

        check()


def test_load_optimizer_finds_the_one_optimizer(saved):
    model = torch.nn.Linear(3, 2)
    old = torch.optim.Adafactor(model.parameters(), lr=0.5)
    model(torch.ones(3)).sum().backward()
    old.step()
    new = torch.optim.Adafactor(model.parameters())
    stow.load_optimizer(new, saved({"optimizer_states": [old.state_dict()]}))
    assert_same(new.state_dict(), old.state_dict())
    two = saved({"a": old.state_dict(), "b": torch.optim.Adafactor(model.parameters()).state_dict()})
    with pytest.raises(KeyMatchError, match="several optimizers, 'a', 'b'"):
        stow.load_optimizer(new, two)
    assert not stow.load_optimizer(new, two, key="b").state
    with pytest.raises(KeyMatchError, match="no optimizer state"):
        stow.load_optimizer(new, saved(model.state_dict()))


@pytest.mark.slow
def test_reading_a_folder_imports_none_of_the_slow_packages():
    code = (
        f"import sys, torchstow; torchstow.load({str(GOLDEN)!r}); "
        "print({'torch.distributed.tensor', 'torch.distributed.checkpoint'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
