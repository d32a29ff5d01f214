"""GPTQ, as GPTQModel and AutoGPTQ write it.

``qweight`` is [inputs, outputs], packed into int32 down each column. ``scales`` and ``qzeros`` are
[groups, outputs], the second packed along each row. ``g_idx`` has each input's group. With act-order
(``desc_act``) a group's inputs are scattered, which our layout can't hold.
"""

from typing import Any

import torch
from torch import Tensor

from torchstow.importers.codes import signed, unpack, unpack_range, values_of, words_for
from torchstow.importers.layer import Grid, Layer, UnknownVariant
from torchstow.importers.weights import Codes
from torchstow.quant.config import COMPUTE_DTYPES
from torchstow.quant.packing import group_count

NAME = "GPTQ"
_WORDS = (torch.int32,)


def read(layer: Layer) -> Any:
    settings = layer.settings
    version = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if version not in ("gptq", "gptq_v2"):
        raise UnknownVariant(f"the format {version!r}")
    if settings.get("rotation"):
        raise UnknownVariant("rotated activations")
    qweight = layer.take("qweight", _WORDS, (None, None))
    words, outputs = qweight.shape
    scales = layer.take("scales", COMPUTE_DTYPES, (None, outputs))
    qzeros = layer.take("qzeros", _WORDS, (scales.shape[0], None))
    g_idx = layer.take("g_idx", (torch.int32, torch.int64), (None,)) if layer.has("g_idx") else None

    def inputs_at(bits: int) -> int:
        return words * 32 // bits if g_idx is None else g_idx.shape[0]

    def fits(bits: Any, group_size: Any) -> bool:
        if bits not in (2, 3, 4, 8):  # the others are split into planes
            raise UnknownVariant(f"codes of {bits!r} bits")
        groups = group_count(inputs_at(bits), max(group_size, 0))
        return (words_for(inputs_at(bits), bits), groups, words_for(outputs, bits)) == (words, *qzeros.shape)

    # "dynamic" gives some layers other settings, by pattern. Their shapes tell which, with no pattern run.
    options = [settings, *(settings | each for each in (settings.get("dynamic") or {}).values() if each)]
    options = [each for each in options if fits(each["bits"], each.get("group_size", -1))]
    if not options:
        raise layer.misfit("qweight")
    bits, group_size = options[0]["bits"], options[0].get("group_size", -1)
    inputs, groups = inputs_at(bits), scales.shape[0]
    grid = Grid(bits, group_size, not all(each.get("sym") for each in options), scales.dtype)

    def decode(rows: slice, qweight: Tensor, scales: Tensor, qzeros: Tensor, g_idx: Tensor | None) -> Codes:
        zeros = signed(_zeros(qzeros, bits, rows, off_by_one=version == "gptq"), bits).T
        if not grid.zero_point and zeros.any():
            remedy = 'Correct "sym" there, or "checkpoint_format": gptq and gptq_v2 have other zero points.'
            raise layer.contradicts(f"that it is symmetric and in the format {version!r}", remedy)
        codes = signed(unpack(qweight[:, rows].T, bits, inputs), bits)
        return Codes(codes, scales[:, rows].T, zeros if grid.zero_point else None)

    def decode_in_order(rows: slice, *parts: Any) -> Codes:
        width = group_size if groups > 1 else inputs
        if parts[3] is not None and (parts[3] != torch.arange(inputs, device="cpu") // width).any():
            raise layer.contradicts("that inputs are grouped in order", 'Set "desc_act" to true there.')
        return decode(rows, *parts)

    def decode_scattered(rows: slice, *parts: Any) -> Tensor:
        return values_of(decode(rows, *parts), layer.groups_in(parts[3], groups))

    parts = qweight, scales, qzeros, g_idx
    ordered = all(_in_order(each) and each.get("group_size", -1) == group_size for each in options)
    if g_idx is None or groups == 1 or ordered:
        return layer.integers(NAME, grid, scales.dtype, (outputs, inputs), decode_in_order, *parts)
    return layer.floats(
        f"{NAME}: {grid}, act-order", scales.dtype, (outputs, inputs), decode_scattered, *parts
    )


def _in_order(settings: dict[str, Any]) -> bool:
    return settings.get("desc_act") is False or bool(settings.get("static_groups"))


def _zeros(qzeros: Tensor, bits: int, outputs: slice, *, off_by_one: bool) -> Tensor:
    """The zero points of some outputs. The first format stores each one less than it is."""
    if off_by_one and bits == 3:
        return (unpack_range(qzeros, bits, outputs) + 1) & 7
    if off_by_one:  # GPTQModel subtracts from whole words, so that a 0 borrows from its neighbour
        qzeros = qzeros + 0xFFFFFFFF // ((1 << bits) - 1)
    return unpack_range(qzeros, bits, outputs)
