"""The block types of GGUF files whose values an ``IntxTensor`` holds exactly, to bytes and back.

In each, a weight is ``scale * code``. In the types that are 256 inputs wide, a scale is the block's float16
times a small integer. The two ``IQ4`` types allow only 16 uneven codes, which we keep as 8-bit ones.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from torchstow.quant import packing
from torchstow.quant.config import IntxConfig
from torchstow.quant.rounding import code_range
from torchstow.quant.tensor import IntxTensor

_UNEVEN = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_HALF = torch.finfo(torch.float16)
_HALF_STEP = 2.0**-24  # between float16's smallest values


class Field(NamedTuple):
    """Some bits of each of a block's numbers. ``run`` bytes hold that many, and above them the next."""

    of: Literal["codes", "multipliers", "scale"]
    bits: int
    run: int = 1
    shift: int = 0  # which bits of the number these are


_SCALE = Field("scale", 8)  # a float16, as its two bytes


@dataclass(frozen=True)
class BlockType:
    name: str
    bits: int  #: of a code in an ``IntxTensor``
    group_size: int
    width: int  #: how many inputs a block holds
    fields: tuple[Field, ...]  #: in the order of their bytes
    uneven: bool = False

    @property
    def config(self) -> IntxConfig:
        return IntxConfig(self.bits, self.group_size, scale_dtype=torch.float32)

    @property
    def levels(self) -> tuple[int, ...]:
        """The codes that it can hold, from the least."""
        low, high = code_range(self.bits)
        return _UNEVEN if self.uneven else tuple(range(low, high + 1))

    def nbytes(self, shape: Sequence[int]) -> int:
        return math.prod(shape) // self.width * sum(map(self._field_bytes, self.fields))

    def nearest_codes(self, steps: Tensor) -> Tensor:
        """The nearest level to each value, which is in units of its scale. As float32."""
        if not self.uneven:
            return steps.round().clamp_(*code_range(self.bits))
        levels = steps.new_tensor(_UNEVEN)
        return levels[torch.bucketize(steps.contiguous(), (levels[1:] + levels[:-1]) / 2)]

    def round_scales(self, scales: Tensor) -> Tensor:
        """The nearest float32 scales that it holds, for [rows, groups] of whole blocks."""
        scale, multipliers = self._factors(scales)
        return (scale.float() * multipliers).view(scales.shape)

    def encode(self, codes: Tensor, scales: Tensor) -> Tensor:
        """The bytes of each row, from [rows, inputs] of its levels and [rows, groups] of its scales."""
        scale, multipliers = self._factors(scales)
        codes = codes.to(torch.int8).unflatten(1, (-1, self.width))
        if self.uneven:
            codes = torch.bucketize(codes.contiguous(), codes.new_tensor(_UNEVEN), out_int32=True) - 8
        numbers = {"scale": scale.view(torch.uint8)}
        for of, signed in (("codes", codes), ("multipliers", multipliers)):
            numbers[of] = signed.to(torch.int8).view(torch.uint8) + self._offset(of)
        return torch.cat([_pack(numbers[field.of], field) for field in self.fields], -1).flatten(1)

    def decode(self, data: Tensor) -> tuple[Tensor, Tensor]:
        """Undo :meth:`encode`: int8 codes and float32 scales."""
        sizes = list(map(self._field_bytes, self.fields))
        numbers: dict[str, Tensor] = {}
        for field, part in zip(
            self.fields, data.unflatten(1, (-1, sum(sizes))).split(sizes, -1), strict=True
        ):
            numbers[field.of] = _unpack(part, field) | numbers.get(field.of, 0)
        signed = {of: (each - self._offset(of)).view(torch.int8) for of, each in numbers.items()}
        codes = signed["codes"].flatten(1)
        if self.uneven:
            codes = codes.new_tensor(_UNEVEN)[codes.int() + 8]
        scales = numbers["scale"].view(torch.float16).float() * signed.get("multipliers", 1)
        return codes, scales.flatten(1)

    def _field_bytes(self, field: Field) -> int:
        counts = {"codes": self.width, "multipliers": self.width // self.group_size, "scale": 2}
        return counts[field.of] * field.bits // 8

    def _stored_bits(self, of: str) -> int:
        return sum(field.bits for field in self.fields if field.of == of)

    def _offset(self, of: str) -> int:
        """What is added to a signed number to store it. Whole bytes are in two's complement."""
        return 1 << (bits - 1) if 0 < (bits := self._stored_bits(of)) < 8 else 0

    def _factors(self, scales: Tensor) -> tuple[Tensor, Tensor]:
        """A float16 for each block, [rows, blocks, 1], and an integer for each of its groups."""
        blocks = scales.float().reshape(len(scales), -1, self.width // self.group_size)
        if self.width == self.group_size:
            return blocks.clamp(_HALF.min, _HALF.max).half(), torch.ones_like(blocks)
        low, high = code_range(self._stored_bits("multipliers"))
        wanted = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / low
        # Toward zero, so that the largest scale gets exactly `low`, and is found again by that.
        # The steps are float16's own where those are coarse. Elsewhere its rounding is too fine to matter.
        size = ((wanted.abs() / _HALF_STEP).floor_() * _HALF_STEP).clamp_(_HALF_STEP, _HALF.max)
        scale = size.copysign(wanted).half()
        return scale, (blocks / scale.float()).round_().clamp_(low, high)


def _shifts(field: Field, like: Tensor) -> Tensor:
    return torch.arange(0, 8, field.bits, dtype=torch.uint8, device=like.device)[:, None]


def _pack(numbers: Tensor, field: Field) -> Tensor:
    bits = (numbers >> field.shift & (1 << field.bits) - 1).unflatten(-1, (-1, 8 // field.bits, field.run))
    return (bits << _shifts(field, numbers)).sum(-2, dtype=torch.uint8).flatten(-2)


def _unpack(data: Tensor, field: Field) -> Tensor:
    bits = data.unflatten(-1, (-1, 1, field.run)) >> _shifts(field, data) & (1 << field.bits) - 1
    return bits.flatten(-3) << field.shift


_NIBBLES = Field("codes", 4, 16)
_Q3_K = (
    *(Field("codes", 1, 32, shift=2), Field("codes", 2, 32)),
    *(Field("multipliers", 4, 8), Field("multipliers", 2, 4, shift=4), _SCALE),
)
_IQ4_XS = (_SCALE, Field("multipliers", 2, shift=4), Field("multipliers", 4), _NIBBLES)
_Q6_K = (Field("codes", 4, 64), Field("codes", 2, 32, shift=4), Field("multipliers", 8), _SCALE)

#: From the fewest bits a weight to the most.
TYPES = {
    kind.name: kind
    for kind in (
        BlockType("Q3_K", 3, 16, 256, _Q3_K),
        BlockType("IQ4_XS", 8, 32, 256, _IQ4_XS, uneven=True),
        BlockType("Q4_0", 4, 32, 32, (_SCALE, _NIBBLES)),
        BlockType("IQ4_NL", 8, 32, 32, (_SCALE, _NIBBLES), uneven=True),
        BlockType("Q5_0", 5, 32, 32, (_SCALE, Field("codes", 1, shift=4), _NIBBLES)),
        BlockType("Q6_K", 6, 16, 256, _Q6_K),
        BlockType("Q8_0", 8, 32, 32, (_SCALE, Field("codes", 8))),
    )
}


def bands(weight: IntxTensor, kind: BlockType) -> Iterator[tuple[Tensor, Tensor]]:
    """Runs of a weight's rows, as codes with no zero point, and a scale for each of ``kind``'s groups."""
    inputs = weight.shape[-1]
    for matrix in weight.matrices():
        for rows in packing.row_slices(*matrix.shape):
            codes, scales, zeros = matrix.outputs(rows).unpack()
            group = torch.arange(inputs, device=codes.device) // (weight.config.group_size or inputs)
            codes, scales = codes.short(), scales.float()[:, group[:: kind.group_size]]
            if zeros is not None:
                codes -= zeros[:, group]
            elif weight.config.bits == 1:  # its two codes mean plus and minus half a scale
                codes, scales = 2 * codes + 1, scales / 2
            yield codes, scales


def smallest_type(weight: IntxTensor) -> BlockType | None:
    """The type with the fewest bits that holds a weight's values, if any does."""
    return next((kind for kind in TYPES.values() if _holds(kind, weight)), None)


def _holds(kind: BlockType, weight: IntxTensor) -> bool:
    config = weight.config
    if config.rotate or config.is_wide or weight.transposed or weight.shape[-1] % kind.width:
        return False
    if config.group_size and config.group_size % kind.group_size:
        return False
    for codes, scales in bands(weight, kind):
        exact = kind.round_scales(scales) == scales
        if kind.width == kind.group_size:  # bfloat16 has finer steps near zero, by less than 3e-8
            exact |= scales.abs() < _HALF.smallest_normal
        if not exact.all() or not torch.equal(kind.nearest_codes(codes.float()), codes.float()):
            return False
    return True
