"""Other libraries' quantized layouts that we recognise, and can't read the values of."""

from typing import Any

from torchstow.cast import foreign_parts
from torchstow.errors import UnsupportedError
from torchstow.index.nodes import is_tensor
from torchstow.quant import stored
from torchstow.tensors.trees import dotted, walk
from torchstow.text import listing

# By the name of a tensor that only that layout has.
_LAYOUTS = {
    "qweight": "GPTQ or AWQ",
    "weight_packed": "compressed-tensors",
    "absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
    "W_q": "HQQ",
    "biases": "MLX",
}


def parts_in(tree: Any) -> dict[str, Any]:
    """The nodes of an index's tree that are another library's codes and scales."""
    tensors = {dotted(path): node for path, node in walk(tree, stored.is_weight) if is_tensor(node)}
    return {name: tensors[name] for name in foreign_parts(tensors)}


def refuse(tree: Any, method: str | None) -> None:
    """Codes mean nothing without their scales, and must not be taken for weights.

    ``method`` is what a config calls the layout, if it names one.
    """
    if not (parts := parts_in(tree)) and not method:
        return
    layouts = [_LAYOUTS[leaf] for name in parts if (leaf := name.rpartition(".")[2]) in _LAYOUTS]
    if any(node.dtype.is_floating_point and node.dtype.itemsize == 1 for node in parts.values()):
        layouts.append("FP8")
    examples = f" ({listing(parts, 2)})" if parts else ""
    raise UnsupportedError(
        f"It is quantized already, with {method or next(iter(layouts), 'another library')}{examples}, and "
        "Torchstow can't read the values of such weights. Start from the float model."
    )
