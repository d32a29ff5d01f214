"""Which strided views overlap, and the smallest buffers that keep exactly those overlaps.

This is arithmetic on addresses alone, so it serves tensors in memory and tensors still in a file.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch

# Beyond these, views that may overlap are kept together: always right, and seldom larger.
_MOST_COMPARED = 128
_MOST_WORK = 10_000
_MOST_PERIODS = 32
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides of a contiguous tensor."""
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


@functools.lru_cache(maxsize=1024)  # a model has many tensors and few shapes
def measure(shape: tuple[int, ...], stride: tuple[int, ...]) -> tuple[int, bool]:
    """How many elements of storage a tensor reaches over, and whether it is contiguous."""
    if 0 in shape:
        return 0, True
    dims = list(zip(shape, stride, row_major(shape), strict=True))
    return 1 + sum((n - 1) * s for n, s, _ in dims), all(n == 1 or s == usual for n, s, usual in dims)


class View(NamedTuple):
    """A tensor's place: ``start`` in bytes, ``stride`` in elements."""

    start: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    itemsize: int

    @property
    def span(self) -> int:
        """Bytes from the first element to the end of the last."""
        return measure(self.shape, self.stride)[0] * self.itemsize

    @property
    def steps(self) -> list[tuple[int, int]]:
        """(stride in bytes, size) of the dimensions that move, innermost first."""
        pairs = zip(self.stride, self.shape, strict=True)
        return sorted((s * self.itemsize, n) for s, n in pairs if s and n > 1)

    @property
    def solid(self) -> bool:
        """Whether it uses every byte of its span."""
        reach = self.itemsize
        for step, size in self.steps:
            if step > reach:
                return False
            reach += step * (size - 1)
        return True

    @property
    def distinct(self) -> bool:
        """Whether, expanded dimensions aside, its elements surely have different addresses."""
        reach = self.itemsize
        for step, size in self.steps:
            if step < reach:
                return False
            reach += step * (size - 1)
        return True

    @property
    def contiguous(self) -> bool:
        return measure(self.shape, self.stride)[1]


Group = dict[int, View]  # by position in the caller's list


class Buffer(NamedTuple):
    """A new storage, and where the views lie in it."""

    nbytes: int
    members: Group
    verbatim: int | None  # a member whose old span is, byte for byte, this buffer


def plan(views: Sequence[View], *, contiguous: bool = False) -> list[Buffer]:
    """Lay out views of one address space. ``contiguous`` also undoes a lone view's transposition.

    >>> rows = [View(0, (4,), (1,), 4), View(8, (4,), (1,), 4), View(4000, (4,), (1,), 4)]
    >>> [(buffer.nbytes, list(buffer.members)) for buffer in plan(rows)]
    [(24, [0, 1]), (16, [2])]
    """
    buffers = []
    aligned: dict[int, Group] = {}  # views that are askew to each other can't be in one storage
    for i, view in enumerate(views):
        if 0 in view.shape:
            buffers.append(Buffer(0, {i: View(0, view.shape, row_major(view.shape), view.itemsize)}, None))
        else:
            aligned.setdefault(view.start % view.itemsize, {})[i] = view
    for whole in aligned.values():
        for run in _by_span(whole):
            buffers.extend(_lay_out(group, contiguous) for group in _separate(run))
    return buffers


def _by_span(group: Group) -> list[Group]:
    runs: list[Group] = []
    end = -1
    for i, view in sorted(group.items(), key=lambda item: item[1].start):
        if view.start >= end:
            runs.append({})
        runs[-1][i] = view
        end = max(end, view.start + view.span)
    return runs


def _cover(group: Group) -> int | None:
    """A member that uses every byte that any other does."""
    start = min(view.start for view in group.values())
    span = max(view.start + view.span for view in group.values()) - start
    return next((i for i, view in group.items() if view.span == span and view.solid), None)


def _periods(group: Group) -> list[int]:
    steps = {step for view in group.values() for step, _ in view.steps}
    return sorted(steps | {math.gcd(*steps)} - {0})[:_MOST_PERIODS]


def _bands(group: Group, period: int, unit: int = 1) -> list[tuple[int, int, Group]]:
    """Fold memory into rows of ``period`` bytes; return the (start, end, members) of used columns."""
    arcs = []
    for i, view in group.items():
        start = view.start % period
        end = start + view.itemsize + sum(step % period * (size - 1) for step, size in view.steps)
        arcs.append((start - start % unit, end + -end % unit, i))
    bands: list[tuple[int, int, Group]] = []
    for start, end, i in sorted(arcs):
        if bands and start < bands[-1][1]:
            bands[-1] = (bands[-1][0], max(end, bands[-1][1]), bands[-1][2])
        else:
            bands.append((start, end, {}))
        bands[-1][2][i] = group[i]
    while len(bands) > 1 and bands[-1][1] > bands[0][0] + period:  # the last one wraps onto the first
        _, end, members = bands.pop(0)
        bands[-1] = (bands[-1][0], max(end + period, bands[-1][1]), bands[-1][2] | members)
    return bands


