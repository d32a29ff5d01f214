"""Every path that this CPU has, against the PyTorch reference."""

import itertools
import os
import platform
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from packed_weights import random_weight
from torchstow.quant import ops, packing
from torchstow.quant.backends import native, reference

WIDTHS = range(1, 9)
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=native.available_paths() or ["scalar"])  # without kernels, fail rather than skip
def path(request):
    with native.using_path(request.param):
        yield request.param


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def assert_matches(x, tensors, bias, sizes):
    """The budget is float32 rounding, relative to the terms summed, and one rounding to x's dtype."""
    got = ops.linear(x, *tensors, bias, *sizes)
    assert (got.dtype, got.shape) == (x.dtype, (*x.shape[:-1], sizes[2]))
    assert got.is_contiguous()
    weight = reference.dequantize(*tensors, *sizes).double()
    rounded = reference.quantize_activations(x).double()
    expected = rounded @ weight.T + (0 if bias is None else bias.double())
    # A zero point can cancel a code exactly, so the terms are as large as the scale times the code.
    codes, scales, _ = tensors
    terms = weight.abs() + reference.dequantize(codes, scales, None, *sizes).abs()
    peak = rounded.abs().amax(-1, keepdim=True) if x.numel() else 0
    budget = 1e-6 * peak * terms.sum(-1) + max(torch.finfo(x.dtype).eps, 2e-7) * expected.abs() + 1e-7
    assert ((got - expected).abs() <= budget).all(), f"{sizes=} {x.shape=} {x.dtype=}"


def identity(size):
    codes = torch.eye(size, dtype=torch.int8)
    return packing.pack(codes, torch.ones(size, 1), None, 2, 0), (2, 0, size, size)


@pytest.mark.parametrize("bits", WIDTHS)
def test_every_config(path, bits):
    configs = itertools.product([0, 8, 16, 24, 32, 96, 4096], [False, True], [torch.bfloat16, torch.float32])
    for group_size, zeros, scale_dtype in configs:
        tensors, sizes = random_weight(19, 203, bits, group_size, zeros=zeros, scale_dtype=scale_dtype)
        for tokens in (1, 15):
            assert_matches(torch.randn(tokens, 203), tensors, torch.randn(19), sizes)


@pytest.mark.parametrize("threads", [1, 3])
def test_random_shapes(path, threads, set_threads):
    set_threads(threads)
    draw = random.Random(threads).choice
    for _ in range(80):
        rows, columns = draw([1, 15, 16, 17, 100]), draw([1, 7, 32, 33, 576, 1024, 1025, 2500])
        tensors, sizes = random_weight(
            rows, columns, draw(WIDTHS), draw([0, 8, 40, 48, 32, 160]), zeros=draw([0, 1])
        )
        x = (torch.randn(draw([1, 1, 2, 3, 4, 5, 9, 31, 257]), columns) / 64).to(draw(DTYPES))
        assert_matches(x, tensors, draw([None, torch.randn(rows).to(draw(DTYPES))]), sizes)


@pytest.mark.parametrize("bits", WIDTHS)
def test_extreme_codes_do_not_saturate(path, bits):
    extremes = torch.tensor([-(2 ** (bits - 1)), 2 ** (bits - 1) - 1], dtype=torch.int8)
    tensors = packing.pack(extremes[:, None].expand(2, 96), torch.ones(2, 1), None, bits, 0)
    x = torch.tensor([[1.0], [-1.0], [1.0], [-1.0], [0.0], [0.0]]).repeat(1, 96)
    x[2:, 0] = torch.tensor([-1.0, 1.0, 1.0, -1.0])
    for tokens in [x, *x]:
        assert_matches(tokens, tensors, None, (bits, 0, 2, 96))


