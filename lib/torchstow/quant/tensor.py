"""``IntxTensor``, a packed weight that stands wherever the float one stood, and its handlers.

A call goes down through three levels, and stops at the first that answers. A handler answers None to pass.

1. ``__torch_function__`` sees what the user called, such as ``F.linear``.
2. ``__torch_dispatch__`` sees the ATen operators which that is made of, below autograd.
3. An operator with no handler runs on a float copy, unless it would write into the weight.
"""

import copy
import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, TypeGuard, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchstow._torch import subclass
from torchstow.errors import PrecisionError, warn
from torchstow.quant import ops, packing, rotation, rounding
from torchstow.quant.backends import reference
from torchstow.quant.config import COMPUTE_DTYPES, FLOAT_DTYPES, IntxConfig, needs_calibration
from torchstow.quant.windows import windows
from torchstow.tensors.kinds import identity
from torchstow.tensors.snapshots import guarded, mark_copy, read_only

__all__ = ["IntxTensor"]

aten = torch.ops.aten
Handler = TypeVar("Handler", bound=Callable[..., Any])

#: For each function and operator that a quantized weight does something special for, what it does.
_HANDLERS: dict[Any, Callable[..., Any]] = {}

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


def as_matrices(weight: Tensor, transposed: bool, flattened: bool = False) -> list[Tensor]:
    """A float weight as the [outputs, inputs] matrices that are packed: one, or each of a stack."""
    if flattened:
        return [weight.detach().flatten(1)]
    weight = weight.detach().mT if transposed else weight.detach()
    return [weight] if weight.ndim == 2 else list(weight)


def matrix_shape(shape: tuple[int, ...], transposed: bool, flattened: bool = False) -> tuple[int, ...]:
    """The rows and columns that a weight is packed as. For a stack, the number of matrices comes first.

    >>> matrix_shape((64, 3, 7, 7), transposed=False, flattened=True)
    (64, 147)
    """
    if flattened:
        return shape[0], math.prod(shape[1:])
    return (*shape[:-2], shape[-1], shape[-2]) if transposed else tuple(shape)


def is_packable(ndim: int, transposed: bool, flattened: bool) -> bool:
    """Whether it is a matrix, a stack of them, or the filters of a 1-D to 3-D convolution."""
    return ndim in (3, 4, 5) and not transposed if flattened else ndim in (2, 3)


def describe_parts(
    config: IntxConfig, shape: tuple[int, ...], transposed: bool, flattened: bool = False
) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """The shape and dtype of each part of a quantized weight."""
    *stack, rows, columns = matrix_shape(shape, transposed, flattened)
    codes, scales = packing.packed_shapes(rows, columns, config.bits, config.group_size or 0)
    parts = {"codes": ((*stack, *codes), torch.uint8), "scales": ((*stack, *scales), config.scale_dtype)}
    if config.zero_point:
        parts["zeros"] = (*stack, *scales), torch.int8
    if config.rotate:
        parts["input_scales"] = (*stack, columns), torch.float32
    return parts


