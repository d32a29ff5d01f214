"""Fitting a checkpoint to a module that holds DTensors: each rank reads its slices and no more.

Keys are matched against stand-ins on the meta device, and a value is read once its target is known. A
plain module is filled in the same way from a distributed folder, whose tensors can't be mapped whole, so
that the optimizer state beside the weights stays unread.
"""

import os
import warnings
from collections.abc import Iterator, Set
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchstow._private import dtensors as private
from torchstow._private.dtensors import is_dtensor, local
from torchstow.checkpoint.matching import Matched
from torchstow.checkpoint.reader import Slices, open_slices, spread_like
from torchstow.checkpoint.subtree import Key, pick
from torchstow.distributed.collectives import box_of, groups_of, together
from torchstow.errors import TorchstowWarning, UnsupportedError
from torchstow.formats.dcp.metadata import METADATA
from torchstow.formats.opening import File
from torchstow.models import slots
from torchstow.models.fitting import Fitting, agreed
from torchstow.models.meta_building import Skeleton
from torchstow.models.precision import Origin, Override
from torchstow.models.slots import Held
from torchstow.quant.tensor import IntxTensor
from torchstow.text import listing
from torchstow.transforms.casting import cast


def needs_slices(model: nn.Module, path: File) -> bool:
    """Whether the model or the checkpoint is spread over ranks."""
    if private.is_sharded(model):
        return True
    return isinstance(path, str | os.PathLike) and (Path(path).expanduser() / METADATA).exists()


def refuse_quantizing(model: nn.Module) -> None:
    if private.is_sharded(model):
        raise UnsupportedError(
            "A quantized weight can't be sharded. Quantize the checkpoint in one process, with "
            "torchstow.convert(path, target, quantize=config), and load that into a model that is not "
            "sharded. Processes on one host share its memory."
        )


def as_built(tensor: Tensor, fitting: Fitting, attempt: Skeleton) -> Tensor:
    """The stand-in that a DTensor was sharded from, so that it alone need be built again with values."""
    if not is_dtensor(tensor) or id(tensor) not in fitting.held:
        return tensor
    slot = fitting.held[id(tensor)].slots[0]
    return attempt.unsharded.get((id(slot.module), slot.leaf), tensor)


