import subprocess
import sys
from pathlib import Path

import pytest
import torch

from packed_weights import RoundingPerToken, random_weight
from torchstow.quant import ops
from torchstow.quant.backends import reference


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        (codes, scales, zeros), self.sizes = random_weight(40, 72, zeros=True)
        self.codes, self.scales, self.zeros = map(torch.nn.Buffer, (codes, scales, zeros))
        self.bias = torch.nn.Parameter(torch.randn(40))

    def forward(self, indices):
        x = ops.embedding(indices, self.codes, self.scales, self.zeros, *self.sizes)
        return ops.linear(x, self.codes, self.scales, None, self.bias, *self.sizes)


def test_a_program_that_the_first_release_exported_still_runs():
    """It has a plain and a rotated embedding and linear layer."""
    program = torch.export.load(Path(__file__).parents[1] / "golden" / "program-1.pt2")
    assert sum("torchstow.rotated_" in str(node.target) for node in program.graph.nodes) == 2
    run, ids, expected = (
        program.module(),
        torch.tensor([[0, 15, 7]]),
        torch.tensor([0.55991, -0.089187, 0.344326]),
    )
    with RoundingPerToken():
        torch.testing.assert_close(run(ids)[0, :, 0], expected)
    assert (run(ids)[0, :, 0] - expected).norm() < 0.02 * expected.norm()


@pytest.mark.slow
@pytest.mark.parametrize("optional", [False, True])
def test_opcheck(optional):
    tensors, sizes = random_weight(20, 40, zeros=optional)
    x = torch.randn(2, 40, 3).mT.bfloat16() if optional else torch.randn(1, 40)
    bias = torch.randn(20) if optional else None
    reports = [
        torch.library.opcheck(ops.weight_only_linear, (x, *tensors, bias, *sizes)),
        torch.library.opcheck(ops.linear_backward, (x[..., :20], *tensors, *sizes)),
        torch.library.opcheck(torch.ops.torchstow.linear.default, (x, *tensors, bias, *sizes)),
        torch.library.opcheck(
            torch.ops.torchstow.embedding.default, (torch.tensor([[0, 19]]), *tensors, *sizes)
        ),
    ]
    assert {result for report in reports for result in report.values()} == {"SUCCESS"}


@pytest.mark.slow
def test_export_with_dynamic_shapes():
    model = Layers()
    shapes = [{0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}]
    program = torch.export.export(model, (torch.randint(0, 40, (2, 3)),), dynamic_shapes=shapes)
    targets = {node.target for node in program.run_decompositions().graph.nodes}
    assert {torch.ops.torchstow.linear.default, torch.ops.torchstow.embedding.default} <= targets
    indices = torch.randint(0, 40, (5, 7))
    assert torch.equal(program.module()(indices), model(indices))


@pytest.mark.parametrize("shape", [(40,), (2, 3, 40), (0, 40)])
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_gradients_pass_straight_through(shape, compiled):
    tensors, sizes = random_weight(20, 40)
    x, bias = torch.randn(shape, requires_grad=True), torch.randn(20, requires_grad=True)
    linear = torch.compile(ops.linear, backend="aot_eager", fullgraph=True) if compiled else ops.linear
    grad = torch.randn(*shape[:-1], 20)
    in_float = torch.nn.functional.linear(x, reference.dequantize(*tensors, *sizes), bias)
    torch.testing.assert_close(
        torch.autograd.grad(linear(x, *tensors, bias, *sizes), (x, bias), grad),
        torch.autograd.grad(in_float, (x, bias), grad),
    )


def test_a_bias_trains_over_weights_made_in_inference_mode():
    with torch.inference_mode():
        tensors, sizes = random_weight(20, 40)
    bias = torch.zeros(20, dtype=torch.bfloat16, requires_grad=True)
    ops.linear(torch.randn(3, 40).bfloat16(), *tensors, bias, *sizes).sum().backward()
    assert torch.equal(bias.grad, torch.full_like(bias, 3))


DAMAGE = [
    ("x", lambda x: x[:, :-1], "last dimension must be 40"),
    ("x", lambda x: x[0, 0], "last dimension must be 40"),
    ("x", lambda x: x.long(), "input must be float"),
    ("codes", lambda codes: codes[:1], r"codes must be .*\(2, 2, 256\)"),
    ("codes", lambda codes: codes.flatten(), "codes must be"),
    ("codes", lambda codes: codes.view(torch.int8), "codes must be .*uint8"),
    ("scales", lambda scales: scales[:, :1], r"scales must be .*\(2, 2, 16\)"),
    ("scales", lambda scales: scales.half(), "scales must be .*bfloat16"),
    ("zeros", lambda zeros: zeros[:1], "zeros must be"),
    ("zeros", lambda zeros: zeros.int(), "zeros must be .*int8"),
    ("bias", lambda bias: bias[:-1], r"bias must be .*\(20,\)"),
    ("bias", lambda bias: bias.long(), "bias must be floating point"),
    ("bits", lambda _: 0, "bits must be from 1 to 16"),
    ("bits", lambda _: 2**32 + 4, "bits must be from 1 to 16"),
    ("bits", lambda _: 8, "codes must be"),
    ("group_size", lambda _: 12, "multiple of 8"),
    ("group_size", lambda _: -32, "multiple of 8"),
    ("group_size", lambda _: 8, "scales must be"),
    ("rows", lambda _: -1, "must not be negative"),
    ("rows", lambda _: 2**63 - 1, "must be"),
    ("columns", lambda _: 2**63 - 1, "must be"),
]


