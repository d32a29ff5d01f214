import itertools

import pytest
import torch

from packed_weights import random_parts, random_weight
from torchstow.quant import packing
from torchstow.quant.backends import reference


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("bits", [1, 2, 8])
@pytest.mark.parametrize("group_size", [0, 8, 2**40])
@pytest.mark.parametrize("with_zeros", [False, True])
def test_dequantize_follows_the_formula(bits, group_size, with_zeros):
    q, scales, zeros = random_parts(3, 20, bits, group_size, zeros=with_zeros)
    weight = reference.dequantize(*packing.pack(q, scales, zeros, bits, group_size), bits, group_size, 3, 20)
    for n, k in itertools.product(range(3), range(20)):
        g = k // group_size if group_size else 0
        zero = int(zeros[n, g]) if with_zeros else -0.5 if bits == 1 else 0
        assert weight[n, k] == float(scales[n, g]) * (int(q[n, k]) - zero)


@pytest.mark.parametrize("bits", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("group_size", [0, 8, 64, 2**40])
@pytest.mark.parametrize("with_zeros", [False, True])
@pytest.mark.parametrize("tokens", [(), (1, 1), (3,)])
def test_a_product_in_bands_is_the_whole_one(monkeypatch, bits, group_size, with_zeros, tokens):
    monkeypatch.setattr(reference, "BAND", 2 * 16 * 160)  # two blocks, so that the last band is shorter
    tensors, sizes = random_weight(70, 150, bits, group_size, zeros=with_zeros)
    x, bias = torch.randn(*tokens, 150), torch.randn(70)
    wanted = (
        reference.quantize_activations(x).double() @ reference.dequantize(*tensors, *sizes).double().T + bias
    )
    got = reference.linear(x, *tensors, bias, *sizes)
    assert got.shape == wanted.shape
    assert (got - wanted).norm() < 1e-6 * wanted.norm()


def test_activations_get_the_codes_of_llama_cpp():
    from gguf.quants import Q8_0

    x = torch.randn(8, 96) * torch.logspace(-2, 2, 96)
    blocks = torch.from_numpy(Q8_0.quantize(x.numpy())).view(torch.int8).view(8, 3, 2 + 32)
    codes = (reference.quantize_activations(x) / reference.activation_steps(x)).round()
    assert torch.equal(codes, blocks[..., 2:].flatten(1).float())


@pytest.mark.parametrize("shape", [(), (0,), (2, 19)])
def test_embedding_picks_rows(shape):
    tensors, sizes = random_weight(37, 70, 3, 16, zeros=True)
    indices = torch.randint(0, 37, shape)
    expected = reference.dequantize(*tensors, *sizes)[indices]
    assert torch.equal(reference.embedding(indices, *tensors, *sizes), expected)


def test_autocast_does_not_lower_the_precision():
    tensors, sizes = random_weight(8, 64)
    x = torch.randn(3, 64)
    with torch.autocast("cpu", torch.bfloat16):
        y = reference.linear(x, *tensors, None, *sizes)
    assert torch.equal(y, reference.linear(x, *tensors, None, *sizes))
