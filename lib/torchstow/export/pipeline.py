"""``export``: trace a model, write it for a target, check the artifact, and only then put it in place."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from torchstow.errors import CheckpointError, ExportError, UnsupportedError
from torchstow.export import checks as checking
from torchstow.export.checks import ExportCheck, ExportReport
from torchstow.export.lowering import Lowering
from torchstow.export.targets import aoti, compressed_tensors, executorch, gguf, onnx, pt2
from torchstow.export.trace import (
    Inputs,
    Traced,
    check_tensors,
    held_tensors,
    plain_copy,
    shapes_by_argument,
    trace,
    without_sizes_of_one,
)
from torchstow.formats import names, registry
from torchstow.storage import atomic
from torchstow.storage.locations import Url, locate
from torchstow.text import listing


class Target(Lowering, Protocol):
    """What a target's module holds, besides its way with quantized weights."""

    SUFFIX: str
    CPU_ONLY: bool  # then a model on an accelerator is exported from a copy on the CPU
    ROUNDING: checking.Rounding

    def prepare(self, model: nn.Module) -> None:
        """Refuse, before any slow work, if something is not installed or the model can never fit."""

    def write(self, traced: Traced, path: Path) -> list[str]:
        """Write the artifact, and return notes for the report."""

    def load(self, path: Path) -> checking.Runner:
        """Open the artifact with the target's own runtime, or raise ``checking.NoRuntime``."""


_LOOSE = 0.3
_TARGETS: dict[str, Target] = {"torch": pt2, "aoti": aoti, "executorch": executorch, "onnx": onnx}
# GGUF holds weights and no program, so nothing is traced for it.
_SUFFIXES = {name: backend.SUFFIX for name, backend in _TARGETS.items()} | {"gguf": gguf.SUFFIX}
_FOLDER = compressed_tensors.NAME  # the one target that writes a folder


def export(
    model: nn.Module,
    args: tuple[Any, ...] | Tensor,
    path: str | os.PathLike[str],
    *,
    target: Literal["torch", "aoti", "executorch", "onnx", "gguf", "compressed-tensors"] = "torch",
    dynamic_shapes: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    tokenizer: Any = None,
) -> ExportReport:
    """Write a float or quantized model as a program that runs without the model's source.

    The artifact is loaded back and run beside eager, on the example and, if shapes are dynamic, on a second
    shape. It replaces ``path`` only if the two agree to within rounding. If ONNX Runtime or
    llama.cpp is not installed, the report says that nothing was checked. The model is not changed: a copy is
    exported, in eval mode and in the dtype that the model has.

    Outputs come back in plain dicts, tuples and lists, so a ``transformers`` model gives
    ``{"logits": ...}``. ExecuTorch and ONNX take and return flat lists, with keyword arguments last.

    Args:
        model: Any module that ``torch.export`` can trace, compiled or not. Its quantized weights stay packed.
            For ``"torch"`` and ``"aoti"`` the artifact runs on the model's device; for the others, on a CPU.
        args: Example positional arguments, or one tensor. The artifact holds none of the tensors' values.
        path: Where to write, usually ``.pt2``, or ``.pte``, ``.onnx`` or ``.gguf`` for those targets.
        target: What will run the file. The last four each need the extra of that name.

            - ``"torch"``: ``torch.export.load``. Import ``torchstow`` first if the model is quantized.
            - ``"aoti"``: ``torch._inductor.aoti_load_package``, with the same import. The file is compiled
              for this kind of CPU, which needs a C++ compiler.
            - ``"executorch"``: ExecuTorch, with XNNPACK. Quantize with :meth:`IntxConfig.for_executorch`.
            - ``"onnx"``: ONNX Runtime. Past 2 GiB, the weights go into a second file beside it.
            - ``"gguf"``: llama.cpp. It takes the language models of :doc:`/guide/gguf`, in float or quantized
              without rotation, and its example is the token ids of one text.
            - ``"compressed-tensors"``: vLLM, SGLang, or transformers with that package. It takes a quantized
              model of transformers, and ``path`` is a folder. See :doc:`/guide/importing`.
        dynamic_shapes: The sizes that may vary. ``{0: torch.export.Dim("batch")}`` is for every input. Or
            give a tuple with such a dict, or ``None``, for each argument. For ExecuTorch, every dimension
            needs a ``max``.
        kwargs: Example keyword arguments.
        tokenizer: For ``"gguf"``, the model's tokenizer, which goes into the file with its chat template. For
            ``"compressed-tensors"`` it goes into the folder.

    Returns:
        An :class:`ExportReport` with the artifact's size and its error.

    Raises:
        ExportError: The model cannot be traced, the target cannot take it, or the artifact computes
            something else. Whatever was at ``path`` is still there.

    >>> report = stow.export(nn.Linear(4, 2).eval(), torch.randn(1, 4), "model.pt2")
    >>> torch.export.load(report.path).module()(torch.ones(1, 4)).shape
    torch.Size([1, 2])
    """
    path = checked_path(path, target)
    if tokenizer is not None and target not in ("gguf", _FOLDER):
        raise ValueError(f"target={target!r} holds no tokenizer. Ship its files separately.")
    inputs = _inputs(model, args, kwargs)
    check_tensors(model)
    if target == _FOLDER:
        with _isolated(model, inputs):
            return _export_folder(plain_copy(model, on_cpu=True), inputs.map(Tensor.cpu), tokenizer, path)
    dynamic_shapes = shapes_by_argument(model, inputs, dynamic_shapes)
    on_cpu = target == "gguf" or _TARGETS[target].CPU_ONLY
    with _isolated(model, inputs):
        model, inputs = plain_copy(model, on_cpu=on_cpu), inputs.map(Tensor.cpu) if on_cpu else inputs
        real = Path(os.path.realpath(path))
        old_weights, weights_name = onnx.weights_files(real), onnx.new_weights_name(real)
        with atomic.replace_path(real) as new:
            if target == "gguf":
                written = _write_gguf(model, inputs, tokenizer, new)
            else:
                write = partial(onnx.write, weights_name=weights_name) if target == "onnx" else None
                written = _write_program(model, inputs, dynamic_shapes, target, new, write)
            checks, remarks = _check(written, target)
            nbytes = new.stat().st_size
            if (weights := new.with_name(weights_name)).exists():  # first, as the new file needs them
                nbytes += weights.stat().st_size
                atomic.finish_file(weights, like=real)
                atomic.publish(weights, real.with_name(weights_name))
    for file in old_weights:
        atomic.discard(file)
    return ExportReport(path, target, nbytes, checks, (*written.notes, *remarks))


