"""Giving a module's tensor new contents, so that whatever already refers to it sees them."""

from contextlib import suppress

import torch
from torch import Tensor, nn

from torchstow._private.dtensors import is_dtensor, local
from torchstow.quant.tensor import IntxTensor
from torchstow.views.slots import Held
from torchstow.views.tensors import is_mapped, is_plain


def dressed_as(old: Tensor, value: Tensor) -> Tensor:
    """A new tensor object on ``value``'s memory, with the class, attributes and gradient flag of ``old``."""
    new = value.detach()
    if isinstance(old, nn.Parameter):
        new = nn.Parameter(new, old.requires_grad and not isinstance(value, IntxTensor))
        if is_plain(old) and is_plain(new):
            new.__class__ = type(old)
    if (is_plain(old) and is_plain(new)) or (is_dtensor(old) and is_dtensor(new)):
        vars(new).update(vars(old))
    return new


def has_room(old: Tensor, value: Tensor) -> bool:
    """Whether ``value`` can be copied into the memory that ``old`` has, without a change of dtype."""
    old, value = local(old), local(value)
    if not (is_plain(old) and is_plain(value)) or old.is_meta or old.is_quantized or is_mapped(old):
        return False
    repeats = any(step == 0 and size > 1 for size, step in zip(old.shape, old.stride(), strict=True))
    return (old.shape, old.dtype) == (value.shape, value.dtype) and not repeats


def copy_into(held: Held, value: Tensor) -> None:
    """Keep the tensor and its memory, as ``load_state_dict`` does. See :func:`has_room`."""
    with torch.inference_mode() if held.tensor.is_inference() else torch.no_grad():
        local(held.tensor).copy_(local(value))
    held.put(held.tensor)


def overwrite(held: Held, value: Tensor) -> None:
    """Put a tensor on ``value``'s memory. Where PyTorch allows, it stays the same object, so that
    optimizers, closures and lists that already refer to it see the new values too."""
    old = held.tensor
    if isinstance(old, nn.Parameter) and is_plain(old) and is_plain(value) and old.device == value.device:
        old.grad, gradient = None, old.grad
        old.data = value.detach()
        old.grad = None if gradient is None else gradient.to(value.dtype)
        held.put(old)
        return
    new = dressed_as(old, value)
    if old.is_meta or is_dtensor(old):
        with suppress(RuntimeError):  # something holds a weak reference or a view, as RNNs do
            torch.utils.swap_tensors(old, new)
            new = old
    held.put(new)
