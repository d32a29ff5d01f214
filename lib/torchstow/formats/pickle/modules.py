"""The state dict of a module that was pickled whole or scripted, read from its attributes."""

import re
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from torchstow.errors import UnsupportedError
from torchstow.formats.pickle.tensors import constant
from torchstow.formats.pickle.unpickler import Call
from torchstow.index.nodes import BY_NAME, Foreign, is_tensor
from torchstow.tensors.trees import MAX_DEPTH, MAX_REPEATS, dotted, too_deep, walk

#: In a state dict's ``_metadata``, this marks a module that was pickled whole, and so has no version number.
WHOLE_MODULE = "torchstow.whole_module"

#: Given a path in a TorchScript archive's ``code`` folder, the file's text.
ReadCode = Callable[[str], bytes]
Revive = Callable[[Any], Any]

_QUANTIZED = re.compile(r"(__torch__\.)?torch\.(ao\.)?nn\.(intrinsic\.)?quantized\.")
_PACKED_LINEAR = "__torch__.torch.classes.quantized.LinearPackedParamsBase"
_SCRIPTED_DTYPES = {5: "torch.float16", 12: "torch.qint8"}  # TorchScript writes a dtype as its number
_TRACED_LINEAR = re.compile(
    rb"ops\.quantized\.linear(?:_relu)?\([\w.]{1,99}, [\w.]{1,99}, ([-+.e\d]{1,32}), (-?\d{1,9})\)"
)


def _is_scripted(node: Any) -> bool:
    return isinstance(node, Call) and node.name.startswith("__torch__.")


def _is_quantized_conv(node: Any) -> bool:
    """These pickle a tuple of 15 that ends in weight, bias, scale, zero point and mode."""
    return bool(_QUANTIZED.match(node.name)) and type(node.state) is tuple and len(node.state) == 15


def _attributes(node: Call) -> dict[Any, Any]:
    if node.name.endswith(".OptimizedModule") and node.args:  # from torch.compile
        return {"_modules": {"_orig_mod": node.args[0]}}
    # torch.fx and torch.package pass the attributes as an argument instead.
    for candidate in (node.state, *node.args[:2]):
        if isinstance(candidate, dict) and isinstance(dict.get(candidate, "_modules"), dict):
            return dict(dict.items(candidate))
    return {}


def is_module(node: Any) -> bool:
    return _is_scripted(node) or (
        isinstance(node, Call) and (_is_quantized_conv(node) or bool(_attributes(node)))
    )


def _items(table: Any) -> list[tuple[Any, Any]]:
    return list(type(table).items(table)) if isinstance(table, dict) else []


def _wraps_tensors(node: Any) -> bool:
    return isinstance(node, Foreign) and any(
        is_tensor(leaf) for _, leaf in walk((node.args, node.state), is_tensor)
    )


def _members(module: Call, revive: Revive) -> tuple[list[tuple[Any, Any]], list[tuple[Any, Call]]]:
    """What may hold the module's own weights, and its children."""
    if _is_quantized_conv(module):
        return [], []
    if _is_scripted(module):
        state = _items(module.state) if isinstance(module.state, dict) else [("", module.state)]
        below = [(name, value) for name, value in state if _is_scripted(value)]
        return [(name, value) for name, value in state if not _is_scripted(value)], below
    attributes = _attributes(module)
    transient = revive(attributes.get("_non_persistent_buffers_set")) or ()
    own = _items(attributes.get("_parameters"))
    own += [(name, value) for name, value in _items(attributes.get("_buffers")) if name not in transient]
    if "_packed_params" in attributes:  # where torch's quantized layers keep their weights
        own.append(("_packed_params", attributes["_packed_params"]))
    return own, [(name, child) for name, child in _items(attributes.get("_modules")) if is_module(child)]


