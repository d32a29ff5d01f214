"""Derivatives of the linear op. They pass straight through the rounding of its input."""

from typing import Any

import torch
from torch import Tensor

from torchstow.quant import rotation
from torchstow.quant.backends import reference


def product(*arguments: Any) -> Tensor:
    """The linear op, or its rotated twin if the last argument, the input scales, is not None."""
    if arguments[-1] is None:
        return torch.ops.torchstow.linear.default(*arguments[:-1])
    return torch.ops.torchstow.rotated_linear.default(*arguments)


def _keep(ctx: Any, x: Tensor, codes: Tensor, scales: Tensor, zeros: Any, bias: Any, *rest: Any) -> None:
    # Nothing writes to packed tensors, so they need no version check; and unlike
    # save_for_backward, attributes accept tensors that were loaded in inference mode.
    ctx.weight, ctx.input_scales = (codes, scales, zeros, *rest[:-1]), rest[-1]


def _times_weight(grad: Tensor, weight: tuple[Any, ...]) -> Tensor:
    """Only a band of the weight is in float at a time. A compiler fuses the unpacking, and gets all of it."""
    if torch.compiler.is_compiling():
        return grad.float() @ reference.dequantize(*weight)
    total = grad.new_zeros((*grad.shape[:-1], weight[-1]), dtype=torch.float32)
    for rows, values in reference.bands(*weight):
        total = total + grad[..., rows].float() @ values
    return total


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_x = grad_bias = None
    if ctx.needs_input_grad[0]:
        grad_x = _times_weight(grad, ctx.weight)
        if ctx.input_scales is not None:
            grad_x = rotation.restore_weight(grad_x, ctx.input_scales)
        grad_x = grad_x.to(grad.dtype)
    if ctx.needs_input_grad[4]:
        grad_bias = grad.unsqueeze(0).flatten(0, -2).sum(0, dtype=torch.float32)
    return grad_x, None, None, None, grad_bias, None, None, None, None, None


class StraightThrough(torch.autograd.Function):
    """For ordinary backward passes, compiled ones too."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        _keep(ctx, *arguments)
        return product(*arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(ctx, grad)


class Transformable(torch.autograd.Function):
    """For ``torch.func`` and forward mode. This form is slower to call, and ``torch.compile`` refuses it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        return product(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _keep(ctx, *inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(ctx, grad)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        of_x, of_bias = tangents[0], tangents[4]
        inputs = of_x.float() if ctx.input_scales is None else rotation.rotate_inputs(of_x, ctx.input_scales)
        tangent = inputs @ reference.dequantize(*ctx.weight).T
        return (tangent if of_bias is None else tangent + of_bias).to(of_x.dtype)