class IntxTensor(Tensor):
    """A quantized weight that reports the shape and dtype of the float one it replaces.

    Linear layers, ``addmm`` and embedding lookups run on the packed bytes. Any other operation that only
    reads it sees a temporary :meth:`dequantize` copy, and writing into it, or into a view of it, is an
    error. Make one with :func:`quantize_` or :meth:`from_float`.

    With three dimensions it is a stack of matrices, such as a layer's experts. Its parts then have the same
    first dimension, and indexing it gives a quantized matrix.

    A convolution's weight is packed as the matrix ``weight.flatten(1)``, with a filter in each row.
    Convolutions and recurrent layers unpack their weights at each call, and compute in float.

    Attributes:
        codes: The bit-packed codes, as uint8, in blocks of 16 outputs. :meth:`unpack` gives plain rows.
        scales: One scale per group, in the same blocks.
        zeros: One int8 zero point per group, or ``None``.
        input_scales: For a rotated weight, a float32 scale for each input. Otherwise ``None``.
        config: The :class:`IntxConfig` it was made with.
        transposed: Whether its shape is [inputs, outputs], as in GPT-2, rather than [outputs, inputs].
        flattened: Whether it is a convolution's weight.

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
    flattened: bool
    # bits, group size, rows, columns: the sizes that the operators take.
    _geometry: tuple[int, int, int, int]

    def __new__(cls, *args: Any, **kwargs: Any) -> "IntxTensor":
        if "requires_grad" not in kwargs:
            return cls._from_parts(*args, **kwargs)
        # This is nn.Parameter's signature. Libraries move a parameter by calling its type with it.
        if not isinstance(args[0], IntxTensor):
            raise TypeError("To quantize a float tensor, use IntxTensor.from_float(tensor, config).")
        return nn.Parameter(args[0], requires_grad=False)  # type: ignore[return-value]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def _from_parts(
        cls,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        config: IntxConfig,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        transposed: bool = False,
        input_scales: Tensor | None = None,
        flattened: bool = False,
    ) -> "IntxTensor":
        rows, columns = matrix_shape(shape, transposed, flattened)[-2:]
        strides = tuple(max(math.prod(shape[dim + 1 :]), 1) for dim in range(len(shape)))
        self = subclass.make_wrapper(cls, shape, strides, dtype, codes.device)
        self.codes, self.scales, self.zeros, self.input_scales = codes, scales, zeros, input_scales
        self.config, self.transposed, self.flattened = config, transposed, flattened
        self._geometry = (config.bits, config.group_size or 0, rows, columns)
        return self

    @classmethod
    def from_float(
        cls,
        weight: Tensor,
        config: IntxConfig,
        transposed: bool = False,
        flattened: bool = False,
        *,
        name: str = "weight",
        input_scales: Tensor | None = None,
    ) -> "IntxTensor":
        """Quantize an [outputs, inputs] matrix, or with ``transposed`` an [inputs, outputs] one, or a stack.

        Four or five dimensions are a convolution's weight, and so are three with ``flattened``. ``name`` is
        what errors call it. A meta tensor gives a meta result. A config with ``rotate`` needs
        ``input_scales``, which :func:`quantize_` finds by calibration.
        """
        flattened = flattened or weight.ndim > 3
        if not is_packable(weight.ndim, transposed, flattened) or weight.dtype not in COMPUTE_DTYPES:
            raise ValueError(
                f"only float32, bfloat16 and float16 matrices can be quantized, or a convolution's filters "
                f"without transposed=True, but {name!r} is {weight.dtype} with shape {tuple(weight.shape)}"
            )
        if isinstance(weight, IntxTensor):
            raise ValueError(f"{name!r} is already quantized; start again from the float checkpoint")
        if config.rotate and input_scales is None:
            raise needs_calibration()
        result = cls.blank(weight, config, transposed, flattened, input_scales=input_scales)
        if weight.numel() and not weight.is_meta:
            for packed, matrix in result.beside(weight):
                for rows in packing.row_slices(*matrix.shape):
                    packed.round_rows(rows, matrix[rows], name)
        return result

    @classmethod
    def blank(
        cls,
        like: Tensor,
        config: IntxConfig,
        transposed: bool = False,
        flattened: bool = False,
        *,
        input_scales: Tensor | None = None,
    ) -> "IntxTensor":
        """All-zero weights with the shape, dtype and device of ``like``, for :meth:`fill_rows`."""
        parts: dict[str, Any] = dict.fromkeys(PARTS)
        for name, (shape, dtype) in describe_parts(config, tuple(like.shape), transposed, flattened).items():
            parts[name] = torch.full(shape, name == "input_scales", dtype=dtype, device=like.device)
        if input_scales is not None:
            if not config.rotate or not bool((input_scales.isfinite() & (input_scales != 0)).all()):
                raise ValueError("input_scales go with IntxConfig(rotate=True), and must be finite and not 0")
            parts["input_scales"].copy_(input_scales.detach())
        layout = {"transposed": transposed, "flattened": flattened}
        return cls(config=config, shape=tuple(like.shape), dtype=like.dtype, **layout, **parts)

    def round_rows(self, rows: slice, values: Tensor, name: str) -> None:
        """Quantize float values into output rows that start at a block boundary."""
        values = finite_float32(values, name)
        if self.input_scales is not None:
            values = finite_float32(rotation.rotate_weight(values, self.input_scales), name)
        self.fill_rows(rows, *rounding.round_rows(values, self.config))

    def fill_rows(self, rows: slice, codes: Tensor, grid: rounding.Grid) -> None:
        """Pack signed codes and their grid into output rows that start at a block boundary."""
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
        """The matrices of a stack, or the one that holds a convolution's filters, or just this one."""
        if self.flattened:
            return [self.outputs(slice(0, self._geometry[2]))]
        return [self] if self.codes.ndim == 3 else [self.matrix(i) for i in range(len(self.codes))]

    def beside(self, values: Tensor) -> Iterator[tuple["IntxTensor", Tensor]]:
        """Each of its matrices, with the [outputs, inputs] floats that ``values`` has in that place."""
        return zip(self.matrices(), as_matrices(values, self.transposed, self.flattened), strict=True)

    def outputs(self, rows: slice) -> "IntxTensor":
        """A run of output rows that starts at a block boundary, on the same memory."""
        parts = packing.blocks_of(rows, self.codes, self.scales, self.zeros)
        shape = (rows.stop - rows.start, self._geometry[3])[:: -1 if self.transposed else 1]
        return IntxTensor(*parts, self.config, shape, self.dtype, self.transposed, self.input_scales)

    def unpack(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The signed codes as [outputs, inputs], and the scales and zero points as [outputs, groups]."""
        return packing.unpack(self.codes, self.scales, self.zeros, *self._geometry)

    def dequantize(self) -> Tensor:
        """The float values that the codes stand for, in this tensor's shape and dtype."""
        if self.flattened:
            return self._at_once()
        if type(self.codes) is not Tensor or self.codes.is_meta or torch.compiler.is_compiling():
            if self.codes.ndim > 3:
                return torch.stack([matrix.dequantize() for matrix in self.matrices()])
            values = self._restored(
                reference.dequantize(self.codes, self.scales, self.zeros, *self._geometry)
            )
            return (values.T if self.transposed else values).to(self.dtype).contiguous()
        result = torch.empty(self.shape, dtype=self.dtype, device=self.codes.device)
        for packed, matrix in self.beside(result):
            for rows, values in packed.bands():
                matrix[rows] = values
        return result

    def _at_once(self) -> Tensor:
        """All values from one call of the kernel. That is quickest, but takes float32's memory."""
        values = self.dequantize_rows(slice(0, self._geometry[2]))
        return (values.T.contiguous() if self.transposed else values.view(self.shape)).to(self.dtype)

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
        context = (self.config, self._sizes(), dtype or self.dtype, self.transposed != flip)
        return IntxTensor.__tensor_unflatten__(parts, context, None, None)

    def _sizes(self) -> tuple[int, ...]:
        """What its parts don't tell of its shape: a matrix's rows and columns, or all of a convolution's."""
        return tuple(self.shape) if self.flattened else self._geometry[2:]

    def __repr__(self) -> str:  # type: ignore[override]
        device = "" if self.device.type == "cpu" else f", device='{self.device}'"
        return (
            f"IntxTensor(shape={tuple(self.shape)}, {self.config}, dtype={self.dtype}{device}, "
            f"{self.nbytes:,} bytes)"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:  # pickling is in stored.py
        twin = self._remade(lambda part: copy.deepcopy(part, memo))
        return nn.Parameter(twin, False) if isinstance(self, nn.Parameter) else twin

    # The methods by which torch.compile and torch.export see through the wrapper.

    def _stable_hash_for_caching(self) -> str:
        return repr((self.__tensor_flatten__(), self.device, [p.stride() for p in self.parts().values()]))

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return list(self.parts()), (self.config, self._sizes(), self.dtype, self.transposed)

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], context: tuple[Any, ...], size: Any, stride: Any
    ) -> "IntxTensor":
        config, sizes, dtype, transposed = context
        codes, scales, zeros, input_scales = parts["codes"], parts["scales"], *map(parts.get, PARTS[2:])
        shape = (*codes.shape[:-3], *(sizes[::-1] if transposed else sizes))
        flattened = len(sizes) > 2
        return IntxTensor(codes, scales, zeros, config, shape, dtype, transposed, input_scales, flattened)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # With overrides still on, so that an input of another subclass sees the op.
        if func is F.linear and len(args) == 3 and (result := _linear(*args)) is not None:
            return result
        kwargs = kwargs or {}
        with subclass.plain_calls():
            handler = _HANDLERS.get(func)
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
            handler = _HANDLERS.get(func)
            result = None if handler is None else handler(*args, **kwargs)
            if result is None:
                # Inference mode hands over composite operators, such as `to`, whole.
                result = func.decompose(*args, **kwargs)
            return _on_floats(func, args, kwargs) if result is NotImplemented else result


