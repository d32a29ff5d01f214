"""Overriding a model's dtype, and remembering what it was."""

from collections import Counter
from typing import TypeVar

import torch
from torch import nn

from torchstow.cast import Cast, check_target, is_castable, origin, override, remember
from torchstow.tensors import slots

Model = TypeVar("Model", bound=nn.Module)


def to_dtype(model: Model, dtype: torch.dtype) -> Model:
    """Make a model run in another float dtype, in place.

    Unlike ``model.to(dtype)`` it casts only what a checkpoint holds, so computed buffers such as rotary
    frequencies keep their precision. Integers and ties are kept. A quantized weight keeps its codes and
    scales, and only computes in the new dtype. For float16, BatchNorm layers stay in float32, as their
    variances need its range. :func:`checkpoint_dtype` remembers the old dtype.

    Args:
        model: Any module.
        dtype: ``torch.float32``, ``bfloat16``, ``float16`` or ``float64``.

    Returns:
        The same module.

    Raises:
        PrecisionError: A value overflows ``dtype``. The model is unchanged.

    Warns:
        PrecisionWarning: Values were rounded, or small ones became zero.

    >>> model = stow.to_dtype(nn.Linear(4, 2, dtype=torch.bfloat16), torch.float32)
    >>> model.weight.dtype, stow.checkpoint_dtype(model)
    (torch.float32, torch.bfloat16)
    """
    check_target(dtype)
    cast, saved = Cast(dtype), [held for held in slots.saved(model) if not nn.parameter.is_lazy(held.tensor)]
    cast.exempt(((slot.name, held.tensor) for held in saved for slot in held.slots), model)
    changes = [(held, *override(cast, held.name, held.tensor, origin(held))) for held in saved]
    cast.warn()  # before any change, in case warnings are errors
    for held, value, source in changes:
        if value is not held.tensor:
            remember(held, source)
            slots.overwrite(held, value)
    return model


def checkpoint_dtype(model: nn.Module) -> torch.dtype | None:
    """The float dtype that most of a model's values had before any override; ``None`` if it has none.

    >>> stow.checkpoint_dtype(stow.to_dtype(nn.Linear(4, 2, dtype=torch.float16), torch.float32))
    torch.float16
    """
    counts: Counter[torch.dtype] = Counter()
    for held in slots.saved(model):
        if is_castable(held.tensor.dtype) and not nn.parameter.is_lazy(held.tensor):
            counts[origin(held).dtype] += held.tensor.numel()
    return counts.most_common(1)[0][0] if counts else None
