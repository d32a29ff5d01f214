"""What is loaded is checked, and owes nothing to its file, unless the caller says otherwise by name."""

import json
import os
import signal
import subprocess
import sys
import weakref
from functools import partial

import psutil
import pytest
import safetensors.torch
import torch
from torch import nn

import torchstow as stow
from mappings import maps_a_file_in
from torchstow.checkpoint.reader import Reader
from torchstow.storage import system
from torchstow.tensors import slots

pytestmark = pytest.mark.filterwarnings("error::torchstow.TorchstowWarning")


def build(width=32):
    return nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Linear(width, width))


LOADS = {
    "load": stow.load,
    "into a new model": lambda path, **options: stow.load_model(build, path, **options).state_dict(),
    "into an old model": lambda path, **options: stow.load_model(build(), path, **options).state_dict(),
}
every_load = pytest.mark.parametrize("load", LOADS.values(), ids=LOADS)


@pytest.fixture(params=["x.pt", "x.safetensors", "shards/"])
def written(request, tmp_path):
    """A checkpoint's path, and the state that it holds."""
    state, path = build().state_dict(), f"{tmp_path}/{request.param}"
    stow.save(state, path, max_shard_size=5000 if path.endswith("/") else None)
    return path, state


def files_in(folder):
    return [file for file in folder.rglob("*") if file.is_file()]


def flip_a_bit(folder, tensor):
    wanted = tensor.numpy().tobytes()
    (file,) = (file for file in files_in(folder) if wanted in file.read_bytes())
    file.write_bytes(file.read_bytes().replace(wanted, bytes([wanted[0] ^ 1]) + wanted[1:]))


@every_load
def test_a_flipped_bit_is_refused_unless_the_check_is_turned_off(written, tmp_path, load):
    path, state = written
    flip_a_bit(tmp_path, state["2.weight"])
    for mmap in (False, True):
        with pytest.raises(stow.DamagedFileError, match=r"checksum fails for '2\.weight'"):
            load(path, mmap=mmap)
        assert (load(path, mmap=mmap, verify=False)["2.weight"] != state["2.weight"]).sum() == 1


@pytest.mark.parametrize("mmap", [False, True])
def test_every_part_of_a_large_tensor_is_checked(tmp_path, mmap):
    values, path = torch.rand(1_300_001), tmp_path / "x.safetensors"
    stow.save({"w": values}, path)
    assert torch.equal(stow.load(path, mmap=mmap)["w"], values)
    for back in (1, values.nbytes // 2, values.nbytes):
        with open(path, "r+b", buffering=0) as file:
            at = file.seek(-back, os.SEEK_END)
            good = file.read(1)
            file.seek(at)
            file.write(bytes([good[0] ^ 4]))
            with pytest.raises(stow.DamagedFileError):
                stow.load(path, mmap=mmap)
            file.seek(at)
            file.write(good)


def test_tensors_that_are_read_side_by_side_keep_their_places_and_are_checked(tmp_path):
    tree, steps = [torch.rand(70_000) for _ in range(9)], []
    stow.save([*tree, tree[3][5:]], path := tmp_path / "x.pt")
    *loaded, view = stow.load(path, progress=lambda total: steps.append)
    assert all(map(torch.equal, loaded, tree))
    assert (view.data_ptr(), sum(steps)) == (loaded[3][5:].data_ptr(), 9 * 280_000)
    flip_a_bit(tmp_path, tree[6])
    with pytest.raises(stow.DamagedFileError, match="fails for '6'"):
        stow.load(path)


@every_load
def test_the_file_may_be_written_over(written, tmp_path, load):
    path, state = written
    loaded = load(path)
    assert not [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]
    assert sys.platform != "linux" or not maps_a_file_in(tmp_path)
    for file in files_in(tmp_path):
        file.write_bytes(bytes(file.stat().st_size))
    torch.testing.assert_close(loaded, state, rtol=0, atol=0)


def test_torch_save_over_the_file_that_was_loaded(saved):
    path = saved({"w": torch.full((100_000,), 3.0)})
    torch.save(stow.load(path), path)
    assert torch.load(path)["w"].eq(3).all()


@every_load
def test_a_file_without_checksums_loads_in_silence(tmp_path, load):
    safetensors.torch.save_file(state := build().state_dict(), path := tmp_path / "x.safetensors")
    for mmap in (False, True):
        assert torch.equal(load(path, mmap=mmap)["0.weight"], state["0.weight"])


@pytest.mark.parametrize("target", [build, build()], ids=["new", "old"])
def test_a_file_that_is_written_over_meanwhile_is_refused(tmp_path, monkeypatch, target):
    """Even one without checksums, whose mix of old and new values nothing else would tell."""
    path, other = tmp_path / "x.safetensors", safetensors.torch.save(build().state_dict())
    safetensors.torch.save_file(build().state_dict(), path)
    os.utime(path, (0, 0))

    def weight(reader, node, read=Reader.weight):
        tensor = read(reader, node)
        if tensor.ndim == 2:
            path.write_bytes(other)
        return tensor

    monkeypatch.setattr(Reader, "weight", weight)
    with pytest.raises(stow.CheckpointError, match="written over while it was being read"):
        stow.load_model(target, path)


@pytest.mark.linux
def test_checking_a_mapped_file_leaves_none_of_it_resident(tmp_path):
    def resident():
        return sum(each.rss for each in psutil.Process().memory_maps() if each.path == str(path))

    stow.save(nn.Linear(1024, 1024), path := tmp_path / "x.pt")
    loaded = stow.load(path, mmap=True), stow.load_model(lambda: nn.Linear(1024, 1024), path, mmap=True)
    assert resident() == 0
    loaded[1].weight.sum()
    assert resident() >= 4 << 20


@pytest.mark.linux  # where a hole in a file takes no disk
@pytest.mark.parametrize("verb", ["load", "load_model"])
def test_what_memory_cannot_hold_is_refused_with_a_remedy_that_works(tmp_path, monkeypatch, verb):
    size, path = 1 << 28, tmp_path / "x.safetensors"
    header = json.dumps({"weight": {"dtype": "F32", "shape": [8192, 8192], "data_offsets": [0, size]}})
    with open(path, "wb") as file:
        file.truncate(file.write((120).to_bytes(8, "little") + header.ljust(120).encode()) + size)
    monkeypatch.setattr(system, "available_memory", lambda: 200 << 20)
    load = stow.load if verb == "load" else partial(stow.load_model, lambda: nn.Linear(8192, 8192, False))
    with pytest.raises(stow.CheckpointError, match=r"need 256\.0 MiB .* 200\.0 MiB is left.*mmap=True"):
        load(path)
    assert load(path, mmap=True)
    assert load(path, device="meta", mmap=verb == "load_model")


@pytest.fixture
def most_alive(monkeypatch):
    """The greatest number of matrices, as they came from the file, that were in memory at once."""
    storages, counts = [], [0]

    def weight(reader, node, read=Reader.weight):
        tensor = read(reader, node)
        if tensor.ndim == 2:
            storages.append(weakref.ref(tensor.untyped_storage()))
            counts.append(sum(each() is not None for each in storages))
        return tensor

    monkeypatch.setattr(Reader, "weight", weight)
    return lambda: max(counts)


def deep(hooked=False):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(10)))
    if hooked:
        model.register_load_state_dict_pre_hook(lambda *_: None)
    return model


