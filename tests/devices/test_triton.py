"""The GPU kernels: on a GPU if there is one, and everywhere in Triton's interpreter and compiler."""

import os
import subprocess
import sys

import pytest
import torch

from packed_weights import random_weight
from torchstow import TorchstowWarning
from torchstow.quant.backends import cuda, reference

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
pytestmark = pytest.mark.linux
runs_kernels = (lambda test: test) if INTERPRETED else pytest.mark.cuda

# Each width of a code; partial blocks, chunks and groups; and rows that several programs round.
FORMS = [
    # bits, group, rows, columns, zeros, rotated, dtype
    (1, 32, 16, 64, False, False, torch.float32),
    (2, 0, 5, 7, True, True, torch.float32),
    (3, 64, 37, 200, True, True, torch.float32),
    (4, 32, 70, 1100, False, False, torch.float32),
    (4, 128, 16, 8300, False, True, torch.float32),
    (5, 96, 17, 130, False, True, torch.float16),
    (6, 2**40, 33, 96, True, False, torch.float32),
    (7, 32, 16, 33, False, False, torch.float16),
    (8, 32, 20, 127, True, True, torch.float32),
]


def arguments(bits=4, group=32, rows=20, columns=64, zeros=False, rotated=False, dtype=torch.float32):
    tensors, sizes = random_weight(rows, columns, bits, group, zeros=zeros)
    input_scales = torch.rand(columns) + 0.5 if rotated else None
    return (*tensors, torch.randn(rows).to(dtype), *sizes, input_scales)


def moved(values, device=DEVICE):
    return [value.to(device) if torch.is_tensor(value) else value for value in values]


@runs_kernels
@pytest.mark.parametrize("tokens", [2, 19])
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_kernels_compute_what_the_reference_does(form, tokens):
    from torchstow.quant.backends import triton_kernels

    tokens = min(tokens, 5) if INTERPRETED else tokens
    x = torch.randn(tokens, 1, form[3]) * torch.logspace(-3, 0, tokens)[:, None, None]
    given = (x.to(form[-1]), *arguments(*form))
    got, wanted = triton_kernels.linear(*moved(given)).cpu(), reference.linear(*given)
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    error = (got.float() - wanted.float()).norm(dim=-1) / wanted.float().norm(dim=-1)
    assert error.max() < max(5e-6, torch.finfo(wanted.dtype).eps)


@runs_kernels
@pytest.mark.parametrize("tokens", [4, 6])
def test_a_token_that_is_not_finite_spoils_only_itself(tokens):
    from torchstow.quant.backends import triton_kernels

    x = torch.randn(tokens, 64)
    x[0], x[1, 3], x[2, 60] = 0, torch.nan, -torch.inf
    given = (x, *arguments())
    got = triton_kernels.linear(*moved(given)).cpu()
    assert got[1:3].isnan().all()
    torch.testing.assert_close(got, reference.linear(*given), equal_nan=True, atol=1e-4, rtol=1e-5)


@runs_kernels
def test_kernels_that_are_wrong_step_aside(monkeypatch):
    from torchstow.quant.backends import triton_kernels

    calls, right = [], triton_kernels.linear
    given = moved((torch.randn(3, 64), *arguments()))
    monkeypatch.setattr(cuda, "_verdicts", {})
    monkeypatch.setattr(triton_kernels, "linear", lambda *args: calls.append(args[0]) or right(*args))
    state = torch.get_rng_state()
    cuda.linear(*given)
    assert calls[-1] is given[0]
    assert torch.equal(torch.get_rng_state(), state)

    monkeypatch.setattr(cuda, "_verdicts", {})
    monkeypatch.setattr(triton_kernels, "linear", lambda *args: right(*args) * 1.01)
    with pytest.warns(TorchstowWarning, match="failed their check") as caught:
        results = [cuda.linear(*given) for _ in range(2)]
    assert len(caught) == 1
    assert all(torch.equal(result, reference.linear(*given)) for result in results)


@pytest.mark.slow
@pytest.mark.skipif(INTERPRETED, reason="this is that run")
def test_in_the_interpreter():
    """Triton chooses its interpreter as it is imported, so that takes a process of its own."""
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not slow", __file__]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert f"{2 * len(FORMS) + 3} passed" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("capability", [75, 80, 90])
def test_kernels_compile_from_the_t4_on(capability, monkeypatch, tmp_path):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    from torchstow.quant.backends import triton_kernels

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    compiled = {}

    def compile_only(kernel, *args, grid, warmup, **options):
        given = list(zip(kernel.params, args, strict=True))
        constants = {each.name: value for each, value in given if each.is_constexpr or value is None}
        signature = {
            each.name: "constexpr" if each.name in constants else mangle_type(value) for each, value in given
        }
        source = triton.compiler.ASTSource(kernel, signature, constants)
        compiled[kernel.__name__] = triton.compile(source, GPUTarget("cuda", capability, 32), options)

    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    for tokens in (1, 5):
        triton_kernels.linear(torch.randn(tokens, 200).half(), *arguments(*FORMS[2]))
    assert compiled.keys() == {"_round", "_stream", "_tiles"}
    assert all(
        f".target sm_{capability}" in each.asm["ptx"] and each.asm["cubin"] for each in compiled.values()
    )
    assert max(each.metadata.shared for each in compiled.values()) <= 64 << 10  # all that a T4 has
