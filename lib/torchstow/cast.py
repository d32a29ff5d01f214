"""The one cast, for files and models alike.

It refuses overflow, leaves out the tensors that it would ruin, and says what it rounded. A module remembers
what its tensors were before a cast, so that quantizing it later can start from the unrounded values.
"""

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchstow.errors import PrecisionError, PrecisionWarning, warn
from torchstow.index import blocks
from torchstow.index.blocks import Block, ComputedBlock, as_buffer, blaming_damage, runs
from torchstow.index.live import materialize, read_tensor
from torchstow.index.nodes import Composite, Stored, is_tensor
from torchstow.index.repack import pack
from torchstow.quant import stored
from torchstow.quant.config import FLOAT_DTYPES
from torchstow.quant.rotation import BLOCK
from torchstow.quant.tensor import IntxTensor
from torchstow.tensors.kinds import is_intact, is_mapped
from torchstow.tensors.slots import Held
from torchstow.tensors.trees import dotted, map_tree, walk
from torchstow.text import listing

_PIECE = 1 << 18  # values that are examined at once
# What other libraries call the numbers that give a layer's codes their meaning.
_SCALE_NAME = re.compile(r"scale|zero|absmax|quant_map|^SCB$|^biases$")
_SECOND_MOMENT_NAME = re.compile(r"exp_avg_sq|square_avg")


def check_target(dtype: object) -> None:
    """Refuse a dtype that a model cannot be cast to."""
    if dtype not in FLOAT_DTYPES:
        raise ValueError(
            f"dtype must be one of {', '.join(map(str, FLOAT_DTYPES))}, not {dtype!r}. "
            f"For weights of 8 bits or fewer, quantize with an IntxConfig."
        )


def is_castable(dtype: torch.dtype) -> bool:
    """Whether a cast applies. 8-bit floats are codes that come with scales, so they stay."""
    return dtype in FLOAT_DTYPES


