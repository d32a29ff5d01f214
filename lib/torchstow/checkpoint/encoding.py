"""The live objects that are saved as plain values: how each is written, and how it comes back."""

from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from torchstow.errors import UnsupportedError, damaged, warn
from torchstow.formats.parsing import collector_paused
from torchstow.index.live import Describer
from torchstow.index.nodes import Foreign, is_tensor
from torchstow.quant import stored
from torchstow.quant.tensor import IntxTensor
from torchstow.views.trees import map_tree

#: The key that marks a saved ``torch.Generator``. Its value is the format's version.
GENERATOR = "torchstow.generator"
_GENERATOR_VERSION = 1
#: What ``torch.save`` calls a quantized weight of ours, and a generator.
PICKLED_AS = ("torchstow.quant.stored.decode", "torch._C.Generator")
_ASSIGN_FLAG = "assign_to_params_buffers"


def is_stateful(node: Any) -> bool:
    """Whether an object stands for its state dict, as a module, an optimizer or a scaler does."""
    methods = (getattr(node, name, None) for name in ("state_dict", "load_state_dict"))
    return (
        type(node) not in (dict, OrderedDict, list)
        and not isinstance(node, type)
        and all(map(callable, methods))
    )


def encode(node: Any) -> Any:
    """The plain values that an object is saved as; or the object, if it needs no such step."""
    if isinstance(node, IntxTensor):
        return stored.encode(node) | ({"parameter": True} if isinstance(node, nn.Parameter) else {})
    if isinstance(node, torch.Generator):
        return {GENERATOR: _GENERATOR_VERSION, "device": str(node.device), "state": node.get_state()}
    return node.state_dict() if not isinstance(node, torch.Tensor) and is_stateful(node) else node


def _without_assign_flag(node: Any) -> Any:
    """``load_state_dict(assign=True)`` leaves a flag in the dict, which makes each later load assign."""
    versions = getattr(node, "_metadata", None) if type(node) is OrderedDict else None
    for entry in versions.values() if isinstance(versions, dict) else ():
        if isinstance(entry, dict):
            entry.pop(_ASSIGN_FLAG, None)  # a copy: this runs on the way up
    return node


def encode_tree(tree: Any) -> Any:
    """A tree of live tensors and plain values."""

    def visit(node: Any) -> Any:
        # ``map_tree`` doesn't enter what it substitutes, and a state dict may hold quantized weights.
        encoded = encode(node)
        return node if encoded is node else encode_tree(encoded)

    return map_tree(tree, visit, _without_assign_flag)


def describe(tree: Any) -> Any:
    """Live objects as an index's tree. No tensor is copied."""
    with collector_paused():
        return Describer(encode, _without_assign_flag).once(tree)


def adopt(node: Any) -> Any:
    """Our plain form for one of :data:`PICKLED_AS`."""
    if type(node) is not Foreign or node.name not in PICKLED_AS or not node.args:
        return node
    if stored.is_encoded(node.args[0]):
        return node.args[0]
    if type(node.state) is tuple and node.state and is_tensor(node.state[-1]):
        return {GENERATOR: _GENERATOR_VERSION, "device": str(node.args[0]), "state": node.state[-1]}
    return node


def decode(node: Any) -> Any:
    """Undo :func:`encode`, for a container whose tensors have been read. A state dict stays one."""
    if type(node) is dict and GENERATOR in node:
        return _generator(node)
    return stored.decoded(_without_assign_flag(node))


def _generator(node: dict[str, Any]) -> Any:
    version, state = node[GENERATOR], node.get("state")
    if type(version) is not int or not isinstance(state, torch.Tensor):
        raise damaged("a random generator is malformed")
    if version > _GENERATOR_VERSION:
        raise UnsupportedError(
            f"A generator is stored in {GENERATOR} format version {version}, and this Torchstow reads "
            f"versions up to {_GENERATOR_VERSION}. Upgrade Torchstow."
        )
    if state.is_meta:
        return node
    try:
        return torch.Generator(str(node.get("device"))).set_state(state.cpu().clone())
    except (RuntimeError, TypeError):
        warn(
            f"A random generator for the device {node.get('device')!r} can't be made here, so a dict with "
            "its state stands in its place. Load it on a machine that has that device."
        )
        return node
