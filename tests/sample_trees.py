"""Trees of every kind that a checkpoint holds, and a strict comparison of them."""

import datetime
import decimal
import math
import pathlib
import warnings
import zipfile
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque

import numpy as np
import torch
from torch import nn

from torchstow.index.nodes import QUANTIZED, SAFETENSORS

SUFFIXES = [".pt", ".safetensors"]
ONLY_ZIP_DTYPES = [torch.complex128, torch.complex32, torch.bits8, torch.bits16, torch.bits4x2]


def random_bits(dtype, *shape):
    data = torch.randint(2 if dtype is torch.bool else 256, (*shape[:-1], shape[-1] * dtype.itemsize))
    return data.to(torch.uint8).view(dtype).clone()


def tied_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(10, 4), nn.BatchNorm1d(4), nn.Linear(4, 10))
    model[2].weight = model[0].weight
    return model


def training_state():
    model = tied_model()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 5])
    model(torch.arange(4)).square().sum().backward()
    optimizer.step()
    states = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    return {name: each.state_dict() for name, each in states.items()} | {
        "rng": torch.get_rng_state()[:16].clone()
    }


def portable():
    """What both formats hold."""
    torch.manual_seed(0)
    base, tagged, wave = torch.randn(6, 8), nn.Parameter(torch.ones(2)), torch.randn(3, dtype=torch.complex64)
    tagged.no_decay = True
    return {
        "dtypes": {str(dtype): random_bits(dtype, 2, 3) for dtype in SAFETENSORS.values()},
        "shapes": [
            torch.tensor(1.5),
            torch.empty(0),
            torch.empty(3, 0, 2),
            torch.randn(2, 3, 4).permute(2, 0, 1),
        ],
        "views": {"base": base, "row": base[2], "T": base.T, "again": base, "wide": base[0].expand(5, 8)},
        "no base": (lambda x: {"a": x[100:105], "b": x[103:110], "far": x[900:]})(torch.arange(1000.0)),
        "expanded": torch.randn(3, 1).expand(3, 1000),
        "flags": [
            nn.Parameter(torch.randn(2)),
            nn.Parameter(torch.ones(2), False),
            torch.ones(2, requires_grad=True),
        ],
        "attributes": tagged,
        "signs": [wave, wave.conj(), wave.clone().conj(), torch._neg_view(torch.randn(3))],
        "training": training_state(),
        "plain": [
            None,
            True,
            -3,
            2**80,
            0.1,
            -math.inf,
            math.nan,
            "é\n",
            b"\0\xff",
            bytearray(b"x"),
            1j,
            {1, "a"},
        ],
        "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cuda", 1)],
        "keys": {1: "a", (2, "b"): [], None: {}, "a.b": torch.ones(1), "a": {"b": torch.zeros(1)}, "": ()},
        "reserved": {"__metadata__": torch.ones(1)},
        "counter": Counter(a=2),
        "bare tensor": torch.arange(3),
        "nothing": {},
    }


def exotic():
    """What only the zip format holds, and stock torch.load opens in safe mode."""
    torch.manual_seed(0)
    dense = torch.randn(4, 6).relu()
    scales, zeros = torch.rand(4) + 0.1, torch.zeros(4, dtype=torch.int64)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trees = {
            "dtypes": [random_bits(dtype, 3) for dtype in ONLY_ZIP_DTYPES],
            "coo": [
                dense.to_sparse(),
                torch.sparse_coo_tensor([[1, 1]], [1.0, 2.0], (3,)),
                torch.zeros(2).to_sparse(),
            ],
            "compressed": [
                dense.to_sparse_csr(),
                dense.to_sparse_csc(),
                dense.to_sparse_bsr(2),
                dense.to_sparse_bsc(2),
            ],
            "sparse parameter": nn.Parameter(dense.to_sparse()),
            "meta": [torch.empty(2, 3, device="meta").T, nn.Parameter(torch.empty(2, device="meta"))],
            "nested": torch.nested.nested_tensor([torch.ones(2, 3), torch.zeros(1, 3)]),
            "jagged": torch.nested.nested_tensor([torch.ones(2, 3), torch.zeros(1, 3)], layout=torch.jagged),
            "storage": torch.arange(4.0).storage(),
            "layout": [torch.sparse_coo, torch.per_channel_affine],
        }
        if hasattr(torch, "quantize_per_tensor"):
            trees["quantized"] = [torch.quantize_per_tensor(dense, 0.1, 1, dtype) for dtype in QUANTIZED]
            trees["quantized view"] = torch.quantize_per_tensor(dense, 0.1, 1, torch.qint8)[1:, ::2]
            trees["per channel"] = [
                torch.quantize_per_channel(dense, scales, zeros, 0, torch.qint8),
                torch.quantize_per_channel(dense, scales, zeros.float(), 0, torch.quint8),
            ]
    return trees


