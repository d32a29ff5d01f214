"""Whether a call is being transformed, which PyTorch has no public way to ask."""

import torch
from torch._C import _functorch
from torch.autograd import forward_ad


def is_transformed() -> bool:
    """Whether this call is differentiated forwards, or is inside ``torch.func``'s ``grad`` or ``vmap``."""
    transforms = () if torch.compiler.is_dynamo_compiling() else _functorch.get_interpreter_stack() or ()
    return forward_ad._current_level >= 0 or any(
        transform.key() != _functorch.TransformType.Functionalize for transform in transforms
    )
