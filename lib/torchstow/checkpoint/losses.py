"""What a save could lose without a word: weights that have no values, and classes that a load won't run."""

from collections.abc import Collection
from contextlib import suppress
from typing import IO, Any

from torchstow.checkpoint.encoding import PICKLED_AS
from torchstow.errors import CheckpointError, UnsupportedError, warn
from torchstow.formats.destinations import Destination
from torchstow.formats.opening import open_index
from torchstow.index.nodes import Composite, is_tensor
from torchstow.quant import stored
from torchstow.text import listing
from torchstow.views.trees import dotted, walk

_FILL_THEM = (
    "If the model is offloaded (device_map= in accelerate), save what get_state_dict_offloaded_model(model) "
    "gives, from accelerate.utils.modeling. Otherwise load or initialise them first."
)


def _is_meta(node: Any) -> bool:
    return getattr(node["codes"] if stored.is_encoded(node) else node, "kind", None) == "meta"


def _is_state_dict(node: Any) -> bool:
    return isinstance(node, dict) and hasattr(node, "_metadata")


def _weights(tree: Any) -> dict[str, bool]:
    """Whether each tensor is on the meta device."""
    return {dotted(at): _is_meta(node) for at, node in walk(tree, stored.is_weight) if stored.is_weight(node)}


def refuse_missing_values(tree: Any, target: Destination | IO[bytes]) -> None:
    """A tree of meta tensors can be meant. A model that is partly so, or one over a good file, is not."""
    if not any(type(node) is Composite and node.kind == "meta" for _, node in walk(tree, is_tensor)):
        return
    empty = [name for name, on_meta in _weights(tree).items() if on_meta]
    for at, node in walk(tree, _is_state_dict):
        if _is_state_dict(node) and len(set((own := _weights(node)).values())) > 1:
            names = listing(dotted((*at, name)) for name in own if own[name])
            raise UnsupportedError(
                f"{names} are on the meta device, and have no values to save. {_FILL_THEM}"
            )
    had_values: dict[str, bool] = {}
    if isinstance(target, Destination):
        with suppress(CheckpointError), open_index(target.file) as old:
            had_values = {name: not on_meta for name, on_meta in _weights(old.tree).items()}
    if lost := [name for name in empty if had_values.get(name)]:
        raise UnsupportedError(
            f"{listing(lost)} are on the meta device, and saving them would replace a file that has their "
            f"values. {_FILL_THEM} If only the shapes are meant, save under another name."
        )


def warn_of_classes(lost: Collection[str]) -> None:
    if names := sorted(set(lost).difference(PICKLED_AS)):
        warn(
            f"load will not give back {listing(names, 10)}, as it runs no code from a file. For a dataclass, "
            "an enum or a namedtuple, pass the class to load(allow=[...]). Of a subclass of dict, list or "
            "Tensor, only the contents come back. Otherwise save plain values, or give the class "
            "state_dict and load_state_dict methods."
        )
