"""``torch.func`` and forward mode, against the same transform of the dequantized layer."""

import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.autograd import forward_ad

import torchstow as stow
from packed_weights import random_weight
from torchstow.quant import ops


def dual(f, x, bias):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()), bias)).tangent


def backward_through_vmap(f, x, bias):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(func.vmap(f, (0, None))(x, bias).sum(), x)


DERIVATIVES = {
    "jvp": lambda f, x, bias: func.jvp(f, (x, bias), (x.cos(), bias.cos()))[1],
    "jvp of the bias": lambda f, x, bias: func.jvp(lambda bias: f(x, bias), (bias,), (bias.cos(),))[1],
    "jvp without a bias": lambda f, x, bias: func.jvp(lambda x: f(x, None), (x,), (x.cos(),))[1],
    "dual": dual,
    "grad": lambda f, x, bias: func.grad(lambda *given: f(*given).sum(), (0, 1))(x, bias),
    "per sample": lambda f, x, bias: func.vmap(func.grad(lambda x: f(x, bias).sum()))(x),
    "jacfwd": lambda f, x, bias: func.jacfwd(f)(x, bias),
    "jacrev": lambda f, x, bias: func.jacrev(f)(x, bias),
    "hessian": lambda f, x, bias: func.hessian(lambda x: f(x, bias).square().sum())(x[0]),
    "backward through vmap": backward_through_vmap,
}


@pytest.fixture(params=[False, True], ids=["int8 inputs", "weight only"])
def weight(request):
    return stow.IntxTensor.from_float(torch.randn(20, 40), stow.IntxConfig(weight_only=request.param))


@pytest.mark.filterwarnings("ignore:.*torch.jit")  # forward mode loads its rules with it
@pytest.mark.parametrize(
    ("name", "compiled"),
    [(name, False) for name in DERIVATIVES]
    + [pytest.param(name, True, marks=pytest.mark.slow) for name in ("jvp", "per sample")],
)
def test_derivatives_are_the_dequantized_layers(weight, name, compiled):
    x, bias, dense = torch.randn(3, 40), torch.randn(20), weight.dequantize()
    derive = torch.compile(DERIVATIVES[name], backend="aot_eager") if compiled else DERIVATIVES[name]
    torch.testing.assert_close(
        derive(lambda x, bias: F.linear(x, weight, bias), x, bias),
        DERIVATIVES[name](lambda x, bias: F.linear(x, dense, bias), x, bias),
        rtol=1e-4,
        atol=1e-4,
    )


def test_functionalize_changes_nothing(weight):
    x = torch.randn(3, 40)
    assert torch.equal(func.functionalize(lambda x: F.linear(x, weight))(x), F.linear(x, weight))


@pytest.mark.parametrize("dims", [(0, None), (1, None), (None, 0), (0, 0)])
def test_vmap_is_a_loop(weight, dims, capfd):
    x, biases = torch.randn(3, 3, 40), torch.randn(3, 20)
    given = (x, biases[0] if dims[1] is None else biases)

    def f(x, bias):
        return F.linear(x, weight, bias)

    def sample(i):
        return (t if dim is None else t.select(dim, i) for t, dim in zip(given, dims, strict=True))

    torch.testing.assert_close(func.vmap(f, dims)(*given), torch.stack([f(*sample(i)) for i in range(3)]))
    assert "performance drop" not in capfd.readouterr().err


def test_vmap_looks_up_embeddings():
    tensors, sizes = random_weight(20, 40)
    indices = torch.randint(0, 20, (2, 3))
    batched = func.vmap(lambda column: ops.embedding(column, *tensors, *sizes), 1)(indices)
    assert torch.equal(batched, ops.embedding(indices.T, *tensors, *sizes))
