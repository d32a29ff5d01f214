"""How a weight is to be quantized."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from torchstow.index.nodes import short_name

__all__ = ["IntxConfig"]

#: The dtypes that can be quantized: float32 holds their values exactly.
COMPUTE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
#: The dtypes that a model, quantized or not, can be cast to.
FLOAT_DTYPES = (*COMPUTE_DTYPES, torch.float64)
SCALE_DTYPES = (torch.bfloat16, torch.float32)


@dataclass(frozen=True)
class IntxConfig:
    """Packed 1- to 8-bit weights, multiplied by activations that are rounded to int8 in groups of 32.

    Given for a whole model, it leaves the fragile weights at 8 bits: the output head, embeddings and
    convolutions. For this config and no other, pass ``{"**": config}``. See :ref:`fragile-weights`.

    A weight is ``scale * (code - zero)``, with signed codes. Without zero points ``zero`` is 0, except
    at 1 bit, where it is -0.5 so that the two codes mean plus and minus half a scale.

    Args:
        bits: The width of a code, 1 to 8. Codes of 9 to 16 bits need ``weight_only``, and take neither zero
            points nor rotation. They save space where 8 bits lose too much, but are multiplied as floats.
        group_size: How many consecutive inputs share a scale: a multiple of 8 (multiples of 32 run
            fastest), or ``None`` for one scale per output channel. It need not divide the layer's width.
        zero_point: Also store an int8 zero point per group, which fits lopsided groups better.
        scale_dtype: ``torch.bfloat16`` or ``torch.float32``. Codes are chosen after the scale has been
            rounded, so the narrow one costs next to no accuracy.
        positive_scales: Never use a negative scale, for runtimes that misread them. A free sign lets a
            group's largest weight take the extra negative code, so this costs some accuracy.
        weight_only: Leave activations in float, as torchao's ``IntxWeightOnlyConfig`` does. On the CPU one
            token takes about 1.5 times as long, and a prompt two or three times. On other devices each call
            unpacks the weight a few rows at a time, slowly.
        rotate: Balance and rotate each layer's inputs before they are rounded, and the weight to match. That
            removes most of the error that outliers cause, for four more bytes an input. It needs
            calibration data, which :func:`torchstow.hf.quantize_` samples from a language model itself.

    >>> stow.IntxConfig(bits=4, group_size=32)
    IntxConfig(bits=4, group_size=32)
    >>> print(stow.IntxConfig(bits=8, group_size=None, zero_point=True))
    8-bit, per channel, zero points
    """

    bits: int = 4
    group_size: int | None = 32
    zero_point: bool = False
    _: KW_ONLY
    scale_dtype: torch.dtype = torch.bfloat16
    positive_scales: bool = False
    weight_only: bool = False
    rotate: bool = False

    def __post_init__(self) -> None:
        if type(self.bits) is not int or not 1 <= self.bits <= (16 if self.weight_only else 8):
            raise ValueError(
                f"bits must be an integer from 1 to 8, or up to 16 with weight_only=True, not {self.bits!r}"
            )
        if self.is_wide and (self.zero_point or self.rotate):
            raise ValueError(f"{self.bits} bits take no zero points or rotation. Use one more bit instead.")
        size = self.group_size
        if size is not None and (type(size) is not int or not 0 < size < 2**31 or size % 8):
            raise ValueError(
                f"group_size must be a positive multiple of 8, such as 32, or None for one scale per "
                f"output channel, not {size!r}"
            )
        if self.scale_dtype not in SCALE_DTYPES:
            raise ValueError(f"scale_dtype must be torch.bfloat16 or torch.float32, not {self.scale_dtype!r}")
        for name in ("zero_point", "positive_scales", "weight_only", "rotate"):
            if type(getattr(self, name)) is not bool:
                raise ValueError(f"{name} must be True or False, not {getattr(self, name)!r}")

    @property
    def is_wide(self) -> bool:
        """Whether a code has more than 8 bits."""
        return self.bits > 8

    @classmethod
    def for_executorch(cls, bits: int = 4, group_size: int | None = 32) -> "IntxConfig":
        """A config that ExecuTorch's XNNPACK backend computes exactly.

        Without a word, XNNPACK computes wrongly with negative scales, rounds the scales of groups to
        bfloat16, and ignores zero points. Only linear layers and convolutions need this config: an
        embedding that is not tied to one can have any.

        Args:
            bits: 4, or 8 with ``group_size=None``.
            group_size: A multiple of 32, or ``None`` for one scale per output channel.

        >>> stow.IntxConfig.for_executorch()
        IntxConfig(bits=4, group_size=32, positive_scales=True)
        """
        config = cls(bits, group_size, positive_scales=True)
        if bits not in (4, 8) or (group_size is not None and (bits != 4 or group_size % 32)):
            raise ValueError(
                f"XNNPACK has no kernel for {config}: it takes 4 bits in groups of a multiple of 32, "
                f"or 4 or 8 bits with group_size=None"
            )
        return config

    def __repr__(self) -> str:
        default = IntxConfig()
        shown = (k for k in vars(self) if k in ("bits", "group_size") or vars(self)[k] != vars(default)[k])
        return f"IntxConfig({', '.join(f'{name}={getattr(self, name)}' for name in shown)})"

    def __str__(self) -> str:
        grouping = "per channel" if self.group_size is None else f"group {self.group_size}"
        extras = ", zero points" * self.zero_point + ", weight only" * self.weight_only
        return f"{self.bits}-bit, {grouping}{extras}{', rotated' * self.rotate}"


#: One config for every layer, or one per name pattern (``None`` leaves those layers in float). A bare
#: config is the same as the pattern ``"*"``.
Recipe = IntxConfig | Mapping[str, IntxConfig | None]


def needs_calibration() -> ValueError:
    """The error for a rotated config that was given no data."""
    return ValueError(
        "IntxConfig(rotate=True) needs calibration data, to see how large each of a layer's inputs is. Load "
        "the model in float, and call torchstow.quantize_(model, config, calibration=batches). For a "
        "transformers language model, torchstow.hf.quantize_(model, config) samples text by itself."
    )


def recipe_as_json(recipe: Recipe) -> dict[str, dict[str, Any] | None]:
    """A recipe in plain values, as a model's config file holds it."""
    configs = {"*": recipe} if isinstance(recipe, IntxConfig) else recipe_from_json(recipe)
    return {
        pattern: None if config is None else vars(config) | {"scale_dtype": short_name(config.scale_dtype)}
        for pattern, config in configs.items()
    }


def recipe_from_json(plain: Mapping[str, Any]) -> Mapping[str, IntxConfig | None]:
    """Undo :func:`recipe_as_json`. Values that are configs already stay as they are."""
    dtypes = {short_name(dtype): dtype for dtype in SCALE_DTYPES}

    def config(fields: dict[str, Any]) -> IntxConfig:
        name = fields.get("scale_dtype", "bfloat16")
        fields = fields | {"scale_dtype": dtypes.get(name, name)}
        return IntxConfig(**fields)

    return {pattern: config(value) if isinstance(value, dict) else value for pattern, value in plain.items()}
