"""A checkpoint's quantized weights as floats: to be written so, or to be quantized to fewer bits.

These rewrite an index's tree. Nothing is read until the writer asks for it.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torchstow.errors import UnsupportedError
from torchstow.index.live import materialize
from torchstow.index.nodes import Stored
from torchstow.quant import stored
from torchstow.quant.config import IntxConfig, Recipe
from torchstow.tensors.trees import collect, dotted, map_tree, walk


def saved_weights(tree: Any) -> dict[str, Any]:
    """The nodes that load as tensors, quantized or not, by dotted name."""
    return {dotted(path): node for path, node in walk(tree, stored.is_weight) if stored.is_weight(node)}


def _on_meta(node: dict[str, Any]) -> Any:
    return materialize(node, device="meta", leave=stored.decoded)


def _configs(tree: Any) -> dict[str, IntxConfig]:
    return {name: _on_meta(n).config for name, n in saved_weights(tree).items() if stored.is_encoded(n)}


def saved_recipe(tree: Any) -> Recipe | None:
    """How a tree's weights are quantized, or None if none is."""
    if not (configs := _configs(tree)):
        return None
    usual = Counter(configs.values()).most_common(1)[0][0]
    return {"*": usual} | {name: config for name, config in configs.items() if config != usual}


def dequantize_tree(tree: Any) -> Any:
    """Each quantized weight gets the dtype that it reports, and tied ones stay tied."""
    made: dict[object, Stored] = {}

    def as_floats(node: Any) -> Any:
        if not stored.is_encoded(node):
            return node
        if (tie := stored.identity(node)) not in made:
            like = _on_meta(node)
            in_bands = None if like.transposed else node["codes"].block.values
            made[tie] = in_bands or Stored.lazy(
                like.dtype,
                like.shape,
                lambda: materialize(node, mmap=False, leave=stored.decoded).dequantize(),
                [part.block for part in collect(node, Stored)],
            )
        return made[tie]

    return map_tree(tree, as_floats)


def requantize_tree(tree: Any, quantize: Callable[[Any], Any]) -> Any:
    """Apply ``quantize``, which takes a tree of floats, to one that may have quantized weights.

    Such a weight is rounded again only to fewer bits. It keeps its codes if it has the config that is asked
    for, or if none is. So does one that is to be spared with more bits than the rest, and has fewer already.
    """
    if not (before := _configs(tree)):
        return quantize(tree)
    result = quantize(dequantize_tree(tree))
    old, new, after = saved_weights(tree), saved_weights(result), _configs(result)
    kept, fewest = {}, min((config.bits for config in after.values()), default=8)
    for name, config in before.items():
        wanted = after.get(name, config)
        if replace(wanted, scale_dtype=config.scale_dtype) == config or wanted.bits > max(
            config.bits, fewest
        ):
            kept[id(new[name])] = old[name]
        elif wanted.bits >= config.bits:
            raise UnsupportedError(
                f"{name!r} is quantized already ({config}), and making it {wanted} would only add error. "
                "Start from the float checkpoint."
            )
    return map_tree(result, lambda node: kept.get(id(node), node))
