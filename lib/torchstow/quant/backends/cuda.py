"""The quantized product on CUDA: the Triton kernels where they have proved right, and else the reference."""

import functools
import importlib.util
from typing import Any

import torch
from torch import Tensor

from torchstow.errors import warn
from torchstow.quant import packing
from torchstow.quant.backends import reference
from torchstow.quant.config import COMPUTE_DTYPES

#: For each device and each form of the kernels that has run on it, whether it agreed with the reference.
_verdicts: dict[tuple[Any, ...], bool] = {}


def linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bias: Tensor | None,
    bits: int,
    group_size: int,
    rows: int,
    columns: int,
    input_scales: Tensor | None = None,
) -> Tensor:
    """``reference.linear``. Only the first call with each kind of weight waits for the device."""
    weight = (codes, scales, zeros, bias, bits, group_size, rows, columns, input_scales)
    packing.check(codes, scales, zeros, bits, group_size, rows, columns)
    packing.check_input_scales(input_scales, columns)
    reference.check_linear(x, bias, rows, columns)
    parts = [part for part in weight if isinstance(part, Tensor)]
    covered = (
        x.dtype in COMPUTE_DTYPES
        and x.numel() * rows > 0
        and group_size % packing.CHUNK_COLUMNS == 0
        and codes.storage_offset() % 4 == 0
        and all(part.device == x.device and part.is_contiguous() for part in parts)
    )
    if not (covered and _has_triton()):
        return reference.linear(x, *weight)

    from torchstow.quant.backends import triton_kernels

    form = (x.device, x.dtype, scales.dtype, bits, group_size, columns, zeros is None, input_scales is None)
    with torch.cuda.device(x.get_device()):
        if form not in _verdicts and not (x.is_cuda and torch.cuda.is_current_stream_capturing()):
            _verdicts[form] = _agrees(*form)
        return (triton_kernels if _verdicts.get(form) else reference).linear(x.contiguous(), *weight)


@functools.cache
def _has_triton() -> bool:
    """PyTorch brings it on Linux. The kernels use an instruction of NVIDIA's, so AMD's GPUs go without."""
    return importlib.util.find_spec("triton") is not None and torch.version.hip is None


def _agrees(
    device: torch.device,
    dtype: torch.dtype,
    scale_dtype: torch.dtype,
    bits: int,
    group_size: int,
    columns: int,
    symmetric: bool,
    unrotated: bool,
) -> bool:
    """Compile both kernels for this form, and compare them with the reference on a random weight."""
    from torchstow.quant.backends import triton_kernels

    generator = torch.Generator().manual_seed(0)  # the user's random numbers must not depend on this check

    def uniform(shape: tuple[int, ...], low: float, high: float, dtype: torch.dtype) -> Tensor:
        values = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
        return (values * (high - low) + low).to(dtype).to(device)

    rows = 2 * packing.BLOCK_ROWS
    codes_shape, scales_shape = packing.packed_shapes(rows, columns, bits, group_size)
    codes, scales = uniform(codes_shape, 0, 256, torch.uint8), uniform(scales_shape, -0.01, 0.01, scale_dtype)
    zeros = None if symmetric else uniform(scales_shape, -8, 8, torch.int8)
    input_scales = None if unrotated else uniform((columns,), 0.5, 2, torch.float32)
    weight = (codes, scales, zeros, None, bits, group_size, rows, columns, input_scales)
    try:
        for tokens in (1, triton_kernels.FEW_TOKENS + 1):
            x = uniform((tokens, columns), -1, 2, dtype)
            got, wanted = triton_kernels.linear(x, *weight).float(), reference.linear(x, *weight).float()
            # An input may fall on the other side of a rounding step, which is 1/127 of its chunk's largest.
            if not (got - wanted).norm() <= max(2e-3, torch.finfo(dtype).eps) * wanted.norm():
                raise ArithmeticError("their result differs from the reference's")
    except Exception as error:  # whatever stops them, such as the lack of the C compiler that Triton needs
        warn(
            f"The GPU kernels failed their check on {device} ({str(error).strip()[-200:]}), so {bits}-bit "
            "layers run there in plain PyTorch. The results are right, but come many times more slowly."
        )
        return False
    return True