subclass.trace_only_inline(IntxTensor.__torch_function__)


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


def implements(*functions: Any) -> Callable[[Handler], Handler]:
    """Register a handler for these functions and operators."""

    def register(handler: Handler) -> Handler:
        _HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


# Products


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor | None:
    """The linear operator, if ``weight`` is a packed matrix whose inputs are those of ``x``."""
    if not isinstance(weight, IntxTensor) or isinstance(x, IntxTensor):
        return None
    if weight.transposed != transposed or weight.codes.ndim > 3 or weight.flattened:
        return None
    if x.dtype in COMPUTE_DTYPES and ops.autocasts(x):
        dtype = torch.get_autocast_dtype(x.device.type)
        x, bias = x.to(dtype), None if bias is None else bias.to(dtype)
    fused = bias is None or bias.shape == weight._geometry[2:3]  # the operator adds one bias per output
    packed, sizes = (weight.codes, weight.scales, weight.zeros), weight._geometry
    y = ops.linear(
        x, *packed, bias if fused else None, *sizes, weight.input_scales, weight.config.weight_only
    )
    return y if fused or bias is None else y + bias


@implements(F.linear, aten.linear.default)
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    return _product(input, weight, bias, transposed=False)


@implements(torch.matmul, Tensor.matmul, aten.matmul.default)
def _matmul(input: Tensor, other: Tensor, **options: Any) -> Tensor | None:
    return None if options else _product(input, other, None, transposed=True)


