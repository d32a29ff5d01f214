"""The live objects that are saved as plain values: how each is written, and how it comes back."""

from collections import OrderedDict
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from torchstow._torch.loaders import may_exist
from torchstow.checkpoint import generators, loaders, parameters
from torchstow.formats.guards import collector_paused
from torchstow.index.live import Describer
from torchstow.index.nodes import Foreign, is_tensor
from torchstow.quant import stored
from torchstow.quant.tensor import IntxTensor
from torchstow.tensors.trees import map_tree, walk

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
    if generators.is_generator(node):
        return generators.encode(node)
    if isinstance(node, Optimizer):
        return parameters.encode(node)
    if loaders.is_loader(node):
        return loaders.encode(node)
    return node.state_dict() if not isinstance(node, torch.Tensor) and is_stateful(node) else node


def _without_assign_flag(node: Any) -> Any:
    """``load_state_dict(assign=True)`` leaves a flag in the dict, which makes each later load assign."""
    versions = getattr(node, "_metadata", None) if type(node) is OrderedDict else None
    for entry in versions.values() if isinstance(versions, dict) else ():
        if isinstance(entry, dict):
            entry.pop(_ASSIGN_FLAG, None)  # a copy: this runs on the way up
    return node


def start_loaders(tree: Any) -> None:
    """A loader that is asked for its state begins its epoch, and draws random seeds. Let it do that before
    any generator's state is taken, wherever in the tree each of them is."""
    for _, leaf in walk(tree) if may_exist() else ():
        if loaders.is_loader(leaf):
            loaders.encode(leaf)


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
        return {generators.MARK: generators.VERSION, "device": str(node.args[0]), "state": node.state[-1]}
    return node


def decode(node: Any) -> Any:
    """Undo :func:`encode`, for a container whose tensors have been read. A state dict stays one."""
    if generators.is_encoded(node):
        return generators.decode(node)
    return stored.decoded(_without_assign_flag(node))
