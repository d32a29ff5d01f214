"""The weights of a pickled module or a TorchScript object, read from its attributes."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torchstow.errors import UnsupportedError
from torchstow.formats.pickle.unpickler import Call
from torchstow.index.nodes import Foreign, is_tensor
from torchstow.views.trees import MAX_DEPTH, MAX_REPEATS, dotted, too_deep, walk

#: In a state dict's ``_metadata``, this marks a module that was pickled whole, and so has no version number.
WHOLE_MODULE = "torchstow.whole_module"


def whole_module_metadata(keys: Iterable[str]) -> dict[str, dict[str, bool]]:
    paths = ("", *(key.rpartition(".")[0] for key in keys))
    return {path: {WHOLE_MODULE: True} for path in paths}


def _is_scripted(node: Any) -> bool:
    return isinstance(node, Call) and node.name.startswith("__torch__.")


def _attributes(node: Call) -> dict[Any, Any]:
    if node.name.endswith(".OptimizedModule") and node.args:  # from torch.compile
        return {"_modules": {"_orig_mod": node.args[0]}}
    # torch.fx and torch.package pass the attributes as an argument instead.
    for candidate in (node.state, *node.args[:2]):
        if isinstance(candidate, dict) and isinstance(dict.get(candidate, "_modules"), dict):
            return dict(dict.items(candidate))
    return {}


def is_module(node: Any) -> bool:
    return _is_scripted(node) or (isinstance(node, Call) and bool(_attributes(node)))


def _items(table: Any) -> list[tuple[Any, Any]]:
    return list(type(table).items(table)) if isinstance(table, dict) else []


def module_weights(
    root: Call, revive: Callable[[Any], Any], note: Callable[[str], None]
) -> Iterator[tuple[str, Any]]:
    """The keys and values of the module's state dict. ``note`` is told each class that was not run."""
    stack: list[tuple[str, Call, tuple[Call, ...]]] = [("", root, ())]
    budget, seen = MAX_REPEATS // 10, set()
    while stack:
        prefix, module, above = stack.pop()
        if len(above) > MAX_DEPTH:
            raise too_deep()
        note(module.name)
        own, below = _scripted(module) if _is_scripted(module) else _eager(module, revive)
        if module in seen and (budget := budget - 1 - len(own) - len(below)) < 0:
            raise UnsupportedError("Its modules repeat one another without end. Save a state dict instead.")
        seen.add(module)
        named = {id(revive(value)) for _, value in own}
        for name, value in own:
            for path, leaf in walk(revive(value), lambda node: is_tensor(node) or _wraps_tensors(node)):
                # A scripted RNN keeps its parameters a second time, in a list.
                if (is_tensor(leaf) or _wraps_tensors(leaf)) and not (path and id(leaf) in named):
                    yield prefix + dotted((name, *path) if name != "" else path), leaf
        above = (*above, module)
        stack.extend((f"{prefix}{name}.", child, above) for name, child in below[::-1] if child not in above)


def _wraps_tensors(node: Any) -> bool:
    return isinstance(node, Foreign) and any(
        is_tensor(leaf) for _, leaf in walk((node.args, node.state), is_tensor)
    )


Members = tuple[list[tuple[Any, Any]], list[tuple[Any, Call]]]


def _eager(module: Call, revive: Callable[[Any], Any]) -> Members:
    attributes = _attributes(module)
    transient = revive(attributes.get("_non_persistent_buffers_set")) or ()
    own = _items(attributes.get("_parameters"))
    own += [(name, value) for name, value in _items(attributes.get("_buffers")) if name not in transient]
    if "_packed_params" in attributes:  # where torch's quantized layers keep their weights
        own.append(("_packed_params", attributes["_packed_params"]))
    return own, [(name, child) for name, child in _items(attributes["_modules"]) if is_module(child)]


def _scripted(module: Call) -> Members:
    state = _items(module.state) if isinstance(module.state, dict) else [("", module.state)]
    below = [(name, value) for name, value in state if _is_scripted(value)]
    return [(name, value) for name, value in state if not _is_scripted(value)], below