def _separate(run: Group) -> Iterator[Group]:
    """Split views whose spans overlap into the sets that really share bytes."""
    pending = [run]
    while pending:
        group = pending.pop()
        if len(group) == 1 or _cover(group) is not None:
            yield group
            continue
        for period in _periods(group):
            bands = _bands(group, period)
            if len(bands) > 1:
                pending.extend(part for _, _, band in bands for part in _by_span(band))
                break
        else:
            yield from _connected(group) if len(group) <= _MOST_COMPARED else [group]


def _connected(group: Group) -> list[Group]:
    # NumPy solves the overlap equation exactly. It never reads these made-up addresses.
    def outline(view: View) -> np.ndarray:
        interface = {
            "version": 3,
            "typestr": f"|V{view.itemsize}",
            "data": (view.start + 64, True),
            "shape": tuple(size for _, size in view.steps),
            "strides": tuple(step for step, _ in view.steps),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    outlines = {i: outline(view) for i, view in group.items()}
    sets = {i: {i: view} for i, view in group.items()}
    for a, b in combinations(group, 2):
        if sets[a] is sets[b]:
            continue
        try:
            shared = np.shares_memory(outlines[a], outlines[b], _MOST_WORK)  # type: ignore[arg-type]
        except (np.exceptions.TooHardError, OverflowError):
            shared = True
        if shared:
            sets[a].update(sets[b])
            sets.update(dict.fromkeys(sets[b], sets[a]))
    return list({id(members): members for members in sets.values()}.values())


def _squeeze(group: Group, period: int, unit: int) -> Group | None:
    """Cut the columns that nobody uses out of every row of ``period`` bytes."""
    if period % unit:
        return None
    bands = _bands(group, period, unit)
    # Begin each row after the widest gap.
    ends = [bands[-1][1] - period] + [end for _, end, _ in bands[:-1]]
    gap, origin = max((start - before, start) for (start, _, _), before in zip(bands, ends, strict=True))
    if gap <= 0:
        return None

    def moved(distance: int) -> int:
        return distance // period * (period - gap) + distance % period

    return {
        i: view._replace(
            start=moved(view.start - origin + period),
            stride=tuple(moved(s * view.itemsize) // view.itemsize for s in view.stride),
        )
        for i, view in group.items()
    }


def _lay_out(group: Group, contiguous: bool) -> Buffer:
    first = next(iter(group.values()))
    if all(view == first for view in group.values()) and first.distinct:
        if first.contiguous or (first.solid and not contiguous):
            return Buffer(first.span, dict.fromkeys(group, first._replace(start=0)), next(iter(group)))
        order = list(range(len(first.shape)))
        if not contiguous:
            order.sort(key=lambda dim: -first.stride[dim])
        stride, step = [0] * len(order), 1
        for dim in reversed(order):
            if first.stride[dim] or first.shape[dim] == 1:
                stride[dim], step = step, step * first.shape[dim]
        dense = first._replace(start=0, stride=tuple(stride))
        return Buffer(dense.span, dict.fromkeys(group, dense), None)

    widest = max(group.values(), key=lambda view: view.itemsize)
    unit = widest.itemsize
    cover = _cover(group)
    group = _rebase(group, unit, widest.start)
    while cover is None:
        # Innermost first: squeezing a row changes the strides of everything outside it.
        squeezed = next(filter(None, (_squeeze(group, p, unit) for p in _periods(group))), None)
        if squeezed is None or _end(squeezed := _rebase(squeezed, unit, 0)) >= _end(group):
            break
        group = squeezed
    nbytes = _end(group) + -_end(group) % unit
    return Buffer(nbytes, group, cover if cover is not None and group[cover].span == nbytes else None)


def _rebase(group: Group, unit: int, aligned: int) -> Group:
    """Move the views toward address 0, so that the address ``aligned`` lands on a multiple of ``unit``."""
    base = min(view.start for view in group.values())
    base -= (base - aligned) % unit
    return {i: view._replace(start=view.start - base) for i, view in group.items()}


def _end(group: Group) -> int:
    return max(view.start + view.span for view in group.values())


def fill(
    buffer: Buffer, old: Sequence[View], read: Callable[[int], torch.Tensor], device: torch.device | str
) -> torch.Tensor:
    """The buffer's bytes. ``read(i)`` gives the span of ``old[i]``. Bytes that no view uses are zero."""
    if buffer.verbatim is not None:
        return read(buffer.verbatim)
    data = torch.zeros(buffer.nbytes, dtype=torch.uint8, device=device)
    if buffer.nbytes:
        for new, i in {view: i for i, view in buffer.members.items()}.items():
            _bits(data[new.start : new.start + new.span], new).copy_(_bits(read(i), old[i]))
    return data


def _bits(span: torch.Tensor, view: View) -> torch.Tensor:
    """The elements as integers, which every device copies exactly, without the expanded dimensions."""
    width = min(view.itemsize, 8)
    parts = view.itemsize // width
    moving = [(n, s * parts) for n, s in zip(view.shape, view.stride, strict=True) if s and n > 1]
    shape, stride = zip(*moving, (parts, 1), strict=True)
    return span.view(_INTEGERS[width]).as_strided(shape, stride)