class _Written(NamedTuple):
    """An artifact, and how to check it."""

    load: Callable[[], checking.Runner]
    model: nn.Module  # what it should agree with
    calls: list[Inputs]
    notes: list[str]
    samples: int = 2  # how many runs with disturbed rounding tell what error to allow


def _write_program(
    model: nn.Module,
    inputs: Inputs,
    dynamic_shapes: Any,
    target: str,
    path: Path,
    write: Callable[[Traced, Path], list[str]] | None,
) -> _Written:
    backend = _TARGETS[target]
    backend.prepare(model)
    notes = _try_example(model, inputs)
    with _failing_as("torch.export could not trace the model"):
        wider = without_sizes_of_one(model, inputs, dynamic_shapes)
        widens = wider.shapes() != inputs.shapes() and checking.accepts(model, wider)
        traced = trace(model, wider if widens else inputs, dynamic_shapes, backend)
    other = checking.second_shape(model, traced, inputs) or (wider if widens else None)
    if other is None and traced.program.range_constraints and dynamic_shapes is not None:
        notes.append("No second shape that the model takes was found, so only the example was checked.")
    if unpacked := [weight.name for weight in traced.weights if "float" in weight.uses]:
        notes.append(
            f"Each call unpacks {listing(unpacked)} to float, which is slow. Only lookups, and linear "
            f"layers that are not weight_only, run on packed weights."
        )
    if traced.as_floats:
        notes.append(f"{listing(traced.as_floats, 2)} have more than 8 bits, so they went in as floats.")
    with _failing_as(f"The model could not be written for target {target!r}"):
        notes += (write or backend.write)(traced, path)
    return _Written(lambda: backend.load(path), model, [inputs] if other is None else [inputs, other], notes)


def _write_gguf(model: nn.Module, inputs: Inputs, tokenizer: Any, path: Path) -> _Written:
    gguf.prepare(model, tokenizer)
    logits, example = gguf.Logits(model), gguf.example(inputs)
    _try_example(logits, example)
    with _failing_as("The model could not be written for target 'gguf'"):
        notes = gguf.write(model, tokenizer, path)
    return _Written(
        lambda: gguf.load(path, tokenizer, logits.dtype), logits, [example], notes, logits.samples
    )


def _export_folder(model: nn.Module, inputs: Inputs, tokenizer: Any, path: Path) -> ExportReport:
    schemes, eager = compressed_tensors.prepare(model, path), compressed_tensors.FirstOutput(model)
    _try_example(eager, inputs)
    checks: tuple[ExportCheck, ...] = ()
    with atomic.replace_folder(path) as new:
        with _failing_as(f"The model could not be written for target {_FOLDER!r}"):
            notes = compressed_tensors.write(model, schemes, tokenizer, new)
        compressed_tensors.check_nothing_is_lost(path, new)
        if compressed_tensors.fits_as_floats(model):
            load = partial(compressed_tensors.load, model, new)
            checks, remarks = _check(_Written(load, eager, [inputs], notes), _FOLDER)
        else:
            remarks = ["It was not run, or compared with eager, which takes memory for the model in float."]
        nbytes = sum(file.stat().st_size for file in new.rglob("*") if file.is_file())
    return ExportReport(path, _FOLDER, nbytes, checks, (*notes, *remarks))


