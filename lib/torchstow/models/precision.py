"""The one place where a model's dtype is overridden, and the memory of what it was."""

import warnings
from collections import Counter
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from torchstow.checkpoint import is_mapped
from torchstow.errors import PrecisionWarning
from torchstow.models import slots
from torchstow.models.slots import Held
from torchstow.quant.tensor import IntxTensor
from torchstow.text import listing
from torchstow.transforms.casting import cast, check_target, is_castable, loses_precision

M = TypeVar("M", bound=nn.Module)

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
    if exact is None:
        return None
    rounded = exact
    for dtype in (*roundings, current.dtype):
        rounded = rounded.to(dtype)
    # If it was trained or edited since, the current values are the ones that count.
    return exact.to(current.device) if torch.equal(rounded.to(current.device), current) else current


class Override:
    """Casts tensors to one dtype (or with ``None``, leaves them), noting which of them it rounded."""

    def __init__(self, dtype: torch.dtype | None) -> None:
        if dtype is not None:
            check_target(dtype)
        self.dtype = dtype
        self._rounded: dict[str, torch.dtype] = {}

    def __call__(
        self, name: str, tensor: Tensor, before: Origin | None = None
    ) -> tuple[Tensor, Origin | None]:
        """The cast tensor, and what to :func:`remember` about it."""
        result = tensor if self.dtype is None else cast(name, tensor, self.dtype)
        if result is tensor:
            return tensor, before
        before = before or Origin(tensor.dtype, (), None)
        if not _rounds(tensor, result):
            return result, before
        self._rounded[name] = before.dtype
        exact = before.exact if before.roundings else tensor.detach() if _is_mapped(tensor) else None
        return result, Origin(before.dtype, (*before.roundings, result.dtype), exact)

    def warn(self) -> None:
        """One warning for everything that was rounded, addressed to the caller's caller."""
        if self._rounded:
            sources = " and ".join(sorted(set(map(str, self._rounded.values()))))
            warnings.warn(
                f"The checkpoint is {sources}, and {self.dtype} loses precision in {len(self._rounded)} of "
                f"its tensors ({listing(self._rounded, 2)}). Keep the checkpoint if you need them exactly.",
                PrecisionWarning,
                stacklevel=3,
            )


def _is_mapped(tensor: Tensor) -> bool:
    return slots.is_plain(tensor) and is_mapped(tensor)


def _rounds(before: Tensor, after: Tensor) -> bool:
    if isinstance(before, IntxTensor) or before.is_meta or not loses_precision(before.dtype, after.dtype):
        return False
    return not slots.is_plain(before) or not slots.same_values(before.detach(), after.to(before.dtype))


def to_dtype(model: M, dtype: torch.dtype) -> M:
    """Make a model run in another float dtype, in place.

    Unlike ``model.to(dtype)`` it casts only what a checkpoint holds, so computed buffers such as rotary
    frequencies keep their precision. Integers and ties are kept. A quantized weight keeps its codes and
    scales, and only computes in the new dtype. :func:`checkpoint_dtype` remembers the old one.

    Raises:
        PrecisionError: A value overflows ``dtype``. The model is unchanged.

    Warns:
        PrecisionWarning: Values were rounded.

    >>> model = to_dtype(nn.Linear(4, 2, dtype=torch.bfloat16), torch.float32)
    >>> model.weight.dtype, checkpoint_dtype(model)
    (torch.float32, torch.bfloat16)
    """
    check_target(dtype)
    override = Override(dtype)
    changes = [
        (held, *override(held.name, held.tensor, origin(held)))
        for held in slots.saved(model)
        if not nn.parameter.is_lazy(held.tensor)
    ]
    override.warn()  # before any change, in case warnings are errors
    for held, value, source in changes:
        if value is not held.tensor:
            remember(held, source)
            slots.overwrite(held, value)
    return model


def checkpoint_dtype(model: nn.Module) -> torch.dtype | None:
    """The float dtype that most of a model's values had before any override; ``None`` if it has none."""
    counts: Counter[torch.dtype] = Counter()
    for held in slots.saved(model):
        if is_castable(held.tensor.dtype) and not nn.parameter.is_lazy(held.tensor):
            counts[origin(held).dtype] += held.tensor.numel()
    return counts.most_common(1)[0][0] if counts else None
