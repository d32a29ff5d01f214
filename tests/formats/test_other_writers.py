"""Files from ten years of PyTorch, from zip tools, and from bad downloads."""

import bz2
import gzip
import io
import json
import pickle
import struct
import tarfile
import zipfile
from collections import OrderedDict

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

import torchstow as stow
from mappings import is_mapped
from sample_trees import archive, assert_same, rezip, sharing, tied_model, training_state
from torchstow.errors import DamagedFileError
from torchstow.formats import ziparchive
from torchstow.formats.pt import MAGIC
from torchstow.lab import old_file
from torchstow.storage.source import LocalSource


@pytest.fixture
def stock(tmp_path):
    torch.save(training_state(), tmp_path / "stock.pt")
    return tmp_path / "stock.pt"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": zipfile.ZIP_DEFLATED},
        {"zip64": True},
        {"change": lambda name, data: ("outer/" + name, data)},
        {"change": lambda name, data: (name.partition("/")[2], data)},
    ],
)
def test_zipped_again(stock, tmp_path, options):
    path = rezip(stock, tmp_path / "again", **options)
    assert_same(stow.load(path), training_state())
    assert stow.diff(stock, stow.convert(path, tmp_path / "out.safetensors")) == []
    with zipfile.ZipFile(path) as theirs, open(path, "rb") as file:
        ours = {
            name: b"".join(block.chunks()) for name, block in ziparchive.records(LocalSource(file)).items()
        }
        assert ours == {name: theirs.read(name) for name in theirs.namelist()}


def test_zip64_fields_are_read_and_written(stock, tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)  # every size and offset then takes the wide form
    assert_same(stow.load(rezip(stock, tmp_path / "wide", zip64=True)), training_state())
    with open(tmp_path / "far.pt", "wb") as file:  # past 4 GiB, on a hole
        writer = ziparchive.Writer(ziparchive.Sink(file))
        with zipfile.ZipFile(stock) as old:
            for name in old.namelist():
                writer.add(name, old.read(name))
                writer._at = max(writer._at, file.seek(max(file.tell(), 5 << 30)))
        writer.finish()
    with zipfile.ZipFile(tmp_path / "far.pt") as theirs:
        assert theirs.testzip() is None
    assert_same(stow.load(tmp_path / "far.pt"), training_state())
    assert_same(torch.load(tmp_path / "far.pt"), training_state())


def test_big_endian(tmp_path):
    tree = [
        torch.randn(3),
        torch.randn(3, dtype=torch.complex64),
        torch.arange(3),
        torch.arange(3).to(torch.uint16),
    ]
    torch.save(tree, tmp_path / "little.pt")

    def swap(name, data):
        if "/data/" in name:
            return name, np.frombuffer(data, f"u{[4, 4, 8, 2][int(name[-1])]}").byteswap().tobytes()
        return name, b"big" if name.endswith("byteorder") else data

    path = rezip(tmp_path / "little.pt", tmp_path / "big.pt", swap)
    assert_same(stow.load(path), tree)
    assert_same(torch.load(stow.convert(path, tmp_path / "out.pt")), tree)


@pytest.mark.parametrize("device", ["cuda:1", "mps"])
def test_saved_on_another_device(tmp_path, monkeypatch, device):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: device)
    torch.save({"w": torch.ones(2)}, tmp_path / "x.pt")
    assert stow.inspect(tmp_path / "x.pt").devices == [device]
    assert_same(stow.load(tmp_path / "x.pt"), {"w": torch.ones(2)})
    assert_same(torch.load(stow.convert(tmp_path / "x.pt", tmp_path / "y.pt")), {"w": torch.ones(2)})


def test_the_old_format_is_mapped_where_aligned(tmp_path):
    mapped = []
    for pad in range(4):
        base = torch.arange(8.0)
        torch.save(
            {"x" * (pad + 1): [base, base[2:]]}, tmp_path / str(pad), _use_new_zipfile_serialization=False
        )
        (tensors,) = stow.load(tmp_path / str(pad), mmap=True).values()
        assert_same(tensors, [base, base[2:]])
        assert sharing(tensors) == sharing([base, base[2:]])
        assert tensors[0].data_ptr() % 4 == 0
        mapped.append(is_mapped(tensors[0]))
    assert sum(mapped) == 1
    assert stow.verify(tmp_path / "0").status == "unverifiable"


