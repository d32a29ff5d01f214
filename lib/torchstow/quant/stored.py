"""The form in which a quantized weight is saved: a dict of plain tensors and plain, versioned values."""

import copyreg
from typing import Any

import torch

from torchstow.errors import DamagedFileError, UnsupportedError
from torchstow.index.nodes import QUANTIZED_MARKER, Stored, is_tensor
from torchstow.quant.config import FLOAT_DTYPES, IntxConfig
from torchstow.quant.tensor import PARTS, IntxTensor, describe_parts, is_packable

#: The key that marks the dict. Its value is the format's version.
MARKER = QUANTIZED_MARKER
#: Version 2 has no convolutions or wide codes, and version 1 also lacks rotated weights and stacks.
VERSION = 3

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
    }
    if tensor.config.weight_only:
        node["weight_only"] = True
    if tensor.flattened:
        node["flattened"] = True
    return node | tensor.parts()


def is_encoded(node: object) -> bool:
    """Whether a node of a saved tree is a quantized weight, of any version."""
    return isinstance(node, dict) and MARKER in node


def is_weight(node: object) -> bool:
    """Whether a node of an index's tree loads as one tensor, quantized or not."""
    return is_tensor(node) or is_encoded(node)


def identity(node: Any) -> Any:
    """For the weights of an index's tree, a value that is equal for tied ones."""
    if isinstance(node, dict):
        return tuple((key, identity(v) if is_tensor(v) else repr(v)) for key, v in node.items())
    return node.identity if type(node) is Stored else id(node)


def decoded(node: Any) -> Any:
    """A quantized weight for its plain form, and any other node as it is."""
    return decode(node) if is_encoded(node) else node


def describe(node: dict[str, Any]) -> str:
    """A few words on how a saved weight is quantized. Its tensors are not looked at."""
    _check_version(node)
    try:
        return str(_config(node, scale_dtype=torch.float32))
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


def _config(node: dict[str, Any], scale_dtype: torch.dtype) -> IntxConfig:
    return IntxConfig(
        node["bits"],
        node["group_size"],
        node.get("zeros") is not None,
        scale_dtype=scale_dtype,
        positive_scales=node["positive_scales"],
        weight_only=node.get("weight_only", False),
        rotate=node.get("input_scales") is not None,
    )


def _wrap(node: dict[str, Any]) -> IntxTensor:
    parts: dict[str, Any] = {name: node[name] if name in PARTS[:2] else node.get(name) for name in PARTS}
    given = [part for name, part in parts.items() if name in PARTS[:2] or part is not None]
    if not all(isinstance(part, torch.Tensor) for part in given):
        raise TypeError("its codes, scales and zero points are not all tensors")
    config, shape = _config(node, parts["scales"].dtype), tuple(node["shape"])
    layout = {"transposed": node["transposed"], "flattened": node.get("flattened", False)}
    sizes_fit = is_packable(len(shape), **layout) and all(type(size) is int and size >= 0 for size in shape)
    if not sizes_fit or any(type(flag) is not bool for flag in layout.values()):
        raise ValueError("its shape is not that of a matrix or a convolution")
    if node[MARKER] == 1 and (config.rotate or len(shape) > 2):
        raise ValueError("format version 1 has no rotated weights or stacks")
    if node[MARKER] == 2 and layout["flattened"]:
        raise ValueError("format version 2 has no convolutions")
    for name, (sizes, dtype) in describe_parts(config, shape, **layout).items():
        if (tuple(parts[name].shape), parts[name].dtype) != (sizes, dtype):
            found = f"{parts[name].dtype} {tuple(parts[name].shape)}"
            raise ValueError(f"its {name} are {found}, not {dtype} {sizes}")
    return IntxTensor(config=config, shape=shape, dtype=_DTYPES[node["dtype"]], **layout, **parts)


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


def _pickled(tensor: IntxTensor) -> tuple[Any, ...]:
    """A pickle holds the plain form, so that it does not depend on the class's attributes."""
    return decode, (encode(tensor) | {"parameter": isinstance(tensor, torch.nn.Parameter)},)


copyreg.pickle(IntxTensor, _pickled)
# Lets torch.load open a state dict that torch.save wrote, in its default safe mode.
torch.serialization.add_safe_globals([decode])
