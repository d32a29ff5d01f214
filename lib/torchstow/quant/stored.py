"""The form in which a quantized weight is saved: a dict of plain tensors and plain, versioned values."""

from typing import Any

import torch

from torchstow.errors import DamagedFileError, UnsupportedError
from torchstow.index.nodes import is_tensor
from torchstow.quant import packing
from torchstow.quant.config import FLOAT_DTYPES, IntxConfig
from torchstow.quant.tensor import IntxTensor

#: The key that marks the dict. Its value is the format's version.
MARKER = "torchstow.intx"
VERSION = 1

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOAT_DTYPES}


def encode(tensor: IntxTensor) -> dict[str, Any]:
    """The plain form. It shares the tensor's memory."""
    node = {
        MARKER: VERSION,
        "bits": tensor.config.bits,
        "group_size": tensor.config.group_size,
        "positive_scales": tensor.config.positive_scales,
        "shape": list(tensor.shape),
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "transposed": tensor.transposed,
        "codes": tensor.codes,
        "scales": tensor.scales,
    }
    if tensor.config.weight_only:
        node["weight_only"] = True
    return node if tensor.zeros is None else {**node, "zeros": tensor.zeros}


def is_encoded(node: object) -> bool:
    """Whether a node of a saved tree is a quantized weight, of any version."""
    return isinstance(node, dict) and MARKER in node


def is_weight(node: object) -> bool:
    """Whether a node of an index's tree loads as one tensor, quantized or not."""
    return is_tensor(node) or is_encoded(node)


def decoded(node: Any) -> Any:
    """A quantized weight for its plain form, and any other node as it is."""
    return decode(node) if is_encoded(node) else node


def describe(node: dict[str, Any]) -> str:
    """A few words on how a saved weight is quantized. Its tensors are not looked at."""
    _check_version(node)
    try:
        weight_only = node.get("weight_only", False)
        return str(IntxConfig(node["bits"], node["group_size"], "zeros" in node, weight_only=weight_only))
    except (KeyError, ValueError) as error:
        raise _damaged(error) from None


def decode(node: dict[str, Any]) -> IntxTensor:
    """Check the plain form and wrap it, copying nothing.

    Files written by ``torch.save`` name this function, so it keeps its name and its module.
    """
    _check_version(node)
    try:
        tensor = _wrap(node)
    except (KeyError, TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise _damaged(error) from None
    return torch.nn.Parameter(tensor, requires_grad=False) if node.get("parameter") is True else tensor  # type: ignore[return-value]


def _wrap(node: dict[str, Any]) -> IntxTensor:
    codes, scales, zeros = node["codes"], node["scales"], node.get("zeros")
    if not all(isinstance(part, torch.Tensor) for part in (codes, scales, codes if zeros is None else zeros)):
        raise TypeError("its codes, scales and zero points are not all tensors")
    config = IntxConfig(
        node["bits"],
        node["group_size"],
        zeros is not None,
        scale_dtype=scales.dtype,
        positive_scales=node["positive_scales"],
        weight_only=node.get("weight_only", False),
    )
    height, width = node["shape"]
    transposed = node["transposed"]
    if not all(type(size) is int and size >= 0 for size in (height, width)) or type(transposed) is not bool:
        raise ValueError("its shape is not that of a matrix")
    rows, columns = (width, height) if transposed else (height, width)
    codes_shape, scales_shape = packing.packed_shapes(rows, columns, config.bits, config.group_size or 0)
    for name, part, shape, dtype in (
        ("codes", codes, codes_shape, torch.uint8),
        ("scales", scales, scales_shape, config.scale_dtype),
        ("zeros", zeros, scales_shape, torch.int8),
    ):
        if part is not None and (tuple(part.shape), part.dtype) != (tuple(shape), dtype):
            raise ValueError(f"its {name} are {part.dtype} {tuple(part.shape)}, not {dtype} {tuple(shape)}")
    return IntxTensor(codes, scales, zeros, config, (height, width), _DTYPES[node["dtype"]], transposed)


def _check_version(node: dict[str, Any]) -> None:
    version = node.get(MARKER) if isinstance(node, dict) else None
    if type(version) is not int or version < 1:
        raise _damaged(ValueError("it has no format version"))
    if version > VERSION:
        raise UnsupportedError(
            f"A quantized weight is stored in {MARKER} format version {version}, and this Torchstow reads "
            f"versions up to {VERSION}. Upgrade Torchstow."
        )


def _damaged(error: Exception) -> DamagedFileError:
    cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
    return DamagedFileError(f"A quantized weight is malformed: {cause}. Save or download the file again.")


# Lets torch.load open a state dict that torch.save wrote, in its default safe mode.
torch.serialization.add_safe_globals([decode])
