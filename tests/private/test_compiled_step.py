import pytest
import torch

from packed_weights import random_weight
from torchstow._private.compiled_step import compile_flat
from torchstow.quant import ops


class Layer(torch.nn.Module):
    def forward(self, x, codes, scales, bias):
        return ops.linear(x, codes, scales, None, bias, 4, 32, 20, 40)


@pytest.mark.slow
def test_compiled_code_calls_the_kernel_directly(capfd):
    (codes, scales, _), _ = random_weight(20, 40)
    inputs = [torch.randn(1, 40), codes, scales, torch.randn(20)]
    run = compile_flat(torch.export.export(Layer(), tuple(inputs)), direct=True)
    assert torch.equal(run(inputs)[0], Layer()(*inputs))

    # Only the direct entry point prints its refusals, and it checks sizes as the op does.
    with pytest.raises(RuntimeError):
        run([inputs[0], codes[:1], *inputs[2:]])
    assert "torchstow::linear: codes must be" in capfd.readouterr().err
