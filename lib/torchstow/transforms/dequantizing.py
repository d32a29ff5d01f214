"""The quantized weights of an index's tree as floats. Nothing is read until the writer asks for it."""

from typing import Any

from torchstow.errors import warn
from torchstow.index.live import materialize
from torchstow.index.nodes import Stored
from torchstow.quant import stored
from torchstow.views.trees import collect, map_tree


def dequantize_tree(tree: Any) -> Any:
    """Each gets the dtype that it reports, and tied ones stay tied."""
    made: dict[object, Stored] = {}

    def as_floats(node: Any) -> Any:
        if not stored.is_encoded(node):
            return node
        if (tie := stored.identity(node)) not in made:
            like = materialize(node, device="meta", leave=stored.decoded)
            made[tie] = Stored.lazy(
                like.dtype,
                like.shape,
                lambda: materialize(node, mmap=False, leave=stored.decoded).dequantize(),
                [part.block for part in collect(node, Stored)],
            )
        return made[tie]

    result = map_tree(tree, as_floats)
    if not made:
        warn("Nothing was dequantized: the checkpoint has no quantized weight.")
    return result
