"""What PyTorch's functions and operators do with an ``IntxTensor``.

A handler returns None where it does not apply. The call then goes one level down: from a function to the
operators it is made of, and from an operator to the same operator on dequantized weights.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchstow._private import subclass
from torchstow.quant import ops
from torchstow.quant.config import FLOAT_DTYPES
from torchstow.quant.tensor import FUNCTIONS, OPERATORS, IntxTensor, read_only

aten = torch.ops.aten


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor | None:
    if not isinstance(weight, IntxTensor) or weight.transposed != transposed or isinstance(x, IntxTensor):
        return None
    if weight.config.weight_only:
        return None
    if bias is not None and bias.shape != weight._geometry[2:3]:
        return ops.linear(x, weight.codes, weight.scales, weight.zeros, None, *weight._geometry) + bias
    return ops.linear(x, weight.codes, weight.scales, weight.zeros, bias, *weight._geometry)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    return _product(input, weight, bias, transposed=False)


def _matmul(input: Tensor, other: Tensor, **options: Any) -> Tensor | None:
    return None if options else _product(input, other, None, transposed=True)


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **options: Any) -> Tensor | None:
    return None if options else _product(mat1, mat2, input, transposed=True)


def _lookup(weight: Tensor, indices: Tensor, *gradient_options: Any) -> Tensor | None:
    if not isinstance(weight, IntxTensor) or weight.transposed:
        return None
    return ops.embedding(indices, weight.codes, weight.scales, weight.zeros, *weight._geometry).to(
        weight.dtype
    )


def _embedding(input: Tensor, weight: Tensor, **options: Any) -> Tensor | None:
    return _lookup(weight, input) if options.get("max_norm") is None else None


def _set_item(target: Tensor, index: Any, value: Any) -> None:
    if isinstance(target, IntxTensor):
        raise read_only("item assignment")


def _set_data(target: Tensor, value: Tensor) -> None:
    raise read_only("assigning to .data")  # which would change the wrapper, and keep the old codes


def _share_memory(self: IntxTensor) -> Tensor:
    # The wrapper's own storage has a size and no data. PyTorch would copy it, and crash.
    for part in self._parts().values():
        part.share_memory_()
    return self


def _to_copy(
    self: IntxTensor, dtype: torch.dtype | None = None, device: Any = None, **options: Any
) -> Tensor | None:
    if dtype not in (None, *FLOAT_DTYPES):
        return None
    return self._remade(lambda part: part.to(device=device, copy=True), dtype)


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor | None:
    if not isinstance(target, IntxTensor):
        return None
    if not isinstance(source, IntxTensor):
        source = IntxTensor.from_float(source.expand(target.shape), target.config, target.transposed)
    if (source.config, source.shape, source.transposed) != (target.config, target.shape, target.transposed):
        raise RuntimeError(
            f"cannot copy {source!r} into {target!r}: their packing differs. "
            f"Load with assign=True, which replaces the weight."
        )
    for name, part in target._parts().items():
        part.copy_(getattr(source, name))
    return target


def _transpose(self: IntxTensor, first: int = 0, second: int = 1) -> Tensor:
    return self._remade(torch.detach, flip=first % 2 != second % 2)


FUNCTIONS |= {
    F.linear: _linear,
    F.embedding: _embedding,
    torch.addmm: _addmm,
    torch.matmul: _matmul,
    Tensor.matmul: _matmul,
    Tensor.__setitem__: _set_item,
    # The first operator on any subclass makes PyTorch import 40 MB of modules. Loading needs only this one.
    Tensor.detach: lambda self: self._remade(torch.detach),
    # Codes cannot learn. load_state_dict would unfreeze them, and torch.export then fails on the result.
    Tensor.requires_grad_: lambda self, requires_grad=True: self if requires_grad else None,
    Tensor.share_memory_: _share_memory,
    Tensor.is_shared: lambda self: self.codes.is_shared(),
    Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
    Tensor.__array__: lambda self, *args, **options: self.dequantize().__array__(*args, **options),
    Tensor.__dlpack__: lambda self, **options: self.dequantize().__dlpack__(**options),
    Tensor.tolist: lambda self: self.dequantize().tolist(),
    Tensor.numpy: lambda self, **options: self.dequantize().numpy(**options),
}

OPERATORS |= {
    aten.linear.default: _linear,
    aten.matmul.default: _matmul,
    aten.mm.default: _matmul,
    aten.addmm.default: _addmm,
    aten.embedding.default: _lookup,
    aten.detach.default: lambda self: self._remade(torch.detach),
    aten.alias.default: lambda self: self._remade(torch.detach),
    aten.clone.default: lambda self, **options: self._remade(torch.clone),
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.permute.default: lambda self, order: _transpose(self, 0, order[0]),
    subclass.TO_COPY: _to_copy,
    aten.copy_.default: _copy,
}
