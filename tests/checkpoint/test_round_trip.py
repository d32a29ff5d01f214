import dataclasses
import gzip
import io
import json
import os
import subprocess
import sys
import threading
import weakref

import pytest
import safetensors
import safetensors.torch
import torch

import torchstow as stow
from mappings import is_mapped, maps_a_file_in
from sample_trees import (
    SUFFIXES,
    assert_same,
    exotic,
    ordinary_objects,
    portable,
    sharing,
    tied_model,
    training_state,
)
from torchstow.formats.guards import collector_paused

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")
PORTABLE, EXOTIC = portable(), exotic()


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("name", PORTABLE)
def test_both_formats_hold(tmp_path, name, suffix):
    path = tmp_path / f"x{suffix}"
    stow.save(PORTABLE[name], path)
    assert_same(stow.load(path), PORTABLE[name])
    assert_same(stow.load(path, mmap=True), PORTABLE[name])


@pytest.mark.parametrize("tree", [*PORTABLE.values(), *EXOTIC.values()], ids=[*PORTABLE, *EXOTIC])
def test_stock_torch_and_we_read_each_other(tmp_path, tree):
    ours, theirs = tmp_path / "ours.pt", tmp_path / "theirs.pt"
    stow.save(tree, ours)
    torch.save(tree, theirs)
    assert_same(stow.load(ours), tree)
    assert_same(stow.load(theirs), tree)
    assert stow.diff(ours, theirs) == []
    stow.convert(theirs, theirs)
    assert_same(stow.load(theirs), tree)
    stow.load(ours, device="meta")
    assert stow.inspect(ours).checksums
    nested = getattr(tree, "is_nested", False)  # stock safe mode refuses these, whoever wrote them
    for mmap in (False, True):
        assert_same(torch.load(ours, weights_only=not nested, mmap=mmap), tree)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("zipped", [True, False])
