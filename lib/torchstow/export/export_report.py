"""What an export returns."""

import math
import textwrap
from dataclasses import dataclass
from pathlib import Path

from torchstow.text import human


@dataclass(frozen=True)
class ExportCheck:
    """One run of the artifact beside eager.

    Attributes:
        shapes: The shape of each input tensor.
        error: The norm of the difference over the norm of eager's output, for the worst output. For
            integer outputs, the share of values that differ.
        tolerance: The most that was allowed.
    """

    shapes: tuple[tuple[int, ...], ...]
    error: float
    tolerance: float


@dataclass(frozen=True)
class ExportReport:
    """What :func:`export` wrote, and how closely it matches eager.

    Attributes:
        path: The artifact.
        target: ``"torch"``, ``"aoti"``, ``"executorch"``, ``"onnx"`` or ``"gguf"``.
        nbytes: The size of the file.
        checks: An :class:`ExportCheck` for the example inputs, and one for a second shape if any is dynamic.
            There are none if the target's runtime is not installed, and a note says so.
        notes: Whatever about the artifact you might not expect.
    """

    path: Path
    target: str
    nbytes: int
    checks: tuple[ExportCheck, ...]
    notes: tuple[str, ...]

    @property
    def error(self) -> float:
        """The largest error of any check, or NaN if nothing was checked."""
        return max((check.error for check in self.checks), default=math.nan)

    def __repr__(self) -> str:
        lines = [f"{self.path.name}: {human(self.nbytes)} for target {self.target!r}"]
        for check in self.checks:
            shapes = ", ".join(str(list(shape)) for shape in check.shapes) or "none"
            lines.append(
                f"  inputs {shapes}: error {check.error:.1e} against eager, {check.tolerance:.1e} allowed"
            )
        lines += [
            textwrap.fill(note, 88, initial_indent="  note: ", subsequent_indent=" " * 8)
            for note in self.notes
        ]
        return "\n".join(lines)