class SlicedFitting(Fitting):
    """Reads each value as its target needs it. :meth:`load` runs in :meth:`reading`."""

    _slices: Slices

    def __init__(self, model: nn.Module, override: Override, exempt: Set[int]) -> None:
        super().__init__(model, override, exempt)
        spread = [held.tensor for held in self.held.values() if is_dtensor(held.tensor)]
        self._groups = groups_of(spread)
        self._shard_origins: dict[int, Origin | None] = {}  # by the id of the target
        self._dequantized: list[str] = []
        if spread:
            self.device = torch.device(spread[0].device_mesh.device_type)  # type: ignore[attr-defined]

    def together(self) -> AbstractContextManager[None]:
        return together(self._groups)

    @contextmanager
    def reading(self, path: File, key: Key | None, verify: bool) -> Iterator[Any]:
        """The checkpoint's tree of stand-ins. An error in the block is raised on every rank."""
        with self.together(), open_slices(path, verify) as self._slices:
            yield pick(self._slices.tree, key)
            if self._dequantized:
                warnings.warn(
                    f"A quantized weight can't be sharded, so {listing(self._dequantized, 2)} became floats.",
                    TorchstowWarning,
                    stacklevel=5,
                )

    def load(self, matched: Matched) -> None:
        state, hooked = matched.state, private.prefixes_with_load_hooks(self.model)
        ties: dict[int, dict[int, list[str]]] = {}  # the keys, by their target and by their stand-in
        misfits: dict[int, Tensor] = {}
        for key, value in state.items():
            target: Any = self.expected.get(key)
            held = id(target) in self.held and isinstance(value, Tensor)
            fits = held and (nn.parameter.is_lazy(target) or value.shape == target.shape)
            if key.startswith(hooked) and not fits:  # a hook may make a weight of it, and needs all of it
                state[key] = self._slices.whole(value)
            elif is_dtensor(target) and fits:
                ties.setdefault(id(target), {}).setdefault(id(value), []).append(key)
            elif key in self.expected and (fits or not held):
                rewritten = self.override.dtype not in (None, getattr(value, "dtype", None))
                state[key] = self._slices.whole(value, check=rewritten or id(target) in self.exempt)
            elif held:  # it will be refused for its shape, and a stand-in has no values to compare
                state[key] = misfits.setdefault(id(target), value)
        for values in ties.values():
            self._read_tie(list(values.values()), matched)
        with ExitStack() as stack:
            stack.enter_context(private.fsdp_unaware(self.model))
            for module in {s.module for h in self.held.values() if is_dtensor(h.tensor) for s in h.slots}:
                stack.enter_context(module.register_load_state_dict_pre_hook(self._slice_hooks_work))
            super().load(matched)
        state.clear()  # FSDP copies an uneven slice to pad it; let it free each original as it goes

    def _read_tie(self, groups: list[list[str]], matched: Matched) -> None:
        """Give one slice to all the keys of a target. Each group of keys has one saved tensor."""
        target, parts = self.expected[groups[0][0]], {}
        for key, *_ in groups:
            stand_in = matched.state[key]
            parts[matched.saved_names[key]] = self._slices.part(stand_in, box_of(key, target))
            if isinstance(stand_in, IntxTensor):
                self._dequantized.append(key)
        value = self._spread(groups[0][0], agreed(parts), target)
        matched.state.update({key: value for keys in groups for key in keys})

    def _spread(self, name: str, part: Tensor, target: Tensor) -> Tensor:
        like = torch.empty(part.shape, dtype=target.dtype, device="meta")
        if isinstance(target, nn.Parameter):
            like = nn.Parameter(like, requires_grad=False)
        part, self._shard_origins[id(target)] = super()._conform(name, part, like)
        return spread_like(target, part)

    def _slice_hooks_work(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        """Runs after the module's own hooks, which may have left a whole tensor for a sharded one."""
        for name, _parameter in (
            *module.named_parameters(recurse=False),
            *module.named_buffers(recurse=False),
        ):
            key = prefix + name
            target, value = self.expected.get(key), state.get(key)
            whole = isinstance(value, Tensor) and not is_dtensor(value) and not value.is_meta
            if whole and is_dtensor(target) and value.shape == target.shape:  # type: ignore[union-attr]
                state[key] = self._spread(key, box_of(key, target).of(value).clone(), target)  # type: ignore[arg-type]

    def _conform(self, name: str, value: Tensor, target: Tensor) -> tuple[Tensor, Origin | None]:
        if is_dtensor(value):  # as it was read
            return value.detach(), self._shard_origins.get(id(target))
        return super()._conform(name, value, target)

    def _cast(self, held: Held, dtype: torch.dtype) -> Tensor:
        if not is_dtensor(held.tensor):
            return super()._cast(held, dtype)
        return spread_like(held.tensor, cast(held.name, local(held.tensor), dtype))

    def _overwrite(self, held: Held, value: Tensor) -> None:
        old = held.tensor
        if not is_dtensor(old):
            super()._overwrite(held, value)
        elif not old.is_meta and old.dtype == value.dtype:
            local(old).copy_(local(value))
            held.put(old)
        else:
            new = slots.dressed_as(old, value)
            vars(new).update(vars(old))
            try:
                torch.utils.swap_tensors(old, new)  # an optimizer that was made before still sees it
                new = old
            except RuntimeError:  # something holds a weak reference or a view
                pass
            held.put(new)

    def commit(self) -> None:
        super().commit()
        self.loaded.clear()
        self._offered.clear()
        private.tell_fsdp(self.model)
