"""Quantized weights that are listed in a ``torchstow.manifest``. Such files are read, and never written.

A weight's tensors lie under ``key.codes``, ``key.scales`` and so on, with a placeholder under ``key``. The
rest of its stored form is in that metadata string, as JSON::

    {"version": 1, "weights": {key: {...}}, "ties": {other key: key}}
"""

import json

from torchstow.errors import UnsupportedError, damaged
from torchstow.index.contents import Index
from torchstow.text import listing

KEY = "torchstow.manifest"
VERSION = 1


def adopt(index: Index) -> None:
    """Put the quantized weights of an index's tree in the stored form."""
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
