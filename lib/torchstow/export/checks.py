"""Comparing an artifact with eager, within what rounding alone can explain.

Two correct runtimes differ in the last bits of a float. Where that tips an activation to the next int8
step, the layers after it round differently too, so the difference depends on the model. We therefore
measure it: eager is run again with its roundings disturbed, and an artifact may be twice as far off.
"""

import math
import textwrap
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchstow._torch import export
from torchstow.errors import ExportError
from torchstow.export.trace import Inputs, Traced, plain_outputs, resized, twin
from torchstow.quant import ops, rotation
from torchstow.quant.backends import reference
from torchstow.text import human


@dataclass(frozen=True)
class ExportCheck:
    """One run of the artifact beside eager.

    Attributes:
        shapes: The shape of each input tensor.
        error: The norm of the difference over the norm of eager's output, for the worst output. For
            integer outputs, the share of values that differ.
        tolerance: The most that was allowed.
    """

    shapes: tuple[tuple[int, ...], ...]
    error: float
    tolerance: float


@dataclass(frozen=True)
class ExportReport:
    """What :func:`export` wrote, and how closely it matches eager.

    Attributes:
        path: The artifact.
        target: ``"torch"``, ``"aoti"``, ``"executorch"``, ``"onnx"``, ``"gguf"`` or
            ``"compressed-tensors"``.
        nbytes: Its size, with the file of weights that a large ONNX model has beside it.
        checks: An :class:`ExportCheck` for the example inputs, and one for a second shape if any is dynamic.
            There are none if the target's runtime is not installed, and a note says so.
        notes: Whatever about the artifact you might not expect.
    """

    path: Path
    target: str
    nbytes: int
    checks: tuple[ExportCheck, ...]
    notes: tuple[str, ...]

    @property
    def error(self) -> float:
        """The largest error of any check, or NaN if nothing was checked."""
        return max((check.error for check in self.checks), default=math.nan)

    def __repr__(self) -> str:
        lines = [f"{self.path.name}: {human(self.nbytes)} for target {self.target!r}"]
        for check in self.checks:
            shapes = ", ".join(str(list(shape)) for shape in check.shapes) or "none"
            lines.append(
                f"  inputs {shapes}: error {check.error:.1e} against eager, {check.tolerance:.1e} allowed"
            )
        lines += [
            textwrap.fill(note, 88, initial_indent="  note: ", subsequent_indent=" " * 8)
            for note in self.notes
        ]
        return "\n".join(lines)


aten = torch.ops.aten

#: Runs an artifact, and returns its outputs as a flat list.
Runner = Callable[[Inputs], list[Any]]

_PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.convolution, torch.ops.torchstow.weight_only_linear}
_LEAST_TOLERANCE = 1e-4
# How many times the disturbed runs' error is allowed: overall, and in the one worst value, which varies more.
_MARGIN, _PEAK_MARGIN = 2, 8


class Rounding(Enum):
    """Which activations share an int8 scale in a runtime. The more do, the further it is from eager."""

    GROUPS = auto()  # 32 inputs of a linear layer, as in eager
    TOKENS = auto()  # all of them
    TOKENS_AND_IMAGES = auto()  # and all that a quantized convolution reads of one sample


class NoRuntime(Exception):
    """The package that runs an artifact is not installed. The message is its name."""


def run_eager(
    model: nn.Module, calls: Sequence[Inputs], left_out: list[str] | None = None, disturb: Any = None
) -> list[list[Tensor]]:
    """Each call's outputs, from one fresh copy of the model. ``disturb`` then runs each operator."""
    copy = twin(model)
    with nullcontext() if disturb is None else export.intercepting(disturb):
        outputs = (copy(*call.args, **call.kwargs) for call in map(Inputs.fresh, calls))
        return [_tensors(plain_outputs(output, [] if left_out is None else left_out)) for output in outputs]


def second_shape(model: nn.Module, traced: Traced, inputs: Inputs) -> Inputs | None:
    """The example cut or repeated to another shape that both the program and the model take, if any."""
    for shapes in export.other_shapes([node.meta.get("val") for node in traced.inputs()]):
        pairs = zip(inputs.leaves(), shapes, strict=True)
        other = inputs.with_leaves([leaf if to is None else resized(leaf, to) for leaf, to in pairs])
        if accepts(model, other):
            return other
    return None


def accepts(model: nn.Module, inputs: Inputs) -> bool:
    """Whether the model runs on inputs that we made up."""
    try:
        run_eager(model, [inputs])
    except Exception:  # the model can demand anything of its inputs' values
        return False
    return True


def compare(
    model: nn.Module,
    run: Runner,
    calls: Sequence[Inputs],
    samples: int = 2,
    rounding: Rounding = Rounding.GROUPS,
) -> tuple[ExportCheck, ...]:
    """Run the artifact on each call. Raise :class:`ExportError` unless it computes what eager does."""
    expected = run_eager(model, calls)
    # A few values say little about the spread, so a small output is sampled more often.
    smallest = min(output.numel() for outputs in expected for output in outputs)
    seeds = range(max(samples, 12 * (smallest < 512)))
    disturbed = [run_eager(model, calls, disturb=_disturbing(seed, rounding)) for seed in seeds]
    checks = []
    for i, call in enumerate(calls):
        found = _tensors(run(call.fresh()))
        shapes = ", ".join(str(list(shape)) for shape in call.shapes())
        if _describe(found) != _describe(expected[i]):
            raise _mismatch(
                f"for inputs {shapes} it returns {_describe(found)}, not {_describe(expected[i])}"
            )
        results = []
        for j, (got, wanted) in enumerate(zip(found, expected[i], strict=True)):
            error, peak = _errors(got, wanted)
            tolerance, peak_tolerance = _tolerances(wanted, [sample[i][j] for sample in disturbed])
            if not (error <= tolerance and peak <= peak_tolerance):
                raise _mismatch(
                    f"for inputs {shapes}, output {j} has a relative error of {error:.2g} ({peak:.2g} in its "
                    f"worst value), where rounding explains {tolerance:.2g} ({peak_tolerance:.2g})"
                )
            results.append(ExportCheck(call.shapes(), error, tolerance))
        checks.append(max(results, key=lambda check: check.error))
    return tuple(checks)


