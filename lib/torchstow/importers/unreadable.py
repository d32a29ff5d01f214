"""Other libraries' codes and scales that no importer has decoded, as when their config is missing."""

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


def layout_of(parts: dict[str, Any]) -> str:
    """Whose they are, by their names."""
    layouts = [_LAYOUTS[leaf] for name in parts if (leaf := name.rpartition(".")[2]) in _LAYOUTS]
    if any(node.dtype.is_floating_point and node.dtype.itemsize == 1 for node in parts.values()):
        layouts.append("FP8")
    return next(iter(layouts), "another library")


def refuse(tree: Any, method: str | None) -> None:
    """Codes mean nothing without their scales, and must not be taken for weights.

    ``method`` is what a config calls the layout, if it names one.
    """
    if not (parts := parts_in(tree)) and not method:
        return
    examples = f" ({listing(parts, 2)})" if parts else ""
    raise UnsupportedError(
        f"It is quantized already, with {method or layout_of(parts)}{examples}, and Torchstow can't tell "
        "what its codes stand for. Open it in the folder that its maker wrote, or start from the float model."
    )
