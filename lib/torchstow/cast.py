"""The one cast, for files and models alike, and what a module remembers of the values before it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchstow.errors import PrecisionError, PrecisionWarning, warn
from torchstow.quant.config import FLOAT_DTYPES
from torchstow.quant.rotation import BLOCK
from torchstow.quant.tensor import IntxTensor
from torchstow.tensors.kinds import is_intact, is_mapped
from torchstow.tensors.slots import Held
from torchstow.text import listing

# The one cast, for files and models alike. It refuses overflow, and says what it rounded or made zero.

_PIECE = 1 << 18  # values that are examined at once


def check_target(dtype: object) -> None:
    """Refuse a dtype that a model cannot be cast to."""
    if dtype not in FLOAT_DTYPES:
        raise ValueError(
            f"dtype must be one of {', '.join(map(str, FLOAT_DTYPES))}, not {dtype!r}. "
            f"For weights of 8 bits or fewer, quantize with an IntxConfig."
        )


def is_castable(dtype: torch.dtype) -> bool:
    """Whether a cast applies. 8-bit floats are codes that come with scales, so they stay."""
    return dtype in FLOAT_DTYPES


def _loses_precision(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether some values of ``source`` have no exact twin in ``target``."""
    old, new = torch.finfo(source), torch.finfo(target)
    return new.eps > old.eps or new.max < old.max


class Cast:
    """Casts tensors to one dtype (or with ``None``, leaves them), and keeps count of what that loses.

    >>> cast = Cast(torch.float16)
    >>> cast("v", torch.tensor([1.0, 1e-9])), cast.rounded
    (tensor([1., 0.], dtype=torch.float16), {'v': torch.float32})
    """

    def __init__(self, dtype: torch.dtype | None) -> None:
        if dtype is not None:
            check_target(dtype)
        self.dtype = dtype
        self.rounded: dict[str, torch.dtype] = {}  # the dtype that each had
        self._scales: dict[str, None] = {}
        self._seen: Counter[str] = Counter()
        self._vanished: Counter[str] = Counter()

    def keep_scales(self, tensors: Iterable[tuple[str, Any]]) -> None:
        """Exempt the scales that lie beside 8-bit weights. Rounding one would shift a whole block."""
        if self.dtype is None:
            return
        described = {name: (t.dtype, len(t.shape)) for name, t in tensors}
        coded = [
            n
            for n, (dtype, ndim) in described.items()
            if dtype.itemsize == 1 and dtype != torch.bool and ndim > 1
        ]
        owners = {*coded, *(name.rpartition(".")[0] for name in coded)}
        for name, (dtype, _) in described.items():
            owner, _, leaf = name.rpartition(".")
            if (
                owner in owners
                and "scale" in leaf
                and is_castable(dtype)
                and _loses_precision(dtype, self.dtype)
            ):
                self._scales[name] = None

    def changes(self, name: str, dtype: torch.dtype) -> bool:
        return self.dtype not in (None, dtype) and is_castable(dtype) and name not in self._scales

    def __call__(self, name: str, tensor: Tensor) -> Tensor:
        """The tensor, or one piece of it, in the new dtype. Integers are returned as they are."""
        if self.dtype is None or not self.changes(name, tensor.dtype):
            return tensor
        if isinstance(tensor, IntxTensor):
            return _relabel(name, tensor, self.dtype)
        result = tensor.detach().to(self.dtype)
        if _loses_precision(tensor.dtype, self.dtype) and not tensor.is_meta:
            for before, after in zip(_pieces(tensor.detach()), _pieces(result), strict=True):
                self._examine(name, before, after)
        return result

    def _examine(self, name: str, before: Tensor, after: Tensor) -> None:
        least, most = torch.aminmax(after.abs())
        if not most.isfinite():
            _refuse_overflow(name, before, after)
        self._seen[name] += len(before)
        if not least > 0:
            self._vanished[name] += int(before.bool().count_nonzero() - after.bool().count_nonzero())
        if name not in self.rounded and ((after.to(before.dtype) != before) & ~before.isnan()).any():
            self.rounded[name] = before.dtype

    def warn(self) -> None:
        """One warning for all that was rounded, made zero or left out."""
        said = []
        if self.rounded:
            sources = " and ".join(sorted(set(map(str, self.rounded.values()))))
            said.append(
                f"The checkpoint is {sources}, and {self.dtype} loses precision in {len(self.rounded)} of "
                f"its tensors ({listing(self.rounded, 2)}). Keep the checkpoint if you need them exactly: "
                f"casting {sources} to {self.dtype} can't be undone."
            )
        if shares := {name: count / self._seen[name] for name, count in self._vanished.items() if count}:
            worst = sorted(shares, key=lambda name: -shares[name])
            named = ", ".join(f"{name!r} ({100 * shares[name]:.3g}%)" for name in worst[:5])
            said.append(
                f"Values too small for {self.dtype} became 0 in {named}"
                + f" and {len(worst) - 5} more" * (len(worst) > 5)
                + ". An optimizer can't resume from such state: cast only the weights (key=), or use a dtype "
                + (
                    "with more range, such as torch.bfloat16."
                    if self.dtype == torch.float16
                    else "with more range."
                )
            )
        if self._scales:
            said.append(
                f"The 8-bit weights were not cast, and nor were their scales ({listing(self._scales, 2)})."
            )
        if said:
            warn(" ".join(said), PrecisionWarning)


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    """The stored values, a flat run at a time."""
    if hasattr(tensor, "to_local"):  # a DTensor
        tensor = tensor.to_local()
    if tensor.layout == torch.sparse_coo:
        tensor = tensor.coalesce()
    if tensor.layout != torch.strided or tensor.is_nested:
        tensor = tensor.values()
    return iter(tensor.reshape(-1).split(_PIECE) if tensor.numel() else ())


def _relabel(name: str, tensor: IntxTensor, dtype: torch.dtype) -> IntxTensor:
    """Only the dtype that it reports changes: codes and scales are shared, and so stay mapped."""
    limit = torch.finfo(dtype).max
    may_overflow = limit < torch.finfo(tensor.dtype).max and not tensor.is_meta and tensor.numel()
    if may_overflow and _bound(tensor) > limit:
        for matrix in tensor.matrices():
            for _, values in matrix.bands():
                _refuse_overflow(name, values, values.to(dtype))
    return tensor._remade(lambda part: part, dtype)


def _bound(tensor: IntxTensor) -> float:
    """No value is larger, as a code is less than 256 from its zero point. This doesn't read the codes."""
    gain = 1.0 if tensor.input_scales is None else BLOCK**0.5 * float(tensor.input_scales.abs().max())
    return float(tensor.scales.abs().max()) * 256 * gain


def _refuse_overflow(name: str, before: Tensor, after: Tensor) -> None:
    lost = before[after.isinf() & before.isfinite()]
    if lost.numel():
        raise PrecisionError(
            f"{name!r} holds {float(lost.abs().max()):.6g}, which overflows {after.dtype} (at most "
            f"{torch.finfo(after.dtype).max:.6g}). Use a dtype with more range"
            + (", such as torch.bfloat16." if after.dtype == torch.float16 else ".")
        )


# What a module remembers of its tensors' values before a cast.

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
