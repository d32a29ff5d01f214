"""The plain PyTorch path on devices whose values can't be read: looking at one is an error there."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from torchstow.quant import ops, packing
from torchstow.quant.backends import reference


class Results(TorchDispatchMode):
    """Notes the size and the dtype of every new tensor."""

    def __init__(self):
        super().__init__()
        self.largest, self.dtypes = 0, set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if torch.is_tensor(result) and not func.is_view:
            self.largest = max(self.largest, result.nbytes)
            self.dtypes.add(result.dtype)
        return result


def run(backend, device, bits, rotated, tokens=2, rows=512, columns=8192):
    codes, scales = packing.packed_shapes(rows, columns, bits, 32)
    weight = (
        torch.empty(codes, dtype=torch.uint8, device=device),
        torch.empty(scales, dtype=torch.bfloat16, device=device),
        None,
    )
    rest = (bits, 32, rows, columns, torch.empty(columns, device=device) if rotated else None)
    x = backend.embedding(torch.empty(tokens, dtype=torch.int64, device=device), *weight, *rest)
    y = backend.linear(x, *weight, None, *rest)
    assert (y.shape, y.device.type) == ((tokens, rows), device)


@pytest.mark.parametrize(("bits", "rotated", "tokens"), [(4, False, 1), (3, True, 2)])
def test_the_reference_reads_no_value_and_unpacks_a_few_mebibytes(bits, rotated, tokens):
    with Results() as results:
        run(reference, "meta", bits, rotated, tokens)
    assert results.largest <= 4 << 20
    assert torch.float64 not in results.dtypes


def test_the_ops_trace_for_a_gpu_that_is_not_there():
    with FakeTensorMode():
        run(ops, "cuda", 4, rotated=True)
