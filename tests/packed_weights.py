"""Random packed weights, for the tests of the kernels."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torchstow import IntxTensor
from torchstow.quant import ops, packing, rotation


def random_parts(rows, columns, bits, group_size, *, zeros=False, scale_dtype=torch.bfloat16):
    """Unpacked codes, scales of both signs, and zeros over the whole range of int8."""
    groups = (rows, packing.group_count(columns, group_size))
    codes = torch.randint(
        -(2 ** (bits - 1)), 2 ** (bits - 1), (rows, columns), dtype=packing.code_dtype(bits)
    )
    zero_points = torch.randint(-128, 128, groups, dtype=torch.int8) if zeros else None
    return codes, torch.randn(groups).to(scale_dtype), zero_points


def random_weight(rows, columns, bits=4, group_size=32, **options):
    """The packed tensors and the sizes, as the ops take them: ``op(x, *tensors, bias, *sizes)``."""
    parts = random_parts(rows, columns, bits, group_size, **options)
    return packing.pack(*parts, bits, group_size), (bits, group_size, rows, columns)


def as_block_type(floats, kind):
    """A matrix, rounded plainly to one of GGUF's block types."""
    groups = floats.detach().unflatten(1, (-1, kind.group_size))
    extremes = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))[..., 0]
    scales = kind.round_scales(extremes / kind.levels[0])
    codes = kind.nearest_codes((groups / scales[..., None]).nan_to_num()).flatten(1).to(torch.int8)
    packed = packing.pack(codes, scales, None, kind.bits, kind.group_size)
    return IntxTensor(*packed, kind.config, floats.shape, floats.dtype)


class RoundingPerToken(TorchDispatchMode):
    """Gives each token one asymmetric int8 grid, as torchao, XNNPACK and Torchstow 0.1 do.

    Under it, the outputs that those recorded can be reproduced exactly.
    """

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op not in (ops.linear_op, torch.ops.torchstow.rotated_linear.default):
            return op(*args, **kwargs or {})
        x = args[0].float() if len(args) < 10 or args[9] is None else rotation.rotate_inputs(args[0], args[9])
        low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
        scale = ((high - low) / 255).clamp(min=1e-30)
        zero = -128 - (low / scale).round()
        x = (((x * (1 / scale)).round() + zero).clamp(-128, 127) - zero) * scale
        return ops.weight_only_linear(x, *args[1:9]).to(args[0].dtype)
