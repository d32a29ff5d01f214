"""``IntxTensor``: a packed weight that stands wherever its float matrix stood."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchstow._private import subclass
from torchstow.errors import PrecisionError
from torchstow.quant import ops, packing, rounding
from torchstow.quant.backends import direct, reference
from torchstow.quant.config import COMPUTE_DTYPES, IntxConfig
from torchstow.views.snapshots import guarded, mark_copy, read_only

__all__ = ["IntxTensor"]

#: Handlers for ``__torch_function__`` and ``__torch_dispatch__``. :mod:`torchstow.quant.handlers` adds them.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}
OPERATORS: dict[Any, Callable[..., Any]] = {}

# Weights are worked on in slices of about this many values, which stay in cache and bound memory.
_SLICE = 1 << 18


def row_slices(rows: int, columns: int, values: int = _SLICE) -> Iterator[slice]:
    """Cut a matrix into runs of whole row blocks, each of about ``values`` values."""
    step = max(1, values // max(1, columns) // packing.BLOCK_ROWS) * packing.BLOCK_ROWS
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def finite_float32(values: Tensor, name: str) -> Tensor:
    """``values`` as contiguous float32, refused by name if any is NaN or infinite."""
    values = values.detach().float().contiguous()
    if values.numel() and not all(bound.isfinite() for bound in torch.aminmax(values)):
        raise PrecisionError(
            f"{name!r} holds NaN or infinite values, which cannot be quantized. Use a checkpoint from "
            f"before they appeared, or leave this weight in float."
        )
    return values


class IntxTensor(Tensor):
    """A quantized matrix that reports the shape and dtype of the float one it replaces.

    Linear layers, ``addmm`` and embedding lookups run on the packed bytes. Any other operation that only
    reads it sees a temporary :meth:`dequantize` copy, and writing into it, or into a view of it, is an
    error. Make one with :func:`quantize_` or :meth:`from_float`.

    Attributes:
        codes: The bit-packed codes, as uint8.
        scales: One scale per group, in the same blocked order.
        zeros: One int8 zero point per group, or ``None``.
        config: The :class:`IntxConfig` it was made with.
        transposed: Whether its shape is [inputs, outputs], as in GPT-2, rather than [outputs, inputs].

    >>> weight = IntxTensor.from_float(torch.ones(64, 128), IntxConfig(bits=4))
    >>> weight
    IntxTensor(shape=(64, 128), 4-bit, group 32, dtype=torch.float32, 4,608 bytes)
    >>> weight.dequantize().unique()
    tensor([1.])
    """

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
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
        shape: tuple[int, int],
        dtype: torch.dtype,
        transposed: bool = False,
    ) -> "IntxTensor":
        rows, columns = shape[::-1] if transposed else shape
        self = subclass.make_wrapper(cls, shape, (max(shape[1], 1), 1), dtype, codes.device)
        self.codes, self.scales, self.zeros = codes, scales, zeros
        self.config, self.transposed = config, transposed
        self._geometry = (config.bits, config.group_size or 0, rows, columns)
        self._direct_call = None if config.weight_only else torch.addmm if transposed else F.linear
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def from_float(
        cls, weight: Tensor, config: IntxConfig, transposed: bool = False, *, name: str = "weight"
    ) -> "IntxTensor":
        """Quantize an [outputs, inputs] matrix, or with ``transposed`` an [inputs, outputs] one.

        ``name`` is what errors call it. A meta tensor gives a meta result.
        """
        if weight.ndim != 2 or weight.dtype not in COMPUTE_DTYPES:
            raise ValueError(
                f"only float32, bfloat16 and float16 matrices can be quantized, but {name!r} is "
                f"{weight.dtype} with shape {tuple(weight.shape)}"
            )
        if isinstance(weight, IntxTensor):
            raise ValueError(f"{name!r} is already quantized; start again from the float checkpoint")
        result = cls.blank(weight, config, transposed)
        if weight.numel() and not weight.is_meta:
            matrix = weight.detach().T if transposed else weight.detach()
            for rows in row_slices(*matrix.shape):
                result.round_rows(rows, matrix[rows], name)
        return result

    @classmethod
    def blank(cls, like: Tensor, config: IntxConfig, transposed: bool = False) -> "IntxTensor":
        """All-zero weights with the shape, dtype and device of ``like``, for :meth:`fill_rows`."""
        height, width = like.shape
        rows, columns = (width, height) if transposed else (height, width)
        codes, scales = packing.packed_shapes(rows, columns, config.bits, config.group_size or 0)
        return cls(
            torch.zeros(codes, dtype=torch.uint8, device=like.device),
            torch.zeros(scales, dtype=config.scale_dtype, device=like.device),
            torch.zeros(scales, dtype=torch.int8, device=like.device) if config.zero_point else None,
            config,
            (height, width),
            like.dtype,
            transposed,
        )

    def round_rows(self, rows: slice, values: Tensor, name: str) -> None:
        """Quantize float values into output rows that start at a block boundary."""
        self.fill_rows(rows, *rounding.round_rows(finite_float32(values, name), self.config))

    def fill_rows(self, rows: slice, codes: Tensor, grid: rounding.Grid) -> None:
        """Pack int8 codes and their grid into output rows that start at a block boundary."""
        zeros = grid.zeros.to(torch.int8) if self.config.zero_point else None
        packed = packing.pack(codes, grid.scales.to(self.config.scale_dtype), zeros, *self._geometry[:2])
        first = rows.start // packing.BLOCK_ROWS
        for whole, part in zip((self.codes, self.scales, self.zeros), packed, strict=True):
            if whole is not None and part is not None:
                whole[first : first + len(part)] = part

    def unpack(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The int8 codes as [outputs, inputs], and the scales and zero points as [outputs, groups]."""
        return packing.unpack(self.codes, self.scales, self.zeros, *self._geometry)

    def dequantize(self) -> Tensor:
        """The float matrix that the codes stand for, in this tensor's shape and dtype."""
        if type(self.codes) is not Tensor or self.codes.is_meta or torch.compiler.is_compiling():
            matrix = reference.dequantize(self.codes, self.scales, self.zeros, *self._geometry).to(self.dtype)
            return (matrix.T if self.transposed else matrix).contiguous()
        result = torch.empty(self.shape, dtype=self.dtype, device=self.codes.device)
        for (
            rows,
            values,
        ) in self.bands():  # unpacking all at once would take several times the result's memory
            (result.T if self.transposed else result)[rows] = values
        return result

    def bands(self) -> Iterator[tuple[slice, Tensor]]:
        """Runs of output rows, each with its values in float32."""
        bits, group_size, height, width = self._geometry
        for rows in row_slices(height, width, _SLICE if self.codes.is_cpu else 64 * _SLICE):
            blocks = slice(rows.start // packing.BLOCK_ROWS, -(-rows.stop // packing.BLOCK_ROWS))
            parts = (
                self.codes[blocks],
                self.scales[blocks],
                None if self.zeros is None else self.zeros[blocks],
            )
            yield rows, reference.dequantize(*parts, bits, group_size, rows.stop - rows.start, width)

    def dequantize_rows(self, rows: slice) -> Tensor:
        """A run of output rows in float32, without unpacking the rest."""
        indices = torch.arange(rows.start, rows.stop, device=self.codes.device)
        return ops.embedding(indices, self.codes, self.scales, self.zeros, *self._geometry)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The bytes really held: codes, scales and zero points."""
        return sum(part.nbytes for part in self._parts().values())

    def _parts(self) -> dict[str, Tensor]:
        parts = {"codes": self.codes, "scales": self.scales}
        return parts if self.zeros is None else {**parts, "zeros": self.zeros}

    def _remade(
        self, change: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None, flip: bool = False
    ) -> "IntxTensor":
        zeros = None if self.zeros is None else change(self.zeros)
        transposed = self.transposed != flip
        rows, columns = self._geometry[2:]
        shape = (columns, rows) if transposed else (rows, columns)
        return IntxTensor(
            change(self.codes),
            change(self.scales),
            zeros,
            self.config,
            shape,
            dtype or self.dtype,
            transposed,
        )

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
        return repr((self.__tensor_flatten__(), self.device, [p.stride() for p in self._parts().values()]))

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return list(self._parts()), (self.config, self._geometry[2:], self.dtype, self.transposed)

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], context: tuple[Any, ...], size: Any, stride: Any
    ) -> "IntxTensor":
        config, shape, dtype, transposed = context
        shape = shape[::-1] if transposed else shape
        return IntxTensor(
            parts["codes"], parts["scales"], parts.get("zeros"), config, shape, dtype, transposed
        )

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
