"""The files that a GGUF model would have beside its weights, were it a model's folder."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torchstow.errors import UnsupportedError, warn
from torchstow.formats.gguf import GgufIndex
from torchstow.formats.guards import reading
from torchstow.formats.model_folder import CONFIG, ModelFolder, find
from torchstow.importers import gguf_vocabulary
from torchstow.importers.gguf import ARCHITECTURE, architecture_settings, family_in
from torchstow.index.contents import Index
from torchstow.index.live import read_tensor
from torchstow.index.nodes import short_name
from torchstow.llm.architectures.description import UnsupportedModel
from torchstow.llm.architectures.registry import FAMILIES
from torchstow.llm.architectures.settings import FACTORS, config_of
from torchstow.storage.locations import locate
from torchstow.text import listing

_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_BIASES = {"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_up.bias"}
_WITHOUT_EFFECT = ("rope.scaling.finetuned", "pooling_type")


@contextmanager
def _side_files(index: GgufIndex) -> Iterator[ModelFolder]:
    """A temporary folder with the config and the tokenizer."""
    with reading(index.name):
        try:
            config = _config(index)
        except UnsupportedModel as reason:
            raise UnsupportedError(
                f"Torchstow can't make a transformers model of it, as {reason}. Its tensors can still be "
                "loaded, or converted to a .safetensors file."
            ) from None
        files = gguf_vocabulary.tokenizer_files(index.settings)
        ids = gguf_vocabulary.special_ids(index.settings)
        tokens = {"bos_token_id": ids.get("bos"), "pad_token_id": ids.get("padding")}
        files[CONFIG] = config | tokens | {"eos_token_id": ids.get("eos")}
        stops = {"eos_token_id": gguf_vocabulary.stop_ids(index.settings)}
        files["generation_config.json"] = tokens | stops | _sampling(index.settings)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for name, content in files.items():
            text = json.dumps(content, indent=None if name == "tokenizer.json" else 2, ensure_ascii=False)
            Path(folder, name).write_text(text + "\n", encoding="utf-8")
        del files
        yield ModelFolder(Path(folder))


def folder_of(stack: ExitStack, index: Index, source: object) -> ModelFolder | None:
    """The config and the tokenizer of an open checkpoint that the caller named ``source``, if it has them."""
    if isinstance(index, GgufIndex):
        return stack.enter_context(_side_files(index))
    return find(locate(source)) if isinstance(source, str | os.PathLike) else None


def _config(index: GgufIndex) -> dict[str, Any]:
    if (found := family_in(index)) is None:
        known = ", ".join(dict.fromkeys(family.gguf.name for family in FAMILIES))
        raise UnsupportedModel(f"this {index.settings.get(ARCHITECTURE)!r} is not a plain {known}")
    (family, names), settings, entries = found, architecture_settings(index), index.entries
    for key, parts in family.gguf_names(min(settings["block_count"], len(entries))):
        if key not in names and not key.endswith(".bias") and parts != ("output.weight",):
            raise UnsupportedModel(f"it lacks {listing(parts)}")
    factors = {name: read_tensor(entries[name].stored) for name in FACTORS if name in entries}
    config = config_of(family, settings, factors)
    if unknown := [key for key in settings if key not in _WITHOUT_EFFECT]:
        warn(
            f"{index.name}: The config leaves out its settings {listing(unknown)}, which Torchstow doesn't "
            "know. Compare the model's answers with llama.cpp's."
        )
    assert index.dtype is not None
    return config | {
        "vocab_size": entries["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in entries,
        "dtype": short_name(index.dtype),
        **{key: True for key, name in _BIASES.items() if name in entries},
    }


def _sampling(settings: dict[str, Any]) -> dict[str, Any]:
    stated = {key.removeprefix("general.sampling."): value for key, value in settings.items()}
    sampling = {name: stated[key] for key, name in _SAMPLING.items() if key in stated}
    config = {"do_sample": True, **sampling} if sampling and sampling.get("temperature", 1) > 0 else {}
    return config | ({"repetition_penalty": stated["penalty_repeat"]} if "penalty_repeat" in stated else {})
