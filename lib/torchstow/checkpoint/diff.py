"""``diff``: two checkpoints side by side, one pair of tensors at a time."""

import math
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torchstow.checkpoint.inspect import short_text
from torchstow.checkpoint.keys import Key
from torchstow.checkpoint.reader import Reader, open_checkpoint
from torchstow.formats.sources import File
from torchstow.index.live import materialize, read_tensor
from torchstow.index.nodes import SAFETENSORS, Stored, is_tensor, short_name
from torchstow.progress import Meter, metering
from torchstow.quant import stored
from torchstow.quant.packing import row_slices
from torchstow.quant.stored import is_weight
from torchstow.quant.tensor import IntxTensor
from torchstow.tensors.trees import KeyPath, children, collect, dotted, walk
from torchstow.text import Table

_PIECE = 1 << 20
_NUMBERS = {*SAFETENSORS.values(), torch.complex32, torch.complex128} - {torch.float4_e2m1fn_x2}


@dataclass(frozen=True)
class Difference:
    """One way in which two checkpoints differ.

    Attributes:
        name: The keys, joined by dots.
        kind: ``"removed"`` (only in the first), ``"added"``, ``"shape"``, ``"dtype"``, ``"value"``,
            or ``"class"`` for a subclass of dict, list or Tensor.
        detail: The same in words.
        largest: For tensors' values, the largest absolute difference; None if it is not finite.
    """

    name: str
    kind: str
    detail: str
    largest: float | None = None


class Side:
    """One tensor, read and checked. A quantized weight of ours stays packed."""

    def __init__(self, reader: Reader, node: Any) -> None:
        with reader.explaining():
            tensor = read_tensor(node) if type(node) is Stored else materialize(node, leave=stored.decoded)
        self.sizes: Any = getattr(node, "shape", None)
        if stored.is_encoded(node):
            self.dtype, self.sizes = (
                f"{short_name(tensor.dtype)} ({stored.describe(node)})",
                tuple(tensor.shape),
            )
        else:
            kind = getattr(node, "kind", None)
            self.dtype = short_name(node.dtype) + (f" ({kind})" if kind else "")
            if kind == "storage":
                tensor = read_tensor(node.parts[0])
            elif kind in ("nested", "jagged"):
                self.sizes = [list(part.shape) for part in tensor.unbind()]
                tensor = torch.cat([part.flatten() for part in tensor.unbind()] or [torch.empty(0)])
            elif kind == "quantized":
                tensor = tensor.dequantize()
        self.values: torch.Tensor = tensor.detach()


