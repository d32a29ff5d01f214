"""``load_optimizer``: each rank takes the optimizer state of the slices that it holds."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from torchstow._torch.dtensors import is_dtensor, local, spread_like
from torchstow.checkpoint import parameters
from torchstow.checkpoint.keys import Key, unwrapped
from torchstow.checkpoint.reader import StandIns, open_checkpoint
from torchstow.distributed.collectives import box_of, groups_of, together
from torchstow.errors import KeyMatchError, PrecisionError
from torchstow.formats.sources import File
from torchstow.index.regions import Box
from torchstow.tensors.kinds import is_dense
from torchstow.tensors.trees import dotted, walk
from torchstow.text import listing

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)

# State that always has its parameter's shape. Other state may be factored or packed.
_ELEMENTWISE = frozenset({"exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum", "ax", "prev"})
# State that a step divides by, so that a zero in it makes the step huge.
_SECOND_MOMENTS = frozenset(
    {"exp_avg_sq", "max_exp_avg_sq", "square_avg", "sum", "exp_inf", "row_var", "col_var", "variance"}
)
_SAME_ORDER = "Build it as the saved one was built, from the same parameters in the same order."


def load_optimizer(
    optimizer: AnyOptimizer, path: File | Mapping[str, Any], *, key: Key | None = None, verify: bool = True
) -> AnyOptimizer:
    """Give an optimizer its saved state and settings, whatever number of ranks saved them.

    Call it after :func:`load_model`, and on every rank if the parameters are DTensors. Each rank reads
    only the state of its own slices. Parameters are matched by name if both optimizers were built from
    ``named_parameters()``, and otherwise by their order in the groups.

    PyTorch's own optimizers compute in their parameters' dtype, so their state is cast to it. Any other
    optimizer keeps state that was saved in a wider dtype as it is. Gradients and ``requires_grad`` are not
    touched: :func:`restore` brings those back.

    Args:
        optimizer: Filled in place, and returned. If there is an error, it is unchanged.
        path: A checkpoint in any format: a file, a folder, a shard index, a URL or an open file. It may hold
            ``optimizer.state_dict()``, or the form with names
            that ``torch.distributed.checkpoint.state_dict.get_state_dict`` gives.
        key: The part of the file that holds the state. By default, the one part that is an optimizer's.
        verify: If false, skip the checksums.

    Raises:
        KeyMatchError: The checkpoint has no optimizer state, or several, or one of other parameters.
        PrecisionError: The cast would lose the state, as float16 turns small second moments into zeros.

    >>> model = nn.Linear(2, 2)
    >>> stow.save({"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.5)}, "run.pt")
    >>> stow.load_optimizer(torch.optim.SGD(model.parameters()), "run.pt").param_groups[0]["lr"]
    0.5
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"Expected an optimizer and then a path, not a {type(optimizer).__name__}.")
    with (
        together(groups_of(_spread(optimizer))),
        open_checkpoint(path, state_dicts=True, verify=verify) as reader,
    ):
        reader.begin(everything=verify and reader.index.format != "distributed" and not reader.remote)
        saved = StandIns(reader, reader.subtree(key))
        if any(parameter.is_meta for parameter in parameters.listed(optimizer.param_groups)):
            raise ValueError("The optimizer's parameters are on the meta device. Call load_model first.")
        state = read_state(optimizer, saved, _find(saved.tree))
        _cast(optimizer, state)
        reader.finish()
    give_state(optimizer, state)
    return optimizer


def _tensors(optimizer: Optimizer, state: dict[str, Any]) -> Iterator[tuple[Any, dict[str, Any], str]]:
    """Each tensor that ``load_state_dict`` would cast: its parameter, the dict that has it, and its key."""
    names = parameters.listed(state["param_groups"])
    for name, parameter in zip(names, parameters.listed(optimizer.param_groups), strict=True):
        fields = state["state"].get(name, {})
        for field, value in fields.items():
            if isinstance(value, Tensor) and field != "step":
                yield parameter, fields, field


def _cast(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Give the state the dtype in which the optimizer will use it."""
    step = type(getattr(optimizer, "optimizer", optimizer)).step  # a wrapper has the real one inside
    is_torchs = step.__module__.startswith("torch.optim.")
    for parameter, fields, field in _tensors(optimizer, state):
        value = fields[field]
        if (
            value.dtype == parameter.dtype
            or not value.is_floating_point()
            or value.ndim < min(parameter.ndim, 1)
        ):
            continue  # codes, and counters such as NAdam's mu_product
        if not is_torchs and value.dtype.itemsize > parameter.dtype.itemsize:
            continue
        fields[field] = value.to(parameter.dtype)
        before, after = (
            each.coalesce().values() if each.is_sparse else each
            for each in map(local, (value, fields[field]))
        )
        vanishes = field in _SECOND_MOMENTS and bool(((after == 0) & (before != 0)).any())
        if vanishes or bool((after.isinf() & before.isfinite()).any()):
            raise PrecisionError(
                f"{type(optimizer).__name__} would keep {field!r} in {parameter.dtype}, like its weights, "
                f"where some of the saved values become {'zero' if vanishes else 'infinite'}. Keep the "
                f"parameters in {value.dtype} and train under torch.autocast, or use bfloat16."
            )


def give_state(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """``load_state_dict``, but without casting the state to its parameters' dtype."""
    optimizer.load_state_dict(state)
    for parameter, fields, field in _tensors(optimizer, state):
        now = optimizer.state.get(parameter, {}).get(field)
        if isinstance(now, Tensor) and now.dtype != fields[field].dtype:
            optimizer.state[parameter][field] = fields[field].to(now.device)


def _spread(optimizer: Optimizer) -> list[Any]:
    return list(filter(is_dtensor, parameters.listed(optimizer.param_groups)))


def read_state(optimizer: Optimizer, saved: StandIns, tree: dict[str, Any]) -> dict[str, Any]:
    """What to give the optimizer's ``load_state_dict``, from the part of ``saved`` that is its state."""
    groups = _in_own_order(saved.read(tree["param_groups"]), optimizer)
    # A stock distributed save turns the numbers that stand for parameters into strings.
    states = {str(name): state for name, state in tree.get("state", {}).items()}
    names = parameters.listed(groups)
    if not _spread(optimizer):
        saved.expect([states.get(str(name)) for name in names])
    state = {
        name: dict(_read(saved, name, states[str(name)], parameter))
        for name, parameter in zip(names, parameters.listed(optimizer.param_groups), strict=True)
        if str(name) in states
    }
    others = {
        name: value for name, value in tree.items() if name not in ("state", "param_groups", parameters.KEY)
    }
    return {"state": state, "param_groups": groups, **saved.read(others)}


def is_optimizer_state(node: Any) -> bool:
    return isinstance(node, dict) and isinstance(node.get("param_groups"), list)


def _find(tree: Any) -> dict[str, Any]:
    found = {dotted(path): node for path, node in walk(tree, is_optimizer_state) if is_optimizer_state(node)}
    if len(found) > 1:
        raise KeyMatchError(f"The checkpoint has several optimizers, {listing(found)}. Choose one with key=.")
    if not found:
        raise KeyMatchError(
            "The checkpoint has no optimizer state: no dict in it has 'param_groups'. To save it, put the "
            "optimizer beside the model: save({'model': model, 'optimizer': optimizer}, path)."
        )
    return found.popitem()[1]


def _in_own_order(groups: list[Any], optimizer: Optimizer) -> list[dict[str, Any]]:
    """The saved groups, each listing its parameters in the order in which the optimizer has them."""
    saved = [len(group.get("params", ())) if isinstance(group, dict) else 0 for group in groups]
    own = [len(group["params"]) for group in optimizer.param_groups]
    theirs, ours = _names(groups) if all(saved) else None, _names(optimizer.param_groups)
    if theirs and ours and sorted(saved) == sorted(own) and set().union(*theirs) & set().union(*ours):
        return [_by_name(groups, theirs, *pair) for pair in zip(optimizer.param_groups, ours, strict=True)]
    if saved != own:
        raise KeyMatchError(
            f"The saved optimizer has groups of {saved} parameters, and this one of {own}. {_SAME_ORDER}"
        )
    return groups


def _names(groups: list[Any]) -> list[list[str]] | None:
    """Each group's parameter names, without wrappers' prefixes; None unless all have distinct ones."""
    names = [group.get("param_names") or group["params"] for group in groups]
    if not all(isinstance(name, str) for group in names for name in group):
        return None
    plain = [list(map(unwrapped, group)) for group in names]
    return plain if len(set().union(*plain)) == sum(map(len, plain)) else None


def _by_name(
    groups: list[Any], theirs: list[list[str]], own: dict[str, Any], names: list[str]
) -> dict[str, Any]:
    for group, saved_names in zip(groups, theirs, strict=True):
        if set(saved_names) == set(names):
            params = dict(zip(saved_names, group["params"], strict=True))
            return group | {"params": [params[name] for name in names], "param_names": own["param_names"]}
    closest = max(map(set, theirs), key=lambda saved_names: len(saved_names.intersection(names)))
    raise KeyMatchError(
        f"The saved optimizer and this one differ in the parameters {listing(sorted(closest ^ set(names)))}, "
        "or have them in other groups. Build it with the names and groups that the saved one had."
    )


def _read(saved: StandIns, name: Any, state: dict[str, Any], parameter: Any) -> Iterator[tuple[str, Any]]:
    for field, value in state.items():
        label = f"{name}.{field}"
        if (
            not isinstance(value, Tensor)
            or field == "step"
            or is_lazy(parameter)
            or (not value.ndim and parameter.ndim)
        ):
            yield field, saved.read(value)
        elif value.shape == parameter.shape and is_dtensor(parameter):
            part = saved.part(value, box_of(label, parameter))
            yield field, spread_like(parameter, part if parameter.is_meta else part.to(parameter.device))
        elif value.shape != parameter.shape and field in _ELEMENTWISE:
            raise KeyMatchError(
                f"The optimizer state {label!r} has the shape {tuple(value.shape)}, and its parameter "
                f"{tuple(parameter.shape)}. {_SAME_ORDER}"
            )
        elif is_dtensor(parameter):  # a summary of it, such as Adafactor's row averages
            from torch.distributed.tensor import DTensor

            whole = saved.part(value, Box.whole(value.shape))
            yield field, DTensor.from_local(whole, parameter.device_mesh, run_check=False)
        else:
            whole = saved.part(value, Box.whole(value.shape))
            if whole.shape == parameter.shape and is_dense(parameter) and not parameter.is_contiguous():
                # A fused step walks a parameter and its state in the order of their memory.
                whole = torch.empty_like(parameter, dtype=whole.dtype, device="cpu").copy_(whole)
            yield field, whole
