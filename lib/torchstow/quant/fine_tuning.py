"""What happens when someone asks to train or to change a quantized weight.

Codes can't learn, so in general the answer is no. PEFT is the exception. It asks to train a weight only for a
copy that is meant to be trained in full, such as a new head, and changes one only to merge an adapter into
it. It offers no hook for either, so its calls are recognised on the stack, and the weight turns into floats.
"""

import torch
from torch import Tensor, nn

from torchstow._private import subclass
from torchstow.errors import warn
from torchstow.quant.tensor import IntxTensor
from torchstow.views.snapshots import read_only


def _become(weight: Tensor, values: Tensor) -> None:
    """Give a parameter other contents, and another class. It stays the same object."""
    with torch.inference_mode(weight.is_inference()):
        torch.utils.swap_tensors(weight, nn.Parameter(values, requires_grad=False))


def _is_merging(weight: Tensor) -> bool:
    if not isinstance(weight, IntxTensor) or not isinstance(weight, nn.Parameter):
        return False
    if not subclass.called_from("peft", "merge"):
        return False
    warn(
        "Merging an adapter turns the quantized weights under it into floats, so that none of its small "
        "changes is rounded away. Quantizing them again as before can undo most of those changes, so use "
        "8 bits for that. To keep the model small and exact, leave the adapter unmerged."
    )
    return True


def set_requires_grad(weight: IntxTensor, requires_grad: bool = True) -> Tensor | None:
    """The flag of a quantized weight stays off. With it on, ``torch.export`` would fail."""
    # ``load_state_dict`` only copies the flag of the float weight that this one replaces.
    if not requires_grad or subclass.in_load_state_dict():
        return weight if requires_grad else None
    if isinstance(weight, nn.Parameter) and subclass.called_from("peft.utils.other"):
        _become(weight, weight.dequantize())
        return weight.requires_grad_()
    warn(
        "A quantized weight can't be trained, so its requires_grad stays False. To train a layer, leave it "
        "out of the recipe, as in {'*': config, 'head': None}, or give it a float weight again with "
        "torchstow.dequantize_(layer)."
    )
    return weight


def get_data(weight: IntxTensor) -> None:
    if _is_merging(weight):
        _become(weight, weight.dequantize())


def set_data(weight: Tensor, value: Tensor) -> Tensor:
    """PyTorch would change the wrapper, and keep the old codes."""
    recast = isinstance(weight, IntxTensor) and isinstance(value, IntxTensor) and weight.shape == value.shape
    if not (_is_merging(weight) or (recast and isinstance(weight, nn.Parameter))):
        raise read_only("assigning to .data")
    _become(weight, value)
    return weight
