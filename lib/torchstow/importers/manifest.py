"""Quantized weights for a writer that takes only a flat dict of tensors and some text, as transformers' does.

A weight's tensors go under ``key.codes``, ``key.scales`` and so on, with a placeholder under ``key``. The
rest of its stored form goes in the metadata string ``torchstow.manifest``, as JSON::

    {"version": 1, "weights": {key: {...}}, "ties": {other key: key}}
"""

import json
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from torchstow.errors import UnsupportedError, damaged
from torchstow.formats.safetensors import placeholder, to_json
from torchstow.index.contents import Index
from torchstow.quant import stored
from torchstow.quant.tensor import IntxTensor
from torchstow.tensors.kinds import identity
from torchstow.text import listing

KEY = "torchstow.manifest"
VERSION = 1


def flatten(state: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """A state dict as plain tensors, and the metadata that goes with them. Nothing is copied."""
    flat: dict[str, Any] = {}
    weights, ties, first = {}, {}, dict[object, str]()
    for key, value in state.items():
        flat[key] = placeholder() if isinstance(value, IntxTensor) else value
        if not isinstance(value, IntxTensor):
            continue
        if (owner := first.setdefault(identity(value), key)) != key:
            ties[key] = owner
            continue
        flat |= {f"{key}.{name}": part for name, part in value.parts().items()}
        settings = {name: v for name, v in stored.encode(value).items() if not isinstance(v, Tensor)}
        weights[key] = settings | {"parts": list(value.parts())}
    return flat, {KEY: to_json({"version": VERSION, "weights": weights, "ties": ties})} if weights else {}


def adopt(index: Index) -> None:
    """Undo :func:`flatten` in an index, which then has its quantized weights in the stored form."""
    if KEY not in index.metadata or not isinstance(tree := index.tree, dict):
        return
    manifest = json.loads(index.metadata.pop(KEY))
    if manifest["version"] > VERSION:
        raise UnsupportedError(
            f"Its quantized weights are listed in {KEY} format version {manifest['version']}, and this "
            f"Torchstow reads versions up to {VERSION}. Upgrade Torchstow."
        )
    incomplete = []
    for key, settings in manifest["weights"].items():
        parts = {name: f"{key}.{name}" for name in settings.pop("parts")}
        if all(entry in tree for entry in parts.values()):
            tree[key] = settings | {name: tree.pop(entry) for name, entry in parts.items()}
        else:
            incomplete.append(key)
    for key, owner in manifest["ties"].items():
        if key in tree and owner not in incomplete:
            tree[key] = tree[owner]
    if incomplete and len(index.sources) > 1:
        raise damaged(f"parts of the quantized weights {listing(incomplete)} are missing")
    if incomplete:
        index.warnings.append(
            f"It lacks parts of the quantized weights {listing(incomplete, 2)}. If it is one shard of "
            "several, open its folder."
        )
