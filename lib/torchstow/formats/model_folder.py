"""A model's folder as the Hugging Face Hub has it: weights, with a config and a tokenizer beside them."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from torchstow.errors import DamagedFileError, warn
from torchstow.formats import names, registry
from torchstow.storage import atomic
from torchstow.storage.locations import Location, exists_now, resolved
from torchstow.text import listing

CONFIG = "config.json"
#: The config's entry for a quantized model, and our name in it.
QUANTIZATION, METHOD = "quantization_config", "torchstow"

# The same weights in other formats, and a trainer's state.
_WEIGHTS = (
    *registry.SUFFIXES,
    *(".h5", ".msgpack", ".onnx", ".onnx_data", ".gguf", ".ot", ".tflite", ".nemo", ".npz", ".distcp"),
)


def _read_json(file: Location) -> Any:
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise DamagedFileError(f"{file} is not valid JSON ({error}). Correct it, or copy it again.") from None


def _files_under(folder: Location, prefix: str) -> Iterator[tuple[str, Location]]:
    for entry in folder.iterdir():
        name = f"{prefix}/{entry.name}"
        yield from _files_under(entry, name) if entry.is_dir() else [(name, entry)]


class ModelFolder:
    """A folder that has a ``config.json``."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.config: dict[str, Any] = _read_json(location / CONFIG)
        if not isinstance(self.config, dict):
            raise DamagedFileError(f"{location / CONFIG} holds no JSON object. Correct it, or copy it again.")

    def side_files(self) -> dict[str, Location]:
        """What the model needs besides its weights, by relative path."""
        entries = {entry.name: entry for entry in self.location.iterdir() if not entry.name.startswith(".")}
        files = {
            name: entry
            for name, entry in entries.items()
            if entry.is_file() and not name.lower().endswith(_WEIGHTS) and not names.single_name(name)
        }
        # sentence-transformers keeps its pooling and its extra layers in folders of their own.
        modules = _read_json(entries["modules.json"]) if "modules.json" in entries else []
        for name in {"additional_chat_templates", *(module.get("path") for module in modules)}:
            if name in entries and entries[name].is_dir():
                files.update(_files_under(entries[name], name))
        return files

    def complete(self, target: Location, changes: Mapping[str, Any]) -> None:
        """Give ``target`` the side files that it lacks, and change its config. None removes a key."""
        different = []
        in_place = resolved(target) == resolved(self.location)
        for name, file in {} if in_place else self.side_files().items():
            if name == CONFIG:
                continue
            if not exists_now(copy := target / name):
                if isinstance(copy, Path):
                    (target / str(PurePosixPath(name).parent)).mkdir(parents=True, exist_ok=True)  # type: ignore[union-attr]
                atomic.replace_bytes(copy, file.read_bytes())
            elif copy.read_bytes() != file.read_bytes():
                different.append(name)
        config = ModelFolder(target).config if exists_now(target / CONFIG) else self.config
        if _without_our_keys(config) != _without_our_keys(self.config):
            different.append(CONFIG)
        ours = {key: self.config.get(key) for key in _OUR_KEYS} | dict(changes)
        changed = {key: v for key, v in (config | ours).items() if v is not None or key not in ours}
        if changed != config or not exists_now(target / CONFIG):
            atomic.replace_bytes(target / CONFIG, (json.dumps(changed, indent=2) + "\n").encode())
        if different:
            warn(
                f"{target} already had its own {listing(different)}, unlike the source's, and they were "
                "kept. If they belong to another model, delete them and convert again."
            )


_OUR_KEYS = (QUANTIZATION, "dtype", "torch_dtype")


def _without_our_keys(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in _OUR_KEYS}


def find(source: Location) -> ModelFolder | None:
    """The model folder that ``source`` names, if it names one."""
    return ModelFolder(source) if source.is_dir() and (source / CONFIG).is_file() else None
