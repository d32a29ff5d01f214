"""Checks of ``load_model`` on sharded modules. Each runs on every rank: see distributed/test_ranks.py."""

import json
import struct
import sys
import zipfile

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torchstow as stow
from rank_tools import (
    SIZES,
    assert_holds,
    bytes_read,
    first_rank,
    mesh,
    meta_linear,
    on_meta,
    reference,
    shard,
    spread,
)
from torchstow.errors import (
    DamagedFileError,
    KeyMatchError,
    PrecisionError,
    PrecisionWarning,
    TorchstowWarning,
)
from torchstow.lab.model import Transformer, tokens


def written(path, tree, save=stow.save, **options):
    with first_rank() as first:
        if first:
            save(tree, path, **options)
    return path


def save_unaligned(tree, path):
    header, data = {}, b""
    for name, tensor in tree.items():
        header[name] = {
            "dtype": "F32",
            "shape": tensor.shape,
            "data_offsets": [len(data), len(data) + tensor.nbytes],
        }
        data += tensor.numpy().tobytes()
    text = json.dumps(header).encode()
    text += b" " * ((1 - len(text)) % 4)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def save_deflated(tree, path):
    torch.save(tree, path.with_suffix(".plain"))
    with (
        zipfile.ZipFile(path.with_suffix(".plain")) as old,
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))


def every_format_fills_a_sharded_model(folder):
    state, batch = reference().state_dict(), tokens(vocab=SIZES["vocab"])
    wrapped = {"epoch": 1, "model": {f"module.{name}": value for name, value in state.items()}}
    column_major = {name: value.t().contiguous().t() for name, value in state.items()}
    for path in (
        written(folder / "a.safetensors", state),
        written(folder / "shards/", state, max_shard_size=2000),
        written(folder / "wrapped.pt", wrapped, torch.save),
        written(folder / "strided.pt", column_major, torch.save),
        written(folder / "legacy.pt", state, torch.save, _use_new_zipfile_serialization=False),
        written(folder / "deflated.pt", state, save_deflated),
        written(
            folder / "odd.safetensors", {k: v for k, v in state.items() if k != "head.weight"}, save_unaligned
        ),
    ):
        model = stow.load_model(shard(on_meta()), path)
        assert_holds(model, state)
        assert model.head.weight is model.embed.weight
        assert all(isinstance(p, DTensor) and p.requires_grad for p in model.parameters())
        torch.testing.assert_close(model(batch), reference()(batch))


def a_function_may_shard_and_keeps_its_buffers(folder):
    path = written(folder / "a.pt", reference())
    model = stow.load_model(lambda: shard(Transformer(**SIZES)), path)
    assert_holds(model, reference().state_dict())
    assert torch.equal(model.frequencies, reference().frequencies)


def a_buffer_on_meta_is_named_and_the_model_can_be_loaded_afterwards(folder):
    path = written(folder / "a.pt", reference())
    with torch.device("meta"):
        model = Transformer(**SIZES)
    with pytest.raises(KeyMatchError, match=r"'frequencies' would stay on the meta device.*device='cpu'"):
        stow.load_model(shard(model), path)
    assert all(parameter.is_meta for parameter in model.parameters())
    model.frequencies = reference().frequencies
    batch = tokens(vocab=SIZES["vocab"])
    torch.testing.assert_close(stow.load_model(model, path)(batch), reference()(batch))


def a_model_that_has_run_is_refilled_in_place(folder):
    path, batch = written(folder / "a.pt", reference()), tokens(vocab=SIZES["vocab"])
    model = shard(Transformer(**SIZES))
    before = list(model.parameters())
    model(batch)  # leaves the root's parameters gathered
    stow.load_model(model, path)
    assert all(new is old for new, old in zip(model.parameters(), before, strict=True))
    torch.testing.assert_close(model(batch), reference()(batch))