@implements(torch.addmm, aten.addmm.default)
def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **options: Any) -> Tensor | None:
    return None if options else _product(mat1, mat2, input, transposed=True)


@implements(aten.mm.default)
def _mm(x: Tensor, weight: Tensor) -> Tensor | None:
    """Autograd's own backward pass comes here, and sums over the weight's outputs."""
    if not isinstance(weight, IntxTensor) or isinstance(x, IntxTensor) or weight.transposed:
        return _matmul(x, weight)
    if not x.ndim == weight.ndim == 2 or (x.shape[1], x.dtype) != (weight.shape[0], weight.dtype):
        return None
    packed = (weight.codes, weight.scales, weight.zeros)
    return ops.linear_backward(x, *packed, *weight._geometry, weight.input_scales)


@implements(F.multi_head_attention_forward)
def _attention(*args: Any, **options: Any) -> Any:
    """Cross-attention splits its input projection in three, which would unpack it. Give it packed thirds."""
    query, key, value, width, _, weight = args[:6]
    if not isinstance(weight, IntxTensor) or width % packing.BLOCK_ROWS or (query is key and key is value):
        return None
    for i, letter in enumerate("qkv"):
        options[f"{letter}_proj_weight"] = weight.outputs(slice(i * width, (i + 1) * width))
    options["use_separate_proj_weight"] = True
    return F.multi_head_attention_forward(*args, **options)


