import copy
import io
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchstow as stow
from torchstow import IntxConfig, IntxTensor
from torchstow.quant.backends import reference

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def quantized(rows=20, columns=70, transposed=False, **config):
    shape = (columns, rows) if transposed else (rows, columns)
    return IntxTensor.from_float(torch.randn(shape), IntxConfig(**config), transposed)


def expected(x, matrix, bias=None):
    return F.linear(reference.quantize_activations(x), matrix.float(), bias)


@pytest.mark.parametrize("shape", [(70,), (3, 70), (2, 3, 70), (0, 70), (2, 0, 70)])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_every_spelling_of_the_product_agrees(shape, mode):
    weight, x, bias = quantized(), torch.randn(shape), torch.randn(20)
    want = expected(x, weight.dequantize(), bias)
    with mode():
        results = [F.linear(x, weight, bias), x @ weight.T + bias, x.matmul(weight.t()) + bias]
        results.append(F.linear(input=x, weight=weight.detach(), bias=bias))
        if x.ndim == 2:
            results += [torch.addmm(bias, x, weight.T), x.mm(weight.transpose(0, 1)) + bias]
    for result in results:
        torch.testing.assert_close(result, want, atol=1e-4, rtol=1e-4)


def test_transposed_weights_are_grouped_along_their_inputs():
    matrix = torch.randn(20, 70)
    plain = IntxTensor.from_float(matrix, IntxConfig())
    flipped = IntxTensor.from_float(matrix.T.contiguous(), IntxConfig(), transposed=True)
    assert flipped.shape == (70, 20)
    assert torch.equal(flipped.codes, plain.codes)
    assert torch.equal(flipped.dequantize(), plain.dequantize().T)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_other_reads_see_the_dequantized_values(transposed, mode):
    weight = quantized(transposed=transposed)
    matrix, x = weight.dequantize(), torch.randn(3, weight.shape[0])
    reads = [
        lambda w: w[2:5],
        lambda w: w * 2,
        lambda w: w.sum(0),
        lambda w: torch.cat([w, w]),
        lambda w: w.to(torch.complex64),
        lambda w: torch.from_numpy(np.asarray(w)),
        torch.from_dlpack,
        lambda w: w.reshape(-1),
        lambda w: torch.tensor(w.tolist()),
        lambda w: F.embedding(torch.tensor([1, 1, 7]), w),
        lambda w: torch.addmm(torch.ones(1), x, w, alpha=2),
    ]
    with mode():
        for read in reads:
            torch.testing.assert_close(read(weight), read(matrix))


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.zero_(),
        lambda w: w.data.mul_(2),
        lambda w: setattr(w, "data", torch.ones(20, 70)),
        lambda w: w.__setitem__(0, 1.0),
        lambda w: nn.init.normal_(w),
        lambda w: torch.add(torch.ones(20, 70), 1, out=w),
    ],
)
def test_writes_are_refused(write):
    with pytest.raises(RuntimeError, match="read-only"):
        write(quantized())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_to_keeps_the_codes_and_scales(dtype, mode):
    weight = quantized(zero_point=True)
    with mode():
        moved = weight.to(dtype)
    assert (type(moved), moved.dtype, moved.config) == (IntxTensor, dtype, weight.config)
    assert all(map(torch.equal, moved.unpack(), weight.unpack()))
    assert F.linear(torch.randn(2, 70, dtype=dtype), moved).dtype == dtype
    assert weight.to("meta").codes.is_meta


def test_copies_are_independent_and_stay_parameters():
    weight = nn.Parameter(quantized(), requires_grad=False)
    for twin in (copy.deepcopy(weight), pickle.loads(pickle.dumps(weight))):
        assert isinstance(twin, nn.Parameter)
        assert torch.equal(twin, weight)
        twin.codes.zero_()
        assert not torch.equal(twin, weight)


def test_copying_in_needs_the_same_packing():
    target, source = quantized(), quantized()
    assert torch.equal(target.copy_(source).codes, source.codes)
    with pytest.raises(RuntimeError, match="assign=True"):
        target.copy_(quantized(bits=3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(20, 70), (3, 20, 70)])