def _loses_precision(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether some values of ``source`` have no exact twin in ``target``."""
    old, new = torch.finfo(source), torch.finfo(target)
    return new.eps > old.eps or new.max < old.max


def foreign_parts(tensors: Mapping[str, Any]) -> list[str]:
    """The codes and scales of the layers that another library quantized. Only dtypes and shapes are read.

    >>> foreign_parts({"a.qweight": torch.eye(2).int(), "a.scales": torch.ones(2), "a.bias": torch.ones(2)})
    ['a.qweight', 'a.scales']
    """
    scales: dict[str, list[str]] = {}  # by the name of what holds them
    for name in tensors:
        owner, _, leaf = name.rpartition(".")
        if _SCALE_NAME.search(leaf):
            scales.setdefault(owner, []).append(name)
    parts = []
    for name, tensor in tensors.items():
        layer, _, leaf = name.rpartition(".")
        beside = scales.get(layer, [])
        if name in scales:  # bitsandbytes has weight.absmax, and may keep its codes in a float dtype
            parts += [name, *scales[name]]
        elif len(tensor.shape) > 1 and _holds_codes(tensor.dtype):
            # A matrix of integers may also be a mask or a table of positions.
            scaled = any("weight" in leaf or leaf == "W_q" or scale.startswith(name) for scale in beside)
            if scaled or tensor.dtype.is_floating_point:
                parts += [name, *beside]
    return list(dict.fromkeys(parts))


def _holds_codes(dtype: torch.dtype) -> bool:
    return not (is_castable(dtype) or dtype.is_complex or dtype in (torch.bool, torch.int64))


def _norm_layers(tensors: Mapping[str, Any], model: nn.Module | None) -> set[str]:
    """The layers that keep a running variance, and can run in float32 on half inputs."""
    if model is None:
        return {name.rpartition(".")[0] for name in tensors if name.rpartition(".")[2] == "running_var"}
    # A frozen BatchNorm, as detection models have, is plain arithmetic and would return float32.
    layers = model.named_modules(remove_duplicate=False)
    return {name for name, layer in layers if getattr(layer, "track_running_stats", False)}


class Cast:
    """Casts tensors to one dtype (or with ``None``, leaves them), and keeps count of what that loses.

    >>> cast = Cast(torch.float16)
    >>> cast("v", torch.tensor([1.0, 1e-9])), cast.rounded
    (tensor([1., 0.], dtype=torch.float16), {'v': torch.float32})
    """

    def __init__(self, dtype: torch.dtype | None) -> None:
        if dtype is not None:
            check_target(dtype)
        self.dtype = dtype
        self.rounded: dict[str, torch.dtype] = {}  # the dtype that each had
        self._scales: dict[str, None] = {}  # left as they are
        self._wide: dict[str, None] = {}  # need more range than float16 has
        self._seen: Counter[str] = Counter()
        self._vanished: Counter[str] = Counter()

    def exempt(
        self,
        tensors: Iterable[tuple[str, Any]],
        model: nn.Module | None = None,
        optimizer_state: Iterable[str] = (),
    ) -> None:
        """Find the tensors that this cast would ruin, by their names in the file or in ``model``.

        Another library's scales stay as they are: rounding one would shift a whole block. Variances and
        second moments are squares, which overflow or vanish in float16, so they get float32. So does the
        rest of their layer, as PyTorch wants a BatchNorm all in one dtype.
        """
        if self.dtype is None:
            return
        named = dict(tensors)
        self._scales |= {n: None for n in foreign_parts(named) if self.changes(n, named[n].dtype)}
        if self.dtype == torch.float16:
            layers, state = _norm_layers(named, model), set(optimizer_state)
            for name, tensor in named.items():
                layer, _, leaf = name.rpartition(".")
                squares = layer in layers or name in state or _SECOND_MOMENT_NAME.search(leaf)
                if squares and self.changes(name, tensor.dtype):
                    self._wide[name] = None

    def dtype_for(self, name: str, dtype: torch.dtype) -> torch.dtype:
        """The dtype that a tensor will have."""
        if self.dtype is None or not is_castable(dtype) or name in self._scales:
            return dtype
        return torch.float32 if name in self._wide else self.dtype

    def changes(self, name: str, dtype: torch.dtype) -> bool:
        return self.dtype_for(name, dtype) != dtype

    def __call__(self, name: str, tensor: Tensor) -> Tensor:
        """The tensor, or one piece of it, in the new dtype. Integers are returned as they are."""
        if (dtype := self.dtype_for(name, tensor.dtype)) == tensor.dtype:
            return tensor
        if isinstance(tensor, IntxTensor):
            return _relabel(name, tensor, dtype)
        result = tensor.detach().to(dtype)
        if _loses_precision(tensor.dtype, dtype) and not tensor.is_meta:
            for before, after in zip(_pieces(tensor.detach()), _pieces(result), strict=True):
                self._examine(name, before, after)
        return result

    def _examine(self, name: str, before: Tensor, after: Tensor) -> None:
        least, most = torch.aminmax(after.abs())
        if not most.isfinite():
            _refuse_overflow(name, before, after)
        self._seen[name] += len(before)
        if not least > 0:
            self._vanished[name] += int(before.bool().count_nonzero() - after.bool().count_nonzero())
        if name not in self.rounded and ((after.to(before.dtype) != before) & ~before.isnan()).any():
            self.rounded[name] = before.dtype

    def warn(self) -> None:
        """One warning for all that was rounded, made zero or left out."""
        said = []
        if self.rounded:
            sources = " and ".join(sorted(set(map(str, self.rounded.values()))))
            said.append(
                f"The checkpoint is {sources}, and {self.dtype} loses precision in {len(self.rounded)} of "
                f"its tensors ({listing(self.rounded, 2)}). Keep the checkpoint if you need them exactly: "
                f"casting {sources} to {self.dtype} can't be undone."
            )
        if shares := {name: count / self._seen[name] for name, count in self._vanished.items() if count}:
            worst = sorted(shares, key=lambda name: -shares[name])
            named = ", ".join(f"{name!r} ({100 * shares[name]:.3g}%)" for name in worst[:5])
            more = f" and {len(worst) - 5} more" if len(worst) > 5 else ""
            said.append(f"Values too small for {self.dtype} became 0 in {named}{more}. {_remedy(self.dtype)}")
        if self._wide:
            said.append(
                f"{listing(self._wide, 2)} are in torch.float32, as BatchNorm and optimizers need its range."
            )
        if self._scales:
            said.append(
                f"Quantized weights were not cast, and nor were their scales ({listing(self._scales, 2)})."
            )
        if said:
            warn(" ".join(said), PrecisionWarning)


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    """The stored values, a flat run at a time."""
    if hasattr(tensor, "to_local"):  # a DTensor
        tensor = tensor.to_local()
    if tensor.layout == torch.sparse_coo:
        tensor = tensor.coalesce()
    if tensor.layout != torch.strided or tensor.is_nested:
        tensor = tensor.values()
    return iter(tensor.reshape(-1).split(_PIECE) if tensor.numel() else ())


def _relabel(name: str, tensor: IntxTensor, dtype: torch.dtype) -> IntxTensor:
    """Only the dtype that it reports changes: codes and scales are shared, and so stay mapped."""
    limit = torch.finfo(dtype).max
    may_overflow = limit < torch.finfo(tensor.dtype).max and not tensor.is_meta and tensor.numel()
    if may_overflow and _bound(tensor) > limit:
        for matrix in tensor.matrices():
            for _, values in matrix.bands():
                _refuse_overflow(name, values, values.to(dtype))
    return tensor._remade(lambda part: part, dtype)


def _bound(tensor: IntxTensor) -> float:
    """No value is larger, as a code is less than 256 from its zero point. This doesn't read the codes."""
    gain = 1.0 if tensor.input_scales is None else BLOCK**0.5 * float(tensor.input_scales.abs().max())
    return float(tensor.scales.abs().max()) * 256 * gain


def _refuse_overflow(name: str, before: Tensor, after: Tensor) -> None:
    lost = before[after.isinf() & before.isfinite()]
    if lost.numel():
        raise PrecisionError(
            f"{name!r} holds {float(lost.abs().max()):.6g}, which overflows {after.dtype} (at most "
            f"{torch.finfo(after.dtype).max:.6g}). {_remedy(after.dtype)}"
        )


def _remedy(dtype: torch.dtype | None) -> str:
    example = ", such as torch.bfloat16" if dtype == torch.float16 else ""
    return f"Use a dtype with more range{example}."


class _CastBlock(ComputedBlock):
    """Another block's elements in a new dtype. It is written a piece at a time, however large it is."""

    def __init__(self, name: str, block: Block, old: torch.dtype, cast: Cast) -> None:
        new = cast.dtype_for(name, old)
        flat = Stored(block, old, (block.nbytes // old.itemsize,), (1,))
        super().__init__(flat.shape[0] * new.itemsize, lambda: cast(name, read_tensor(flat)), [block])
        self._name, self._old, self._cast = name, old, cast

    def pieces(self) -> Iterator[memoryview]:
        with blaming_damage(self):
            for values in runs(self.inputs[0], self._old, max(1, blocks.CHUNK // 16)):
                yield as_buffer(self._cast(self._name, values).view(torch.uint8))


def _relabelled(name: str, node: dict[str, Any], cast: Cast) -> dict[str, Any]:
    """A quantized weight only changes the dtype that it reports. Only float16 can overflow."""
    weight = materialize(node, device="meta", leave=stored.decoded)
    if cast.changes(name, weight.dtype) and cast.dtype is torch.float16:
        weight = materialize(node, mmap=False, leave=stored.decoded)
    fields = stored.encode(cast(name, weight))  # type: ignore[arg-type]
    return node | {field: value for field, value in fields.items() if not isinstance(value, torch.Tensor)}


def _optimizer_state(tree: Any) -> Iterator[str]:
    """The names of the tensors in every optimizer's state dict."""

    def is_optimizer(node: Any) -> bool:
        return isinstance(node, dict) and "state" in node and "param_groups" in node

    for path, node in walk(tree, is_optimizer):
        if is_optimizer(node):
            yield from (dotted((*path, *inner)) for inner, _ in walk(node, is_tensor))


def cast_tree(tree: Any, cast: Cast) -> Any:
    """Cast a checkpoint's index. Nothing is read until the writer asks for it.

    Whole blocks are cast, once they hold nothing but what the tensors show. That keeps the sharing.
    """
    if cast.dtype is None:
        return tree
    tree = pack(tree)
    weights = [(path, node) for path, node in walk(tree, stored.is_weight) if stored.is_weight(node)]
    tensors = [(dotted(path), node) for path, node in weights if is_tensor(node)]
    cast.exempt(tensors, optimizer_state=_optimizer_state(tree))
    made: dict[tuple[Block, torch.dtype, torch.dtype], Block] = {}
    replaced: dict[int, Any] = {}

    def dense(name: str, node: Any) -> Any:
        if type(node) is not Stored or not cast.changes(name, node.dtype):
            return node
        dtype = cast.dtype_for(name, node.dtype)
        if (key := (node.block, node.dtype, dtype)) not in made:
            made[key] = _CastBlock(name, node.block, node.dtype, cast)
        return Stored(made[key], dtype, node.shape, node.stride, node.offset, node.traits)

    for path, node in weights:
        name = dotted(path)
        if id(node) in replaced:
            continue
        if stored.is_encoded(node):
            replaced[id(node)] = _relabelled(name, node, cast)
        elif type(node) is Composite and node.kind != "storage" and cast.changes(name, node.dtype):
            parts = tuple(dense(name, part) for part in node.parts)
            replaced[id(node)] = dataclasses.replace(
                node, dtype=cast.dtype_for(name, node.dtype), parts=parts
            )
        elif type(node) is Stored and (node.shape or path[-1:] != ("step",)):  # bfloat16 can't count past 256
            replaced[id(node)] = dense(name, node)
    return map_tree(tree, lambda node: replaced.get(id(node), node))


_ATTRIBUTE = "_torchstow_origins"


class Origin(NamedTuple):
    """Where a cast tensor came from."""

    dtype: torch.dtype  # the checkpoint's
    roundings: tuple[torch.dtype, ...]  # each cast since then that changed values
    # Reads the unrounded values again. It gives None if their file has changed or gone.
    exact: Callable[[], Tensor | None] | None


class _Origins(dict[str, tuple[Any, ...]]):
    """A module's origins, by attribute. They pickle as plain values, and without the way back to the file."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ([(leaf, (dtype, roundings, None)) for leaf, (dtype, roundings, _) in self.items()],)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Origins":
        return _Origins(self)


def origin(held: Held) -> Origin:
    for slot in held.slots:
        if slot.leaf in (known := vars(slot.module).get(_ATTRIBUTE, {})):
            return Origin(*known[slot.leaf])
    return Origin(held.tensor.dtype, (), None)


def remember(held: Held, value: Origin | None) -> None:
    for slot in held.slots:
        known = _Origins(vars(slot.module).pop(_ATTRIBUTE, {}))
        known.pop(slot.leaf, None)
        if value is not None:
            known[slot.leaf] = value
        if known:
            vars(slot.module)[_ATTRIBUTE] = known


def exact_values(held: Held) -> Tensor | None:
    """The tensor's values before any override rounded them, or ``None`` if those are gone."""
    _, roundings, read = origin(held)
    current = held.tensor.detach()
    if not roundings:
        return current
    if read is None or (exact := read()) is None:
        return None
    rounded = exact
    for dtype in (*roundings, current.dtype):
        rounded = rounded.to(dtype)
    # If it was trained or edited since, the current values are the ones that count.
    return exact.to(current.device) if torch.equal(rounded.to(current.device), current) else current


def override(
    cast: Cast, name: str, tensor: Tensor, before: Origin | None = None
) -> tuple[Tensor, Origin | None]:
    """The cast tensor, and what to :func:`remember` about it."""
    result = cast(name, tensor)
    if result is tensor:
        return tensor, before
    before = before or Origin(tensor.dtype, (), None)
    if name not in cast.rounded:
        return result, before
    exact = before.exact
    if not before.roundings:  # a mapped tensor costs no memory to keep
        exact = partial(_if_intact, tensor.detach()) if is_mapped(tensor) else None
    return result, Origin(before.dtype, (*before.roundings, result.dtype), exact)


def _if_intact(mapped: Tensor) -> Tensor | None:
    return mapped if is_intact(mapped) else None
