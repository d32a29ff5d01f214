"""Overriding a model's dtype, and remembering what it was."""

from collections import Counter
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from torchstow.models import replacing
from torchstow.transforms.casting import Cast, check_target, is_castable
from torchstow.views import slots
from torchstow.views.slots import Held
from torchstow.views.tensors import is_intact, is_mapped

Model = TypeVar("Model", bound=nn.Module)

_ATTRIBUTE = "_torchstow_origins"


class Origin(NamedTuple):
    """Where a cast tensor came from."""

    dtype: torch.dtype  # the checkpoint's
    roundings: tuple[torch.dtype, ...]  # each cast since then that changed values
    exact: Tensor | None  # the unrounded values; kept only if mapped, when they cost no memory


class _Origins(dict[str, tuple[Any, ...]]):
    """A module's origins, by attribute. They pickle as plain values, and without the mapped tensors."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ([(leaf, (dtype, roundings, None)) for leaf, (dtype, roundings, _) in self.items()],)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Origins":
        return _Origins(self)


def origin(held: Held) -> Origin:
    for slot in held.slots:
        if slot.leaf in (known := vars(slot.module).get(_ATTRIBUTE, {})):
            return Origin(*known[slot.leaf])
    return Origin(held.tensor.dtype, (), None)


def remember(held: Held, value: Origin | None) -> None:
    for slot in held.slots:
        known = _Origins(vars(slot.module).pop(_ATTRIBUTE, {}))
        known.pop(slot.leaf, None)
        if value is not None:
            known[slot.leaf] = value
        if known:
            vars(slot.module)[_ATTRIBUTE] = known


def exact_values(held: Held) -> Tensor | None:
    """The tensor's values before any override rounded them, or ``None`` if those are gone."""
    _, roundings, exact = origin(held)
    current = held.tensor.detach()
    if not roundings:
        return current
    if exact is None or not is_intact(exact):
        return None
    rounded = exact
    for dtype in (*roundings, current.dtype):
        rounded = rounded.to(dtype)
    # If it was trained or edited since, the current values are the ones that count.
    return exact.to(current.device) if torch.equal(rounded.to(current.device), current) else current


def override(
    cast: Cast, name: str, tensor: Tensor, before: Origin | None = None
) -> tuple[Tensor, Origin | None]:
    """The cast tensor, and what to :func:`remember` about it."""
    result = cast(name, tensor)
    if result is tensor:
        return tensor, before
    before = before or Origin(tensor.dtype, (), None)
    if name not in cast.rounded:
        return result, before
    exact = before.exact if before.roundings else tensor.detach() if is_mapped(tensor) else None
    return result, Origin(before.dtype, (*before.roundings, result.dtype), exact)


def to_dtype(model: Model, dtype: torch.dtype) -> Model:
    """Make a model run in another float dtype, in place.

    Unlike ``model.to(dtype)`` it casts only what a checkpoint holds, so computed buffers such as rotary
    frequencies keep their precision. Integers and ties are kept. A quantized weight keeps its codes and
    scales, and only computes in the new dtype. :func:`checkpoint_dtype` remembers the old one.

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
    cast.keep_scales((held.name, held.tensor) for held in saved)
    changes = [(held, *override(cast, held.name, held.tensor, origin(held))) for held in saved]
    cast.warn()  # before any change, in case warnings are errors
    for held, value, source in changes:
        if value is not held.tensor:
            remember(held, source)
            replacing.overwrite(held, value)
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