def keys_are_matched_as_on_one_machine(folder):
    state = reference().state_dict()
    untied = written(folder / "untied.pt", {**state, "head.weight": state["head.weight"].clone()})
    assert_holds(stow.load_model(shard(on_meta()), untied), state)
    with pytest.raises(KeyMatchError, match=r"size mismatch for embed\.weight"):
        stow.load_model(shard(on_meta(vocab=40)), untied)
    other = state["head.weight"].clone()
    other[-1, -1] += 1  # only the last rank sees it
    with pytest.raises(KeyMatchError, match="gives them different values"):
        stow.load_model(shard(on_meta()), written(folder / "clash.pt", {**state, "head.weight": other}))
    path = written(folder / "two.pt", {"ema": {"w": torch.ones(3, 2), "x": torch.ones(1)}, "raw": {}})
    with pytest.raises(KeyMatchError, match=r"lacks 1 of the model's keys \('bias'\)"):
        stow.load_model(meta_linear(2, 3), path, key="ema", rename={"w": "weight", "x": None})

    def build():
        layer = nn.Linear(2, 3)
        real.append([name for name, parameter in layer.named_parameters() if not parameter.is_meta])
        return fully_shard(layer, mesh=mesh())

    real = []
    with pytest.warns(TorchstowWarning, match="Loaded in part"):
        model = stow.load_model(build, path, key="ema", rename={"w": "weight"}, strict=False)
    assert real == [[], ["bias"]]  # only what the file lacks is ever whole on a rank
    model(torch.ones(2)).sum().backward()
    assert torch.equal(model.weight.full_tensor(), torch.ones(3, 2))
    assert 0 < model.bias.full_tensor().abs().max() < 1


def load_hooks_run(folder):
    def upgrade(module, state, prefix, *_):
        state[prefix + "weight"] = state.pop(prefix + "kernel").T

    kernel, model = torch.arange(10.0).view(2, 5), meta_linear(2, 5, bias=False)
    model.register_load_state_dict_pre_hook(upgrade)
    stow.load_model(model, written(folder / "kernel.pt", {"kernel": kernel}))
    assert torch.equal(model(torch.eye(2)), kernel)


def dtypes_are_kept_or_overridden(folder):
    state = reference().state_dict()
    halved = {name: value.bfloat16() for name, value in state.items()}
    assert_holds(stow.load_model(shard(on_meta()), written(folder / "bf16.pt", halved)), halved)
    with pytest.warns(PrecisionWarning):
        model = stow.load_model(shard(on_meta()), written(folder / "a.pt", state), dtype=torch.bfloat16)
    assert_holds(model, halved)
    assert (model.frequencies.dtype, stow.checkpoint_dtype(model)) == (torch.float32, torch.float32)
    assert model(tokens(vocab=SIZES["vocab"])).dtype == torch.bfloat16


def a_load_error_on_one_rank_is_raised_on_all(folder):
    weight = torch.zeros(6, 2)
    weight[-1, -1] = 1e6
    path, model = written(folder / "large.pt", {"weight": weight}), meta_linear(2, 6, bias=False)
    with pytest.raises(PrecisionError, match="overflows") as raised:
        stow.load_model(model, path, dtype=torch.float16)
    assert f"failure on rank {dist.get_world_size() - 1}" in raised.value.__notes__[-1]
    with pytest.raises(FileNotFoundError):
        stow.load_model(model, folder / "absent.pt" if dist.get_rank() else path)
    assert model.weight.is_meta
    with first_rank() as first:
        if first:
            path.write_bytes(path.read_bytes().replace(struct.pack("<f", 1e6), struct.pack("<f", 2e6)))
    with pytest.raises(DamagedFileError, match="checksum fails for 'weight'"):
        stow.load_model(model, path)


def quantizing_is_refused_and_a_quantized_file_is_dequantized(folder):
    path, config = written(folder / "a.pt", reference()), stow.IntxConfig(bits=8, group_size=None)
    with pytest.raises(stow.CheckpointError, match=r"can't be sharded.*torchstow\.convert"):
        stow.load_model(shard(on_meta()), path, quantize=config)
    quantized = stow.load_model(reference, path, quantize=config)
    wanted = {
        k: v.dequantize() if isinstance(v, stow.IntxTensor) else v for k, v in quantized.state_dict().items()
    }
    with pytest.warns(TorchstowWarning, match="became floats"):
        assert_holds(stow.load_model(shard(on_meta()), written(folder / "int8.pt", quantized)), wanted)


def holder(shape, *placements, over=None):
    module = nn.Module()
    module.weight = nn.Parameter(spread(torch.empty(shape, device="meta"), *placements, over=over))
    return module


