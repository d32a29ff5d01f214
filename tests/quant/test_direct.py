import ctypes
import functools
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import torchstow as stow
from packed_weights import random_weight
from torchstow._private import dispatch
from torchstow.quant import direct, ops

OP = torch.ops.torchstow.linear


@pytest.fixture
def layer():
    layer = nn.Linear(40, 20).requires_grad_(False)
    stow.quantize_(layer, stow.IntxConfig(bits=4))
    return layer


def by_op(layer, x):
    w = layer.weight
    return OP(x, w.codes, w.scales, w.zeros, layer.bias, 4, 32, 20, 40)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("shape", [(40,), (3, 40), (0, 40), (1,) * 12 + (2, 40)])
@pytest.mark.parametrize("optional", [False, True])
def test_it_returns_what_the_op_does(mode, dtype, shape, optional):
    tensors, sizes = random_weight(20, 40, zeros=optional)
    bias = nn.Parameter(torch.randn(20), requires_grad=False) if optional else None
    x = torch.randn(*shape, 2).to(dtype)[..., 0] if optional else torch.randn(shape).to(dtype)
    with mode():
        got, expected = direct.linear(x, *tensors, bias, sizes), OP(x, *tensors, bias, *sizes)
    torch.testing.assert_close(got, expected, rtol=0, atol=0, check_stride=True)
    assert (type(got), got.is_inference()) == (type(expected), expected.is_inference())


def test_layers_take_it(layer, monkeypatch):
    x = torch.randn(3, 40)
    expected, flipped = by_op(layer, x), layer.weight.T
    monkeypatch.setattr(ops, "linear", None)
    assert torch.equal(layer(x), expected)
    assert torch.equal(F.linear(x, layer.weight, bias=layer.bias), expected)
    assert torch.equal(torch.addmm(layer.bias, x, flipped), expected)


def test_it_follows_changes_to_the_parts(layer):
    x = torch.randn(40)
    before = F.linear(x, layer.weight, None)
    layer.weight.scales = layer.weight.scales * 2
    layer.share_memory()
    assert torch.equal(F.linear(x, layer.weight, None), 2 * before)


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize("position", [0, 4], ids=["x", "bias"])
@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.as_subclass(Marked),
        lambda t: t.to("meta"),
        lambda t: t.to_sparse(),
        lambda t: t.requires_grad_(),
        lambda t: torch.complex(t, t).conj().imag.as_strided(t.shape, (1,)),
        lambda t: t.tolist(),
    ],
    ids=["subclass", "meta", "sparse", "learning", "negated", "list"],
)
def test_it_leaves_special_tensors_to_the_op(position, change):
    tensors, sizes = random_weight(20, 40)
    arguments = [torch.randn(40), *tensors, torch.randn(20), sizes]
    assert direct.linear(*arguments) is not None
    arguments[position] = change(arguments[position])
    assert direct.linear(*arguments) is None


@pytest.mark.parametrize("sizes", [None, (4, 32, 20), (4, 32, 20, "40"), (4, 32, 20, 2**64), [4, 32, 20, 40]])
def test_it_declines_malformed_calls(sizes):
    tensors, _ = random_weight(20, 40)
    assert direct.linear(torch.randn(40), *tensors, None, sizes) is None
    assert direct.linear() is None


def test_a_subclass_of_the_input_is_kept(layer):
    assert type(layer(torch.randn(40).as_subclass(Marked))) is Marked


def test_a_dispatch_mode_sees_the_op(layer):
    with FlopCounterMode(display=False, custom_mapping={OP: lambda *shapes, **options: 7}) as counter:
        layer(torch.randn(40))
    assert counter.get_total_flops() == 7


def test_the_profiler_sees_the_op(layer):
    with torch.profiler.profile() as profile:
        layer(torch.randn(40))
    assert "torchstow::linear" in {event.name for event in profile.events()}


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "trace",
    [
        lambda f, x: make_fx(f)(x),
        lambda f, x: make_fx(f, pre_dispatch=True)(x),
        functools.partial(torch.jit.trace, check_trace=False),
    ],
    ids=["make_fx", "pre_dispatch", "jit"],
)
def test_a_tracer_records_the_op_and_not_its_result(layer, trace):
    traced = trace(lambda x: layer(x), torch.randn(3, 40))
    x = torch.randn(3, 40)
    assert torch.equal(traced(x), by_op(layer, x))


def test_each_thread_answers_for_itself():
    tensors, sizes = random_weight(20, 40)
    call = functools.partial(direct.linear, torch.randn(40), *tensors, None, sizes)
    together = threading.Barrier(4)

    def declines(watched):
        with FlopCounterMode(display=False) if watched else torch.no_grad():
            together.wait(60)
            answers = {call() is None for _ in range(100)}
            together.wait(60)
        return answers

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(declines, [True, False] * 2)) == [{True}, {False}] * 2


def test_it_keeps_no_references():
    tensors, sizes = random_weight(20, 40)
    x = torch.randn(40)
    result = weakref.ref(direct.linear(x, *tensors, None, sizes))
    assert result() is None
    watched = [x, tensors[0], sizes, torch.Tensor]
    before = [sys.getrefcount(thing) for thing in watched]
    for _ in range(100):
        direct.linear(x, *tensors, None, sizes)
        direct.linear(x, *tensors, x, sizes)
    assert [sys.getrefcount(thing) for thing in watched] == before


@pytest.mark.parametrize("need", ["thread_keys", "is_neg_function"])
def test_a_pytorch_without_a_symbol_costs_only_speed(layer, monkeypatch, need):
    real, other = (
        getattr(dispatch, need),
        ctypes.CDLL("libm.so.6" if sys.platform == "linux" else "libm.dylib"),
    )
    monkeypatch.setattr(dispatch, need, lambda library: real(other))
    monkeypatch.setattr(direct, "linear", direct._bind())
    tensors, sizes = random_weight(20, 40)
    x = torch.randn(40)
    assert direct.linear(x, *tensors, None, sizes) is None
    assert torch.equal(layer(x), by_op(layer, x))
