"""``dequantize_``."""

from typing import TypeVar

from torch import nn

from torchstow.models import replacing
from torchstow.quant.tensor import IntxTensor
from torchstow.views import slots

Model = TypeVar("Model", bound=nn.Module)


def dequantize_(model: Model) -> Model:
    """Give every quantized weight of a module its values as floats again, in place, ready to train.

    The values are the rounded ones: what quantizing lost stays lost. Outputs change a little, as the layers
    no longer round their inputs. Tied weights stay tied, and a transformers model saves as a float one again.

    Args:
        model: A whole model, or one of its layers.

    Returns:
        The same module.

    >>> layer = nn.Linear(64, 16)
    >>> report = stow.quantize_(layer, stow.IntxConfig(bits=4))
    >>> type(stow.dequantize_(layer).weight).__name__, layer.weight.requires_grad
    ('Parameter', True)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"dequantize_ takes a module, not {type(model).__name__}. A weight has .dequantize()."
        )
    everything = slots.registered(model).values()
    floats = [(held, held.tensor.dequantize()) for held in everything if isinstance(held.tensor, IntxTensor)]
    for held, values in floats:
        weight = replacing.dressed_as(held.tensor, values)
        held.put(weight.requires_grad_(isinstance(weight, nn.Parameter)))
    for module in model.modules():
        # The adapter for another library leaves this on a model that it has marked as quantized.
        getattr(getattr(module, "hf_quantizer", None), "on_dequantized", lambda _: None)(module)
    return model