# Convolutions and recurrent layers, which use each weight many times in a call, and so unpack it first

_CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d)
_CACHED = 1 << 20  # unpacked values that stay in the CPU's cache until they are used


def _convolve(convolution: Callable[..., Tensor], *args: Any, **options: Any) -> Tensor | None:
    if len(args) < 2 or not isinstance(args[1], IntxTensor):
        return None
    if torch.is_grad_enabled() and args[0].requires_grad:
        return None  # one level down, autograd keeps the packed weight and not its float copy
    x, weight, *rest = args
    small = x.is_cpu and not torch.compiler.is_compiling() and 0 < x.numel() < weight.numel()
    in_one_group = len(rest) == 5 and rest[-1] == 1  # a module passes all its arguments by position
    if small and in_one_group and weight.flattened and convolution in _CONVOLUTIONS:
        return _convolve_small_input(convolution, x, weight, *rest)
    return convolution(x, weight.dequantize(), *rest, **options)


def _convolve_small_input(
    convolution: Callable[..., Tensor], x: Tensor, weight: IntxTensor, bias: Tensor | None, *how: Any
) -> Tensor:
    """Where the weight is larger than the input, writing it all to memory would take much of the time."""
    (rows, channels, *kernel), sizes = weight.shape, weight._geometry
    fits = x.ndim == weight.ndim and x.shape[1] == channels and x.dtype == weight.dtype
    fits = fits and all(map(operator.ge, x.shape[2:], kernel)) and not ops.autocasts(x)
    if fits and ops.are_few(x.numel() // channels, weight.config.bits):
        inputs = windows(x, kernel, *how[:-1]).flatten(1 + len(kernel))  # [examples, *places, columns]
        packed = (weight.codes, weight.scales, weight.zeros)
        y = ops.linear(inputs, *packed, bias, *sizes, weight.input_scales, weight_only=True)
        return y.movedim(-1, 1).contiguous()
    outputs = []
    for band in packing.row_slices(rows, sizes[3], _CACHED):
        filters = weight.dequantize_rows(band).view(-1, channels, *kernel).to(weight.dtype)
        outputs.append(convolution(x, filters, None if bias is None else bias[band], *how))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -len(kernel) - 1)


def _recur(layer: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """PyTorch's fused layers take all their weights in one list."""

    def unpacked(weight: Tensor) -> Tensor:
        return weight._at_once() if isinstance(weight, IntxTensor) else weight

    return layer(*([*map(unpacked, arg)] if type(arg) is list else arg for arg in args), **options)


for _layer in (*_CONVOLUTIONS, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d):
    implements(_layer)(partial(_convolve, _layer))
for _recurrent in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu):
    implements(_recurrent)(partial(_recur, _recurrent))


@implements(subclass.FLATTEN_RNN_WEIGHTS)
def _keep_apart(*args: Any) -> Tensor:
    """On CUDA, a recurrent layer would move its weights into one float buffer."""
    return torch.empty(0)


# Products with a stack, as mixture-of-experts layers make them


def _is_stack(weight: Tensor) -> TypeGuard[IntxTensor]:
    return isinstance(weight, IntxTensor) and weight.codes.ndim > 3


def _times(x: Tensor, matrix: Tensor) -> Tensor:
    product = _matmul(x, matrix)
    return torch.mm(x, matrix) if product is None else product


@implements(torch.bmm)
def _bmm(input: Tensor, mat2: Tensor, **options: Any) -> Tensor | None:
    if options or not input.ndim == mat2.ndim == 3 or not 0 < len(input) == len(mat2):
        return None
    if _is_stack(mat2) and not isinstance(input, IntxTensor):
        return torch.stack([_times(x, matrix) for x, matrix in zip(input, mat2.matrices(), strict=True)])
    if not _is_stack(input) or isinstance(mat2, IntxTensor):
        return None
    product = _bmm(mat2.mT, input._remade(torch.detach, flip=True))
    return None if product is None else product.mT.contiguous()