def _traced_scaling(module: Call, read_code: ReadCode) -> dict[str, Any]:
    """Tracing moves a linear layer's scale and zero point into the text of its code, which is not run."""
    found = set(_TRACED_LINEAR.findall(read_code(module.name.rpartition(".")[0].replace(".", "/") + ".py")))
    if len(found) != 1:
        return {}
    ((scale, zero_point),) = found
    return {"scale": float(scale), "zero_point": int(zero_point)}


def _packed_linear(packed: Any) -> Any:
    """The weight and bias, if these are a linear layer's packed parameters."""
    if not isinstance(packed, Call) or type(packed.state) is not tuple:
        return None
    if packed.name == "torch.ScriptObject":  # outside TorchScript, its class is a part of its state
        return packed.state[0] if packed.state[1:] == (_PACKED_LINEAR,) else None
    return packed.state if packed.name == _PACKED_LINEAR else None


def _quantized_entries(module: Call, revive: Revive, read_code: ReadCode) -> dict[str, Any]:
    """What one of ``torch.ao``'s layers adds to its state dict, from attributes that are no tensors."""
    entries: dict[str, Any] = {}
    if _is_quantized_conv(module):
        attributes = dict(zip(("weight", "bias", "scale", "zero_point"), module.state[10:], strict=False))
        entries = {name: revive(attributes[name]) for name in ("weight", "bias")}
    else:
        attributes = dict(_items(module.state))
    packed = attributes.get("_packed_params")
    if isinstance(packed, Call) and packed.name.endswith(".LinearPackedParams") and "scale" not in attributes:
        attributes |= _traced_scaling(module, read_code)
    elif weight_and_bias := _packed_linear(packed):
        dtype = revive(attributes.get("dtype"))
        entries["dtype"] = (
            BY_NAME.get(_SCRIPTED_DTYPES.get(dtype, ""), dtype) if type(dtype) is int else dtype
        )
        entries["_packed_params"] = revive(weight_and_bias)
    for name, kind, dtype in (("scale", float, torch.float64), ("zero_point", int, torch.int64)):
        if type(value := attributes.get(name)) is kind:
            entries[name] = constant(torch.tensor(value, dtype=dtype, device="cpu"))
    return entries


def fill_state_dict(
    state: OrderedDict[str, Any], root: Call, revive: Revive, note: Callable[[str], None], read_code: ReadCode
) -> None:
    """``note`` is told each class that was not run."""
    stack: list[tuple[str, Call, tuple[Call, ...]]] = [("", root, ())]
    budget, seen = MAX_REPEATS // 10, set()
    versions: dict[str, dict[str, Any]] = {}
    while stack:
        prefix, module, above = stack.pop()
        if len(above) > MAX_DEPTH:
            raise too_deep()
        note(module.name)
        own, below = _members(module, revive)
        if module in seen and (budget := budget - 1 - len(own) - len(below)) < 0:
            raise UnsupportedError("Its modules repeat one another without end. Save a state dict instead.")
        seen.add(module)
        entries = _quantized_entries(module, revive, read_code) if _QUANTIZED.match(module.name) else {}
        own, below = ([pair for pair in each if pair[0] not in entries] for each in (own, below))
        named = {id(revive(value)) for _, value in own}
        for name, value in own:
            for path, leaf in walk(revive(value), lambda node: is_tensor(node) or _wraps_tensors(node)):
                # A scripted RNN keeps its parameters a second time, in a list.
                if (is_tensor(leaf) or _wraps_tensors(leaf)) and not (path and id(leaf) in named):
                    state[prefix + dotted((name, *path) if name != "" else path)] = leaf
        state.update({prefix + name: value for name, value in entries.items()})
        if "_packed_params" in entries:  # without these numbers, a linear layer looks for older keys
            versions |= {layer: {"version": 3} for layer in (prefix[:-1], prefix[:-1].rpartition(".")[0])}
        above = (*above, module)
        stack.extend((f"{prefix}{name}.", child, above) for name, child in below[::-1] if child not in above)
    paths = ("", *(key.rpartition(".")[0] for key in state))
    vars(state)["_metadata"] = {path: {WHOLE_MODULE: True} | versions.get(path, {}) for path in paths}
