"""How mixture-of-experts layers use a quantized stack of matrices, without unpacking all of it."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from torchstow.quant.tensor import FUNCTIONS, IntxTensor


def rows_by_matrix(x: Tensor, ends: Tensor) -> Iterator[tuple[int, Tensor]]:
    """In a grouped product, each matrix that has any rows of ``x``, with those rows."""
    spans = enumerate(pairwise([0, *ends.tolist()]))
    return ((index, x[start:stop]) for index, (start, stop) in spans if start < stop)


def grouped_product(
    x: Tensor,
    stack: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor | None:
    """``F.grouped_mm``: the rows of ``x`` that end at ``offs[i]`` are multiplied by matrix ``i``."""
    if not isinstance(stack, IntxTensor) or (x.ndim, stack.ndim) != (2, 3) or bias is not None:
        return None
    if type(offs) is not Tensor or offs.is_meta or len(offs) != len(stack) or torch.compiler.is_compiling():
        return None
    multiply = FUNCTIONS[torch.matmul]
    products = []
    for index, rows in rows_by_matrix(x, offs):
        product = multiply(rows, matrix := stack.matrix(index))
        products.append(rows @ matrix if product is None else product)
    unused = x.new_zeros(len(x) - sum(map(len, products)), stack.shape[-1])
    return torch.cat([*products, unused]).to(out_dtype or x.dtype)


def gather(stack: Tensor, indices: Tensor | None) -> Tensor | None:
    """``stack[indices]``, still packed."""
    if not isinstance(stack, IntxTensor) or stack.ndim != 3 or indices is None:
        return None
    if indices.ndim > 1 or indices.dtype not in (torch.int32, torch.int64):
        return None
    return stack._remade(lambda part: part[indices])


def batched_product(first: Tensor, second: Tensor) -> Tensor | None:
    """``torch.bmm``, with a stack on either side."""
    if (
        isinstance(first, IntxTensor)
        and not isinstance(second, IntxTensor)
        and first.ndim == second.ndim == 3
    ):
        product = batched_product(second.mT, first._remade(torch.detach, flip=True))
        return None if product is None else product.mT.contiguous()
    if (
        not isinstance(second, IntxTensor)
        or isinstance(first, IntxTensor)
        or not first.ndim == second.ndim == 3
    ):
        return None
    if not second.transposed or second.config.weight_only or not 0 < len(first) == len(second):
        return None
    multiply = FUNCTIONS[torch.matmul]
    return torch.stack([multiply(x, matrix) for x, matrix in zip(first, second.matrices(), strict=True)])
