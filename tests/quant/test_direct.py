"""The native front of ``__torch_function__``: when it answers, and that nobody can tell."""

import ctypes
import ctypes.util
import functools
import gc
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
from torchstow._torch import dispatch
from torchstow.quant import ops
from torchstow.quant.backends import direct

OP = torch.ops.torchstow.linear
DECLINED = object()
front = direct.in_front_of(lambda *arguments, **keywords: DECLINED)


def answer(function, *args, **kwargs):
    return front(stow.IntxTensor, function, (stow.IntxTensor,), args, kwargs)


def quantized(**options):
    return stow.IntxTensor.from_float(torch.randn(20, 40), stow.IntxConfig(bits=4, **options))


def by_op(x, weight, bias):
    return OP(x, weight.codes, weight.scales, weight.zeros, bias, 4, 32, 20, 40)


@pytest.fixture
def layer():
    layer = nn.Linear(40, 20).requires_grad_(False)
    stow.quantize_(layer, stow.IntxConfig(bits=4))
    return layer


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("shape", [(40,), (3, 40), (0, 40), (1,) * 12 + (2, 40)])
@pytest.mark.parametrize("optional", [False, True])
def test_it_returns_what_the_op_does(mode, dtype, shape, optional):
    weight = quantized(zero_point=optional)
    bias = nn.Parameter(torch.randn(20), requires_grad=mode is not torch.enable_grad) if optional else None
    x = torch.randn(*shape, 2).to(dtype)[..., 0] if optional else torch.randn(shape).to(dtype)
    with mode():
        got, expected = answer(F.linear, x, weight, bias), by_op(x, weight, bias)
    torch.testing.assert_close(got, expected, rtol=0, atol=0, check_stride=True)
    assert (type(got), got.is_inference()) == (type(expected), expected.is_inference())


def test_layers_take_it(layer, monkeypatch):
    x, weight, bias = torch.randn(3, 40), layer.weight, layer.bias
    monkeypatch.setattr(ops, "linear", None)
    assert torch.equal(layer(x), by_op(x, weight, bias))
    assert torch.equal(F.linear(x, weight), by_op(x, weight, None))
    assert torch.equal(torch.addmm(bias, x, weight.T), by_op(x, weight, bias))
    with torch.device("cpu"):
        assert torch.equal(layer(x), by_op(x, weight, bias))


def test_it_follows_changes_to_the_parts(layer):
    x = torch.randn(40)
    before = F.linear(x, layer.weight)
    layer.weight.scales = layer.weight.scales * 2
    layer.share_memory()
    assert torch.equal(F.linear(x, layer.weight), 2 * before)


class Marked(torch.Tensor):
    pass


SPECIAL = {
    "subclass": lambda t: t.as_subclass(Marked),
    "meta": lambda t: t.to("meta"),
    "sparse": lambda t: t.to_sparse(),
    "learning": lambda t: t.requires_grad_(),
    "negated": lambda t: torch.complex(t, t).conj().imag.as_strided(t.shape, (1,)),
    "list": lambda t: t.tolist(),
    "short": lambda t: t[1:],
    "integer": lambda t: t.long(),
}


@pytest.mark.parametrize("position", [0, 2], ids=["x", "bias"])
@pytest.mark.parametrize("kind", SPECIAL)
def test_it_passes_on_special_tensors(position, kind):
    args = [torch.randn(40), quantized(), torch.randn(20)]
    assert answer(F.linear, *args) is not DECLINED
    args[position] = SPECIAL[kind](args[position])
    assert answer(F.linear, *args) is DECLINED


def test_it_passes_on_other_products():
    square = functools.partial(stow.IntxTensor.from_float, torch.randn(32, 32))
    weight, x, bias = square(stow.IntxConfig()), torch.randn(32, 32), torch.randn(32)
    answers = [
        answer(F.linear, x, square(stow.IntxConfig(weight_only=True))),
        answer(F.linear, x, weight.T),
        answer(F.linear, weight, x),
        answer(F.linear, weight, weight),
        answer(F.linear, x, weight, bias=bias),
        answer(F.linear, x),
        answer(torch.addmm, bias, x, weight),
        answer(torch.addmm, bias, x, weight.T, alpha=2),
        answer(torch.addmm, x, weight.T),
        answer(torch.matmul, x, weight),
        front(stow.IntxTensor, F.linear, (), [x, weight]),
        front(stow.IntxTensor, F.linear, (), (x, weight), kwargs={"bias": bias}),
        front(),
    ]
    assert [i for i, result in enumerate(answers) if result is not DECLINED] == []


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("codes", lambda codes: codes[:1]),
        ("codes", lambda codes: None),
        ("scales", lambda scales: scales.half()),
        ("_geometry", lambda sizes: sizes[:3]),
        ("_geometry", lambda sizes: (*sizes[:3], "40")),
        ("_geometry", lambda sizes: (*sizes[:2], 2**64, 40)),
        ("_geometry", lambda sizes: (8, *sizes[1:])),
    ],
)
def test_it_passes_on_a_damaged_weight(name, damage):
    weight = quantized()
    setattr(weight, name, damage(getattr(weight, name)))
    assert answer(F.linear, torch.randn(40), weight) is DECLINED
    delattr(weight, name)
    assert answer(F.linear, torch.randn(40), weight) is DECLINED


def test_errors_are_the_ops(layer):
    with pytest.raises((ValueError, RuntimeError), match="last dimension must be 40"):
        layer(torch.randn(39))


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


TRACERS = {"make_fx": lambda f, x: make_fx(f)(x), "pre": lambda f, x: make_fx(f, pre_dispatch=True)(x)}
if hasattr(torch.jit, "trace"):  # torch 2.16 has none
    TRACERS["jit"] = functools.partial(torch.jit.trace, check_trace=False)


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:Converting a tensor")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_tracer_records_the_op_and_not_its_result(layer, tracer):
    traced = TRACERS[tracer](lambda x: layer(x), torch.randn(3, 40))
    x = torch.randn(3, 40)
    assert torch.equal(traced(x), by_op(x, layer.weight, layer.bias))


def test_each_thread_answers_for_itself():
    x, weight, together = torch.randn(40), quantized(), threading.Barrier(4)

    def declines(watched):
        with FlopCounterMode(display=False) if watched else torch.no_grad():
            together.wait(60)
            answers = {answer(F.linear, x, weight) is DECLINED for _ in range(100)}
            together.wait(60)
        return answers

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(declines, [True, False] * 2)) == [{True}, {False}] * 2


def test_it_keeps_no_references():
    x, weight = torch.randn(40), quantized(zero_point=True)
    result = weakref.ref(answer(F.linear, x, weight))
    assert result() is None
    watched = [x, weight, weight.codes, weight.scales, weight.zeros, weight._geometry, F.linear, torch.Tensor]
    gc.collect()
    before = [sys.getrefcount(thing) for thing in watched]
    for _ in range(100):
        answer(F.linear, x, weight)
        answer(F.linear, x, weight, x)
    assert [sys.getrefcount(thing) for thing in watched] == before


@pytest.mark.parametrize("need", ["thread_keys", "is_neg_function"])
def test_a_pytorch_without_a_symbol_costs_only_speed(monkeypatch, need):
    real, other = getattr(dispatch, need), ctypes.CDLL(ctypes.util.find_library("m"))
    monkeypatch.setattr(dispatch, need, lambda library: real(other))
    assert direct.in_front_of(print) is print
