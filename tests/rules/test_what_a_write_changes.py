"""Rule 2: a write changes only what was named, and means what its name says."""

import errno
import json
import os
import struct
import warnings
from pathlib import Path

import pytest
import safetensors.torch
import torch

import torchstow as stow

Q4 = stow.IntxConfig(bits=4)
INDEX = "model.safetensors.index.json"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def state(value=None):
    return {f"{i}.weight": torch.full((32, 32), value) if value else torch.randn(32, 32) for i in range(2)}


def contents(folder="."):
    return {str(file): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


@pytest.mark.parametrize("target_shard", [None, 300])
@pytest.mark.parametrize(
    "target", ["m/model.safetensors", f"m/{INDEX}", "m/model-00001-of-00002.safetensors", "m/q.pt"]
)
@pytest.mark.parametrize("source_shard", [None, "5kB"])
def test_convert_keeps_its_source_unless_that_is_the_target(source_shard, target, target_shard):
    stow.save(state(), "m/", max_shard_size=source_shard)
    before, named = contents(), target == ("m/model.safetensors" if source_shard is None else f"m/{INDEX}")
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            written = stow.convert("m", target, quantize=Q4, max_shard_size=target_shard)
        except stow.UnsupportedError:
            assert contents() == before
            return
    assert isinstance(stow.load(written)["0.weight"], stow.IntxTensor)
    assert named or contents().items() >= before.items()
    both = Path("m/model.safetensors").exists() and Path("m", INDEX).exists()
    assert both == any(INDEX in str(each.message) for each in caught)


def test_in_place_leaves_one_checkpoint():
    stow.save(state(), "m/", max_shard_size="5kB")
    with warnings.catch_warnings(action="error"):
        stow.convert("m", "./m/", quantize=Q4)
    assert os.listdir("m") == ["model.safetensors"]


@pytest.mark.parametrize("shard", [None, "5kB"])
@pytest.mark.parametrize("name", ["m.gguf", "m.ONNX", "m.pte", "m.npz", "m.pt.gz", "config.json"])
def test_another_formats_suffix_is_refused(name, shard):
    with pytest.raises(stow.UnsupportedError, match="would be taken for"):
        stow.save(state(), name, max_shard_size=shard)
    assert not os.listdir()


@pytest.mark.parametrize("name", ["m.pth.tar", "m.pkl", "checkpoint", "step-1.5"])
def test_any_other_name_is_a_zip_as_from_torch_save(name):
    stow.save(state(1.0), name)
    assert torch.load(name)["0.weight"].mean() == 1


def test_a_variants_index_stays_one_and_leaves_the_main_checkpoint():
    stow.save(state(1.0), "m/", max_shard_size="5kB")
    main, index = contents(), Path("m/model.safetensors.index.fp16.json")
    stow.save(state(2.0), index, max_shard_size="5kB")
    assert stow.convert(index, index, dtype=torch.float16) == index
    assert set(json.loads(index.read_text())["weight_map"].values()) == {
        "model.fp16-00001-of-00001.safetensors"
    }
    assert stow.load("m/model.fp16.safetensors")["0.weight"].dtype == torch.float16
    assert contents().items() >= main.items()
    assert len(contents()) == len(main) + 2


@pytest.mark.posix
def test_the_hub_cache_is_never_changed():
    blob, snapshot = Path("models--a--b/blobs/0f"), Path("models--a--b/snapshots/1")
    for folder in (blob.parent, snapshot):
        folder.mkdir(parents=True)
    safetensors.torch.save_file(state(), blob)
    (snapshot / "model.safetensors").symlink_to("../../blobs/0f")
    Path("link.safetensors").symlink_to(blob)
    before = contents()
    for target in (snapshot, snapshot / "model.safetensors", snapshot / "new.pt", "link.safetensors"):
        for shard in (None, 300):
            with pytest.raises(stow.UnsupportedError, match="Hugging Face cache"):
                stow.convert(snapshot, target, quantize=Q4, max_shard_size=shard)
    assert contents() == before


def test_two_formats_of_one_model_are_fine_and_two_saves_are_named():
    os.mkdir("m")
    torch.save(state(1.0), "m/pytorch_model.bin")
    with warnings.catch_warnings(action="error"):
        stow.save(state(1.0), "m")
        stow.load("m")
    both = "'model.safetensors' and 'pytorch_model.bin'"
    with pytest.warns(stow.TorchstowWarning, match=both):
        stow.save(state(2.0), "m/pytorch_model.bin")
    with pytest.warns(stow.TorchstowWarning, match=both):
        assert stow.load("m")["0.weight"].mean() == 1


@pytest.mark.parametrize("shard", [None, "5kB"])
@pytest.mark.linux
def test_an_access_control_list_is_kept(shard):
    stow.save(state(), "m.pt")
    entries = [(1, 6, -1), (2, 6, 1234), (4, 0, -1), (16, 6, -1), (32, 0, -1)]  # one more user, and no group
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    os.setxattr("m.pt", "system.posix_acl_access", acl)
    stow.save(state(), "m.pt", max_shard_size=shard)
    assert {os.getxattr(name, "system.posix_acl_access") for name in os.listdir()} == {acl}


def refusing(code):
    def call(*args, **options):
        raise OSError(code, os.strerror(code))

    return call


@pytest.mark.parametrize("shard", [None, "5kB"])
@pytest.mark.parametrize("lacks", ["locks", "chmod", "locks on read-only descriptors"])
@pytest.mark.posix
def test_file_systems_that_lack_something(monkeypatch, lacks, shard):
    """Imitated, after flock(2): NFS without a lock daemon, FAT, and NFS."""
    import fcntl

    flock = fcntl.flock

    def as_on_nfs(fd, operation):
        writable = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
        return (flock if writable else refusing(errno.EBADF))(fd, operation)

    monkeypatch.setattr(
        *{
            "locks": (fcntl, "flock", refusing(errno.ENOLCK)),
            "chmod": (os, "chmod", refusing(errno.EPERM)),
        }.get(lacks, (fcntl, "flock", as_on_nfs))
    )
    dead = Path(".m.pt.stow-tmp/0123abcd")
    dead.mkdir(parents=True)
    os.utime(dead, (0, 0))
    for value in (1.0, 2.0):
        stow.save(state(value), "m.pt", max_shard_size=shard)
    assert stow.load("m.pt")["1.weight"].mean() == 2
    assert not [name for name in os.listdir() if name.startswith(".")]


@pytest.mark.linux
def test_a_file_that_is_mounted_on_its_own_is_refused_before_any_work(monkeypatch):
    stow.save(state(), "my model.pt")
    mounts = b"1 2 8:1 /a " + os.fsencode(os.path.realpath("my model.pt")).replace(b" ", b"\\040") + b" rw\n"
    read = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: mounts if path.name == "mountinfo" else read(path))
    with pytest.raises(stow.UnsupportedError, match="Mount its folder"):
        stow.save(state(), "my model.pt", progress=lambda total: pytest.fail)
