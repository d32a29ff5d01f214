"""What ``quantize_`` did to each weight."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torchstow.quant.config import IntxConfig
from torchstow.text import SHORT_TABLE, Table, human


@dataclass(frozen=True)
class LayerReport:
    """One weight of a :class:`QuantizationReport`.

    Attributes:
        names: Its keys in the state dict; several if it is tied.
        shape: Its shape.
        config: How it was quantized, or ``None`` if it was left alone.
        reason: Why it was left alone, or got more bits than the others.
        bytes_before: Its size before.
        bytes_after: Its size now.
        error: The norm of the change in its values, relative to their norm. Calibration raises this, to
            lower the error in the layer's outputs.
        calibrated: Whether calibration data reached it.
    """

    names: tuple[str, ...]
    shape: tuple[int, ...]
    config: IntxConfig | None
    reason: str
    bytes_before: int
    bytes_after: int
    error: float = 0.0
    calibrated: bool = False

    @property
    def name(self) -> str:
        """Its first key."""
        return self.names[0]

    @property
    def result(self) -> str:
        """What became of it, and why, in a few words."""
        done = str(self.config or "left") + ", calibrated" * self.calibrated
        return f"{done}: {self.reason}" if self.reason else done


@dataclass(frozen=True, repr=False)
class QuantizationReport:
    """What :func:`quantize_` did to every parameter of two or more dimensions. It prints as a table.

    Iterate over it for each :class:`LayerReport`, or index it by a layer's or a weight's name.
    """

    layers: tuple[LayerReport, ...]

    @property
    def quantized(self) -> list[LayerReport]:
        """The weights that were quantized."""
        return [layer for layer in self if layer.config is not None]

    @property
    def skipped(self) -> list[LayerReport]:
        """The weights that were left alone, each with its reason."""
        return [layer for layer in self if layer.config is None]

    @property
    def bytes_before(self) -> int:
        """The size of all these weights before."""
        return sum(layer.bytes_before for layer in self)

    @property
    def bytes_after(self) -> int:
        """The size of all these weights now."""
        return sum(layer.bytes_after for layer in self)

    def summary(self) -> str:
        """The table's last line."""
        return (
            f"{len(self.quantized)} of {len(self.layers)} weights quantized: "
            f"{human(self.bytes_before)} -> {human(self.bytes_after)}"
        )

    def __iter__(self) -> Iterator[LayerReport]:
        return iter(self.layers)

    def __getitem__(self, name: str) -> LayerReport:
        for layer in self:
            if name in layer.names or f"{name}.weight" in layer.names:
                return layer
        raise KeyError(name)

    def _table(self) -> Table:
        rows = []
        for layer in self:
            error = f"{layer.error:.1%}" if layer.config and not math.isnan(layer.error) else ""
            shape = " x ".join(map(str, layer.shape))
            rows.append((" = ".join(layer.names), shape, f"{layer.bytes_after:,}", error, layer.result))
        return Table(("weight", "shape", "bytes", "error", "result"), rows, right=("bytes", "error"))

    def __repr__(self) -> str:
        return "\n".join([*self._table().lines(SHORT_TABLE), self.summary()])

    def __str__(self) -> str:
        return "\n".join([*self._table().lines(), self.summary()])

    def _repr_html_(self) -> str:
        return self._table().html(self.summary())