@pytest.mark.parametrize(("name", "damage", "message"), DAMAGE)
@pytest.mark.parametrize("kernel", ["native", "reference", "fake"])
def test_arguments_that_do_not_fit_are_refused(kernel, name, damage, message):
    tensors, sizes = random_weight(20, 40, zeros=True)
    given = [torch.randn(3, 40), *tensors, torch.randn(20)]
    given = [tensor.to("meta" if kernel == "fake" else "cpu") for tensor in given] + list(sizes)
    position = ["x", "codes", "scales", "zeros", "bias", "bits", "group_size", "rows", "columns"].index(name)
    given[position] = damage(given[position])
    # Which of the two a C++ exception becomes depends on PyTorch's version.
    with pytest.raises((ValueError, RuntimeError), match=message):
        (reference.linear if kernel == "reference" else ops.linear)(*given)


def test_weights_without_memory_are_refused():
    (codes, scales, _), sizes = random_weight(20, 40)
    with pytest.raises(ValueError, match="one device, but are on cpu and meta"):
        ops.linear(torch.randn(40), codes.to("meta"), scales.to("meta"), None, None, *sizes)
    codes.untyped_storage().resize_(0)
    with pytest.raises((ValueError, RuntimeError), match=r"must have storage|not allocated"):
        ops.linear(torch.randn(40), codes, scales, None, None, *sizes)


@pytest.mark.parametrize("embedding", [ops.embedding, reference.embedding], ids=["native", "reference"])
def test_indices_are_checked(embedding):
    tensors, sizes = random_weight(20, 40)
    for index in (-1, 20, 2**32):  # row 20 exists as padding
        with pytest.raises((IndexError, RuntimeError), match=f"index {index} is out of range .* 20 rows"):
            embedding(torch.tensor([0, index]), *tensors, *sizes)
    with pytest.raises((ValueError, RuntimeError), match="int32 or int64"):
        embedding(torch.zeros(1), *tensors, *sizes)


def test_calls_keep_no_reference_to_their_arguments():
    memory = [bytearray(size) for size in (32 * 4, 256, 16 * 4, 16, 16 * 4, 8)]
    before = [sys.getrefcount(buffer) for buffer in memory]
    dtypes = [torch.float32, torch.uint8, torch.float32, torch.int8, torch.float32, torch.int64]
    x, *weight, bias, index = (torch.frombuffer(b, dtype=d) for b, d in zip(memory, dtypes, strict=True))
    weight = [tensor.view(1, 1, -1) for tensor in weight]
    ops.linear(x, *weight, bias, 4, 32, 16, 32)
    ops.embedding(index, *weight, 4, 32, 16, 32)
    with pytest.raises((ValueError, RuntimeError)):
        ops.linear(x, *weight, bias, 9, 32, 16, 32)
    del x, weight, bias, index
    assert [sys.getrefcount(buffer) for buffer in memory] == before


WITHOUT_KERNELS = """
import ctypes, warnings, torch

def refuse(self, name, *args, **kwargs):
    if "libtorchstow" in str(name):
        raise OSError("wrong ELF class")
    open_library(self, name, *args, **kwargs)

open_library, ctypes.CDLL.__init__ = ctypes.CDLL.__init__, refuse
warnings.simplefilter("always")
from torchstow.quant import ops, packing

tensors = packing.pack(torch.ones(1, 2, dtype=torch.int8), torch.ones(1, 1), None, 4, 32)
for _ in range(2):
    y = ops.linear(torch.tensor([55.0, 127.0]), *tensors, None, 4, 32, 1, 2)
    row = ops.embedding(torch.tensor(0), *tensors, 4, 32, 1, 2)
print(ops.kernel_path(), y.tolist(), row.tolist())
"""


@pytest.mark.slow
def test_without_kernels_the_reference_runs_and_warns_once():
    done = subprocess.run([sys.executable, "-c", WITHOUT_KERNELS], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "reference [182.0] [1.0, 1.0]"
    assert done.stderr.count("native kernels did not load (wrong ELF class)") == 1
