"""A file can't run code, alter the reader, read outside its storage, or ask for unbounded work."""

import io
import os
import pickle
import pickletools
import struct
import sys
import zipfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchstow as stow
from sample_trees import archive, assert_same, exotic, rezip, training_state
from torchstow.errors import DamagedFileError, UnsupportedError
from torchstow.formats.pickle import unpickler
from torchstow.formats.pickle.records import unpickle
from torchstow.index import limits

STORAGE = b"(U\7storagectorch\nFloatStorage\nU\1kU\3cpuK\4tQ"
REBUILD = b"ctorch._utils\n_rebuild_tensor_v2\n"


def load(body):
    file = archive(io.BytesIO(), b"\x80\4" + body + b".", k=struct.pack("<4f", 1, 2, 3, 4))
    file.seek(0)
    return stow.load(file)


def plain(value):
    return pickletools.optimize(pickle.dumps(value, 2))[2:-1]


def tensor(offset=0, shape=(4,), stride=(1,)):
    return REBUILD + b"(" + STORAGE + plain(offset) + plain(shape) + plain(stride) + b"\x89NtR"


class Payload:
    def __init__(self, *reduction):
        self.reduction = reduction

    def __reduce__(self):
        return self.reduction


@pytest.mark.parametrize("zipped", [True, False])
def test_nothing_is_called(tmp_path, zipped):
    mark = str(tmp_path / "ran")
    inner = pickle.dumps(Payload(os.mkdir, (mark,)))
    payloads = [
        Payload(os.mkdir, (mark,)),
        Payload(exec, (f"open({mark!r}, 'w')",)),
        Payload(torch.storage._load_from_bytes, (inner,)),
        Payload(torch._tensor._rebuild_from_type_v2, (os.mkdir, torch.Tensor, (mark,), {})),
        Payload(dict, (), mark, None, None, os.mkdir),
    ]
    torch.save([torch.ones(2), payloads], tmp_path / "x", _use_new_zipfile_serialization=zipped)
    weight, inert = stow.load(tmp_path / "x")
    assert weight.tolist() == [1, 1]
    assert all(isinstance(node, stow.Foreign) for node in inert)
    assert inert[0].args == (mark,)
    assert not os.path.exists(mark)


@pytest.mark.parametrize(
    "body", [b"cthis\ns\n", b"(ithis\ns\n", b"U\4thisU\1s\x93)\x81", b"c_codecs\nencode\nU\1aU\7cp65001\x86R"]
)
def test_nothing_is_imported(body):
    load(b"N")
    before = set(sys.modules)
    assert isinstance(load(body), stow.Foreign)
    assert set(sys.modules) == before


@pytest.mark.parametrize(
    "target",
    [REBUILD, b"ccollections\nOrderedDict\n", b"cos\nsystem\n", b"ctorch\nfloat32\n", STORAGE, tensor()],
)
@pytest.mark.parametrize("state", [{"name": "x"}, (None, {"shape": (99,), "count": 99})])
def test_no_attribute_of_ours_can_be_set(target, state):
    with pytest.raises(DamagedFileError):
        load(target + plain(state) + b"b")


def test_attributes_cannot_shadow_methods():
    state = plain({"items": 1, "shape": 2, "__class__": 3, "note": 4})
    assert vars(load(b"ccollections\nOrderedDict\n)R" + state + b"b")) == {"note": 4, "shape": 2}
    parameter = load(b"ctorch._utils\n_rebuild_parameter_with_state\n(" + tensor() + b"\x88N" + state + b"tR")
    assert vars(parameter) == {"note": 4, "items": 1}


@pytest.mark.parametrize(
    "place",
    [
        (1, (4,), (1,)),
        (0, (5,), (1,)),
        (0, (2, 2), (3, 1)),
        (-1, (1,), (1,)),
        (3, (2,), (-1,)),
        (0, (2**40, 2**40), (0, 0)),
        (0, (2,), ()),
    ],
)
def test_every_tensor_lies_inside_its_storage(place):
    assert load(tensor()).tolist() == [1, 2, 3, 4]
    with pytest.raises(DamagedFileError, match=r"outside its storage|impossible"):
        load(tensor(*place))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["coo", "compressed", "nested", "jagged"])
