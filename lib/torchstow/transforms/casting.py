"""Changing a tensor's float dtype without silently losing its range."""

import torch
from torch import Tensor

from torchstow.errors import PrecisionError
from torchstow.quant.config import FLOAT_DTYPES
from torchstow.quant.tensor import IntxTensor, row_slices


def check_target(dtype: object) -> None:
    """Refuse a dtype that a model cannot be cast to."""
    if dtype not in FLOAT_DTYPES:
        raise ValueError(
            f"dtype must be one of {', '.join(map(str, FLOAT_DTYPES))}, not {dtype!r}. "
            f"For weights of 8 bits or fewer, quantize with an IntxConfig."
        )


def is_castable(dtype: torch.dtype) -> bool:
    """Whether an override applies. 8-bit floats are codes that come with scales, so they stay."""
    return dtype in FLOAT_DTYPES


def loses_precision(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether some values of ``source`` have no exact twin in ``target``."""
    if not is_castable(source):
        return False
    old, new = torch.finfo(source), torch.finfo(target)
    return new.eps > old.eps or new.max < old.max


def cast(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """``tensor`` in ``dtype``. Integers are returned as they are, and overflow is an error."""
    check_target(dtype)
    if not is_castable(tensor.dtype) or tensor.dtype == dtype:
        return tensor
    may_overflow = torch.finfo(dtype).max < torch.finfo(tensor.dtype).max and not tensor.is_meta
    if isinstance(tensor, IntxTensor):
        return _relabel(name, tensor, dtype, may_overflow)
    result = tensor.detach().to(dtype)
    if may_overflow:
        _refuse_overflow(name, _values(tensor.detach()), _values(result))
    return result


def _values(tensor: Tensor) -> Tensor:
    if tensor.layout == torch.sparse_coo:
        return tensor.coalesce().values()
    return tensor if tensor.layout == torch.strided else tensor.values()


def _relabel(name: str, tensor: IntxTensor, dtype: torch.dtype, may_overflow: bool) -> IntxTensor:
    """Only the dtype that it reports changes: codes and scales are shared, and so stay mapped."""
    # A code is less than 256 from its zero point, so small scales settle it without reading the codes.
    if may_overflow and tensor.numel() and float(tensor.scales.abs().max()) * 256 > torch.finfo(dtype).max:
        for rows in row_slices(*(tensor.T if tensor.transposed else tensor).shape):
            values = tensor.dequantize_rows(rows)
            _refuse_overflow(name, values, values.to(dtype))
    height, width = tensor.shape
    return IntxTensor(
        tensor.codes, tensor.scales, tensor.zeros, tensor.config, (height, width), dtype, tensor.transposed
    )


def _refuse_overflow(name: str, before: Tensor, after: Tensor) -> None:
    if not after.numel() or all(bound.isfinite() for bound in torch.aminmax(after)):
        return
    lost = before[after.isinf() & before.isfinite()]
    if lost.numel():
        raise PrecisionError(
            f"{name!r} holds {float(lost.abs().max()):.6g}, which overflows {after.dtype} (at most "
            f"{torch.finfo(after.dtype).max:.6g}). Use a dtype with more range"
            + (", such as torch.bfloat16." if after.dtype == torch.float16 else ".")
        )
