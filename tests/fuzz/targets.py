"""What the fuzzers call. A target returns whether the input opened, and raises only on a fault of ours."""

import contextlib
import functools
import io
import struct
import tempfile
import zipfile
from pathlib import Path

import torch

import torchstow as stow
from sample_trees import archive, exotic, ordinary_objects, portable, rezip, tied_model
from torchstow.checkpoint.reader import open_checkpoint
from torchstow.importers.gguf_folder import folder_of

_STORAGES = {str(key): bytes(512) for key in range(12)}


def _open(make):
    try:
        report = stow.inspect(make())
        repr(report), report.to_json(), report._repr_html_()
        stow.load(make())
        with contextlib.suppress(stow.CheckpointError):
            stow.verify(make())
    except stow.CheckpointError:
        return False
    return True


def whole_file(data):
    return _open(lambda: io.BytesIO(data))


def pickle(data):
    """Wrapped in a sound archive, or the checksum would stop every mutation at the door."""
    return whole_file(archive(io.BytesIO(), data, **_STORAGES).getvalue())


def safetensors_header(data):
    """The header, then a zero and the tensors. The length is made right."""
    header, _, tensors = data.partition(b"\0")
    return whole_file(struct.pack("<Q", len(header)) + header + tensors)


@functools.cache
def _shards():
    folder = tempfile.TemporaryDirectory()
    stow.save({"model": tied_model(), "epoch": (1, 2.0)}, folder.name, max_shard_size=150)
    index = Path(folder.name, "model.safetensors.index.json")
    return folder, index, index.read_bytes()


def shard_index(data):
    index = _shards()[1]
    with open(index, "r+b") as file:
        file.truncate(file.write(data))
    return _open(lambda: index)


def gguf(data):
    """A file that opens is also made into a config and a tokenizer."""
    data = b"GGUF" + data[4:]
    with contextlib.suppress(stow.CheckpointError), contextlib.ExitStack() as stack:
        folder_of(stack, stack.enter_context(open_checkpoint(io.BytesIO(data))).index, None)
    return whole_file(data)


TARGETS = {target.__name__: target for target in (whole_file, pickle, safetensors_header, shard_index, gguf)}


def _gguf_seeds():
    from gguf_models import VARIANTS
    from small_models import causal, tokenizer
    from torchstow.export.targets.gguf import write

    small = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    small["num_hidden_layers"] = 1
    with tempfile.TemporaryDirectory() as folder:
        for variant in ("Llama 3", "Qwen3Moe", "Gemma3", "long Phi3"):
            family, settings = VARIANTS[variant]
            stow.quantize_(model := causal(family, **settings | small), stow.IntxConfig())
            write(model, tokenizer(), path := Path(folder, "m.gguf"))
            yield path.read_bytes()


def _stock(tree, **options):
    torch.save(tree, file := io.BytesIO(), **options)
    return file


def seeds(name):
    if name == "gguf":
        return list(_gguf_seeds())
    if name == "shard_index":
        return [_shards()[2]]
    quantized = stow.IntxTensor.from_float(torch.ones(2, 32), stow.IntxConfig())
    small = [tree for key, tree in portable().items() if key not in ("dtypes", "training")] + [quantized]
    if name == "pickle":
        trees = [*small, *exotic().values(), *ordinary_objects().values(), tied_model()]
        files = [_stock(tree, pickle_protocol=2 + i % 4) for i, tree in enumerate(trees)]
        pickles = [zipfile.ZipFile(file).read("archive/data.pkl") for file in files]
        return list(filter(pickle, pickles))  # blank storages don't suit every layout
    with tempfile.TemporaryDirectory() as folder:
        path, found = Path(folder, "x.safetensors"), []
        for tree in small:
            stow.save(tree, path)
            found.append(path.read_bytes())
    if name == "safetensors_header":
        sizes = [8 + struct.unpack_from("<Q", data)[0] for data in found]
        return [data[8:size] + b"\0" + data[size:] for data, size in zip(found, sizes, strict=True)]
    views = portable()["views"]
    files = [_stock(views), rezip(_stock(views), io.BytesIO(), compression=zipfile.ZIP_DEFLATED, zip64=True)]
    files += [
        _stock(tree, _use_new_zipfile_serialization=False)
        for tree in (views, tied_model()[2], torch.eye(2).to_sparse())
    ]
    return [file.getvalue() for file in files] + found[:3]
