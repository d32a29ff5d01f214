"""The weights that lose most by rounding, and that a bare config therefore keeps at more bits.

They are told from names and shapes alone, so that a model and its file get the same answer.
``benchmarks/fragile.py`` measures what this saves.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from torchstow.quant.config import IntxConfig

_HEAD = re.compile(r"(\w+_)?(head|classifier|logits)|embed_out|unembed\w*", re.IGNORECASE)
# Inside a numbered block, these are names of ordinary layers.
_PERHAPS_HEAD = re.compile(r"fc|out|output(_layer|_projection)?|(fc|proj)_out|decoder|score|qa_outputs")
_EMBEDDING = re.compile(r"\w*embed\w*|(\w+_)?embs?|w[tp]e|shared|relative_attention_bias", re.IGNORECASE)

# A convolution with this few input channels reads pixels or samples, or is depthwise. If its filters are
# also this short, packing it saves next to nothing.
_FEW_CHANNELS, _SHORT_FILTER = 4, 256


def protect(
    config: IntxConfig, names: Sequence[str], shape: Sequence[int], is_convolution: bool
) -> tuple[IntxConfig | None, str]:
    """The config that a weight gets, or None for float. If that is not ``config``, also the reason.

    >>> protect(IntxConfig(bits=4), ["transformer.wte.weight", "lm_head.weight"], (50257, 768), False)
    (IntxConfig(bits=8, group_size=32), 'the output head')
    """
    if is_convolution and shape[1] <= _FEW_CHANNELS and math.prod(shape[1:]) <= _SHORT_FILTER:
        return None, "a first or depthwise convolution"
    if config.is_wide:
        return config, ""
    # Scales are kept positive for XNNPACK, which takes 8 bits only with one scale for each output.
    wider = replace(config, bits=8, group_size=None if config.positive_scales else config.group_size)
    if is_convolution:  # it doesn't round its inputs, so it has little use for rotating them
        wider = replace(wider, rotate=False)
    reason = "a convolution" if is_convolution else _role(names)
    return (wider, reason) if reason and wider != config else (config, "")


def _role(names: Sequence[str]) -> str:
    paths = [name.split(".")[:-1] for name in names if "." in name]
    layers = {path[-1] for path in paths}
    outside_blocks = {path[-1] for path in paths if not any(part.isdigit() for part in path[:-1])}
    if any(map(_HEAD.fullmatch, layers)) or any(map(_PERHAPS_HEAD.fullmatch, outside_blocks)):
        return "the output head"
    if any(map(_EMBEDDING.fullmatch, layers)):
        return "an embedding"
    return "a tied weight" if len(outside_blocks) > 1 else ""
