"""``diff``: two checkpoints side by side, one pair of tensors at a time."""

import math
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np

from torchstow.checkpoint.inspecting import short_text
from torchstow.checkpoint.reader import Reader, open_checkpoint
from torchstow.checkpoint.subtree import Key
from torchstow.checkpoint.tensor_pairs import Difference, Side, compare
from torchstow.formats.opening import File
from torchstow.index.nodes import Stored, is_tensor
from torchstow.progress import Meter, metering
from torchstow.quant.stored import is_weight
from torchstow.text import Table
from torchstow.views.trees import KeyPath, children, collect, dotted, walk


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
