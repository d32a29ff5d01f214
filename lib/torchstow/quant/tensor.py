"""``IntxTensor``: a packed weight that stands wherever its float matrix stood."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchstow._private import subclass
from torchstow.errors import PrecisionError
from torchstow.quant import ops, packing, rotation, rounding
from torchstow.quant.backends import direct, reference
from torchstow.quant.config import COMPUTE_DTYPES, IntxConfig, needs_calibration
from torchstow.quant.packing import row_slices
from torchstow.views.snapshots import guarded, mark_copy, read_only

__all__ = ["IntxTensor"]

#: Handlers for ``__torch_function__`` and ``__torch_dispatch__``. :mod:`torchstow.quant.handlers` adds them.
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

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    input_scales: Tensor | None
    config: IntxConfig
    transposed: bool
    # bits, group size, rows, columns: the ops' trailing arguments, kept ready because calls are hot.
    _geometry: tuple[int, int, int, int]
    _direct_call: Callable[..., Tensor] | None  # the function that kernels/direct.cpp may answer for it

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
        *stack, height, width = shape
        rows, columns = (width, height) if transposed else (height, width)
        strides = (max(height * width, 1), max(width, 1), 1)[-len(shape) :]
        self = subclass.make_wrapper(cls, shape, strides, dtype, codes.device)
        self.codes, self.scales, self.zeros, self.input_scales = codes, scales, zeros, input_scales
        self.config, self.transposed = config, transposed
        self._geometry = (config.bits, config.group_size or 0, rows, columns)
        self._direct_call = None if config.weight_only or stack else torch.addmm if transposed else F.linear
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
    @direct.in_front_of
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
