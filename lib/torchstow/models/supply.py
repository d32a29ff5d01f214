"""Reading each saved value as its place in the model needs it: a slice, cast, quantized, on a device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchstow._private.dtensors import is_dtensor, local, spread_like
from torchstow.checkpoint.stand_ins import StandIns
from torchstow.distributed.collectives import box_of
from torchstow.errors import KeyMatchError
from torchstow.index.nodes import Stored
from torchstow.models import precision
from torchstow.models.precision import Origin
from torchstow.models.replacing import has_room
from torchstow.quant.config import COMPUTE_DTYPES
from torchstow.quant.selection import Choice
from torchstow.quant.tensor import IntxTensor
from torchstow.text import listing
from torchstow.transforms.casting import Cast
from torchstow.views.tensors import has_storage, is_mapped, is_plain, same_values


class Value(NamedTuple):
    tensor: Tensor
    origin: Origin | None = None  # what it was before a cast


class Supply:
    """The values for one module.

    Args:
        choices: How to quantize, by the id of the module's tensor.
        home: The device that a module's tensor is to be on.
        keeps_memory: Whether tensors that have memory keep it, and are copied into.
    """

    def __init__(
        self,
        saved: StandIns,
        cast: Cast,
        choices: dict[int, Choice],
        home: Callable[[Tensor], torch.device],
        keeps_memory: bool,
    ) -> None:
        self.saved, self.cast, self.keeps_memory = saved, cast, keeps_memory
        self.choices, self._home = choices, home
        self.quantized: list[str] = []
        self.dequantized: list[str] = []
        self._claims: dict[int, list[tuple[int, int]]] = {}

    def read(self, name: str, stand_ins: dict[str, Tensor], target: Tensor, *, hooked: bool) -> Value:
        """The one value for a tensor, from the stand-ins that its keys have. Hooks get floats, on the CPU."""
        distinct = {id(each): key for key, each in reversed(stand_ins.items())}
        stand_ins = {key: each for key, each in stand_ins.items() if key in distinct.values()}
        first, choice = next(iter(stand_ins.values())), self.choices.get(id(target))
        if is_dtensor(target) and not is_dtensor(first):
            if any(isinstance(each, IntxTensor) for each in stand_ins.values()):
                self.dequantized.append(name)
            box = box_of(name, target)
            return self.spread(
                name, agreed({key: self.saved.part(s, box) for key, s in stand_ins.items()}), target
            )
        if (
            choice is None
            or hooked
            or first.dtype not in COMPUTE_DTYPES
            or type(self.saved.node(first)) is not Stored
        ):
            value = agreed({key: self.saved.read(each) for key, each in stand_ins.items()})
        elif len(stand_ins) == 1:
            value = self.saved.quantized(name, first, choice)
        else:
            whole = agreed({key: self.saved.read(each) for key, each in stand_ins.items()})
            value = IntxTensor.from_float(whole, *choice, name=name)
        if isinstance(value, IntxTensor) and not isinstance(first, IntxTensor):
            self.quantized.append(name)
        conformed = self.conform(name, value, target)
        return conformed if hooked else self.placed(conformed, target)

    def spread(self, name: str, part: Tensor, target: Tensor) -> Value:
        """The DTensor of which this rank holds ``part``."""
        like = torch.empty(part.shape, dtype=target.dtype, device="meta")
        if isinstance(target, nn.Parameter):
            like = nn.Parameter(like, requires_grad=False)
        part, origin = self.conform(name, part, like)
        if not (self.keeps_memory and has_room(target, part)):
            part = part.to(self._home(target))
        return Value(spread_like(target, part), origin)

    def conform(self, name: str, value: Tensor, target: Tensor) -> Value:
        """A saved value with the dtype and memory layout that it needs in the model."""
        value, origin = value.detach(), None
        if _kind(value.dtype) != _kind(target.dtype) and isinstance(target, nn.Parameter):
            raise KeyMatchError(
                f"{name!r} is {value.dtype} in the checkpoint but {target.dtype} in the model. If another "
                f"library quantized it, build the model with that library."
            )
        if _kind(value.dtype) != _kind(target.dtype) or _kind(value.dtype) == "integer":
            value = value.to(target.dtype)
        quantizable = value.dtype in COMPUTE_DTYPES and not isinstance(value, IntxTensor)
        if not (quantizable and id(target) in self.choices):  # codes come from the values before any cast
            value, origin = precision.override(self.cast, name, value)
        laid_out = is_plain(value) and is_plain(target) and value.shape == target.shape
        if laid_out and not (self.keeps_memory and has_room(target, value)):
            value = self._own_memory(value.resolve_conj().resolve_neg(), target)
        return Value(value, origin)

    def placed(self, value: Value, target: Tensor) -> Value:
        """The value on its device. A module that had memory of its own never comes to depend on the file."""
        tensor, origin = value
        keeps = self.keeps_memory and not target.is_meta
        if tensor.is_meta or (keeps and has_room(target, tensor)):
            return Value(tensor, origin)
        home, copy = self._home(target), keeps and is_mapped(tensor)
        return Value(tensor.to(home, copy=copy) if copy or local(tensor).device != home else tensor, origin)

    def _own_memory(self, value: Tensor, target: Tensor) -> Tensor:
        """Copy a value only if its strides are not the model's, or an untied tensor has its bytes too."""
        # The model's order of dimensions, such as channels last, without any gaps or repeats.
        order = sorted(range(target.ndim), key=lambda dim: -target.stride()[dim])
        if not value.permute(order).is_contiguous():
            dense = torch.empty_permuted(value.shape, order, dtype=value.dtype, device=value.device)
            return dense.copy_(value)
        if not has_storage(value):
            return value
        start = int(value.storage_offset()) * value.element_size()
        stop = start + value.nbytes
        claims = self._claims.setdefault(value.untyped_storage().data_ptr(), [])
        if any(start < other_stop and other_start < stop for other_start, other_stop in claims):
            return value.clone()
        claims.append((start, stop))
        return value


def _kind(dtype: torch.dtype) -> str:
    return "float" if dtype.is_floating_point else "complex" if dtype.is_complex else "integer"


def agreed(values: dict[str, Any]) -> Tensor:
    """The one value of a tie."""
    # torchao ties a weight-only embedding to a head that rounds its inputs. Only the head minds which.
    first, *others = sorted(values.values(), key=lambda v: isinstance(v, IntxTensor) and v.config.weight_only)
    if not all(same_values(first, other) for other in others):
        raise KeyMatchError(
            f"The model ties {listing(values)}, but the checkpoint gives them different values, so it comes "
            "from a model that did not. Untie them in the function that builds the model, as in "
            "`model.lm_head.weight = nn.Parameter(torch.empty_like(model.lm_head.weight))`. Dropping one of "
            "the keys would give a wrong model."
        )
    return first