@pytest.mark.parametrize("transposed", [False, True])
def test_copying_in_its_own_values_keeps_the_codes(dtype, shape, transposed):
    config, scales = IntxConfig(zero_point=True, rotate=True), torch.rand(shape[-1 - transposed]) + 0.5
    weight = IntxTensor.from_float(torch.randn(shape, dtype=dtype), config, transposed, input_scales=scales)
    before = weight.clone()
    weight.copy_(before.dequantize())
    assert all(map(torch.equal, weight.parts().values(), before.parts().values()))
    assert not torch.equal(weight.copy_(2 * before).scales, before.scales)


def test_its_type_makes_a_parameter_as_a_parameters_type_does():
    weight = quantized()
    parameter = type(weight)(weight, requires_grad=False)
    assert isinstance(parameter, nn.Parameter)
    assert parameter.data_ptr() == weight.data_ptr() != weight.clone().data_ptr()
    with pytest.raises(TypeError, match="from_float"):
        IntxTensor(torch.ones(2, 2), requires_grad=False)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [torch.detach, nn.Parameter])
def test_stock_loading_assigns_it_without_a_warning(kind):
    layer = nn.Linear(70, 20, bias=False)
    layer.load_state_dict({"weight": kind(quantized())}, assign=True)
    assert isinstance(layer.weight, IntxTensor)
    assert not layer.weight.requires_grad


@pytest.mark.parametrize(
    "pick", [lambda w: w[20], lambda w: w[[-21]], lambda w: w[:, [70]], lambda w: w[:, -71]]
)
def test_an_index_out_of_range_is_refused(pick):
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        pick(quantized())


def test_stock_save_and_safe_load():
    weight, file = quantized(bits=3, zero_point=True), io.BytesIO()
    torch.save({"w": weight}, file)
    file.seek(0)
    back = torch.load(file, weights_only=True)["w"]
    assert back.config == weight.config
    assert torch.equal(back, weight)


@pytest.mark.parametrize("shape", [(0, 8), (8, 0), (0, 0), (1, 1), (17, 33)])
@pytest.mark.parametrize("group_size", [8, 128, None])
def test_any_shape(shape, group_size):
    matrix = torch.randn(shape)
    weight = IntxTensor.from_float(matrix, IntxConfig(8, group_size))
    torch.testing.assert_close(weight.dequantize(), matrix, atol=0.03, rtol=0)
    assert F.linear(torch.randn(2, shape[1]), weight).shape == (2, shape[0])


def test_gradients_reach_the_input_and_the_bias():
    weight = quantized()
    x, bias = torch.randn(3, 70, requires_grad=True), torch.zeros(20, requires_grad=True)
    F.linear(x, weight, bias).sum().backward()
    torch.testing.assert_close(x.grad, weight.dequantize().sum(0).expand(3, 70))
    assert torch.equal(bias.grad, torch.full((20,), 3.0))


def test_autocast_gives_the_dtype_that_a_float_layer_would():
    weight, x = quantized(), torch.randn(3, 70)
    with torch.autocast("cpu", torch.bfloat16):
        result = F.linear(x.bfloat16(), weight, torch.zeros(20))
    torch.testing.assert_close(result, expected(x.bfloat16().float(), weight.dequantize()).bfloat16())


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf")])
def test_weights_must_be_finite(bad):
    matrix = torch.ones(40, 40)
    matrix[39, 39] = bad
    with pytest.raises(stow.PrecisionError, match="'head' holds NaN or infinite"):
        IntxTensor.from_float(matrix, IntxConfig(), name="head")


def test_sharing_memory_shares_the_packed_parts():
    weight = quantized(zero_point=True)
    before = weight.dequantize()
    assert not weight.is_shared()
    assert weight.share_memory_() is weight
    assert all(each.is_shared() for each in (weight, weight.codes, weight.scales, weight.zeros))
    assert torch.equal(weight, before)
