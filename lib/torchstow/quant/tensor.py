"""``IntxTensor``: a packed weight that stands wherever its float matrix stood."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchstow._torch import subclass
from torchstow.errors import PrecisionError, warn
from torchstow.quant import ops, packing, rotation, rounding
from torchstow.quant.backends import reference
from torchstow.quant.config import COMPUTE_DTYPES, FLOAT_DTYPES, IntxConfig, needs_calibration
from torchstow.quant.packing import BLOCK_ROWS, row_slices
from torchstow.tensors.kinds import identity
from torchstow.tensors.snapshots import guarded, mark_copy, read_only

__all__ = ["IntxTensor"]

#: Handlers for ``__torch_function__`` and ``__torch_dispatch__``. The end of this file adds them.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}
OPERATORS: dict[Any, Callable[..., Any]] = {}

#: The attributes that hold a weight's data. The last two may be None.
PARTS = ("codes", "scales", "zeros", "input_scales")


def finite_float32(values: Tensor, name: str) -> Tensor:
    """``values`` as contiguous float32, refused by name if any is NaN or infinite."""
    values = values.detach().float().contiguous()
    if values.numel() and not all(bound.isfinite() for bound in torch.aminmax(values)):
        raise PrecisionError(
            f"{name!r} holds NaN or infinite values, which cannot be quantized. Use a checkpoint from "
            f"before they appeared, or leave this weight in float."
        )
    return values


def as_matrices(weight: Tensor, transposed: bool) -> list[Tensor]:
    """A float matrix, or each one of a stack, as an [outputs, inputs] view."""
    weight = weight.detach().mT if transposed else weight.detach()
    return [weight] if weight.ndim == 2 else list(weight)


def describe_parts(
    config: IntxConfig, shape: tuple[int, ...], transposed: bool
) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """The shape and dtype of each part of a quantized weight."""
    *stack, height, width = shape
    rows, columns = (width, height) if transposed else (height, width)
    codes, scales = packing.packed_shapes(rows, columns, config.bits, config.group_size or 0)
    parts = {"codes": ((*stack, *codes), torch.uint8), "scales": ((*stack, *scales), config.scale_dtype)}
    if config.zero_point:
        parts["zeros"] = (*stack, *scales), torch.int8
    if config.rotate:
        parts["input_scales"] = (*stack, columns), torch.float32
    return parts


class IntxTensor(Tensor):
    """A quantized matrix that reports the shape and dtype of the float one it replaces.

    Linear layers, ``addmm`` and embedding lookups run on the packed bytes. Any other operation that only
    reads it sees a temporary :meth:`dequantize` copy, and writing into it, or into a view of it, is an
    error. Make one with :func:`quantize_` or :meth:`from_float`.

    With three dimensions it is a stack of matrices, such as a layer's experts. Its parts then have the same
    first dimension, and indexing it gives a quantized matrix.

    Attributes:
        codes: The bit-packed codes, as uint8, in blocks of 16 outputs. :meth:`unpack` gives plain rows.
        scales: One scale per group, in the same blocks.
        zeros: One int8 zero point per group, or ``None``.
        input_scales: For a rotated weight, a float32 scale for each input. Otherwise ``None``.
        config: The :class:`IntxConfig` it was made with.
        transposed: Whether its shape is [inputs, outputs], as in GPT-2, rather than [outputs, inputs].

    >>> weight = stow.IntxTensor.from_float(torch.ones(64, 128), stow.IntxConfig(bits=4))
    >>> weight
    IntxTensor(shape=(64, 128), 4-bit, group 32, dtype=torch.float32, 4,608 bytes)
    >>> weight.dequantize().unique()
    tensor([1.])
    """

    trainable = False  # whatever parameter it takes the place of
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    input_scales: Tensor | None
    config: IntxConfig
    transposed: bool
    # bits, group size, rows, columns: the ops' trailing arguments, kept ready because calls are hot.
    _geometry: tuple[int, int, int, int]

    def __new__(
        cls,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        config: IntxConfig,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        transposed: bool = False,
        input_scales: Tensor | None = None,
    ) -> "IntxTensor":
        height, width = shape[-2:]
        rows, columns = (width, height) if transposed else (height, width)
        strides = (max(height * width, 1), max(width, 1), 1)[-len(shape) :]
        self = subclass.make_wrapper(cls, shape, strides, dtype, codes.device)
        self.codes, self.scales, self.zeros, self.input_scales = codes, scales, zeros, input_scales
        self.config, self.transposed = config, transposed
        self._geometry = (config.bits, config.group_size or 0, rows, columns)
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def from_float(
        cls,
        weight: Tensor,
        config: IntxConfig,
        transposed: bool = False,
        *,
        name: str = "weight",
        input_scales: Tensor | None = None,
    ) -> "IntxTensor":
        """Quantize an [outputs, inputs] matrix, or with ``transposed`` an [inputs, outputs] one, or a stack.

        ``name`` is what errors call it. A meta tensor gives a meta result. A config with ``rotate`` needs
        ``input_scales``, which :func:`quantize_` finds by calibration.
        """
        if weight.ndim not in (2, 3) or weight.dtype not in COMPUTE_DTYPES:
            raise ValueError(
                f"only float32, bfloat16 and float16 matrices can be quantized, but {name!r} is "
                f"{weight.dtype} with shape {tuple(weight.shape)}"
            )
        if isinstance(weight, IntxTensor):
            raise ValueError(f"{name!r} is already quantized; start again from the float checkpoint")
        if config.rotate and input_scales is None:
            raise needs_calibration()
        result = cls.blank(weight, config, transposed, input_scales)
        if weight.numel() and not weight.is_meta:
            for packed, matrix in zip(result.matrices(), as_matrices(weight, transposed), strict=True):
                for rows in row_slices(*matrix.shape):
                    packed.round_rows(rows, matrix[rows], name)
        return result

    @classmethod
    def blank(
        cls, like: Tensor, config: IntxConfig, transposed: bool = False, input_scales: Tensor | None = None
    ) -> "IntxTensor":
        """All-zero weights with the shape, dtype and device of ``like``, for :meth:`fill_rows`."""
        parts: dict[str, Any] = dict.fromkeys(PARTS)
        for name, (shape, dtype) in describe_parts(config, tuple(like.shape), transposed).items():
            parts[name] = torch.full(shape, name == "input_scales", dtype=dtype, device=like.device)
        if input_scales is not None:
            if not config.rotate or not bool((input_scales.isfinite() & (input_scales != 0)).all()):
                raise ValueError("input_scales go with IntxConfig(rotate=True), and must be finite and not 0")
            parts["input_scales"].copy_(input_scales.detach())
        return cls(config=config, shape=tuple(like.shape), dtype=like.dtype, transposed=transposed, **parts)

    def round_rows(self, rows: slice, values: Tensor, name: str) -> None:
        """Quantize float values into output rows that start at a block boundary."""
        values = finite_float32(values, name)
        if self.input_scales is not None:
            values = finite_float32(rotation.rotate_weight(values, self.input_scales), name)
        self.fill_rows(rows, *rounding.round_rows(values, self.config))

    def fill_rows(self, rows: slice, codes: Tensor, grid: rounding.Grid) -> None:
        """Pack int8 codes and their grid into output rows that start at a block boundary."""
        zeros = grid.zeros.to(torch.int8) if self.config.zero_point else None
        packed = packing.pack(codes, grid.scales.to(self.config.scale_dtype), zeros, *self._geometry[:2])
        first = rows.start // packing.BLOCK_ROWS
        for whole, part in zip((self.codes, self.scales, self.zeros), packed, strict=True):
            if whole is not None and part is not None:
                whole[first : first + len(part)] = part

    def matrix(self, index: int) -> "IntxTensor":
        """One matrix of a stack, on the same memory."""
        return self._remade(lambda part: part[index])

    def matrices(self) -> list["IntxTensor"]:
        """The matrices of a stack, or just this one."""
        return [self] if self.codes.ndim == 3 else [self.matrix(i) for i in range(len(self.codes))]

    def outputs(self, rows: slice) -> "IntxTensor":
        """A run of output rows that starts at a block boundary, on the same memory."""
        parts = packing.blocks_of(rows, self.codes, self.scales, self.zeros)
        shape = (rows.stop - rows.start, self._geometry[3])[:: -1 if self.transposed else 1]
        return IntxTensor(*parts, self.config, shape, self.dtype, self.transposed, self.input_scales)

    def unpack(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The int8 codes as [outputs, inputs], and the scales and zero points as [outputs, groups]."""
        return packing.unpack(self.codes, self.scales, self.zeros, *self._geometry)

    def dequantize(self) -> Tensor:
        """The float values that the codes stand for, in this tensor's shape and dtype."""
        if type(self.codes) is not Tensor or self.codes.is_meta or torch.compiler.is_compiling():
            if self.codes.ndim > 3:
                return torch.stack([matrix.dequantize() for matrix in self.matrices()])
            values = self._restored(
                reference.dequantize(self.codes, self.scales, self.zeros, *self._geometry)
            )
            return (values.T if self.transposed else values).to(self.dtype).contiguous()
        result = torch.empty(self.shape, dtype=self.dtype, device=self.codes.device)
        for packed, matrix in zip(self.matrices(), as_matrices(result, self.transposed), strict=True):
            for rows, values in packed.bands():
                matrix[rows] = values
        return result

    def bands(self) -> Iterator[tuple[slice, Tensor]]:
        """Runs of a matrix's output rows, each with its values in float32."""
        for rows, values in reference.bands(self.codes, self.scales, self.zeros, *self._geometry):
            yield rows, self._restored(values)

    def _restored(self, values: Tensor) -> Tensor:
        return values if self.input_scales is None else rotation.restore_weight(values, self.input_scales)

    def look_up(self, indices: Tensor) -> Tensor:
        """Output rows of a matrix in float32, without unpacking the rest."""
        return ops.embedding(indices, self.codes, self.scales, self.zeros, *self._geometry, self.input_scales)

    def dequantize_rows(self, rows: slice) -> Tensor:
        """A run of output rows in float32, without unpacking the rest."""
        return self.look_up(torch.arange(rows.start, rows.stop, device=self.codes.device))

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The bytes that its codes, scales, zero points and input scales take."""
        return sum(part.nbytes for part in self.parts().values())

    def parts(self) -> dict[str, Tensor]:
        """The plain tensors that it is made of, by attribute."""
        return {name: part for name in PARTS if (part := getattr(self, name)) is not None}

    def _remade(
        self, change: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None, flip: bool = False
    ) -> "IntxTensor":
        parts = {name: change(part) for name, part in self.parts().items()}
        context = (self.config, self._geometry[2:], dtype or self.dtype, self.transposed != flip)
        return IntxTensor.__tensor_unflatten__(parts, context, None, None)

    def __repr__(self) -> str:  # type: ignore[override]
        device = "" if self.device.type == "cpu" else f", device='{self.device}'"
        return (
            f"IntxTensor(shape={tuple(self.shape)}, {self.config}, dtype={self.dtype}{device}, "
            f"{self.nbytes:,} bytes)"
        )

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        from torchstow.quant import stored

        # The versioned plain form, so that a pickle does not depend on this class's attributes.
        return stored.decode, ({**stored.encode(self), "parameter": isinstance(self, torch.nn.Parameter)},)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        from copy import deepcopy

        twin = self._remade(lambda part: deepcopy(part, memo))
        return torch.nn.Parameter(twin, False) if isinstance(self, torch.nn.Parameter) else twin

    # The methods by which torch.compile and torch.export see through the wrapper.

    def _stable_hash_for_caching(self) -> str:
        return repr((self.__tensor_flatten__(), self.device, [p.stride() for p in self.parts().values()]))

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return list(self.parts()), (self.config, self._geometry[2:], self.dtype, self.transposed)

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], context: tuple[Any, ...], size: Any, stride: Any
    ) -> "IntxTensor":
        config, shape, dtype, transposed = context
        codes, scales, zeros, input_scales = parts["codes"], parts["scales"], *map(parts.get, PARTS[2:])
        shape = (*codes.shape[:-3], *(shape[::-1] if transposed else shape))
        return IntxTensor(codes, scales, zeros, config, shape, dtype, transposed, input_scales)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # With overrides still on, so that an input of another subclass sees the op.
        if func is F.linear and len(args) == 3 and (result := FUNCTIONS[func](*args)) is not None:
            return result
        kwargs = kwargs or {}
        with subclass.plain_calls():
            handler = FUNCTIONS.get(func)
            result = None if handler is None else handler(*args, **kwargs)
            result = func(*args, **kwargs) if result is None else result
            return result if torch.compiler.is_compiling() else guarded(result)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # A view must be the same kind of tensor as its base, whatever mode the caller is in.
        with subclass.inference_like(args[0] if func.is_view else None):
            handler = OPERATORS.get(func)
            result = None if handler is None else handler(*args, **kwargs)
            if result is None:
                # Inference mode hands over composite operators, such as `to`, whole.
                result = func.decompose(*args, **kwargs)
            return _on_floats(func, args, kwargs) if result is NotImplemented else result


def _on_floats(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if any(isinstance(target, IntxTensor) for target in subclass.written_by(func, args, kwargs)):
        raise read_only(str(func))

    def as_float(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [as_float(item) for item in value]
        if not isinstance(value, IntxTensor):
            return value
        return mark_copy(value.dequantize()) if func.is_view else value.dequantize()

    return func(*as_float(args), **{name: as_float(value) for name, value in kwargs.items()})


# How mixture-of-experts layers use a quantized stack of matrices, without unpacking all of it.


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


def set_requires_grad(weight: IntxTensor, requires_grad: bool = True) -> Tensor:
    """The flag of a quantized weight stays off. With it on, ``torch.export`` would fail."""
    # ``nn.Parameter(weight)`` asks too, before the weight is a parameter, as in ``load_state_dict``.
    if requires_grad and isinstance(weight, nn.Parameter):
        warn(
            "A quantized weight can't be trained, so its requires_grad stays False. To train a layer, leave "
            "it out of the recipe, as in {'*': config, 'head': None}, or give it a float weight again with "
            "torchstow.dequantize_(layer)."
        )
    return weight


def set_data(weight: Tensor, value: Tensor) -> Tensor:
    """PyTorch would change the wrapper, and keep the old codes."""
    if not (
        isinstance(weight, nn.Parameter) and isinstance(value, IntxTensor) and weight.shape == value.shape
    ):
        raise read_only("assigning to .data")
    with torch.inference_mode(weight.is_inference()):
        torch.utils.swap_tensors(weight, nn.Parameter(value, requires_grad=False))
    return weight


# What PyTorch's functions and operators do with an `IntxTensor`.
#
# A handler returns None where it does not apply. The call then goes one level down: from a function to the
# operators it is made of, and from an operator to the same operator on dequantized weights.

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
    if not before and (matrices := gather(weight, last)) is not None:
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
    raise RuntimeError(
        "A quantized weight has no float storage, so this saver can't write it. Use torchstow.save. Or, for "
        "a transformers model, call torchstow.hf.quantize_(model) once: that keeps the weights as they are, "
        "and lets save_pretrained write them."
    )


FUNCTIONS |= {
    F.linear: _linear,
    F.embedding: _embedding,
    torch.addmm: _addmm,
    torch.matmul: _matmul,
    Tensor.matmul: _matmul,
    F.multi_head_attention_forward: _attention,
    subclass.GROUPED_MM_FUNCTION: grouped_product,
    torch.bmm: lambda *args, **options: None if options else batched_product(*args),
    torch.equal: _equal,
    Tensor.storage: _storage,  # which safetensors tries next
    Tensor.__setitem__: _set_item,
    # The first operator on any subclass makes PyTorch import 40 MB of modules. Loading needs only this one.
    Tensor.detach: lambda self: self._remade(torch.detach),
    Tensor.requires_grad_: set_requires_grad,
    Tensor.requires_grad.__set__: set_requires_grad,  # type: ignore[attr-defined]
    Tensor.data_ptr: lambda self: 0,
    # These reach for memory, or write through a view of their own, where no operator of ours would see it.
    **{
        getattr(Tensor, name): _refuse(name) for name in ("apply_", "map_", "map2_", "set_", "fill_diagonal_")
    },
    Tensor.share_memory_: _share_memory,
    Tensor.is_shared: lambda self: self.codes.is_shared(),
    Tensor.data.__set__: set_data,  # type: ignore[attr-defined]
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
    aten.select.int: _select,
    aten.slice.Tensor: _slice,
    aten.index.Tensor: _index,
    aten.index_select.default: _index_select,
    aten.t.default: lambda self: _transpose(self) if self.ndim == 2 else None,
    subclass.GROUPED_MM: grouped_product,
    aten.transpose.int: _transpose,
    aten.permute.default: _permute,
    subclass.TO_COPY: _to_copy,
    aten.copy_.default: _copy,
}

subclass.refuse_as_data(
    IntxTensor,
    "A quantized weight can't be another tensor's .data. Replace the parameter, as in "
    "layer.weight = nn.Parameter(weight), or assign weight.dequantize().",
)
