"""What PyTorch's functions and operators do with an ``IntxTensor``.

A handler returns None where it does not apply. The call then goes one level down: from a function to the
operators it is made of, and from an operator to the same operator on dequantized weights.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchstow._private import subclass
from torchstow.quant import fine_tuning, ops, stacks
from torchstow.quant.config import COMPUTE_DTYPES, FLOAT_DTYPES
from torchstow.quant.packing import BLOCK_ROWS
from torchstow.quant.tensor import FUNCTIONS, OPERATORS, IntxTensor
from torchstow.views.snapshots import mark_copy, read_only
from torchstow.views.tensors import identity

aten = torch.ops.aten


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor | None:
    if not isinstance(weight, IntxTensor) or weight.transposed != transposed or isinstance(x, IntxTensor):
        return None
    if weight.config.weight_only or weight.codes.ndim > 3:
        return None
    if not x.is_meta and x.dtype in COMPUTE_DTYPES and torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        x, bias = x.to(dtype), None if bias is None else bias.to(dtype)
    packed = (weight.codes, weight.scales, weight.zeros)
    if bias is not None and bias.shape != weight._geometry[2:3]:
        return ops.linear(x, *packed, None, *weight._geometry, weight.input_scales) + bias
    return ops.linear(x, *packed, bias, *weight._geometry, weight.input_scales)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    return _product(input, weight, bias, transposed=False)


def _matmul(input: Tensor, other: Tensor, **options: Any) -> Tensor | None:
    return None if options else _product(input, other, None, transposed=True)


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **options: Any) -> Tensor | None:
    return None if options else _product(mat1, mat2, input, transposed=True)


def _lookup(weight: Tensor, indices: Tensor, *gradient_options: Any) -> Tensor | None:
    if not isinstance(weight, IntxTensor) or weight.transposed or weight.ndim > 2:
        return None
    return weight.look_up(indices).to(weight.dtype)


def _embedding(input: Tensor, weight: Tensor, **options: Any) -> Tensor | None:
    return _lookup(weight, input) if options.get("max_norm") is None else None


def _set_item(target: Tensor, index: Any, value: Any) -> None:
    if isinstance(target, IntxTensor):
        raise read_only("item assignment")


def _taken(weight: Tensor, dim: int, indices: Tensor) -> Tensor | None:
    """Some rows or columns in float, without unpacking the whole weight. None where that gains nothing."""
    if not isinstance(weight, IntxTensor) or type(weight.codes) is not Tensor or weight.codes.is_meta:
        return None
    if torch.compiler.is_compiling() or type(indices) is not Tensor or weight.ndim > 2:
        return None
    if not -2 <= dim < 2 or indices.ndim != 1 or indices.dtype != torch.int64 or not weight.numel():
        return None
    size = weight.shape[dim]
    if not 0 < len(indices) < size or not bool(((-size <= indices) & (indices < size)).all()):
        return None
    indices = indices.to(weight.codes.device) % size
    if dim % 2 == weight.transposed:  # along the outputs
        matrix = weight.look_up(indices)
    else:
        matrix = torch.cat([values[:, indices] for _, values in weight.bands()])
    return (matrix.T if weight.transposed else matrix).to(weight.dtype).contiguous()


def _select(weight: Tensor, dim: int, index: int) -> Tensor | None:
    if weight.ndim > 2:
        return weight.matrix(index) if dim in (0, -3) else None  # type: ignore[attr-defined]
    taken = _taken(weight, dim, torch.tensor([index], device="cpu")) if type(index) is int else None
    return None if taken is None else mark_copy(taken.squeeze(dim))


def _slice(weight: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Tensor | None:
    if (
        not all(type(each) in (int, type(None)) for each in (start, end, step))
        or step < 1
        or not -weight.ndim <= dim < weight.ndim
    ):
        return None
    if len(span := range(weight.shape[dim])[start:end:step]) == weight.shape[dim]:
        return _transpose(weight, 0, 0)  # type: ignore[arg-type]
    taken = _taken(weight, dim, torch.arange(len(span), device="cpu") * step + span.start)
    return None if taken is None else mark_copy(taken)


def _index(weight: Tensor, indices: list[Tensor | None]) -> Tensor | None:
    *before, last = indices
    if not before and (matrices := stacks.gather(weight, last)) is not None:
        return matrices
    return (
        None
        if last is None or any(each is not None for each in before)
        else _taken(weight, len(before), last)
    )


def _index_select(weight: Tensor, dim: int, indices: Tensor) -> Tensor | None:
    return _taken(weight, dim, indices) if type(indices) is Tensor and bool((indices >= 0).all()) else None


def _refuse(operation: str) -> Callable[..., None]:
    def handler(target: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(target, IntxTensor):
            raise read_only(operation)
        raise RuntimeError(
            f"{operation} needs a quantized weight's float memory, and it has none. Pass its .dequantize()."
        )

    return handler


def _layout(self: Tensor) -> Any:
    if subclass.called_from("torch.jit", "save"):
        raise RuntimeError(
            "TorchScript can't save a quantized weight. Ship the model with torchstow.export, or save its "
            "weights with torchstow.save."
        )
    return torch.strided


def _share_memory(self: IntxTensor) -> Tensor:
    # The wrapper's own storage has a size and no data. PyTorch would copy it, and crash.
    for part in self.parts().values():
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
        values, scales = source.expand(target.shape), target.input_scales
        source = IntxTensor.from_float(values, target.config, target.transposed, input_scales=scales)
    if (source.config, source.shape, source.transposed) != (target.config, target.shape, target.transposed):
        raise RuntimeError(
            f"cannot copy {source!r} into {target!r}: their packing differs. "
            f"Load with assign=True, which replaces the weight."
        )
    for name, part in target.parts().items():
        part.copy_(getattr(source, name))
    return target


def _transpose(self: IntxTensor, first: int = 0, second: int = 1) -> Tensor | None:
    first, second = first % self.ndim, second % self.ndim
    if first != second and min(first, second) < self.ndim - 2:  # across the matrices of a stack
        return None
    return self._remade(torch.detach, flip=first != second)


def _permute(self: IntxTensor, order: list[int]) -> Tensor | None:
    return None if self.ndim > 2 and order[0] % self.ndim else _transpose(self, -2, order[-2])


def _equal(first: Tensor, second: Tensor) -> bool | None:
    """Loaders compare tied weights, which needs no float copy of either."""
    if not (isinstance(first, IntxTensor) and isinstance(second, IntxTensor)):
        return None
    layouts = {(w.shape, w.dtype, w.transposed, w.device) for w in (first, second)}
    if len(layouts) > 1 or first.ndim > 2 or first.is_meta:
        return None
    return identity(first) == identity(second) or all(
        torch.equal(ours.to(first.dtype), theirs.to(first.dtype))
        for (_, ours), (_, theirs) in zip(first.bands(), second.bands(), strict=True)
    )


def _attention(*args: Any, **options: Any) -> Any:
    """Cross-attention splits its input projection in three, which would unpack it. Give it packed thirds."""
    query, key, value, width, _, weight = args[:6]
    if not isinstance(weight, IntxTensor) or width % BLOCK_ROWS or (query is key and key is value):
        return None
    for i, letter in enumerate("qkv"):
        options[f"{letter}_proj_weight"] = weight.outputs(slice(i * width, (i + 1) * width))
    options["use_separate_proj_weight"] = True
    return F.multi_head_attention_forward(*args, **options)


def _storage(self: Tensor) -> None:
    if subclass.called_from("transformers", "save_pretrained") or subclass.called_from("safetensors", "save"):
        raise RuntimeError(
            "This saver can't write a quantized weight. Use torchstow.save. Or, for a transformers model, "
            "call torchstow.hf.quantize_(model) once: that keeps the weights as they are, and lets "
            "save_pretrained write them."
        )


FUNCTIONS |= {
    F.linear: _linear,
    F.embedding: _embedding,
    torch.addmm: _addmm,
    torch.matmul: _matmul,
    Tensor.matmul: _matmul,
    F.multi_head_attention_forward: _attention,
    subclass.GROUPED_MM_FUNCTION: stacks.grouped_product,
    torch.bmm: lambda *args, **options: None if options else stacks.batched_product(*args),
    torch.equal: _equal,
    Tensor.untyped_storage: _storage,
    Tensor.storage: _storage,  # which safetensors tries next
    Tensor.__setitem__: _set_item,
    # The first operator on any subclass makes PyTorch import 40 MB of modules. Loading needs only this one.
    Tensor.detach: lambda self: self._remade(torch.detach),
    Tensor.requires_grad_: fine_tuning.set_requires_grad,
    Tensor.requires_grad.__set__: fine_tuning.set_requires_grad,  # type: ignore[attr-defined]
    Tensor.data_ptr: lambda self: 0,
    Tensor.layout.__get__: lambda self: torch.strided,  # type: ignore[attr-defined]
    # These reach for memory, or write through a view of their own, where no operator of ours would see it.
    **{
        getattr(Tensor, name): _refuse(name) for name in ("apply_", "map_", "map2_", "set_", "fill_diagonal_")
    },
    Tensor.share_memory_: _share_memory,
    Tensor.is_shared: lambda self: self.codes.is_shared(),
    Tensor.data.__get__: fine_tuning.get_data,  # type: ignore[attr-defined]
    Tensor.data.__set__: fine_tuning.set_data,  # type: ignore[attr-defined]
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
    subclass.LAYOUT: _layout,
    aten.select.int: _select,
    aten.slice.Tensor: _slice,
    aten.index.Tensor: _index,
    aten.index_select.default: _index_select,
    aten.t.default: lambda self: _transpose(self) if self.ndim == 2 else None,
    subclass.GROUPED_MM: stacks.grouped_product,
    aten.transpose.int: _transpose,
    aten.permute.default: _permute,
    subclass.TO_COPY: _to_copy,
    aten.copy_.default: _copy,
}
