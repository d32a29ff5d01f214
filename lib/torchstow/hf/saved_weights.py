"""Finding a folder's quantized weights, and the parameters of a transformers model that they belong to."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from torchstow.checkpoint.reader import open_checkpoint
from torchstow.checkpoint.stand_ins import StandIns
from torchstow.quant import stored
from torchstow.views import slots


def read_quantized(files: Sequence[str] | None) -> dict[str, Tensor]:
    """The quantized weights in the files that transformers has found, mapped. Tied ones are one object."""
    if not files or not str(files[0]).endswith(".safetensors"):
        return {}
    first = Path(files[0])
    indexes = (index for index in sorted(first.parent.glob("*.index*.json")) if len(files) > 1)
    path = next((index for index in indexes if f'"{first.name}"'.encode() in index.read_bytes()), first)
    with open_checkpoint(path) as reader:
        tree = reader.index.tree if isinstance(reader.index.tree, dict) else {}
        saved = StandIns(reader, {key: node for key, node in tree.items() if stored.is_encoded(node)})
        if saved.tree:
            reader.begin()
        return saved.read(saved.tree)


def own_key(model: Any, saved_key: str, own: Collection[str]) -> str | None:
    """The model's name for a key that a model with another head, or with none, has saved."""
    prefix = f"{model.base_model_prefix}."
    spellings = (saved_key.removeprefix(prefix), prefix + saved_key, saved_key)
    return next((key for key in spellings if key in own), None)


@contextmanager
def tied(model: Any) -> Iterator[None]:
    """transformers ties weights only after it has loaded them. Tied ones must get the same config before."""
    before = slots.registered(model).values()
    try:
        for target, source in model.all_tied_weights_keys.items():
            layer, _, leaf = target.rpartition(".")
            setattr(model.get_submodule(layer), leaf, model.get_parameter_or_buffer(source))
        yield
    finally:
        for held in before:
            held.put(held.tensor)
