"""``torch.ops.torchstow.linear`` and ``embedding``: fake kernels, other devices and gradients."""

from typing import Any

import torch
from torch import Tensor

from torchstow.quant import packing, reference

__all__ = ["kernel_path"]

SCHEMAS = (
    "linear(Tensor x, Tensor codes, Tensor scales, Tensor? zeros, Tensor? bias, "
    "int bits, int group_size, int rows, int columns) -> Tensor",
    "embedding(Tensor indices, Tensor codes, Tensor scales, Tensor? zeros, "
    "int bits, int group_size, int rows, int columns) -> Tensor",
)

_library = torch.library.Library("torchstow", "FRAGMENT")
for _schema in SCHEMAS:
    _library.define(_schema)
_library.impl("linear", reference.linear, "CompositeExplicitAutograd")
_library.impl("embedding", reference.embedding, "CompositeExplicitAutograd")
_linear = torch.ops.torchstow.linear.default
embedding = torch.ops.torchstow.embedding.default


def kernel_path() -> str:
    """Name the code that runs quantized layers on this CPU."""
    return "reference"


def linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bias: Tensor | None,
    bits: int,
    group_size: int,
    rows: int,
    columns: int,
) -> Tensor:
    """``x`` times a packed weight, plus ``bias``. Gradients pass straight through the rounding of ``x``."""
    # An autograd kernel registered on the op would put Python into every call, even from compiled code.
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return _StraightThrough.apply(x, codes, scales, zeros, bias, bits, group_size, rows, columns)
    return _linear(x, codes, scales, zeros, bias, bits, group_size, rows, columns)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        bias: Tensor | None,
        bits: int,
        group_size: int,
        rows: int,
        columns: int,
    ) -> Tensor:
        # Nothing writes to packed tensors, so they need no version check; and unlike
        # save_for_backward, attributes accept tensors that were loaded in inference mode.
        ctx.weight = (codes, scales, zeros, bits, group_size, rows, columns)
        return _linear(x, codes, scales, zeros, bias, bits, group_size, rows, columns)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_x = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_x = (grad.float() @ reference.dequantize(*ctx.weight)).to(grad.dtype)
        if ctx.needs_input_grad[4]:
            grad_bias = grad.unsqueeze(0).flatten(0, -2).sum(0, dtype=torch.float32)
        return grad_x, None, None, None, grad_bias, None, None, None, None


@torch.library.register_fake("torchstow::linear", lib=_library)
def _fake_linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bias: Tensor | None,
    bits: int,
    group_size: int,
    rows: int,
    columns: int,
) -> Tensor:
    reference.check_linear(x, bias, rows, columns)
    packing.check(codes, scales, zeros, bits, group_size, rows, columns)
    return x.new_empty((*x.shape[:-1], rows))


@torch.library.register_fake("torchstow::embedding", lib=_library)
def _fake_embedding(
    indices: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bits: int,
    group_size: int,
    rows: int,
    columns: int,
) -> Tensor:
    reference.check_embedding(indices)
    packing.check(codes, scales, zeros, bits, group_size, rows, columns)
    return codes.new_empty((*indices.shape, columns), dtype=torch.float32)