def test_indices_are_checked(tmp_path, kind):
    torch.save(exotic()[kind], tmp_path / "x.pt")
    wild = rezip(
        tmp_path / "x.pt",
        tmp_path / "y.pt",
        lambda name, data: (name, b"\1" * len(data) if "/data/" in name else data),
    )
    for read in (stow.load, stow.verify):
        with pytest.raises(DamagedFileError):
            read(wild)


BOMBS = {
    "memo": b"Nr\xff\xff\xff\x7f",
    "text memo": b"Np2000000000\n",
    "deep key": b"})" + b"\x85" * 200_000 + b"Ns",
    "doubled key": b"})" + b"2\x86" * 100 + b"Ns",
    "doubled through a no-op": b"})" + b"2\x86(e" * 100 + b"Ns",
    "doubled as arguments": b"ca\nb\nq\0)q\1" + b"h\0h\1h\1\x86q\1R" * 100 + b"}h\1Ns",
    "doubled as hooks": b")q\1" + (REBUILD + b"(" + STORAGE + b"K\0))h\1h\1tq\1R") * 100 + b"}h\1Ns",
    "deep list": b"]" * 5000 + b"a" * 4999,
    "long bytes": b"\x8e" + struct.pack("<Q", 1 << 50),
    "extension": b"\x82\1",
    "names": b"".join(b"ca\nb%d\n" % i for i in range(limits.MAX_NAMES + 1)),
    "dimensions": tensor(0, (1,) * 100, (1,) * 100),
}


@pytest.mark.parametrize("name", BOMBS)
def test_bombs_are_refused(name):
    with pytest.raises(stow.CheckpointError):
        load(BOMBS[name])


def test_a_frame_cannot_hide_opcodes():
    hidden = b"Nr\xff\xff\xff\x7f"
    assert load(b"\x95" + struct.pack("<Q", 3) + b"C\7x" + hidden) == b"x" + hidden


def test_a_size_is_not_an_allocation():
    assert isinstance(load(b"cbuiltins\nbytearray\n" + plain((1 << 40,)) + b"R"), stow.Foreign)


def test_a_state_dict_needs_no_slow_second_look(tmp_path, monkeypatch):
    monkeypatch.setattr(unpickler, "_measure_tuples", None)
    for save in (torch.save, stow.save):
        save(training_state(), tmp_path / "x.pt")
        assert_same(stow.load(tmp_path / "x.pt"), training_state())


@pytest.mark.parametrize(
    ("limit", "value", "says"),
    [
        ("MAX_TENSORS", 2, "number of tensors"),
        ("MAX_HEADER_BYTES", 100, "size of"),
        ("FREE_INFLATED_BYTES", 1000, "decompressed"),
    ],
)
def test_limits(tmp_path, monkeypatch, limit, value, says):
    tree = [torch.zeros(100_000) for _ in range(3)]
    stow.save(tree, tmp_path / "x.pt")
    stow.save(tree, tmp_path / "x.safetensors")
    paths = [
        rezip(tmp_path / "x.pt", tmp_path / "y.pt", compression=zipfile.ZIP_DEFLATED),
        tmp_path / "x.safetensors",
    ]
    monkeypatch.setattr(limits, limit, value)
    for path in paths[: 1 if "INFLATED" in limit else 2]:
        with pytest.raises(UnsupportedError, match=f"{says}.*past the limit"):
            stow.inspect(path)


def test_what_is_too_deep_to_read_is_not_written(tmp_path):
    tree = torch.ones(1)
    for depth in range(1, 260):
        tree = {"a": tree}
        for name in ("x.pt", "x.safetensors") if depth > 185 else ():
            try:
                stow.save(tree, tmp_path / name)
            except UnsupportedError:
                assert depth > 190
            assert len(stow.inspect(tmp_path / name).tensors) == 1


atoms = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
keys = st.recursive(st.integers() | st.text(), lambda inner: st.tuples(inner, inner), max_leaves=4)
plain_trees = st.recursive(
    atoms,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner) | st.sets(keys),
    max_leaves=15,
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(plain_trees, st.integers(2, 5))
def test_plain_values_agree_with_pickle_and_survive_safetensors(tmp_path_factory, tree, protocol):
    assert_same(unpickle(pickle.dumps(tree, protocol)).tree, tree)
    stow.save(tree, path := tmp_path_factory.getbasetemp() / "plain.safetensors")
    assert_same(stow.load(path), tree)