def test_python_2_and_torch_0_1(tmp_path):
    """Byte strings, an OrderedDict from a list, a tensor with state, and a window on another storage."""
    storage = b"(U\7storagectorch.cuda\nFloatStorage\nU\1kU\6cuda:0K\4(U\1vK\1K\3ttQ"
    tensor = b"ctorch.cuda\nFloatTensor\n)R(" + storage + b"K\1K\2\x85K\1\x85tb"
    scalar = (
        b"cnumpy.core.multiarray\nscalar\ncnumpy\ndtype\nU\2f4K\0K\1\x87R(K\3U\1<NNNJ\xff\xff\xff\xffK\0K\0tb"
    )
    scalar += b"U\4" + struct.pack("<f", -1.5) + b"\x86R"
    body = b"\x80\2ccollections\nOrderedDict\n](](U\1w" + tensor + b"e](U\4best" + scalar + b"ee\x85R."
    head = b"".join(pickle.dumps(value, 2) for value in (MAGIC, 1001, {}))
    (tmp_path / "x").write_bytes(head + body + pickle.dumps(["k"], 2) + struct.pack("<q4f", 4, 0, 1, 2, 3))
    assert_same(stow.load(tmp_path / "x"), OrderedDict(w=torch.tensor([2.0, 3.0]), best=np.float32(-1.5)))


def test_files_from_torch_1_4():
    scripted = stow.load(old_file("affine.torchscript.pt"))
    assert scripted["weight"].tolist() == torch.arange(12.0).view(3, 4).tolist()
    assert scripted["shift"].tolist() == [0.5] * 3
    assert stow.inspect(old_file("affine.torchscript.pt")).format == "torchscript"
    assert len(stow.inspect(old_file("state_dict.pt")).tensors) == 7