def _pieces(a: torch.Tensor, b: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    if packed := [t for t in (a, b) if isinstance(t, IntxTensor)]:
        a, b = (t if isinstance(t, IntxTensor) else t.to_dense() for t in (a, b))
        if any(t.flattened for t in packed):
            a, b = ((t.dequantize() if isinstance(t, IntxTensor) else t).flatten(1) for t in (a, b))
        if a.ndim > 2:
            return (pair for i in range(len(a)) for pair in _pieces(a[i], b[i]))
        a, b = (a.T, b.T) if packed[0].transposed else (a, b)
        return ((a[rows].reshape(-1), b[rows].reshape(-1)) for rows in row_slices(len(a), a.shape[1], _PIECE))
    if a.layout is not torch.strided and b.layout is not torch.strided:
        a, b = (t.to_sparse_coo().coalesce() for t in (a, b))
        if a.sparse_dim() == b.sparse_dim():  # their values wherever either has one, not all the zeros
            where = torch.cat([a.indices(), b.indices()], dim=1)
            spread = (
                torch.cat([a.values(), torch.zeros_like(b.values())]),
                torch.cat([torch.zeros_like(a.values()), b.values()]),
            )
            a, b = (
                torch.sparse_coo_tensor(where, v, (*a.shape,), check_invariants=False).coalesce().values()
                for v in spread
            )
    a, b = a.to_dense(), b.to_dense()
    for dim in range(a.ndim):
        if a.stride(dim) == b.stride(dim) == 0 and a.shape[dim]:
            a, b = a.narrow(dim, 0, 1), b.narrow(dim, 0, 1)
    return zip(a.reshape(-1).split(_PIECE), b.reshape(-1).split(_PIECE), strict=True)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def compare(name: str, a: Side, b: Side, rtol: float, atol: float) -> Iterator[Difference]:
    if a.sizes != b.sizes:
        yield Difference(name, "shape", f"{list(a.sizes)} against {list(b.sizes)}")
        return
    if a.dtype != b.dtype:
        yield Difference(name, "dtype", f"{a.dtype} against {b.dtype}")
    if a.values.is_meta or b.values.is_meta:
        if a.values.is_meta != b.values.is_meta:
            yield Difference(name, "value", "only one has values")
        return
    count, total, largest = 0, 0, 0.0
    for x, y in _pieces(a.values, b.values):
        total += len(x)
        if not len(x) or (x.dtype == y.dtype and torch.equal(_bytes(x), _bytes(y))):
            continue
        if not {x.dtype, y.dtype} <= _NUMBERS:
            yield Difference(name, "value", "the bytes differ")
            return
        wide = torch.complex128 if x.is_complex() or y.is_complex() else torch.float64
        p, q = x.to(wide), y.to(wide)
        apart = ~torch.isclose(q, p, rtol, atol, equal_nan=True)
        if x.dtype == y.dtype and x.dtype in (torch.int64, torch.uint64) and not (rtol or atol):
            apart = x.view(torch.int64) != y.view(torch.int64)  # float64 can't tell large ones apart
        if apart.any():
            count += int(apart.sum())
            largest = max(largest, float((p - q)[apart].abs().nan_to_num(math.inf, math.inf).max()))
    if count:
        detail = f"{count:,} of {total:,} values differ, by at most {largest:.3g}"
        yield Difference(name, "value", detail, largest if math.isfinite(largest) else None)


class Differences(list[Difference]):
    """A list that shows as a table in Jupyter."""

    def _repr_html_(self) -> str:
        table = Table(("name", "kind", "detail"), [(each.name, each.kind, each.detail) for each in self])
        return table.html(f"{len(self):,} difference{'s' * (len(self) != 1)}") if self else "No differences."


def diff(
    first: File,
    second: File,
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    ignore_dtype: bool = False,
    keys: tuple[Key | None, Key | None] = (None, None),
    progress: Meter | bool | None = None,
) -> list[Difference]:
    """Compare two checkpoints' keys, shapes, dtypes and values, whatever their formats.

    Quantized weights are compared by the values that they stand for. NaN equals NaN.

    Args:
        first: A checkpoint in any format: a file, a folder, a shard index, a URL or an open file.
        second: The checkpoint to compare it with.
        rtol: Values agree if they are within ``atol + rtol * abs(first)`` of each other.
        atol: See ``rtol``.
        ignore_dtype: Compare only the values of tensors whose dtype or quantization differs.
        keys: The part of each checkpoint to compare: a key, a dotted path, or None for all of it.
        progress: True shows a bar. Or a function that is given the total number of bytes, and returns a
            function to call with each step.

    Returns:
        A :class:`Difference` for each; an empty list if they agree.

    >>> stow.save({"w": torch.tensor([1.0, 2.0])}, "a.pt")
    >>> stow.save({"w": torch.tensor([1.0, 2.5])}, "b.safetensors")
    >>> stow.diff("a.pt", "b.safetensors")[0].detail
    '1 of 2 values differ, by at most 0.5'
    """
    if not (rtol >= 0 and atol >= 0):
        raise ValueError(f"Tolerances must be zero or more, not rtol={rtol} and atol={atol}.")
    with (
        open_checkpoint(first) as one,
        open_checkpoint(second) as two,
        metering(progress, "comparing") as meter,
    ):
        old, new = _leaves(one, keys[0]), _leaves(two, keys[1])
        found = Differences(
            Difference(name, "removed", "only in the first") for name in old if name not in new
        )
        found += [Difference(name, "added", "only in the second") for name in new if name not in old]
        found += _classes(one.simplified(keys[0]), two.simplified(keys[1]))
        sizes = {
            name: sum(part.view.span for part in collect(old[name], Stored)) for name in old if name in new
        }
        one.expect([old[name] for name in sizes])
        two.expect([new[name] for name in sizes])
        advance = meter(sum(sizes.values()))
        for name, size in sizes.items():
            a, b = old[name], new[name]
            if is_weight(a) and is_weight(b):
                differences = compare(name, Side(one, a), Side(two, b), rtol, atol)
                found += [each for each in differences if each.kind != "dtype" or not ignore_dtype]
            elif is_weight(a) or is_weight(b) or not _same(a, b):
                texts = ["a tensor" if is_weight(value) else short_text(value) for value in (a, b)]
                found.append(Difference(name, "value", " against ".join(texts)))
            advance(size)
        one.finish()
        two.finish()
        return found


def _leaves(reader: Reader, key: Key | None) -> dict[str, Any]:
    """Every tensor and plain value by name, also those that are attributes of a tensor or a dict."""
    reader.begin(everything=True)
    leaves: dict[str, Any] = {}
    pending: list[tuple[KeyPath, Any]] = [((), reader.subtree(key))]
    seen = set()
    with reader.explaining():
        for above, tree in pending:
            for path, node in walk(tree, is_weight, containers=True):
                if is_weight(node) or children(node) is None:
                    name = dotted((*above, *path))
                    leaves[name if name not in leaves else repr([*above, *path])] = node
                if (attributes := _attributes(node)) and id(node) not in seen:
                    seen.add(id(node))
                    pending.append(((*above, *path, "__dict__"), attributes))
    return leaves


def _attributes(node: Any) -> dict[str, Any]:
    found = node.traits.attributes if is_tensor(node) else vars(node) if type(node) is OrderedDict else None
    # Those with an underscore are PyTorch's and other libraries' bookkeeping, such as ``_metadata``.
    return {k: v for k, v in found.items() if not str(k).startswith("_")} if isinstance(found, dict) else {}


def _classes(first: dict[str, str], second: dict[str, str]) -> Iterator[Difference]:
    for name in first | second:
        if first.get(name) != second.get(name):
            texts = (repr(side[name]) if name in side else "no subclass" for side in (first, second))
            yield Difference(name, "class", " against ".join(texts))


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray | np.generic) or isinstance(b, np.ndarray | np.generic):
        inexact = all(np.asarray(value).dtype.kind in "fc" for value in (a, b))
        return bool(np.array_equal(a, b, equal_nan=inexact))
    return bool(a == b) or (isinstance(a, float) and isinstance(b, float) and math.isnan(a) and math.isnan(b))