def _check(written: _Written, target: str) -> tuple[tuple[ExportCheck, ...], list[str]]:
    """Run the artifact beside eager. Return the checks, and notes for the report."""
    with _failing_as(f"The artifact for target {target!r} does not run"):
        try:
            run = written.load()
        except checking.NoRuntime as missing:
            return (), [f"It was not run, or compared with eager. To have it checked, pip install {missing}."]
        rounding = _TARGETS[target].ROUNDING if target in _TARGETS else checking.Rounding.TOKENS
        checks = checking.compare(written.model, run, written.calls, written.samples, rounding)
    loosest = max(check.tolerance for check in checks)
    caution = (
        f"Rounding alone moves this model's output so far that the check allows an error of {loosest:.0%}, "
        "and proves little. Compare the artifact on your own data."
    )
    return checks, [caution] * (loosest > _LOOSE)


def checked_path(given: str | os.PathLike[str], target: str) -> Path:
    """Refuse a place where this target's artifact doesn't belong."""
    if isinstance(path := locate(given), Url):
        raise UnsupportedError(
            f"An artifact is run where it is written, which {path} can't be. Export to a path."
        )
    if target not in (targets := [*_SUFFIXES, _FOLDER]):
        raise ValueError(f"target must be one of {listing(targets, len(targets))}, not {target!r}")
    if target == _FOLDER:
        if path.suffix.lower() in (*_SUFFIXES.values(), *registry.SUFFIXES):
            raise ValueError(f"target={target!r} writes a folder, and {path.name!r} is named as a file.")
        return path
    owners = [name for name, suffix in _SUFFIXES.items() if path.suffix.lower() == suffix]
    if owners and target not in owners:
        raise ValueError(
            f"{path.name!r} is named for target={owners[0]!r}, but the target is {target!r}. "
            f"Pass that target, or end the name in {_SUFFIXES[target]}."
        )
    if path.suffix.lower() in registry.SUFFIXES or names.single_name(path.name) or _holds_weights(path):
        raise ValueError(
            f"{path.name!r} names a checkpoint, and an exported program is none. End the name in "
            f"{_SUFFIXES[target]}. To write weights, use torchstow.save."
        )
    return path


def _holds_weights(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with registry.read_file(path) as index:
            return index.format != "gguf"
    except CheckpointError:
        return False


def _inputs(model: nn.Module, args: Any, kwargs: Mapping[str, Any] | None) -> Inputs:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if not isinstance(args, Tensor | tuple):
        raise TypeError(
            f"args must be a tuple of example arguments, not {type(args).__name__}. "
            f"Keyword arguments go in kwargs."
        )
    return Inputs((args,) if isinstance(args, Tensor) else tuple(args), dict(kwargs or {}))


def _try_example(model: nn.Module, inputs: Inputs) -> list[str]:
    """Run the example in eager, where mistakes are quick to find. Return notes for the report."""
    left_out: list[str] = []
    with _failing_as("The model does not run on the example inputs"):
        (outputs,) = checking.run_eager(model, [inputs], left_out)
    if not outputs:
        raise ExportError(
            f"The model returns no tensor, only {', '.join(left_out) or 'None'}. "
            f"Return tensors, alone or in tuples, lists, dicts or dataclasses."
        )
    if any(output.numel() and output.isnan().all() for output in outputs):
        raise ExportError(
            "The model returns NaN for the example inputs, so no artifact can be checked against it. "
            "Use realistic inputs, and a dtype in which the model does not overflow."
        )
    checking.refuse_if_random(model, inputs, outputs)
    notes = [f"An artifact returns only tensors, so {name} is left out." for name in left_out]
    if any(module.training for module in model.modules()):
        notes.append("The model is in training mode, and was exported as in eval mode.")
    return notes


@contextmanager
def _isolated(model: nn.Module, inputs: Inputs) -> Iterator[None]:
    """Whatever mode the caller is in doesn't shape the artifact, and their random state doesn't move."""
    tensors = [*(tensor for _, tensor in held_tensors(model)), *inputs.leaves()]
    accelerators = {
        x.device for x in tensors if isinstance(x, Tensor) and x.device.type not in ("cpu", "meta")
    }
    with ExitStack() as modes:
        modes.enter_context(torch.inference_mode(False))
        modes.enter_context(torch.no_grad())
        modes.enter_context(warnings.catch_warnings())
        modes.enter_context(torch.autocast("cpu", enabled=False))
        modes.enter_context(torch.random.fork_rng([]))
        for device in accelerators:
            modes.enter_context(torch.autocast(device.type, enabled=False))
            modes.enter_context(torch.random.fork_rng([device], device_type=device.type))
        # PyTorch warns of its own deprecated class each time that it copies a program.
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
        warnings.filterwarnings("ignore", "_check_is_size", FutureWarning)  # in its own LSTM
        warnings.filterwarnings("ignore", "The tensor attributes? .*_flat_weights")
        warnings.filterwarnings("ignore", "Mutation on a buffer")  # ExecuTorch's, whose advice we follow
        warnings.filterwarnings("ignore", "The given buffer is not writable")  # torch 2.11, loading a program
        yield


@contextmanager
def _failing_as(what: str) -> Iterator[None]:
    """Tracers and compilers raise anything. A full disk is no refusal, and stays an ``OSError``."""
    try:
        yield
    except (CheckpointError, OSError, MemoryError):
        raise
    except Exception as error:
        raise ExportError(f"{what}. {type(error).__name__}: {str(error).strip()[:2000]}") from error
