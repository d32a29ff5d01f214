"""One call of ``load_model`` on one module: match the keys, fit the values, check the result, commit."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torchstow._private.dtensors import is_sharded
from torchstow.checkpoint.matching import Matcher, Rename, mismatch
from torchstow.checkpoint.reader import open_checkpoint
from torchstow.checkpoint.stand_ins import StandIns
from torchstow.checkpoint.subtree import Key
from torchstow.checkpoint.verifying import insist
from torchstow.distributed.collectives import groups_of, together
from torchstow.errors import KeyMatchError, UnsupportedError, warn
from torchstow.formats.opening import File
from torchstow.models import precision, replacing
from torchstow.models.devices import Devices
from torchstow.models.fitting import Fitting
from torchstow.models.meta_building import MetaBuild
from torchstow.models.model_quantizing import prepare
from torchstow.models.supply import Supply, Value
from torchstow.quant.config import Recipe, needs_calibration
from torchstow.quant.selection import rotates, survey, warn_of_floats
from torchstow.text import listing
from torchstow.transforms.casting import Cast
from torchstow.views import slots
from torchstow.views.slots import Held


@dataclass
class Request:
    """What the caller asked for. The file is opened when it is first needed, and closed with ``files``."""

    files: ExitStack
    path: File | Mapping[str, Any] | StandIns  # the last is a part of a checkpoint that is open already
    key: Key | None
    cast: Cast
    quantize: Recipe | None = None
    device: torch.device | None = None
    rename: Rename | None = None
    strict: bool = True
    verify: bool = False
    mmap: bool = True
    alone: bool = False  # whether the caller tells the other ranks of an error itself

    @functools.cached_property
    def saved(self) -> StandIns:
        if isinstance(self.path, StandIns):
            return self.path
        reader = self.files.enter_context(open_checkpoint(self.path, state_dicts=True))
        reader.mmap, reader.checks_parts = self.mmap, self.verify
        reader.begin(everything=self.verify)
        return StandIns(reader, reader.subtree(self.key))


class Filling:
    """Making one reads the values and puts them in the module's slots. Any error puts the old ones back."""

    fitting: Fitting

    def __init__(
        self, model: Any, request: Request, built: MetaBuild | None = None, *, built_in_full: bool = False
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"build must return a module, but returned {type(model).__name__}")
        if request.quantize is not None and is_sharded(model):
            raise UnsupportedError(
                "A quantized weight can't be sharded. Quantize the checkpoint in one process, with "
                "torchstow.convert(path, target, quantize=config), and load that into a model that is not "
                "sharded. Processes on one host share its memory."
            )
        if request.quantize is not None and rotates(request.quantize):
            raise needs_calibration()
        self.model, self._request = model, request
        self._devices = Devices(model, request.device, built)
        self._groups = [] if request.alone else groups_of(self._devices.spread)
        self._quantized_late: list[tuple[Held, Value]] = []
        # Memory that this very call allocated is worth nothing to the caller, and mapping frees it.
        keeps_memory = built is None or not (built_in_full or built.made_parameters)
        with self._all_or_nothing():
            self._fit(keeps_memory)

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """An error in the block is raised on every rank that holds a part of the module, and undoes it."""
        try:
            with together(self._groups):
                yield
        except BaseException:
            if hasattr(self, "fitting"):
                self.fitting.undo()
            raise

    def _fit(self, keeps_memory: bool) -> None:
        request = self._request
        candidates = [] if request.quantize is None else survey(self.model, request.quantize)
        choices = {id(each.weight): each.choice for each in candidates if each.choice}
        supply = Supply(request.saved, request.cast, choices, self._devices.home, keeps_memory)
        self.fitting = fitting = Fitting(self.model, supply)
        where = None if request.key is None else str(request.key)
        matched = Matcher(self.model, fitting.expected).match(request.saved.tree, where, request.rename)
        tensors = {key: value for key, value in matched.state.items() if isinstance(value, Tensor)}
        request.cast.keep_scales(tensors.items())
        request.saved.reader.checks_mapped |= self._uses_every_byte(tensors, keeps_memory)
        saved_keys = [*matched.saved_names.values(), *matched.outside]
        fitting.load(matched, skip_resized=not request.strict)
        _check_keys(fitting, saved_keys, request.strict)

    def _uses_every_byte(self, tensors: dict[str, Tensor], keeps_memory: bool) -> bool:
        request, own = self._request, [held.tensor for held in self.fitting.held.values()]
        return (
            request.verify
            or request.quantize is not None
            or not request.mmap
            or request.saved.reader.remote
            or (keeps_memory and any(isinstance(t, nn.Parameter) and not t.is_meta for t in own))
            or any(self._devices.home(tensor).type != "cpu" for tensor in own)
            or any(request.cast.changes(name, tensor.dtype) for name, tensor in tensors.items())
        )

    def check(self) -> None:
        """The last step that can fail, also through a warning that is an error."""
        fitting, request, reader = self.fitting, self._request, self._request.saved.reader
        with self._all_or_nothing():
            if left := fitting.left_on_meta():
                raise KeyMatchError(
                    f"{listing(left)} would stay on the meta device: the checkpoint has no value for them. "
                    f"Pass a function that builds the model, outside `torch.device('meta')`, or create these "
                    f"tensors with an explicit device='cpu'."
                )
            if request.quantize is not None:
                self._quantize_rest(request.quantize)
            if request.verify:  # a rank, and a reader of what ranks wrote, checks only what it draws on
                insist(reader, whole_file=not self._devices.spread and reader.index.format != "distributed")
            reader.finish()
            _warn_of_keys(fitting)
            if floats := fitting.supply.dequantized:
                warn(f"A quantized weight can't be sharded, so {listing(floats, 2)} became floats.")
            request.cast.warn()

    def _quantize_rest(self, recipe: Recipe) -> None:
        """Most weights were quantized as they were read. These had to pass through a load hook first."""
        fitting = self.fitting
        for key, value in fitting.loaded.items():  # so that ties which hooks undid are seen as ties
            fitting.held[key].put(replacing.dressed_as(fitting.held[key].tensor, value.tensor))
            precision.remember(fitting.held[key], None)
        # A weight that the file lacks, such as a new head, is yet to be trained.
        fresh = {*fitting.missing, *fitting.resized}
        candidates = [each for each in survey(self.model, recipe) if fresh.isdisjoint(each.owners)]
        rest = [each.name for each in candidates if each.choice]
        if rest or not fitting.supply.quantized:
            for held, weight in prepare(self.model, candidates).weights:
                self._quantized_late.append(
                    (held, Value(*precision.override(self._request.cast, held.name, weight)))
                )
        if rest or fitting.supply.quantized:
            weights = [each for each in slots.saved(self.model) if isinstance(each.tensor, nn.Parameter)]
            warn_of_floats(
                {slot.name: each.tensor for each in weights for slot in each.slots}, {*rest, *fresh}, recipe
            )

    def commit(self) -> None:
        self.fitting.commit()
        for held, (weight, origin) in self._quantized_late:
            precision.remember(held, origin)
            held.put(nn.Parameter(weight, requires_grad=False))
        self._devices.settle()


