"""How another library's layers take part in quantizing, though the core knows none of them."""

from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import Any, Protocol

from torch import Tensor, nn

#: By package, the module that is imported when a model holds one of that package's classes.
ADAPTERS = {"transformers": "torchstow.hf.layers", "peft": "torchstow.hf.layers"}


class Adapter(Protocol):
    """The functions of such a module."""

    def is_transposed(self, layer: nn.Module, weight: Tensor) -> bool | None:
        """Whether a layer's weight is [inputs, outputs]. None if it is no weight that the adapter knows."""

    def trained_layers(self, model: nn.Module) -> Iterable[nn.Module]:
        """The layers that must stay in float, because the library trains them."""

    def check_plan(self, model: nn.Module, plan: Mapping[str, Any]) -> None:
        """Raise if quantizing these weights would spoil the model."""

    def saved_lossy_bits(self, model: nn.Module) -> dict[str, list[int]]:
        """What ``updates.lossy_bits`` gave when the model was saved."""

    def weights_changed(self, model: nn.Module) -> None:
        """Called after ``quantize_`` and ``dequantize_``."""


def adapters_for(model: nn.Module) -> list[Adapter]:
    kinds = {type(module) for module in model.modules()}
    packages = {base.__module__.partition(".")[0] for kind in kinds for base in kind.__mro__}
    return [import_module(name) for name in {ADAPTERS[package] for package in packages & ADAPTERS.keys()}]