def ordinary_objects():
    """What trainers put beside the weights, and stock torch.load refuses in safe mode."""
    return {
        "args": Namespace(lr=0.1, out=pathlib.Path("runs/a"), mean=torch.ones(3)),
        "numpy": [
            np.arange(6.0).reshape(2, 3),
            np.asfortranarray(np.eye(2, 3, dtype="i2")),
            np.array(["a", "bc"]),
        ],
        "scalars": [np.float64(0.25), np.int32(3), np.bool_(True), np.dtype("f4"), np.empty((0, 2))],
        "containers": [
            defaultdict(list, a=[1]),
            deque([1, 2], 5),
            frozenset({1}),
            range(3),
            slice(1, None),
            b"",
        ],
        "time": [
            datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC),
            datetime.date(2020, 1, 2),
            datetime.timedelta(1),
        ],
        "decimal": decimal.Decimal("1.5"),
    }


def raw(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg()
    copy = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
    return copy.reshape(-1).view(torch.uint8).numpy().tobytes()


def _same_tensor(got, want, where):
    facts = [(t.dtype, t.layout, t.device, t.requires_grad, t.is_nested) for t in (got, want)]
    assert facts[0] == facts[1], where
    if want.is_nested:
        assert [(t.shape, raw(t)) for t in got.unbind()] == [(t.shape, raw(t)) for t in want.unbind()], where
        return
    assert (got.shape, vars(got)) == (want.shape, vars(want)), where
    if want.is_meta:
        assert got.stride() == want.stride(), where
    elif want.is_quantized:
        assert got.qscheme() == want.qscheme(), where
        assert torch.equal(got.dequantize(), want.dequantize()), where
    else:
        assert not want.is_sparse or got.is_coalesced() == want.is_coalesced(), where
        assert raw(got.to_dense()) == raw(want.to_dense()), where


def assert_same(got, want, where=()):
    assert type(got) is type(want), where
    if isinstance(want, torch.Tensor):
        _same_tensor(got, want, where)
    elif isinstance(want, torch.storage.TypedStorage):
        assert (got.dtype, got._untyped_storage.tolist()) == (want.dtype, want._untyped_storage.tolist()), (
            where
        )
    elif isinstance(want, dict):
        assert list(got) == list(want), where
        for key in want:
            assert_same(got[key], want[key], (*where, key))
        if isinstance(want, OrderedDict):
            assert vars(got) == vars(want), where
    elif isinstance(want, Namespace):
        assert_same(vars(got), vars(want), where)
    elif isinstance(want, list | tuple | deque):
        assert len(got) == len(want), where
        for i, (a, b) in enumerate(zip(got, want, strict=True)):
            assert_same(a, b, (*where, i))
    elif isinstance(want, np.ndarray):
        np.testing.assert_array_equal(got, want, strict=True)
    else:
        assert got == want or (got != got and want != want), where


def addresses(tensor):
    """The address of each byte of each element."""
    steps = torch.zeros((), dtype=torch.int64)
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        steps = steps[..., None] + torch.arange(size) * stride
    width = tensor.element_size()
    return (tensor.data_ptr() + steps[..., None] * width + torch.arange(width)).flatten().tolist()


def sharing(tensors):
    """Equal for two lists of tensors exactly if every write shows in the same places in both."""
    first = {}
    return [[first.setdefault(address, len(first)) for address in addresses(t)] for t in tensors]


def rezip(
    source, target, change=lambda name, data: (name, data), compression=zipfile.ZIP_STORED, zip64=False
):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", compression) as new:
        for name in old.namelist():
            name, data = change(name, old.read(name))
            with new.open(name, "w", force_zip64=zip64) as record:
                record.write(data)
    return target


def archive(path, pickled, **storages):
    """A checkpoint around any pickle."""
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("x/data.pkl", pickled)
        for key, data in storages.items():
            file.writestr(f"x/data/{key}", data)
    return path