def rows_by_matrix(x: Tensor, ends: Tensor) -> Iterator[tuple[int, Tensor]]:
    """In a grouped product, each matrix that has any rows of ``x``, with those rows."""
    spans = enumerate(pairwise([0, *ends.tolist()]))
    return ((index, x[start:stop]) for index, (start, stop) in spans if start < stop)


@implements(subclass.GROUPED_MM_FUNCTION, subclass.GROUPED_MM)
def _grouped_mm(
    x: Tensor,
    stack: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor | None:
    """``F.grouped_mm``: the rows of ``x`` that end at ``offs[i]`` are multiplied by matrix ``i``."""
    if not _is_stack(stack) or x.ndim != 2 or bias is not None:
        return None
    if offs is None or len(offs) != len(stack) or torch.compiler.is_dynamo_compiling():
        return None
    if len(x) and not (type(offs) is Tensor and offs.is_cpu):
        return _grouped_in_blocks(x, stack, offs).to(out_dtype or x.dtype)
    products = (
        [_times(rows, stack.matrix(index)) for index, rows in rows_by_matrix(x, offs)] if len(x) else []
    )
    unused = x.new_zeros(len(x) - sum(map(len, products)), stack.shape[-1])
    return torch.cat([*products, unused]).to(out_dtype or x.dtype)


def _grouped_in_blocks(x: Tensor, stack: IntxTensor, ends: Tensor) -> Tensor:
    """The same without reading ``ends``, which would make the host wait for the device.

    Each matrix's rows are cut into blocks of one size, the last filled up. However the rows are shared out,
    that makes no more blocks than rows, and at most two a matrix on average.
    """
    total, matrices = x.shape[0], len(stack)
    size, ends = (total + matrices - 1) // matrices, ends.long()
    starts = F.pad(ends[:-1], (1, 0))
    counts = (ends - starts + size - 1) // size
    blocks = torch.arange(min(total, 2 * matrices), device=x.device)
    owners = torch.searchsorted(counts.cumsum(0), blocks, right=True).clamp(max=matrices - 1)  # [blocks]
    firsts = starts[owners] + (blocks - (counts.cumsum(0) - counts)[owners]) * size
    rows = firsts[:, None] + torch.arange(size, device=x.device)  # [blocks, size]
    rows = rows.masked_fill(rows >= ends[owners, None], total)  # the filling goes to one spare row
    inputs = F.pad(x, (0, 0, 0, 1))[rows]
    products = [_times(each, _gather(stack, owners[i : i + 1]).matrix(0)) for i, each in enumerate(inputs)]
    return x.new_zeros(total + 1, stack.shape[-1]).index_put((rows,), torch.stack(products))[:total]


def _gather(stack: IntxTensor, indices: Tensor) -> IntxTensor:
    return stack._remade(lambda part: part[indices])


# Lookups and indexing, which unpack only what they return


@implements(aten.embedding.default)
def _lookup(weight: Tensor, indices: Tensor, *gradient_options: Any) -> Tensor | None:
    if not isinstance(weight, IntxTensor) or weight.transposed or weight.ndim > 2:
        return None
    return weight.look_up(indices).to(weight.dtype)


@implements(F.embedding)
def _embedding(input: Tensor, weight: Tensor, **options: Any) -> Tensor | None:
    return _lookup(weight, input) if options.get("max_norm") is None else None


@implements(aten.index_select.default)
def _index_select(weight: Tensor, dim: int, indices: Tensor) -> Tensor | None:
    if not isinstance(weight, IntxTensor) or weight.ndim > 2 or not -2 <= dim < 2 or not weight.numel():
        return None
    if indices.ndim != 1 or indices.dtype not in (torch.int32, torch.int64):
        return None
    indices = indices.to(weight.codes.device)
    if dim % 2 == weight.transposed:  # along the outputs
        matrix = weight.look_up(indices)
    else:
        matrix = torch.cat([values.index_select(1, indices) for _, values in weight.bands()])
    return (matrix.T if weight.transposed else matrix).to(weight.dtype).contiguous()


@implements(aten.index.Tensor)
def _index(weight: Tensor, indices: list[Tensor | None]) -> Tensor | None:
    *before, last = indices
    if not isinstance(weight, IntxTensor) or last is None or any(each is not None for each in before):
        return None
    if last.ndim > 1 or last.dtype not in (torch.int32, torch.int64) or len(before) >= weight.ndim:
        return None
    if weight.ndim > 2:
        return None if before or weight.flattened else _gather(weight, last)
    return _index_select(weight, len(before), torch.where(last < 0, last + weight.shape[len(before)], last))


@implements(aten.slice.Tensor)
def _slice(weight: IntxTensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Any:
    known = all(type(each) in (int, type(None)) for each in (start, end, step))  # and not symbolic
    if not known or step < 1 or not -weight.ndim <= dim < weight.ndim:
        return None
    if len(span := range(weight.shape[dim])[start:end:step]) == weight.shape[dim]:
        return _alias(weight)
    indices = torch.arange(len(span), device=weight.codes.device) * step + span.start
    taken = None if torch.compiler.is_compiling() else _index_select(weight, dim, indices)
    return None if taken is None else mark_copy(taken)


@implements(aten.select.int)
def _select(weight: IntxTensor, dim: int, index: int) -> Tensor | None:
    if weight.ndim > 2:
        return weight.matrix(index) if dim in (0, -3) and not weight.flattened else None
    if type(index) is not int or not -2 <= dim < 2 or not -weight.shape[dim] <= index < weight.shape[dim]:
        return None
    taken = _slice(weight, dim, index, index + 1 or None)
    return None if taken is None else taken.squeeze(dim)


# Views and copies that stay packed


# The first operator on any subclass makes PyTorch import 40 MB of modules. Loading needs only Tensor.detach.
@implements(Tensor.detach, aten.detach.default, aten.alias.default)
def _alias(self: IntxTensor) -> Tensor:
    return self._remade(torch.detach)


@implements(aten.transpose.int)
def _transpose(self: IntxTensor, first: int, second: int) -> Tensor | None:
    first, second = first % self.ndim, second % self.ndim
    if first != second and (self.flattened or min(first, second) < self.ndim - 2):  # not within a matrix
        return None
    return self._remade(torch.detach, flip=first != second)


@implements(aten.t.default)
def _t(self: IntxTensor) -> Tensor | None:
    return _transpose(self, 0, 1) if self.ndim == 2 else None


@implements(aten.permute.default)
def _permute(self: IntxTensor, order: list[int]) -> Tensor | None:
    if self.flattened or (self.ndim > 2 and order[0] % self.ndim):
        return None
    return _transpose(self, -2, order[-2])


@implements(aten.clone.default)
def _clone(self: IntxTensor, **options: Any) -> Tensor:
    return self._remade(torch.clone)


@implements(subclass.TO_COPY)
def _to(self: IntxTensor, dtype: Any = None, device: Any = None, **options: Any) -> Tensor | None:
    if dtype not in (None, *FLOAT_DTYPES):
        return None
    return self._remade(lambda part: part.to(device=device, copy=True), dtype)


@implements(torch.equal)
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


# Writing. A weight can be replaced as a whole, and in no other way.


def _holds(weight: IntxTensor, values: Tensor) -> bool:
    """Whether float ``values`` are what the weight already stands for, in its dtype."""
    return not (weight.is_meta or values.is_meta) and all(
        torch.equal(band.to(weight.dtype), matrix[rows].to(weight.device, weight.dtype))
        for packed, matrix in weight.beside(values)
        for rows, band in packed.bands()
    )


@implements(aten.copy_.default)
def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor | None:
    if not isinstance(target, IntxTensor):
        return None
    layout = (target.config, target.transposed, target.flattened)
    if not isinstance(source, IntxTensor):
        values, scales = torch.as_tensor(source).expand(target.shape), target.input_scales
        # DistributedDataParallel sends weights as floats. Rounding those again could choose other codes.
        if _holds(target, values):
            return target
        source = IntxTensor.from_float(values, *layout, input_scales=scales)
    if source.shape != target.shape or (source.config, source.transposed, source.flattened) != layout:
        raise RuntimeError(
            f"cannot copy {source!r} into {target!r}: their packing differs. "
            f"Load with assign=True, which replaces the weight."
        )
    for name, part in target.parts().items():
        part.copy_(getattr(source, name))
    return target


@implements(Tensor.data.__set__)  # type: ignore[attr-defined]
def _set_data(self: IntxTensor, value: Tensor) -> Tensor:
    """PyTorch would change the wrapper, and keep the old codes."""
    if not (isinstance(self, nn.Parameter) and isinstance(value, IntxTensor) and self.shape == value.shape):
        raise read_only("assigning to .data")
    with torch.inference_mode(self.is_inference()):
        torch.utils.swap_tensors(self, nn.Parameter(value, requires_grad=False))
    return self


subclass.refuse_as_data(
    IntxTensor,
    "A quantized weight can't be another tensor's .data. Replace the parameter, as in "
    "layer.weight = nn.Parameter(weight), or assign weight.dequantize().",
)


@implements(Tensor.__setitem__)
def _set_item(target: Tensor, index: Any, value: Any) -> None:
    if isinstance(target, IntxTensor):
        raise read_only("item assignment")


@implements(Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def _set_requires_grad(self: IntxTensor, requires_grad: bool = True) -> Tensor:
    """The flag of a quantized weight stays off. With it on, ``torch.export`` would fail."""
    # Loaders copy the flag of the float weight that this one replaces, and mean nothing by it. They do so
    # before it is a parameter, or with gradients off.
    if requires_grad and isinstance(self, nn.Parameter) and torch.is_grad_enabled():
        warn(
            "A quantized weight can't be trained, so its requires_grad stays False. To train a layer, leave "
            "it out of the recipe, as in {'*': config, 'head': None}, or give it a float weight again with "
            "torchstow.dequantize_(layer). With PEFT, import torchstow.hf first."
        )
    return self


# Methods that reach for the float memory, which a wrapper doesn't have


def _needs_memory(name: str, target: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(target, IntxTensor):
        raise read_only(name)
    raise RuntimeError(f"{name} needs a quantized weight's float memory. Pass its .dequantize().")


def _on_a_float_copy(name: str, self: IntxTensor, *args: Any, **kwargs: Any) -> Any:
    return getattr(self.dequantize(), name)(*args, **kwargs)


for _name in ("apply_", "map_", "map2_", "set_", "fill_diagonal_"):
    implements(getattr(Tensor, _name))(partial(_needs_memory, _name))
for _name in ("__array__", "__dlpack__", "numpy", "tolist"):
    implements(getattr(Tensor, _name))(partial(_on_a_float_copy, _name))


@implements(Tensor.storage)
def _storage(self: IntxTensor) -> None:
    """Savers such as safetensors ask for this when ``untyped_storage()`` turns out to have no address."""
    raise RuntimeError("A quantized weight has no float storage to read or save. Use torchstow.save.")


@implements(Tensor.data_ptr)
def _data_ptr(self: IntxTensor) -> int:
    """Libraries tell tied weights by this, so it follows the codes. The high bit makes it no real address."""
    address = self.codes.data_ptr() if type(self.codes) is Tensor else 0
    return address and address | 1 << 62


@implements(Tensor.share_memory_)
def _share_memory(self: IntxTensor) -> Tensor:
    for part in self.parts().values():
        part.share_memory_()
    return self


@implements(Tensor.is_shared)
def _is_shared(self: IntxTensor) -> bool:
    return self.codes.is_shared()
