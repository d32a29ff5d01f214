"""What a conversion is asked to do to the weights."""

from dataclasses import dataclass
from typing import Literal

import torch

from torchstow.quant.config import Recipe
from torchstow.quantize.selection import check_recipe, rotates
from torchstow.storage.locations import PathLike


@dataclass(frozen=True)
class Request:
    """These are ``convert``'s arguments. Those that contradict each other are refused."""

    dtype: torch.dtype | None
    recipe: Recipe | None
    size: int | None
    dequantize: bool
    calibration: PathLike | Literal[False] | None

    def __post_init__(self) -> None:
        if self.dequantize and self.quantizes:
            raise ValueError("Quantize or dequantize, not both. For fewer bits, quantize= alone is enough.")
        if self.size is not None and (self.recipe is not None or self.calibration is False):
            raise ValueError(
                "For a size, the bits are found by calibrating. Give either the size or the bits."
            )
        if self.calibration and not self.quantizes:
            raise ValueError("Calibration guides quantization. Give the bits or a size too, or leave it out.")
        if self.recipe is not None:
            check_recipe(self.recipe)

    @property
    def quantizes(self) -> bool:
        return self.recipe is not None or self.size is not None

    @property
    def calibrates(self) -> bool:
        """Whether the model must be run, whatever the target is."""
        return bool(self.calibration or self.size) or (self.recipe is not None and rotates(self.recipe))
