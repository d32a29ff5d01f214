"""The one driver, which turns a plan into quantized weights. It never changes a model or a file.

``quantize_weight`` makes one weight. ``load_model`` and ``from_pretrained`` call it as each weight arrives,
``quantize_weights`` for a whole module, and ``quantize_tree`` when a writer asks for a weight's bytes.
"""

from collections.abc import Collection, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchstow.cast import Cast, exact_values
from torchstow.errors import PrecisionWarning, warn
from torchstow.index.blocks import blaming_damage, runs
from torchstow.index.live import read_tensor
from torchstow.index.nodes import Stored
from torchstow.progress import track
from torchstow.quant import stored
from torchstow.quant.config import Recipe, needs_calibration
from torchstow.quant.packing import row_slices
from torchstow.quant.tensor import IntxTensor, finite_float32
from torchstow.quantize import gptq
from torchstow.quantize.calibration import calibrate
from torchstow.quantize.selection import Candidate, Choice, Plan, plan_of, survey, warn_of_floats
from torchstow.tensors import slots
from torchstow.tensors.slots import Held
from torchstow.tensors.trees import dotted, map_tree, walk
from torchstow.text import listing

#: How many values are read from a file at once. Larger bands leave gaps in the heap between packed weights.
BAND = 1 << 16


def quantize_weight(name: str, source: Tensor | Stored, choice: Choice) -> IntxTensor:
    """Round one weight, without data. A matrix that lies row by row in a file is never read whole."""
    if isinstance(source, Tensor):
        if choice.config.rotate:  # such as an embedding, which has no inputs to balance
            return gptq.quantize(source, *choice, statistics={})
        return IntxTensor.from_float(source, *choice, name=name)
    view = source.view
    row_by_row = view.contiguous and 0 < view.span == source.block.nbytes and not source.traits.neg
    if choice.transposed or len(source.shape) > 2 or not row_by_row:
        return quantize_weight(name, read_tensor(source), choice)
    height, width = source.shape
    result = IntxTensor.blank(
        torch.empty((), dtype=source.dtype, device="cpu").expand(height, width), *choice
    )
    bands = list(row_slices(height, width, BAND))
    with blaming_damage(source.block):
        for rows, values in zip(bands, runs(source.block, source.dtype, bands[0].stop * width), strict=True):
            result.round_rows(rows, values.view(-1, width), name)
    return result


# A module's weights.


class Quantized(NamedTuple):
    """A quantized weight that is not in its model yet."""

    held: Held  # the parameter that it is for
    weight: Tensor
    source: Tensor  # the values that it was made from
    calibrated: bool


def quantize_weights(
    model: nn.Module, plan: Plan, calibration: Iterable[Any] | None = None
) -> dict[str, Quantized]:
    """The planned weights, by their first name. The model stays as it is, so several plans can be tried."""
    chosen = {held.name: held for held in slots.registered(model).values() if held.name in plan}
    if calibration is None and any(choice.config.rotate for choice in plan.values()):
        raise needs_calibration()
    sources = _exact_sources(chosen)
    calibrated = {}
    if calibration is not None:
        for name, source in sources.items():  # refuse now, by name, rather than after minutes of work
            finite_float32(source, name)
        narrow = {name: plan[name] for name in chosen if not plan[name].config.is_wide}
        calibrated = calibrate(model, narrow, sources, calibration) if narrow else {}
    made = {}
    for name, held in track(chosen.items(), "Quantizing"):
        weight = calibrated[name] if name in calibrated else quantize_weight(name, sources[name], plan[name])
        made[name] = Quantized(held, Cast(held.tensor.dtype)(name, weight), sources[name], name in calibrated)
    return made


def _exact_sources(chosen: dict[str, Held]) -> dict[str, Tensor]:
    """Each weight's values before any dtype override. Where those are gone, it warns."""
    exact = {name: exact_values(held) for name, held in chosen.items()}
    if rounded := [name for name, values in exact.items() if values is None]:
        warn(
            f"{listing(rounded, 2)} were rounded by a dtype override, so their codes may differ from the "
            f"checkpoint's. Quantize first, then call to_dtype.",
            PrecisionWarning,
        )
    return {
        name: chosen[name].tensor.detach() if values is None else values for name, values in exact.items()
    }


def warn_of_nothing(candidates: Iterable[Candidate]) -> None:
    reasons = sorted({each.reason for each in candidates}) or ["the model has no matrices"]
    warn(f"Nothing was quantized: {'; '.join(reasons[:3])}.")


def quantize_rest(
    model: nn.Module, recipe: Recipe, fresh: Collection[str], done: Collection[str]
) -> list[tuple[Held, Tensor]]:
    """After a load, the weights that could not be quantized as they arrived. It warns of what stays in float.

    Args:
        fresh: The keys that the checkpoint lacked, such as a new head's. They are yet to be trained.
        done: The keys that were quantized as they arrived.
    """
    loaded = [each for each in survey(model, recipe) if not any(name in fresh for name in each.names)]
    plan = plan_of(model, loaded)
    if plan or done:
        warn_of_floats(dict(model.named_parameters(remove_duplicate=False)), {*plan, *fresh}, recipe)
    else:
        warn_of_nothing(loaded)
    return [(each.held, each.weight) for each in quantize_weights(model, plan).values()]


# A file's weights.


def quantize_tree(tree: Any, plan: Plan, cast: Cast) -> Any:
    """An index's tree with the planned weights in the stored form. Nothing is read until it is written."""
    made: dict[Any, dict[str, Any]] = {}  # one for each tie
    replaced: dict[int, dict[str, Any]] = {}
    for path, node in walk(tree, stored.is_weight):
        if type(node) is Stored and (choice := plan.get(dotted(path))):
            if (tie := (node.identity, choice)) not in made:
                made[tie] = _lazy_weight(dotted(path), node, choice, cast)
            replaced[id(node)] = made[tie]
    return map_tree(tree, lambda node: replaced.get(id(node), node))


def _lazy_weight(name: str, source: Stored, choice: Choice, cast: Cast) -> dict[str, Any]:
    """The weight is quantized when its first part is asked for, and each part is kept only until it is."""
    waiting: dict[str, Tensor] = {}

    def part(field: str) -> Tensor:
        if field not in waiting:
            weight = quantize_weight(name, source, choice)
            cast(name, weight)  # which changes no part, but refuses values that overflow the dtype
            waiting.update(weight.parts())
        return waiting.pop(field)

    blank = IntxTensor.blank(torch.empty(source.shape, dtype=source.dtype, device="meta"), *choice)
    return stored.encode(cast(name, blank)) | {  # type: ignore[arg-type]
        field: Stored.lazy(like.dtype, like.shape, partial(part, field), [source.block])
        for field, like in blank.parts().items()
    }
