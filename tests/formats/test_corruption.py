import io
import random
import zipfile

import pytest
import torch

import torchstow as stow
from fuzz.targets import TARGETS, seeds
from sample_trees import SUFFIXES, assert_same, rezip, tied_model
from torchstow.errors import DamagedFileError
from torchstow.formats.sources import open_index


def small_tree():
    return {"model": tied_model().state_dict(), "epoch": 3, "lr": 0.125, "view": torch.arange(9.0)[2:5]}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shard", [None, 150])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_no_flipped_bit_loads_wrong(tmp_path, suffix, shard):
    tree, path, rng, refused = small_tree(), tmp_path / f"x{suffix}", random.Random(0), 0
    stow.save(tree, path, max_shard_size=shard)
    files = {file: file.read_bytes() for file in sorted(tmp_path.iterdir())}
    for _ in range(1000):
        file = rng.choice(list(files))
        at = rng.randrange(len(files[file]))
        with open(file, "r+b", buffering=0) as edit:
            edit.seek(at)
            edit.write(bytes([files[file][at] ^ 1 << rng.randrange(8)]))
            try:
                assert_same(stow.load(path), tree)
            except stow.CheckpointError:
                refused += 1
            edit.seek(at)
            edit.write(files[file][at : at + 1])
    assert refused > 400  # the rest hit padding and unused zip fields


@pytest.mark.parametrize("kind", [*SUFFIXES, "legacy"])
def test_every_truncation_is_refused(tmp_path, kind):
    path = tmp_path / f"x{kind}"
    if kind == "legacy":
        torch.save(small_tree(), path, _use_new_zipfile_serialization=False)
    else:
        stow.save(small_tree(), path)
    data = path.read_bytes()
    for size in range(1, len(data)):
        with pytest.raises(DamagedFileError, match="truncated"):
            stow.load(io.BytesIO(data[:size]))


@pytest.mark.parametrize("kind", [*SUFFIXES, "deflated", "sharded"])
def test_whatever_reads_all_bytes_names_the_damaged_tensor(tmp_path, kind):
    path, good = tmp_path / f"x{kind}", tmp_path / "good.pt"
    stow.save(small_tree(), good)
    if kind == "deflated":
        rezip(good, path, compression=zipfile.ZIP_DEFLATED)
    else:
        stow.save(small_tree(), path, max_shard_size=100 if kind == "sharded" else None)
    with open_index(path) as index:
        block = index.tree["model"]["2.bias"].block
    with open(block.source.name, "r+b") as file:
        file.seek(block.offset + 9)
        file.write(b"\xaa\x55")
    readers = [
        stow.verify,
        stow.load,
        lambda path: stow.load(path, mmap=True),
        lambda path: stow.convert(path, good),
        lambda path: stow.convert(path, good, dtype=torch.float64),
        lambda path: stow.diff(good, path),
    ]
    for read in readers:
        with pytest.raises(DamagedFileError, match=r"checksum fails for 'model\.2\.bias'\."):
            read(path)
    assert stow.inspect(path).checksums
    assert_same(stow.load(good), small_tree())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TARGETS)
def test_seeded_fuzzing(name):
    """Each target raises only if a parser fails in some way other than a CheckpointError."""
    rng, corpus = random.Random(0), seeds(name)
    assert all(TARGETS[name](seed) for seed in corpus)
    opened = 0
    for _ in range(600):
        data = bytearray(rng.choice(corpus))
        for _ in range(rng.choice([1, 1, 2, 5])):
            at, other = rng.randrange(len(data)), rng.randrange(len(data))
            edits = [
                bytes([data[at] ^ 1 << rng.randrange(8)]),
                rng.randbytes(1),
                data[other : other + 4],
                b"",
            ]
            data[at : at + 1] = rng.choice(edits)
        opened += TARGETS[name](bytes(data))
    assert 0 < opened < 600
