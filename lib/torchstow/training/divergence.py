"""Tell the checkpoint of a run that has diverged from one that training can resume from."""

from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchstow.checkpoint import parameters
from torchstow.index.blocks import Block
from torchstow.index.live import read_tensor
from torchstow.index.nodes import Stored
from torchstow.tensors.trees import dotted, walk


class Divergence(IntEnum):
    """The worst that a state holds. Some healthy models always have an infinite weight, such as a CRF."""

    NONE = 0
    INF = 1
    NAN = 2


def _divergence_of(tensor: Tensor) -> Divergence:
    values = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    if not values.is_floating_point() or values.element_size() == 1 or not values.numel():
        return Divergence.NONE
    ends = torch.stack(values.aminmax())  # one pass, with no temporary tensor; NaN passes through it
    return Divergence.NAN if ends.isnan().any() else Divergence.INF if ends.isinf().any() else Divergence.NONE


class DivergenceCheck:
    """Knows which tensors of a state count, by their dotted keys in its checkpoint.

    Parameters do. Buffers and an optimizer's state count only with NaN, as masks hold infinities. A metric or
    a gradient may be anything in a healthy run. Without a module to say which is which, all tensors count,
    but for scalars.
    """

    def __init__(self, state: Any) -> None:
        self._parameters: set[str] = set()
        self._buffers: set[str] = set()
        self._optimizers: tuple[str, ...] = ()
        self._has_module = False
        for path, node in walk(state, lambda node: isinstance(node, nn.Module)):
            if isinstance(node, nn.Module):
                self._has_module = True
                self._parameters.update(dotted((*path, name)) for name, _ in node.named_parameters())
                self._buffers.update(dotted((*path, name)) for name, _ in node.named_buffers())
            elif isinstance(node, Optimizer):
                self._optimizers += (dotted((*path, "state", "")),)
            elif isinstance(node, Tensor) and node.requires_grad and node.is_leaf:
                self._parameters.add(dotted(path))

    def _counts(self, key: str, ndim: int) -> bool:
        if key in self._parameters or key in self._buffers or key.startswith(self._optimizers):
            return True
        return not self._has_module and ndim > 0 and parameters.KEY not in key

    def of(self, tensors: Iterable[tuple[str, Tensor]]) -> Divergence:
        worst = Divergence.NONE
        for key, tensor in tensors:
            found = _divergence_of(tensor) if self._counts(key, tensor.ndim) else Divergence.NONE
            if found is Divergence.NAN:
                return found
            if found and key not in self._buffers and not key.startswith(self._optimizers):
                worst = found
        return worst

    def split(self, tree: Any, blocks: list[Block]) -> "tuple[Divergence, Iterator[tuple[str, Tensor]]]":
        """Call this just before the ``blocks`` of a described tree are copied, to check them from the copy.

        It returns the verdict on the tensors that have no such block (views, which are written compacted),
        and the others, for :meth:`of`.
        """
        copied = {(*block.place(), block.nbytes): block for block in blocks}
        now, later = [], []
        for path, node in walk(tree):
            if type(node) is Stored and self._counts(key := dotted(path), len(node.shape)):
                if (block := copied.get((*node.block.place(), node.block.nbytes))) is None:
                    now.append((key, node))
                else:
                    later.append((key, Stored(block, node.dtype, node.shape, node.stride, node.offset)))
        return self.of(_read(now)), _read(later)


def _read(nodes: list[tuple[str, Stored]]) -> Iterator[tuple[str, Tensor]]:
    return ((key, read_tensor(node)) for key, node in nodes)
