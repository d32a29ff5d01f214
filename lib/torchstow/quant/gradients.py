"""Derivatives of the linear op. They pass straight through the rounding of its input."""

from typing import Any

import torch
from torch import Tensor

from torchstow.quant.backends import reference


def _keep(ctx: Any, x: Tensor, codes: Tensor, scales: Tensor, zeros: Any, bias: Any, *sizes: int) -> None:
    # Nothing writes to packed tensors, so they need no version check; and unlike
    # save_for_backward, attributes accept tensors that were loaded in inference mode.
    ctx.weight = (codes, scales, zeros, *sizes)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_x = grad_bias = None
    if ctx.needs_input_grad[0]:
        grad_x = (grad.float() @ reference.dequantize(*ctx.weight)).to(grad.dtype)
    if ctx.needs_input_grad[4]:
        grad_bias = grad.unsqueeze(0).flatten(0, -2).sum(0, dtype=torch.float32)
    return grad_x, None, None, None, grad_bias, None, None, None, None


class StraightThrough(torch.autograd.Function):
    """For ordinary backward passes, compiled ones too."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        _keep(ctx, *arguments)
        return torch.ops.torchstow.linear.default(*arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(ctx, grad)


class Transformable(torch.autograd.Function):
    """For ``torch.func`` and forward mode. This form is slower to call, and ``torch.compile`` refuses it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        return torch.ops.torchstow.linear.default(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _keep(ctx, *inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(ctx, grad)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        of_x, of_bias = tangents[0], tangents[4]
        tangent = of_x.float() @ reference.dequantize(*ctx.weight).T
        return (tangent if of_bias is None else tangent + of_bias).to(of_x.dtype)
