"""AWQ's GEMM layout, as AutoAWQ and GPTQModel write it.

``qweight`` is [inputs, outputs], and ``qzeros`` and ``scales`` are [groups, outputs]. An int32 holds the
4-bit codes of eight outputs, the even ones first. AWQ's own idea, a scale for each input, leaves no trace: it
is folded into the layer before.
"""

from typing import Any

import torch
from torch import Tensor

from torchstow.importers.codes import signed, unpack
from torchstow.importers.layer import Grid, Layer, UnknownVariant
from torchstow.importers.weights import Codes
from torchstow.quant.config import COMPUTE_DTYPES
from torchstow.quant.packing import group_count

NAME = "AWQ"


def read(layer: Layer) -> Any:
    settings = layer.settings
    for key in ("version", "format", "checkpoint_format"):
        if (version := str(settings.get(key) or "gemm").lower()) != "gemm":
            raise UnknownVariant(f"the {key} {version!r}")
    if (bits := settings.get("bits", settings.get("w_bit", 4))) != 4:
        raise UnknownVariant(f"codes of {bits!r} bits")
    if settings.get("backend") == "llm-awq":
        raise UnknownVariant("the backend 'llm-awq'")
    group_size = settings.get("group_size", settings.get("q_group_size", 128))
    qweight = layer.take("qweight", (torch.int32,), (None, None))
    inputs, words = qweight.shape
    groups = group_count(inputs, max(group_size, 0))
    scales = layer.take("scales", COMPUTE_DTYPES, (groups, 8 * words))
    qzeros = layer.take("qzeros", (torch.int32,), (groups, words))

    def decode(rows: slice, qweight: Tensor, scales: Tensor, qzeros: Tensor) -> Codes:
        return Codes(_outputs(qweight, rows), scales[:, rows].T, _outputs(qzeros, rows))

    grid = Grid(4, group_size, True, scales.dtype)
    return layer.integers(NAME, grid, scales.dtype, (8 * words, inputs), decode, qweight, scales, qzeros)


def _outputs(words: Tensor, rows: slice) -> Tensor:
    """The codes of some outputs, with a row for each."""
    codes = unpack(words[:, rows.start // 8 : rows.stop // 8], 4, rows.stop - rows.start)
    return signed(codes.unflatten(1, (-1, 2, 4)).mT.flatten(1).T, 4)