def _check_keys(fitting: Fitting, saved_keys: list[str], strict: bool) -> None:
    lacks = fitting.missing or fitting.resized
    if lacks and (not fitting.loaded or len(fitting.extra) == len(saved_keys)):
        resized = f" {listing(fitting.resized, 3)} differ in shape." if fitting.resized else ""
        raise KeyMatchError(
            f"No key matches. The checkpoint has {listing(saved_keys, 3) or 'none'}, and the model has "
            f"{listing(fitting.expected, 3)}.{resized} Check that they belong together, or map the keys "
            f"with rename=.{_renaming_hint(fitting.model)}"
        )
    if strict and (fitting.missing or fitting.extra):
        raise KeyMatchError(
            f"The keys differ: {mismatch(fitting.missing, fitting.extra)}. If they only have other names, "
            "map them with rename=. If the model is meant to differ, pass strict=False, and train what is "
            f"left out.{_renaming_hint(fitting.model)}"
        )


def _renaming_hint(model: nn.Module) -> str:
    if not hasattr(model, "from_pretrained"):
        return ""
    return (
        " transformers renames and fuses some models' keys as it loads them, so load such a folder with "
        "from_pretrained. To quantize it on the way, pass quantization_config=torchstow.hf.TorchstowConfig()."
    )


def _warn_of_keys(fitting: Fitting) -> None:
    shapes = [f"{key!r} ({text})" for key, text in fitting.resized.items()]
    resized = f"{len(shapes)} differ in shape: {', '.join(shapes[:5])}" + " and more" * (len(shapes) > 5)
    parts = filter(None, [mismatch(fitting.missing, fitting.extra), resized if shapes else ""])
    if summary := ", and ".join(parts):
        kept = " What was not loaded is as the model initialised it." if fitting.missing or shapes else ""
        warn(f"Loaded in part: {summary}.{kept}")
