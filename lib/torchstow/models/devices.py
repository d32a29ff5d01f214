"""Which device each of a module's tensors goes to when it is loaded."""

import torch
from torch import Tensor, nn

from torchstow._private.dtensors import is_dtensor, local, offloaded
from torchstow.models import replacing
from torchstow.models.meta_building import MetaBuild
from torchstow.views import slots

_CPU = torch.device("cpu")


class Devices:
    """A tensor that has memory stays where it is. One on meta goes where the constructor meant it to be,
    or else beside the module's other tensors. A device that the caller names overrides both."""

    def __init__(self, model: nn.Module, named: torch.device | None, built: MetaBuild | None) -> None:
        self._model, self._named, self._built = model, named, built
        tensors = [held.tensor for held in slots.registered(model).values()]
        self.spread = [tensor for tensor in tensors if is_dtensor(tensor)]
        self._offloaded = offloaded(model) if self.spread else set()
        others = {tensor.device for tensor in tensors if tensor.device.type not in ("cpu", "meta")}
        self._usual = others.pop() if len(others) == 1 else _CPU
        if self.spread:
            self._named = torch.device(self.spread[0].device_mesh.device_type)  # type: ignore[attr-defined]

    def home(self, tensor: Tensor) -> torch.device:
        if not tensor.is_meta:
            return local(tensor).device
        if id(tensor) in self._offloaded:
            return _CPU
        if self._named is not None:
            return _CPU if self._named.type == "meta" else self._named
        return (self._built and self._built.device_of(tensor)) or self._usual

    def settle(self) -> None:
        """Once the module is filled, move the rest of it to the named device. Shards stay where they are."""
        if (named := self._named) is None:
            return
        held = [each for each in slots.registered(self._model).values() if not is_dtensor(each.tensor)]
        away = [each for each in held if not _is_on(each.tensor, named)]
        if away and not self.spread:
            self._model.to(named)
        elif away:
            for each in away:
                replacing.overwrite(each, each.tensor.detach().to(named))


def _is_on(tensor: Tensor, device: torch.device) -> bool:
    return tensor.device.type == device.type and device.index in (None, tensor.device.index)
