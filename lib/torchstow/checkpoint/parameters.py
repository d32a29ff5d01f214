"""What training keeps on the parameters, and no state dict holds: which are frozen, and their gradients.

It is saved under :data:`KEY` in the optimizer's state dict, whose ``load_state_dict`` ignores that key, so a
model's state dict stays as it is. Parameters have the numbers that the optimizer's groups give them::

    {"version": 1, "frozen": [number, ...], "gradients": {number: tensor}}

A sparse gradient is ``{"indices": tensor, "values": tensor}``, which every format can hold.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchstow._torch.dtensors import is_dtensor, local, spread_like
from torchstow._torch.serialization import coo_parts
from torchstow.distributed.flat import Own

KEY = "torchstow.parameters"
VERSION = 1


def listed(groups: list[dict[str, Any]]) -> list[Any]:
    """The parameters of an optimizer's groups; or of saved groups, their numbers."""
    return [parameter for group in groups for parameter in group["params"]]


def encode(optimizer: Optimizer) -> Any:
    """The optimizer's state dict, with :data:`KEY`."""
    state, parameters = optimizer.state_dict(), listed(optimizer.param_groups)
    if "param_groups" not in state or len(numbers := listed(state["param_groups"])) != len(parameters):
        return state  # a form of its own, in which parameters can't be named
    numbered = dict(zip(numbers, parameters, strict=True))
    frozen = [number for number, parameter in numbered.items() if not parameter.requires_grad]
    gradients = {number: _gradient(each) for number, each in numbered.items() if each.grad is not None}
    return state | {KEY: {"version": VERSION, "frozen": frozen, "gradients": gradients}}


def _gradient(parameter: Any) -> Any:
    gradient = parameter.grad.detach()
    if gradient.is_sparse:
        return dict(zip(("indices", "values"), coo_parts(gradient), strict=True))
    if is_dtensor(gradient) and gradient.placements != parameter.placements:  # such as a sum yet to be taken
        return gradient.redistribute(placements=parameter.placements)
    return gradient


def decode_gradient(saved: Any, parameter: Tensor) -> Tensor:
    """The gradient on its parameter's device, and laid out as autograd would have made it."""
    if is_dtensor(saved):
        return spread_like(parameter, local(saved).to(local(parameter).device, parameter.dtype))
    if isinstance(saved, dict):
        parts = saved["indices"], saved["values"], parameter.shape
        return torch.sparse_coo_tensor(*parts, check_invariants=True).to(parameter.device, parameter.dtype)
    dtype = getattr(parameter, "grad_dtype", parameter.dtype) or saved.dtype  # None allows any
    return torch.empty_like(parameter, dtype=dtype, requires_grad=False).copy_(saved)


def with_own_gradients(state: Any) -> Any:
    """For a save by all ranks. Until DDP averages them, each rank has accumulated gradients of its own."""
    gradients = state.get(KEY, {}).get("gradients")
    if gradients and not any(map(is_dtensor, gradients.values())):
        state[KEY]["gradients"] = Own(gradients, always=False)
    return state