@pytest.mark.skipif(
    not hasattr(getattr(torch, "jit", None), "script"), reason="this torch writes no TorchScript"
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_of_this_torch(tmp_path):
    model = tied_model().eval()
    traced = torch.jit.trace(model, torch.arange(3))
    traced.save(tmp_path / "traced.pt")
    back = stow.load(tmp_path / "traced.pt")
    assert_same({name: t.detach() for name, t in back.items()}, dict(model.state_dict()))
    torch.jit.script(rnn := torch.nn.LSTM(2, 2)).save(tmp_path / "rnn.pt")
    assert list(stow.load(tmp_path / "rnn.pt")) == list(rnn.state_dict())
    torch.jit.freeze(traced).save(tmp_path / "frozen.pt")
    assert any(torch.equal(t, model[0].weight) for t in stow.load(tmp_path / "frozen.pt").values())


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickled_module_gives_its_state_dict(tmp_path, zipped):
    model = tied_model()
    model.register_buffer("cache", torch.ones(2), persistent=False)
    vars(model[1])["parent"] = model
    torch.save({"model": model, "epoch": 2}, tmp_path / "x", _use_new_zipfile_serialization=zipped)
    back = stow.load(tmp_path / "x")["model"]
    assert_same({name: t.detach() for name, t in back.items()}, dict(model.state_dict()))
    assert back["0.weight"] is back["2.weight"]
    assert "torch.nn.modules.linear.Linear" in stow.inspect(tmp_path / "x").foreign


@pytest.mark.parametrize("wrap", [torch.compile, torch.nn.DataParallel, torch.fx.symbolic_trace])
def test_a_wrapped_module_gives_its_state_dict(tmp_path, wrap):
    torch.save(model := wrap(torch.nn.Sequential(torch.nn.Linear(2, 2))), tmp_path / "x")
    assert_same({name: t.detach() for name, t in stow.load(tmp_path / "x").items()}, dict(model.state_dict()))


class Settings(dict):
    pass


class Marked(torch.Tensor):
    pass


def test_unknown_classes_give_up_what_is_ordinary(tmp_path):
    config = OmegaConf.create({"model": {"sizes": [1, 2]}})
    tree = {"config": config, "hyper": Settings(w=torch.ones(1)), "marked": torch.ones(2).as_subclass(Marked)}
    torch.save(tree | {"objects": np.array([None]), "class": torch.nn.ReLU}, tmp_path / "x.pt")
    back = stow.load(tmp_path / "x.pt")
    assert repr(back["config"]) == "<Foreign 'omegaconf.dictconfig.DictConfig', not run>"
    assert_same([back["hyper"], back["marked"]], [{"w": torch.ones(1)}, torch.ones(2)])
    assert isinstance(back["objects"], stow.Foreign)
    assert (back["class"].name, back["class"].args) == ("torch.nn.modules.activation.ReLU", None)
    assert [info.name for info in stow.inspect(tmp_path / "x.pt").tensors] == ["hyper.w", "marked"]
    assert stow.diff(tmp_path / "x.pt", tmp_path / "x.pt") == []


def test_written_without_checksums(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"w": torch.ones(4)}, tmp_path / "x.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert stow.verify(tmp_path / "x.pt").status == "unverifiable"
    assert_same(stow.load(tmp_path / "x.pt", mmap=False), {"w": torch.ones(4)})


def test_a_skip_data_skeleton_is_refused_until_it_is_filled(tmp_path):
    with torch.serialization.skip_data():
        torch.save({"w": torch.ones(4)}, tmp_path / "x.pt")
    with pytest.raises(DamagedFileError, match="skip_data"):
        stow.load(tmp_path / "x.pt")
    with open(tmp_path / "x.pt", "r+b") as file:
        records = ziparchive.records(LocalSource(file))
        file.seek(records["x/data/0"].offset)
        file.write(torch.ones(4).numpy().tobytes())
    assert stow.load(tmp_path / "x.pt")["w"].all()
    assert not stow.verify(tmp_path / "x.pt")


def safetensors_bytes(header, data=b"", pad=0):
    text = json.dumps(header).encode()
    text += b" " * ((pad - len(text)) % 8)
    return struct.pack("<Q", len(text)) + text + data


def test_unaligned_safetensors_are_copied():
    header = {"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}}
    weight = stow.load(io.BytesIO(safetensors_bytes(header, struct.pack("<2f", 1, 2), pad=3)))["w"]
    assert (weight.tolist(), weight.data_ptr() % 4) == ([1, 2], 0)


def tar(*names):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as writer:
        for name in names:
            writer.addfile(tarfile.TarInfo(name))
    return file.getvalue()


def zipped(*names):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as writer:
        for name in names:
            writer.writestr(name, b"x")
    return file.getvalue()


def entry(shape, begin, end, dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


REFUSALS = {
    "empty": b"",
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n",
    "web page": b"\n<!DOCTYPE html><html>Sign in</html>",
    "gzip": gzip.compress(b"x"),
    "bzip2": bz2.compress(b"x"),
    "old GGML": b"tjgg\3" + bytes(30),
    "tar archive": tar("model.pt"),
    "tar format": tar("sys_info", "pickle", "storages"),
    "msgpack": b"\x82\xa6params\x81\xa7Dense_0\x82\xa4bias",
    "plain pickle": pickle.dumps({"weights": [1.0, 2.0]}),
    "holding 'model.pt'": zipped("README", "model.pt"),
    "npz": zipped("a.npy"),
    "torch.export": zipped("m/archive_format"),
    "several checkpoints": zipped("a/data.pkl", "b/data.pkl"),
    "not a shard index": b'{"model_type": "gpt2"}',
    "begins 'Entry not found'": b"Entry not found",
    "zeros": bytes(5000),
    "not a PyTorch or safetensors": bytes(range(200, 256)),
    "truncated": archive(io.BytesIO(), pickle.dumps(1)).getvalue()[:50],
    "doesn't match its shape": safetensors_bytes({"w": entry([3], 0, 2)}, b"ab"),
    "doesn't begin where": safetensors_bytes({"v": entry([2], 0, 2), "w": entry([2], 1, 3)}, b"abc"),
    "impossible shape": safetensors_bytes({"w": entry([-1], 0, 0)}),
    "follow its last tensor": safetensors_bytes({}, b"x"),
    "F6_E2M3": safetensors_bytes({"w": entry([4], 0, 3, "F6_E2M3")}, b"abc"),
    "version 2": safetensors_bytes({"__metadata__": {"torchstow": '{"version":2}', "torchstow.crc32": ""}}),
}


@pytest.mark.parametrize("says", REFUSALS)
def test_a_refusal_says_what_the_file_is(tmp_path, says):
    (tmp_path / "x.pt").write_bytes(REFUSALS[says])
    for read in (stow.load, stow.inspect, stow.verify):
        with pytest.raises(stow.CheckpointError) as caught:
            read(tmp_path / "x.pt")
        name, _, message = str(caught.value).partition(": ")
        assert name == str(tmp_path / "x.pt")
        assert says in message
        assert "weights_only" not in message


def int8_model(inputs):
    from torch.ao import quantization

    layers = torch.nn.Conv2d(1, 2, 1), torch.nn.Linear(2, 3)
    model = torch.nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()).eval()
    model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    quantization.prepare(model, inplace=True)(inputs)
    return quantization.convert(model)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["scripted", "traced", "pickled"])
def test_an_int8_model_keeps_its_scales_and_names(tmp_path, how):
    inputs, path = torch.randn(4, 1, 2, 2), tmp_path / "int8.pt"
    model, other = int8_model(inputs), int8_model(9 * inputs)
    if how == "pickled":
        torch.save(model, path)
    else:
        (torch.jit.script(model) if how == "scripted" else torch.jit.trace(model, inputs)).save(path)
    state = stow.load(path)
    assert state.keys() == model.state_dict().keys()
    other.load_state_dict(state)
    assert torch.equal(other(inputs), model(inputs))