def any_placement_loads_from_any_other(folder):
    placements = (Shard(0), Shard(1), Shard(2), Replicate())
    for shape in ((5, 1, 7), (0, 4, 2)):  # uneven, and empty on some ranks or on all
        values = torch.arange(float(shape[0] * shape[1] * shape[2])).view(shape)
        paths = [written(folder / "box.pt", {"weight": values})]
        for i, placement in enumerate(placements):
            stow.save({"weight": spread(values, placement)}, folder / f"box-{i}")
            paths.append(folder / f"box-{i}")
        for path in paths:
            for placement in placements:
                weight = stow.load_model(holder(shape, placement), path).weight
                assert weight.placements == (placement,)
                assert torch.equal(weight.to_local(), spread(values, placement).to_local()), (path, placement)


def a_rank_reads_only_its_slice(folder):
    if sys.platform != "linux":
        return
    values = torch.arange(512.0 * 4096).view(512, 4096)
    stow.save(
        {"weight": spread(values, Shard(0)), "optimizer": {"w": spread(-values, Shard(0))}}, folder / "big"
    )
    unaligned = written(folder / "big.safetensors", {"weight": values}, save_unaligned)
    for path in (folder / "big", unaligned):
        for dim in (0, 1):
            model, before = holder(values.shape, Shard(dim)), bytes_read()
            stow.load_model(model, path, rename={"optimizer": None}, verify=False)
            share = (bytes_read() - before) / values.nbytes * dist.get_world_size()
            assert 0.99 < share < 1.1, (path, dim, share)
            assert torch.equal(model.weight.to_local(), spread(values, Shard(dim)).to_local())


def feed_forward(hidden, device="cpu"):
    torch.manual_seed(0)
    with torch.device(device):
        return nn.Sequential(nn.LayerNorm(6), nn.Linear(6, hidden), nn.ReLU(), nn.Linear(hidden, 6))


def tensor_parallel(hidden, over):
    return parallelize_module(
        feed_forward(hidden, "meta"), over, {"1": ColwiseParallel(), "3": RowwiseParallel()}
    )


def tensor_parallelism_loads_and_saves(folder):
    plain, x = feed_forward(12), torch.ones(2, 6).cumsum(1)
    model = stow.load_model(tensor_parallel(12, mesh()), written(folder / "mlp.pt", plain))
    assert [type(p) is DTensor for p in model.parameters()] == [False] * 2 + [True] * 4
    torch.testing.assert_close(model(x), plain(x))
    stow.save(model, folder / "mlp")
    assert_holds(stow.load_model(lambda: feed_forward(12), folder / "mlp"), plain.state_dict())


def meshes_of_two_dimensions_load_and_save(folder):
    grid, x = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), torch.ones(2, 6).cumsum(1)
    for hidden, build in (
        (12, lambda: fully_shard(tensor_parallel(12, grid["tp"]), mesh=grid["dp"])),
        (10, lambda: fully_shard(tensor_parallel(10, grid["tp"]), mesh=grid["dp"])),  # 3, 2, 3 and 2 rows
        (7, lambda: fully_shard(feed_forward(7, "meta"), mesh=grid)),  # hybrid sharding
        (12, lambda: tensor_parallel(12, grid["tp"])),  # two replicas
    ):
        plain = feed_forward(hidden)
        model = stow.load_model(build(), written(folder / "grid.pt", plain))
        stow.save(model, folder / "grid")
        assert_holds(model, plain.state_dict())
        torch.testing.assert_close(model(x), plain(x))
        assert_holds(plain, stow.load(folder / "grid"))
        assert_holds(stow.load_model(build(), folder / "grid"), plain.state_dict())
    with pytest.raises(FileNotFoundError):  # rank 0 has no group in common with rank 3
        stow.load_model(
            fully_shard(feed_forward(12, "meta"), mesh=grid),
            folder / ("absent" if dist.get_rank() == 3 else "grid"),
        )
    stage = spread(torch.full((4,), float(grid["dp"].get_local_rank())), Shard(0), over=grid["tp"])
    with pytest.raises(stow.CheckpointError, match=r"different things under 'w'.*pipeline stage"):
        stow.save({"w": stage}, folder / "stages")
    stow.save({f"w{grid['dp'].get_local_rank()}": stage}, folder / "stages")
    assert {key: value.tolist() for key, value in stow.load(folder / "stages").items()} == {
        "w0": [0] * 4,
        "w1": [1] * 4,
    }
