"""``load_optimizer``: each rank takes the optimizer state of the slices that it holds."""

from collections.abc import Iterator
from typing import Any, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from torchstow._private.dtensors import is_dtensor
from torchstow.checkpoint.reader import Slices, open_slices, spread_like
from torchstow.checkpoint.subtree import Key, pick
from torchstow.distributed.collectives import box_of, groups_of, together
from torchstow.errors import KeyMatchError
from torchstow.formats.opening import File
from torchstow.index.regions import Box
from torchstow.text import listing
from torchstow.views.trees import dotted, map_tree, walk

Opt = TypeVar("Opt", bound=Optimizer)

# State that always has its parameter's shape. Other state may be factored or packed.
_ELEMENTWISE = frozenset({"exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum", "ax", "prev"})
_SAME_ORDER = "Build it as the saved one was built, from the same parameters in the same order."


def load_optimizer(optimizer: Opt, path: File, *, key: Key | None = None, verify: bool = False) -> Opt:
    """Give an optimizer its saved state and settings, whatever number of ranks saved them.

    Call it after :func:`load_model`, and on every rank if the parameters are DTensors. Each rank reads
    only the state of its own slices. As with ``load_state_dict``, parameters are matched by their order
    in the groups, and the state takes their dtype.

    Args:
        optimizer: Filled in place, and returned. If there is an error, it is unchanged.
        path: Whatever :func:`load` takes. It may hold ``optimizer.state_dict()``, or the form with names
            that ``torch.distributed.checkpoint.state_dict.get_state_dict`` gives.
        key: The part of the file that holds the state. By default, the one part that is an optimizer's.
        verify: Check the checksums of what is read.

    Raises:
        KeyMatchError: The checkpoint has no optimizer state, or several, or one of other parameters.
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"Expected an optimizer and then a path, not a {type(optimizer).__name__}.")
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    with together(groups_of(list(filter(is_dtensor, parameters)))), open_slices(path, verify) as slices:
        if any(parameter.is_meta for parameter in parameters):
            raise ValueError("The optimizer's parameters are on the meta device. Call load_model first.")
        saved = _find(pick(slices.tree, key))
        names = _names(saved["param_groups"], optimizer)
        # A stock distributed save turns the numbers that stand for parameters into strings.
        states = {str(name): state for name, state in saved.get("state", {}).items()}
        state = {
            name: dict(_read(slices, name, states[str(name)], parameter))
            for name, parameter in zip(names, parameters, strict=True)
            if str(name) in states
        }
        groups = map_tree(slices.whole(saved["param_groups"]), _own)
    optimizer.load_state_dict({"state": state, "param_groups": groups})
    return optimizer


def _is_state(node: Any) -> bool:
    return isinstance(node, dict) and isinstance(node.get("param_groups"), list)


def _find(tree: Any) -> dict[str, Any]:
    found = {dotted(path): node for path, node in walk(tree, _is_state) if _is_state(node)}
    if len(found) > 1:
        raise KeyMatchError(f"The checkpoint has several optimizers, {listing(found)}. Choose one with key=.")
    if not found:
        raise KeyMatchError(
            "The checkpoint has no optimizer state: no dict in it has 'param_groups'. To save it, put the "
            "optimizer beside the model: save({'model': model, 'optimizer': optimizer}, path)."
        )
    return found.popitem()[1]


def _names(saved_groups: list[Any], optimizer: Optimizer) -> list[Any]:
    """What the checkpoint calls each of the optimizer's parameters."""
    saved = [len(group.get("params", ())) if isinstance(group, dict) else 0 for group in saved_groups]
    own = [len(group["params"]) for group in optimizer.param_groups]
    if saved != own:
        raise KeyMatchError(
            f"The saved optimizer has groups of {saved} parameters, and this one of {own}. {_SAME_ORDER}"
        )
    return [name for group in saved_groups for name in group["params"]]


def _own(node: Any) -> Any:
    """An optimizer writes to its state, so nothing of that may share memory."""
    return node.detach().clone() if isinstance(node, Tensor) else node


def _read(slices: Slices, name: Any, state: dict[str, Any], parameter: Any) -> Iterator[tuple[str, Any]]:
    for field, value in state.items():
        label = f"{name}.{field}"
        if not isinstance(value, Tensor) or field == "step" or (not value.ndim and parameter.ndim):
            yield field, map_tree(slices.whole(value), _own)
        elif value.shape == parameter.shape and is_dtensor(parameter):
            yield field, spread_like(parameter, slices.part(value, box_of(label, parameter)))
        elif value.shape != parameter.shape and field in _ELEMENTWISE:
            raise KeyMatchError(
                f"The optimizer state {label!r} has the shape {tuple(value.shape)}, and its parameter "
                f"{tuple(parameter.shape)}. {_SAME_ORDER}"
            )
        elif is_dtensor(parameter):  # a summary of it, such as Adafactor's row averages
            from torch.distributed.tensor import DTensor

            whole = slices.part(value, Box.whole(value.shape))
            yield field, DTensor.from_local(whole, parameter.device_mesh, run_check=False)
        else:
            yield field, slices.part(value, Box.whole(value.shape))
