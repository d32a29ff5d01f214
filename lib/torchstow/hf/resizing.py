"""``resize_token_embeddings`` for a quantized embedding and head. The old tokens keep their codes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from torchstow.hf.wrapping import wrap
from torchstow.quant import rotation, rounding
from torchstow.quant.packing import row_slices
from torchstow.quant.tensor import IntxTensor, finite_float32
from torchstow.tensors import slots

_RESIZED = "_torchstow_resized"  # an attribute of a layer


def _resize_token_embeddings(resize: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers resizes float copies of the weights, which are then packed again."""
    ends = [end for end in (self.get_input_embeddings(), self.get_output_embeddings()) if end is not None]
    weights = {id(getattr(end, "weight", None)) for end in ends}
    packed = [h for h in slots.registered(self).values() if id(h.tensor) in weights]
    packed = [held for held in packed if isinstance(held.tensor, IntxTensor)]
    for held in packed:
        held.put(nn.Parameter(held.tensor.dequantize(), requires_grad=False))
    try:
        return resize(self, *args, **kwargs)
    finally:
        before = {slot.name: held.tensor for held in packed for slot in held.slots}
        for held in slots.registered(self).values():  # the head is a new layer by now
            if isinstance(old := before.get(held.name), IntxTensor):
                held.put(nn.Parameter(_repacked(old, held.tensor, held.name), requires_grad=False))
                for slot in held.slots if held.tensor.shape != old.shape else ():
                    vars(slot.module)[_RESIZED] = True
                    slot.module.register_load_state_dict_pre_hook(_pack_saved_rows)


wrap(PreTrainedModel, "resize_token_embeddings", _resize_token_embeddings)


def _repacked(old: IntxTensor, values: Tensor, name: str) -> IntxTensor:
    """``values`` with ``old``'s config. Rows that ``old`` has already keep their codes."""
    values = values.detach().to(old.device)
    result = IntxTensor.blank(values, old.config, input_scales=old.input_scales)
    for rows in row_slices(*values.shape):
        band = finite_float32(values[rows], name)
        band = band if old.input_scales is None else rotation.rotate_weight(band, old.input_scales)
        codes, grid = rounding.round_rows(band, old.config)
        if rows.start < len(old):
            shared = slice(rows.start, min(rows.stop, len(old)))
            same = torch.nonzero((old.dequantize_rows(shared).to(values.dtype) == values[shared]).all(1))[
                :, 0
            ]
            for new_part, old_part in zip((codes, *grid), old.outputs(shared).unpack(), strict=True):
                if old_part is not None:
                    new_part[same] = old_part[same].to(new_part.dtype).view_as(new_part[same])
        result.fill_rows(rows, codes, grid)
    return result


def resized_keys(model: nn.Module) -> set[str]:
    """The keys of the weights that were resized. PEFT saves these with an adapter, as floats."""
    layers = model.named_modules(remove_duplicate=False)
    return {f"{path}.weight" for path, layer in layers if _RESIZED in vars(layer)}


def _pack_saved_rows(layer: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """When those floats are loaded, rounding them afresh could change the old tokens' codes."""
    saved, weight = state.get(key := f"{prefix}weight"), layer.weight
    if isinstance(weight, IntxTensor) and type(saved) is Tensor and saved.shape == weight.shape:
        state[key] = _repacked(weight, saved.to(weight.dtype), key)
