"""Skipping the blocks of a model that an earlier pass has finished, so that calibration is linear in depth.

A block is a member of a `ModuleList` or a `Sequential`. Once it has run to its end, later passes
on the same batch return its output instead of running it. Whether that is right depends on the model, so
the caller checks the result, and tries the next :class:`Keep` if it is not.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchstow.quantize.observer import map_tensors

#: A call of a block: for it and each block around it, the container, the block, and which of its calls it is.
Place = tuple[tuple[int, int, int], ...]


class Keep(IntEnum):
    LAST = 0  # of each container: enough where a block's output is read only by the next block
    ALL = 1  # for skip connections
    NOTHING = 2  # for blocks that pass things on by other ways than their outputs


def _forgotten(tensor: Tensor) -> Tensor:
    """It takes no memory, and spoils whatever is computed from it."""
    return tensor.new_full((), torch.nan).expand(tensor.shape) if tensor.is_floating_point() else tensor


def _copied(tensor: Tensor) -> Tensor:
    """The model may write into an output."""
    return tensor if tensor.ndim and not any(tensor.stride()) else tensor.clone()


class Recording:
    """The outputs of the finished blocks, for one batch."""

    def __init__(self, keep: Keep) -> None:
        self.keep = keep
        self.outputs: dict[Place, Any] = {}
        self._last: dict[tuple[Place, int], Place] = {}

    def add(self, place: Place, output: Any) -> None:
        if self.keep is Keep.NOTHING:
            return
        self.outputs = {at: kept for at, kept in self.outputs.items() if at[: len(place)] != place}
        container = place[:-1], place[-1][0]
        if self.keep is Keep.LAST and (before := self._last.get(container)) in self.outputs:
            self.outputs[before] = map_tensors(self.outputs[before], _forgotten)
        self.outputs[place], self._last[container] = map_tensors(output, _copied), place


class Replayer:
    """Stands in for the ``forward`` of a model's blocks."""

    def __init__(self) -> None:
        self._place: Place = ()
        self.start(Recording(Keep.NOTHING))

    def start(self, recording: Recording) -> None:
        """Before a pass."""
        self._recording = recording
        self._calls: Counter[Any] = Counter()
        self.skipped = False  # whether this pass has skipped a block

    def _forward(self, block: tuple[int, int], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outer = self._place
        self._calls[outer, block] += 1
        place = (*outer, (*block, self._calls[outer, block]))
        if place in self._recording.outputs:
            self.skipped = True
            return map_tensors(self._recording.outputs[place], _copied)
        self._place = place
        try:
            output = forward(*args, **kwargs)
        finally:
            self._place = outer
        self._recording.add(place, output)
        return output

    @contextmanager
    def installed(self, model: nn.Module) -> Iterator[None]:
        containers = (each for each in model.modules() if isinstance(each, nn.ModuleList | nn.Sequential))
        blocks = {block: id(container) for container in containers for block in container.children()}
        own = {block: vars(block).get("forward") for block in blocks}  # as hooks of accelerate's are
        for block, container in blocks.items():
            vars(block)["forward"] = partial(self._forward, (container, id(block)), block.forward)
        try:
            yield
        finally:
            for block, forward in own.items():
                del vars(block)["forward"]
                if forward is not None:
                    vars(block)["forward"] = forward