def test_activations_get_the_same_codes(path):
    tensors, sizes = identity(50)
    x = torch.randn(40, 50) * torch.logspace(-30, 30, 40)[:, None]
    ties = (torch.arange(50) - 20.5).index_fill(0, torch.tensor([0, 49]), 127)
    x = torch.cat([x, x.abs(), -x.abs(), ties[None], torch.zeros(1, 50), torch.full((1, 50), 1e-37)])
    expected = reference.quantize_activations(x)
    error = (ops.linear(x, *tensors, None, *sizes) - expected).abs()
    assert (error <= 0.01 * reference.activation_steps(x)).all()


def test_one_large_input_costs_only_its_own_group(path):
    tensors, sizes = identity(96)
    x = torch.randn(3, 96).index_fill(1, torch.tensor([40]), 1e4)
    lost = (ops.linear(x, *tensors, None, *sizes) - x).abs().amax(0) > 0.02
    assert lost.nonzero().flatten().tolist() == [k for k in range(32, 64) if k != 40]


@pytest.mark.parametrize("bits", WIDTHS)
def test_a_token_gives_the_same_bits_among_any_others(path, bits):
    for group_size, zeros in itertools.product([8, 32], [False, True]):
        tensors, sizes = random_weight(90, 1100, bits, group_size, zeros=zeros)
        x, bias = torch.randn(21, 1100), torch.randn(90)
        together = ops.linear(x, *tensors, bias, *sizes)
        for count in range(1, 10):
            assert torch.equal(ops.linear(x[-count:], *tensors, bias, *sizes), together[-count:])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [1, 2, 5, 100])
def test_weight_only_is_as_exact_as_a_float_product(path, dtype, tokens):
    for bits, group_size, zeros in [(4, 32, False), (4, 128, True), (8, 0, False), (3, 16, True)]:
        tensors, sizes = random_weight(40, 300, bits, group_size, zeros=zeros, scale_dtype=torch.float32)
        x, bias = (torch.randn(tokens, 300) / 64).to(dtype), torch.randn(40)
        expected = x.double() @ reference.dequantize(*tensors, *sizes).double().T + bias
        got = ops.linear(x, *tensors, bias, *sizes, weight_only=True)
        assert got.dtype == dtype
        assert (got - expected).norm() < max(5e-7, torch.finfo(dtype).eps / 2) * expected.norm()