def _tensors(outputs: Any) -> list[Tensor]:
    # Copied, as a runtime or a model may reuse an output's memory. Only the CPU is sure to have float64.
    leaves = [leaf for leaf in export.leaves(outputs) if leaf is not None]
    return [torch.as_tensor(leaf, device="cpu").clone() for leaf in leaves]


def _describe(outputs: list[Tensor]) -> str:
    return ", ".join(f"{output.dtype} {list(output.shape)}" for output in outputs)


def _steps(x: Tensor, dims: list[int]) -> Tensor:
    """The int8 step of values that share one range."""
    return (x.amax(dims, keepdim=True).clamp(min=0).float() - x.amin(dims, keepdim=True).clamp(max=0)) / 255


def _disturbing(seed: int, rounding: Rounding) -> Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]:
    generator = torch.Generator().manual_seed(seed)
    unpacked = 0  # the size of the last lookup. A quantized convolution follows that of its filters.

    def noise(like: Tensor) -> Tensor:
        values = torch.rand(like.shape, generator=generator, dtype=torch.float32, device="cpu")
        return (values - 0.5).to(like.device)

    def run(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal unpacked
        # A convolution at a few places runs as a weight-only product, with [images, *places, inputs].
        images = rounding is Rounding.TOKENS_AND_IMAGES
        quantized = op is ops.linear_op or (images and op is ops.weight_only_linear)
        if quantized and len(args) > 9 and args[9] is not None:  # it is the rotated inputs that are rounded
            return run(op, (rotation.rotate_inputs(args[0], args[9]), *args[1:9]), kwargs).to(args[0].dtype)
        if quantized and (x := args[0]).numel():  # move each activation by up to half an int8 step
            shared = [-1] if op is ops.linear_op or x.ndim < 2 else [*range(1, x.ndim)]
            steps = reference.activation_steps(x) if rounding is Rounding.GROUPS else _steps(x, shared)
            args = ((x + noise(x) * steps).to(x.dtype), *args[1:])
        if images and op is aten.convolution.default:
            if (x := args[0]).numel() and args[1].numel() == unpacked:  # zeros stay exact
                args = ((x + noise(x) * (x != 0) * _steps(x, [*range(1, x.ndim)])).to(x.dtype), *args[1:])
            unpacked = 0
        result = op(*args, **kwargs)
        unpacked = result.numel() if op is ops.embedding else unpacked
        if (quantized or getattr(op, "overloadpacket", None) in _PRODUCTS) and result.is_floating_point():
            result.add_(result * noise(result) * (4 * torch.finfo(result.dtype).eps))  # the last two bits
        return result

    return run


def _errors(got: Tensor, wanted: Tensor) -> tuple[float, float]:
    """The error relative to the output's size: by root mean square, and in the worst value."""
    if torch.equal(got, wanted):
        return 0.0, 0.0
    if not (wanted.is_floating_point() or wanted.is_complex()):
        return float((got != wanted).float().mean()), 0.0
    # Masked values must agree, and then are no part of the output's size.
    usual = wanted.abs() < torch.finfo(wanted.dtype).max
    if not torch.allclose(got[~usual], wanted[~usual], equal_nan=True) or not got[usual].isfinite().all():
        return math.inf, math.inf
    wide = torch.promote_types(wanted.dtype, torch.float64)
    got, wanted = got.where(usual, 0).to(wide), wanted.where(usual, 0).to(wide)
    difference, size = (got - wanted).abs(), wanted.abs()
    if not size.any():
        return float(difference.square().mean().sqrt()), float(difference.max())
    return float(difference.norm() / size.norm()), float(difference.max() / size.max())


def _least_tolerance(output: Tensor) -> float:
    inexact = output.is_floating_point() or output.is_complex()
    return max(_LEAST_TOLERANCE, torch.finfo(output.dtype).eps) if inexact else 0.0


def _tolerances(wanted: Tensor, samples: list[Tensor]) -> tuple[float, float]:
    least = _least_tolerance(wanted)
    spreads = [_errors(sample, wanted) for sample in samples if sample.shape == wanted.shape]
    error, peak = (max((s[i] for s in spreads if math.isfinite(s[i])), default=0.0) for i in (0, 1))
    return max(least, _MARGIN * error), max(4 * least, _PEAK_MARGIN * peak)


def refuse_if_random(model: nn.Module, inputs: Inputs, outputs: list[Tensor]) -> None:
    """A model's own randomness would be measured as rounding, and then any artifact would pass."""
    pairs = zip(run_eager(model, [inputs])[0], outputs, strict=True)
    if any(new.shape != old.shape or _errors(new, old)[0] > _least_tolerance(old) for new, old in pairs):
        raise ExportError(
            "The model gives different outputs for the same inputs, so no artifact can be checked against "
            "it. Pass its random numbers in as an argument."
        )


def _mismatch(how: str) -> ExportError:
    return ExportError(
        f"The artifact does not compute what the model does: {how}. Look for Python state or branches that "
        f"tracing cannot see; exporting one submodule at a time finds the place."
    )
