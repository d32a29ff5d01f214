"""How the files of one checkpoint are named, as on the Hugging Face Hub.

=========================  =====================================  =========================================
the single file            the index of its shards                a shard
=========================  =====================================  =========================================
model.safetensors          model.safetensors.index.json           model-00001-of-00002.safetensors
model.fp16.safetensors     model.safetensors.index.fp16.json      model.fp16-00001-of-00002.safetensors
=========================  =====================================  =========================================
"""

import re
from pathlib import PurePosixPath

#: What a folder's checkpoint is called. The first is what a save writes, and what a load prefers.
USUAL = ("model.safetensors", "pytorch_model.bin")
#: The same for PEFT's adapters and for diffusers' models, whose loaders look for no other names.
ADAPTER = ("adapter_model.safetensors", "adapter_model.bin")
DIFFUSION = ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin")
FAMILIES = (USUAL, ADAPTER, DIFFUSION)

_INDEX = re.compile(r"(.+?)(\.[^.]+)?\.index(\.[^.]+)?\.json", re.IGNORECASE)


def single_name(index: str) -> str | None:
    """The file that an index stands for; None if this is not an index's name.

    >>> single_name("model.safetensors.index.fp16.json"), single_name("config.json")
    ('model.fp16.safetensors', None)
    """
    match = _INDEX.fullmatch(index)
    return match and match[1] + (match[3] or "") + (match[2] or "")


def index_names(single: str) -> list[str]:
    """The indexes that may stand for a file.

    >>> index_names("model.fp16.bin")
    ['model.fp16.bin.index.json', 'model.bin.index.fp16.json']
    """
    variant = re.fullmatch(r"(.+)(\.[^.]+)(\.[^.]+)", single)
    return [
        f"{single}.index.json",
        *([f"{variant[1]}{variant[3]}.index{variant[2]}.json"] if variant else []),
    ]


def shard_names(single: str, count: int, token: str = "") -> list[str]:
    """``token`` keeps a new set apart from the old one that it is about to replace."""
    path = PurePosixPath(single)
    return [
        f"{path.stem}-{i:05}-of-{count:05}{token and '.'}{token}{path.suffix}" for i in range(1, count + 1)
    ]


def is_shard_of(single: str, name: str) -> bool:
    path = PurePosixPath(single)
    pattern = re.escape(path.stem) + r"-\d{5,}-of-\d{5,}(\.[0-9a-f]{8})?" + re.escape(path.suffix)
    return re.fullmatch(pattern, name) is not None


def is_shard(name: str) -> bool:
    return re.search(r"-\d{5,}-of-\d{5,}\.", name) is not None


def family_of(name: str) -> tuple[str, ...] | None:
    """The usual names that a file or an index goes by, if any.

    >>> family_of("adapter_model.bin")[0], family_of("last.pt")
    ('adapter_model.safetensors', None)
    """
    return next((family for family in FAMILIES if (single_name(name) or name) in family), None)