def test_weight_only_unpacks_nothing(monkeypatch):
    monkeypatch.delattr(reference, "bands")
    tensors, sizes = identity(32)
    x = torch.randn(32)
    torch.testing.assert_close(ops.linear(x, *tensors, None, *sizes, weight_only=True), x, rtol=0, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_converts_as_torch_does(path, dtype):
    """With no columns the output is the bias, so this sees the conversions alone."""
    every_value = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    exact = every_value.float()
    halfway = exact[:-1] / 2 + exact[1:] / 2
    noise = torch.randint(-(2**31), 2**31, (2**16,), dtype=torch.int32).view(torch.float32)
    floats = torch.cat([exact, halfway, noise, torch.tensor([65519.9, 65520.0])])
    for bias, out in [(every_value, torch.float32), (floats, dtype)]:
        tensors, sizes = random_weight(len(bias), 0)
        got = ops.linear(torch.empty(0, dtype=out), *tensors, bias, *sizes)
        torch.testing.assert_close(got, bias.to(out), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("bad", [torch.nan, -torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("dtype", DTYPES)
def test_nan_in_gives_nan_out_for_that_token_only(path, bad, dtype):
    tensors, sizes = random_weight(20, 45)
    for column in (0, 17, 44):
        x = torch.randn(3, 45).to(dtype)
        x[1, column] = bad
        for linear in (ops.linear, reference.linear):
            y = linear(x, *tensors, None, *sizes)
            assert y[1].isnan().all()
            assert y[::2].isfinite().all()
            assert linear(x[1], *tensors, None, *sizes).isnan().all()


def test_any_leading_shape_and_strides(path):
    tensors, sizes = random_weight(20, 40)
    base, bias = torch.randn(4, 40, 80), torch.randn(40)[::2]
    for x in (base[0, 0, :40], base[..., ::2], base.mT, base[:1, :1, :1].expand(2, 3, 40), base[:0, :, :40]):
        assert_matches(x, tensors, bias, sizes)
    assert_matches(base.mT, [tensors[0].mT.contiguous().mT, tensors[1].mT.contiguous().mT, None], bias, sizes)


@pytest.mark.parametrize(("rows", "columns"), [(0, 0), (0, 9), (9, 0)])
@pytest.mark.parametrize("tokens", [0, 1, 5])
def test_empty_weights(path, rows, columns, tokens):
    for group_size in (0, 32):
        tensors, sizes = random_weight(rows, columns, 4, group_size, zeros=True)
        assert_matches(torch.randn(tokens, columns), tensors, torch.randn(rows), sizes)


def test_unaligned_memory(path):
    def unaligned(tensor):
        buffer = bytearray(b"\0" + tensor.view(torch.uint8).numpy().tobytes())
        return torch.frombuffer(buffer, dtype=tensor.dtype, offset=1).view(tensor.shape)

    for scale_dtype, tokens in itertools.product([torch.bfloat16, torch.float32], [1, 6]):
        tensors, sizes = random_weight(40, 96, zeros=True, scale_dtype=scale_dtype)
        arguments = (torch.randn(tokens, 96), *tensors, torch.randn(40))
        assert torch.equal(ops.linear(*map(unaligned, arguments), *sizes), ops.linear(*arguments, *sizes))


def test_threads_do_not_change_the_result(path, set_threads):
    tensors, sizes = random_weight(500, 1100)
    for x in (torch.randn(1, 1100), torch.randn(37, 1100)):
        set_threads(1)
        expected = ops.linear(x, *tensors, None, *sizes)
        set_threads(4)
        with ThreadPoolExecutor(3) as callers:
            results = callers.map(lambda x: ops.linear(x, *tensors, None, *sizes), [x] * 6)
            assert all(torch.equal(result, expected) for result in results)


@pytest.mark.parametrize("bits", WIDTHS)
def test_embedding_is_exact(bits, set_threads):
    set_threads(2)
    for group_size, zeros, shape in itertools.product([0, 24, 32], [False, True], [(), (0, 3), (3, 90)]):
        tensors, sizes = random_weight(37, 70, bits, group_size, zeros=zeros)
        indices = torch.randint(0, 37, shape)
        expected = reference.dequantize(*tensors, *sizes)[indices]
        assert torch.equal(ops.embedding(indices, *tensors, *sizes), expected)
        assert torch.equal(
            ops.embedding(indices.int().t(), *tensors, *sizes),
            expected.transpose(0, 1) if shape else expected,
        )


@pytest.mark.skipif(platform.system() != "Linux", reason="reads /proc/cpuinfo")
def test_the_fastest_path_of_this_cpu_is_offered():
    with open("/proc/cpuinfo") as file:
        flags = set(file.read().split())
    needs = {"amx": "amx_int8", "avx512_vnni": "avx512_vnni", "avx512": "avx512bw", "avx2": "avx2"}
    needs |= {"neon_i8mm": "i8mm", "neon_dot": "asimddp"}
    offered = native.available_paths()
    offered[:2] = sorted(offered[:2], key=lambda name: name not in ("amx", "neon_i8mm"))  # they were raced
    assert offered == [name for name, flag in needs.items() if flag in flags] + ["scalar"]


def test_paths_can_be_forced():
    before = ops.kernel_path()
    with native.using_path("scalar"):
        assert ops.kernel_path() == "scalar"
    assert ops.kernel_path() == before
    with pytest.raises(ValueError, match=r"no 'mmx' path; choose from .*'scalar'"), native.using_path("mmx"):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("wanted", ["scalar", "mmx"])
def test_the_environment_chooses_a_path(wanted):
    code = "from torchstow.quant import ops; print(ops.kernel_path())"
    env = {**os.environ, native.PATH_VARIABLE: wanted}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, check=True)
    assert done.stdout.strip() == ("scalar" if wanted == "scalar" else native.available_paths()[0])
    assert ("'mmx' is ignored" in done.stderr) == (wanted == "mmx")
