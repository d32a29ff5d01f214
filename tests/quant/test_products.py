"""What every product and lookup owes a device: no large float copy, no float64, and no wait for a value."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from torchstow import IntxConfig, IntxTensor
from torchstow.quant import tensor
from torchstow.quant.backends import reference

ROWS, COLUMNS = 1280, 1024  # 5 MiB in float32
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


def blank(shape=(ROWS, COLUMNS), device="cpu", **options):
    return IntxTensor.blank(torch.empty(shape, device=device), IntxConfig(**options))


def backward(f, x):
    return torch.autograd.grad(f(x := x.requires_grad_()).sum(), x)[0]


def compiled(f):
    torch.compiler.reset()
    return torch.compile(f, backend="aot_eager", fullgraph=True)


USES = {
    "forward": lambda x, w: F.linear(x, w),
    "backward": lambda x, w: backward(lambda x: F.linear(x, w), x),
    "compiled": lambda x, w: backward(compiled(lambda x: F.linear(x, w)), x),
    "mm": lambda x, w: backward(lambda x: x.mm(w.T), x),
    "over the outputs": lambda x, w: backward(lambda x: x @ w, F.linear(x, w)),
    "forward mode": lambda x, w: torch.func.jvp(lambda x: F.linear(x, w), (x,), (x,))[1],
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")  # forward mode loads its rules with it
@pytest.mark.parametrize("weight_only", [False, True])
@pytest.mark.parametrize("use", USES)
def test_no_product_unpacks_more_than_4_mib_at_a_time(use, weight_only):
    weight, x = blank(weight_only=weight_only), torch.ones(2, COLUMNS)
    with torch.profiler.profile(profile_memory=True) as profile:
        USES[use](x, weight)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= 4 << 20


def test_nothing_unpacked_is_kept_for_the_backward_pass():
    saved, x = [], torch.ones(2, 64, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: packed):
        F.linear(x, blank((64, 64), weight_only=True))
    assert saved == []


@pytest.mark.parametrize("rotate", [False, True])
@pytest.mark.parametrize("use", ["forward", "backward", "mm", "over the outputs"])
@on_each_device
def test_weight_only_products_are_the_float_ones(use, rotate, device):
    config, scales = IntxConfig(weight_only=True, rotate=rotate), torch.rand(40) + 0.5 if rotate else None
    weight = IntxTensor.from_float(torch.randn(40, 40), config, input_scales=scales).to(device)
    x = torch.randn(3, 40, device=device)
    torch.testing.assert_close(USES[use](x, weight), USES[use](x, weight.dequantize()))


def uses_on(device):
    weight, stack = blank((64, 64), device, rotate=True), blank((4, 64, 64), device)
    floats = blank((64, 64), device, weight_only=True)
    x, indices = torch.ones(9, 64, device=device), torch.arange(4, device=device)
    return [
        lambda: backward(lambda x: F.linear(x, weight), x),
        lambda: backward(lambda x: F.linear(x, floats), x),
        lambda: F.embedding(indices, weight),
        lambda: weight[indices],
        lambda: weight[:, indices],
        lambda: weight[3],
        lambda: weight.index_select(0, indices),
        lambda: torch.bmm(x[:4, None], stack[indices].mT),
        lambda: F.grouped_mm(x, stack.mT, offs=indices.int()),
    ]


def test_no_use_reads_a_value_or_needs_float64(monkeypatch):
    """A meta tensor has no value to read, so a wait for the device is an error here."""

    class NoFloat64(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            assert getattr(result, "dtype", None) != torch.float64, func
            return result

    monkeypatch.delattr(IntxTensor, "dequantize")
    for use in uses_on("meta"):
        with NoFloat64():
            assert use().is_meta


@pytest.mark.cuda
def test_no_use_waits_for_a_gpu():
    for use in uses_on("cuda"):
        use()  # which may compile a kernel
        torch.cuda.set_sync_debug_mode("error")
        try:
            assert use().is_cuda
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    "counts",
    [[1, 0, 0, 0], [0, 0, 0, 3], [0, 0, 0, 0], [5, 5, 5, 5], [1, 17, 0, 2], [6, 6, 6, 1], [2, 0, 1, 0]],
)
@pytest.mark.parametrize("unused", [0, 2])
@on_each_device
def test_a_grouped_product_sends_each_row_to_its_matrix(counts, unused, device):
    stack = IntxTensor.from_float(torch.randn(4, 24, 32), IntxConfig()).to(device).mT
    x = torch.randn(sum(counts) + unused, 32, device=device, requires_grad=True)
    ends = torch.tensor(counts, device=device).cumsum(0).int()
    owners = torch.arange(5).repeat_interleave(torch.tensor([*counts, unused]))
    matrices = F.pad(stack.dequantize(), (0, 0, 0, 0, 0, 1))[owners]  # unused rows give zeros
    wanted = (reference.quantize_activations(x.detach())[:, None] @ matrices)[:, 0]
    results = [F.grouped_mm(x, stack, offs=ends)]
    if len(x):
        results.append(tensor._grouped_in_blocks(x, stack, ends))  # as on an accelerator
    for result in results:
        torch.testing.assert_close(result, wanted, atol=1e-4, rtol=1e-4)
        if sum(counts):
            torch.testing.assert_close(torch.autograd.grad(result.sum(), x)[0], matrices.sum(-1))


def test_a_compiled_grouped_product_stays_packed(monkeypatch):
    stack = IntxTensor.from_float(torch.randn(2, 32, 32).bfloat16(), IntxConfig())
    x, ends = torch.randn(5, 32).bfloat16(), torch.tensor([1, 5], dtype=torch.int32)
    monkeypatch.delattr(IntxTensor, "dequantize")

    def product(x, stack):
        return F.grouped_mm(x, stack.mT, offs=ends)

    assert torch.equal(compiled(product)(x, stack), product(x, stack))