@pytest.mark.parametrize("dtype", [None, torch.float64])
def test_a_model_that_has_memory_is_not_held_twice(saved, most_alive, dtype):
    path = saved((source := deep()).state_dict())
    model = stow.load_model(deep().to(dtype), path, dtype=dtype)
    assert 1 <= most_alive() <= 2
    torch.testing.assert_close(model.state_dict(), source.to(dtype).state_dict(), rtol=0, atol=0)


def test_ctrl_c_does_not_leave_a_model_half_loaded(saved, monkeypatch):
    def copy_into(held, value, copy=slots.copy_into):
        copy(held, value)
        signal.raise_signal(signal.SIGINT)

    path, model = saved((source := deep()).state_dict()), deep()
    monkeypatch.setattr(slots, "copy_into", copy_into)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            stow.load_model(model, path)
    finally:
        signal.signal(signal.SIGINT, before)
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)


@pytest.mark.cuda
@pytest.mark.parametrize("how", ["new", "hooked", "old", "load"])
def test_a_model_for_the_gpu_is_never_whole_on_the_cpu(saved, most_alive, how):
    path = saved((source := deep()).state_dict())
    if how == "load":
        state = stow.load(path, device="cuda")
    else:
        target = deep().cuda() if how == "old" else partial(deep, how == "hooked")
        state = stow.load_model(target, path, device="cuda").state_dict()
    assert most_alive() <= 2
    torch.testing.assert_close(state, source.cuda().state_dict(), rtol=0, atol=0)


def test_a_checkpoint_that_does_not_fit_is_refused_before_it_is_read(saved, most_alive):
    state = deep().state_dict()
    for change in ({"9.bias": torch.ones(3)}, {"stale": torch.ones(1)}):
        with pytest.raises(stow.KeyMatchError, match=next(iter(change))):
            stow.load_model(deep, saved(state | change))
    assert most_alive() == 0


@pytest.mark.slow
def test_importing_hooks_nothing_and_loading_works_at_exit(tmp_path):
    stow.save({"w": torch.ones(1 << 20)}, tmp_path / "x.pt")
    script = (
        "import atexit, torch, torchstow as stow\n"
        "print(len(torch.nn.modules.module._global_parameter_registration_hooks))\n"
        "atexit.register(lambda: print(int(stow.load('x.pt')['w'].sum())))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["0", str(1 << 20)], done.stderr