def test_every_pickle_protocol(tmp_path, protocol, zipped):
    tree = ordinary_objects() | {
        key: PORTABLE[key] for key in ("views", "training", "plain", "keys", "flags")
    }
    torch.save(tree, tmp_path / "x", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert_same(stow.load(tmp_path / "x"), tree)
    assert stow.inspect(tmp_path / "x").foreign == []


def test_ordinary_objects_survive_a_resume_loop(tmp_path):
    tree, path = ordinary_objects(), tmp_path / "x.pt"
    stow.save(tree, path)
    stow.save(stow.load(path), path)
    assert_same(stow.load(path), tree)
    assert_same(torch.load(path, weights_only=False), tree)


class Holder:
    def __init__(self, tensor):
        self.tensor = tensor


@dataclasses.dataclass
class Record:
    tensor: torch.Tensor


def test_tensors_inside_any_object_are_compact_and_shared(tmp_path):
    big = torch.randn(100_000)
    stow.save({"a": big[:4], "b": Holder(big[2:6]), "c": Record(big[3:5])}, tmp_path / "x.pt")
    back = stow.load(tmp_path / "x.pt")
    tensors = [back["a"], back["b"].state["tensor"], back["c"].state["tensor"]]
    assert sharing(tensors) == sharing([big[:4], big[2:6], big[3:5]])
    assert (tmp_path / "x.pt").stat().st_size < 2000


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_modules_and_optimizers_stand_for_their_state(tmp_path, suffix):
    model = tied_model()
    optimizer = torch.optim.Adam(model.parameters())
    stow.save({"model": model, "optimizer": optimizer}, tmp_path / f"x{suffix}")
    back = stow.load(tmp_path / f"x{suffix}")
    del back["optimizer"]["torchstow.parameters"]
    assert_same(back, {"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    assert back["model"]["0.weight"].data_ptr() == back["model"]["2.weight"].data_ptr()


def test_the_safetensors_library_and_we_read_each_other(tmp_path):
    flat = PORTABLE["dtypes"] | {"scalar": torch.tensor(2.0), "empty": torch.empty(0, 3)}
    stow.save(
        flat | {"T": torch.arange(6.0).view(2, 3).T, "conj": torch.tensor([1j]).conj()},
        tmp_path / "a.safetensors",
    )
    with safetensors.safe_open(tmp_path / "a.safetensors", "pt") as file:
        assert file.metadata()["format"] == "pt"
        assert_same({name: file.get_tensor(name) for name in flat}, flat)
        assert file.get_tensor("T").tolist() == [[0, 3], [1, 4], [2, 5]]
        assert file.get_tensor("conj").tolist() == [-1j]
    safetensors.torch.save_file(flat, tmp_path / "b.bin")
    back = stow.load(tmp_path / "b.bin")
    assert_same({name: back[name] for name in flat}, flat)


def test_the_library_loads_a_tied_model_and_may_rewrite_the_file(tmp_path):
    path = tmp_path / "x.safetensors"
    stow.save(tied_model(), path)
    assert safetensors.torch.load_model(tied_model(), path) == (set(), [])
    with safetensors.safe_open(path, "pt") as file:
        safetensors.torch.save_file(safetensors.torch.load_file(path), tmp_path / "y", file.metadata())
    assert_same(stow.load(tmp_path / "y"), tied_model().state_dict())


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_loading_maps_privately(tmp_path, suffix):
    path = tmp_path / f"x{suffix}"
    stow.save({"odd": torch.ones(3, dtype=torch.uint8), "w": torch.ones(8192)}, path)
    saved, tree = path.read_bytes(), stow.load(path, mmap=True)
    assert all(map(is_mapped, tree.values()))
    assert tree["w"].data_ptr() % 64 == 0
    assert not any(map(is_mapped, stow.load(path).values()))
    tree["w"].zero_()
    assert path.read_bytes() == saved
    assert stow.load(path)["w"].all()


@pytest.mark.posix
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_mapping_holds_no_descriptor(tmp_path, suffix):
    stow.save(training_state(), tmp_path / f"x{suffix}", max_shard_size=200)
    before = len(os.listdir("/dev/fd"))
    mapped = stow.load(tmp_path / f"x{suffix}", mmap=True)
    assert len(os.listdir("/dev/fd")) <= before
    assert_same(mapped, training_state())


def test_a_mapping_ends_with_its_last_tensor(tmp_path):
    stow.save([torch.ones(4), torch.ones(4)], tmp_path / "x.pt")
    with collector_paused():
        view = stow.load(tmp_path / "x.pt", mmap=True)[1][:2]
        assert maps_a_file_in(tmp_path)
        assert view.tolist() == [1, 1]
        del view
        assert not maps_a_file_in(tmp_path)


@pytest.mark.linux
def test_a_file_larger_than_memory_maps(tmp_path):
    size = 1 << 40
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    with open(tmp_path / "hole", "wb") as file:
        file.truncate(file.write(len(header).to_bytes(8, "little") + header) + size)
    with pytest.raises(stow.CheckpointError, match="mmap=True"):
        stow.load(tmp_path / "hole")
    weight = stow.load(tmp_path / "hole", mmap=True)["w"]
    os.remove(tmp_path / "hole")
    assert (len(weight), weight[-1]) == (size, 0)


def test_sparse_tensors_keep_requires_grad(tmp_path):
    tree = [torch.eye(2).to_sparse().requires_grad_(), torch.eye(2).to_sparse_csr().requires_grad_()]
    stow.save(tree, tmp_path / "x.pt")
    assert_same(back := stow.load(tmp_path / "x.pt"), tree)
    assert all(tensor.is_leaf for tensor in back)


@pytest.mark.posix
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_open_files_and_pipes(tmp_path, suffix):
    tree, path = training_state(), tmp_path / f"x{suffix}"
    stow.save(tree, path)
    data = path.read_bytes()
    (tmp_path / "offset").write_bytes(b"abc" + data)
    (tmp_path / "gz").write_bytes(gzip.compress(data))
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[data]).start()
    assert_same(stow.load(tmp_path / "pipe"), tree)
    with (
        open(path, "rb") as plain,
        open(tmp_path / "offset", "rb") as offset,
        gzip.open(tmp_path / "gz") as packed,
    ):
        offset.seek(3)
        for file in (plain, offset, packed, io.BytesIO(data)):
            assert stow.verify(file)
            assert_same(stow.load(file), tree)
            assert not file.closed
    with open(path) as text, pytest.raises(TypeError, match="'rb'"):
        stow.load(text)


def test_a_default_device_changes_nothing(tmp_path):
    tree = {"view": torch.randn(4, 4)[:, 1], "sparse": torch.eye(2).to_sparse()}
    with torch.device("meta"):
        stow.save(tree, tmp_path / "x.pt")
        back = [stow.load(tmp_path / "x.pt", mmap=mmap) for mmap in (True, False)]
    assert_same(back, [tree, tree])


def test_meta_keeps_sharing(tmp_path):
    stow.save(tied_model(), tmp_path / "x.pt")
    state = stow.load(tmp_path / "x.pt", device="meta")
    assert all(tensor.is_meta for tensor in state.values())
    assert state["0.weight"].untyped_storage() is state["2.weight"].untyped_storage()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_same_input_same_bytes(tmp_path, suffix):
    a, b, c = (tmp_path / f"{name}{suffix}" for name in "abc")
    stow.save(portable(), a)
    stow.save(portable(), b)
    stow.save(stow.load(a), c)
    assert a.read_bytes() == b.read_bytes() == c.read_bytes()


@pytest.mark.slow
def test_bytes_do_not_depend_on_the_hash_seed(tmp_path):
    tree = {"names": set("abcdefgh")}
    script = f"import torchstow as s\nfor x in {SUFFIXES}: s.save({tree}, 'there' + x)"
    subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": "1"}, check=True
    )
    for suffix in SUFFIXES:
        stow.save(tree, tmp_path / f"here{suffix}")
        assert (tmp_path / f"here{suffix}").read_bytes() == (tmp_path / f"there{suffix}").read_bytes()


@pytest.mark.parametrize("how", [".pt", ".safetensors", "sharded", "stock"])
def test_quantized_weights_keep_their_ties(tmp_path, how):
    weight = stow.IntxTensor.from_float(torch.randn(40, 64), stow.IntxConfig(3, zero_point=True))
    tree = {"embed": weight, "head": weight.detach(), "frozen": torch.nn.Parameter(weight, False)}
    path = tmp_path / f"x{how}"
    if how == "stock":
        torch.save(tree, path)
    else:
        stow.save(tree, path, max_shard_size=100 if how == "sharded" else None)
    back = stow.load(path, mmap=True)
    assert len({tensor.codes.data_ptr() for tensor in back.values()}) == 1
    assert is_mapped(back["head"].codes)
    assert isinstance(back["frozen"], torch.nn.Parameter)
    assert torch.equal(back["head"].dequantize(), weight.dequantize())
    assert stow.inspect(path).foreign == []


@pytest.mark.parametrize(
    ("suffix", "value", "says"),
    [
        (".pt", lambda: 0, "can't be pickled"),
        (".pt", Holder(threading.Lock()), "can't be pickled"),
        (".pt", stow.Foreign("os.system", ("true",)), "placeholder for 'os.system'"),
        (".pt", torch.nn.UninitializedParameter(), "no values yet"),
        (".safetensors", stow.Foreign("a.B"), "placeholder"),
        (".safetensors", Holder(1), "Holder"),
        (".safetensors", torch.eye(2).to_sparse(), "sparse"),
        (".safetensors", torch.empty(2, device="meta"), "meta"),
        (".safetensors", torch.ones(2, dtype=torch.complex128), "complex128"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("shard", [None, 4])
def test_what_a_format_cannot_hold_is_refused_by_name(tmp_path, suffix, value, says, shard):
    tree = {"a": torch.ones(2), "b": torch.ones(2), "extra": {"bad": value}}
    with pytest.raises(stow.CheckpointError, match=r"'extra\.bad'") as caught:
        stow.save(tree, tmp_path / f"x{suffix}", max_shard_size=shard)
    assert shard or says in str(caught.value)
    assert not os.listdir(tmp_path)


def test_mistaken_arguments(tmp_path):
    with pytest.raises(TypeError, match="object comes first"):
        stow.save("x.pt", {})
    torch.save({}, unrewound := io.BytesIO())
    with pytest.raises(stow.CheckpointError, match=r"seek\(0\)"):
        stow.load(unrewound)
    with pytest.raises(TypeError, match="'wb'"):
        stow.save({}, io.StringIO())
    with pytest.raises(FileNotFoundError, match="create it first"):
        stow.save({}, tmp_path / "missing" / "x.pt")
    with pytest.raises(FileNotFoundError) as caught:
        stow.load(tmp_path / "missing.pt")
    assert isinstance(caught.value, stow.CheckpointError)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("shard", [None, 10])
def test_a_save_holds_on_to_nothing(tmp_path, suffix, shard):
    """Not even until the cycle collector runs: on a GPU, that would be a leak of the model's size."""
    tree = {"a": torch.ones(8), "b": torch.ones(8, 2)[:, 0]}
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in tree.values()]
    with collector_paused():
        stow.save(tree, tmp_path / f"x{suffix}", max_shard_size=shard)
        del tree
        assert [storage() for storage in storages] == [None, None]
