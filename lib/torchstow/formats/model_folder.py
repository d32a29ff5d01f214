"""A model's folder as the Hugging Face Hub has it: weights, with a config and a tokenizer beside them.

This is a layout of files, and needs none of the libraries that read it.
"""

import json
import re
import stat
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from torchstow.errors import DamagedFileError, UnsupportedError, warn
from torchstow.formats import names, registry
from torchstow.storage import atomic
from torchstow.storage.locations import Location, Url, exists_now, resolved
from torchstow.text import listing

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
#: The config's entry for a quantized model, and our name in it.
QUANTIZATION, METHOD = "quantization_config", "torchstow"

# Only files that are known to be a model's are copied. People also keep keys, logs and data in its folder.
_MODEL_FILES = (
    *("config.json", "adapter_config.json", "generation_config.json", "params.json"),
    *("processor_config.json", "*preprocessor_config.json", "*tokenizer_config.json"),
    *("modules.json", "config_sentence_transformers.json", "sentence_*_config.json", "router_config.json"),
    *("chat_template.json", "*.jinja", "tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model*", "*spiece.model", "sentencepiece*.model", "spm*.model", "*.spm", "*.tiktoken"),
    *("*.tokenizer", "tekken.json", "vocab.*", "vocab-*.json", "*_vocab.json", "merges.txt", "bpe.codes"),
    *("dict.txt", "byte_maps.json", "emoji.json", "normalizer.json", "word_pronunciation.json"),
    "word_shape.json",
)
# Where other quantizers describe their weights, besides a config's usual entry: in a file, or under a key.
_SCHEME_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_SCHEME_KEYS = {"quantization": "mlx", "compression_config": "compressed-tensors"}
_DOCUMENTS = ("readme.md", "license*", "licence*", "notice*", "use_policy.md")
# Nobody misses these: the same weights in other formats, pictures, and a trainer's logs.
_UNNEEDED = (
    *(f"*{suffix}" for suffix in registry.SUFFIXES),
    *("*.h5", "*.msgpack", "*.onnx", "*.onnx_data", "*.gguf", "*.ot", "*.tflite", "*.nemo", "*.npz"),
    *("*.distcp", "*.index*.json", "*.png", "*.jpg", "*.gif", "*.pdf"),
    *("*_results.json", "trainer_state.json", *_SCHEME_FILES, "quant_log.csv", "recipe.yaml"),
)
# The keys of a config that may differ between two copies of one model.
_COPY_KEYS = (
    *(QUANTIZATION, *_SCHEME_KEYS, "dtype", "torch_dtype"),
    *("transformers_version", "transformers_weights", "_name_or_path"),
)


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name.lower(), pattern) for pattern in patterns)


def _read_json(file: Location, kind: type = dict) -> Any:
    try:
        value = json.loads(file.read_bytes())
    except ValueError as error:
        raise DamagedFileError(f"{file} is not valid JSON ({error}). Correct it, or copy it again.") from None
    if not isinstance(value, kind):
        wanted = "object" if kind is dict else "list"
        raise DamagedFileError(f"{file} holds no JSON {wanted}. Correct it, or copy it again.")
    return value


def _entries(folder: Location) -> dict[str, Location]:
    listed = folder.iterdir() if folder.is_dir() else ()
    return {entry.name: entry for entry in listed if not entry.name.startswith(".")}


def _own_files(folder: Location, *, with_weights: bool = False) -> dict[str, Location]:
    """The files of the model in a folder, by relative path."""
    entries = _entries(folder)
    weights: tuple[str, ...] = names.USUAL if with_weights else ()
    if CONFIG in entries and any(name.startswith(names.USUAL) for name in entries):
        weights += names.ADAPTER  # transformers applies an adapter that lies beside the model
    wanted = (*_MODEL_FILES, *_DOCUMENTS, *weights)
    files = {name: entry for name, entry in entries.items() if _matches(name, wanted) and entry.is_file()}
    files |= _code_files(entries, [file for name, file in files.items() if name.endswith("config.json")])
    # sentence-transformers keeps its pooling and its extra layers in folders of their own.
    modules = _read_json(entries["modules.json"], list) if "modules.json" in entries else []
    subfolders = ["additional_chat_templates", *(m.get("path") for m in modules if isinstance(m, dict))]
    for name in entries:
        if name in subfolders:
            inside = _own_files(entries[name], with_weights=True)
            files |= {f"{name}/{inner}": file for inner, file in inside.items()}
    return files


def _code_files(entries: dict[str, Location], configs: list[Location]) -> dict[str, Location]:
    """The Python files that the configs name as the model's own code, and those that they import."""
    if not any(name.endswith(".py") for name in entries):
        return {}
    named = [_read_json(config).get(key) for config in configs for key in ("auto_map", "custom_pipelines")]
    modules = re.findall(r'"(\w+)\.\w+"', json.dumps(named))
    found: dict[str, Location] = {}
    while modules:
        if (name := f"{modules.pop()}.py") in entries and name not in found:
            found[name] = entries[name]
            source = entries[name].read_bytes().decode(errors="replace")
            modules += re.findall(r"^\s*from\s+\.\s*(?:import\s+)?(\w+)", source, re.MULTILINE)
    return found


def _write_like(original: Location, copy: Location, data: bytes) -> None:
    if isinstance(copy, Path):
        copy.parent.mkdir(parents=True, exist_ok=True)
    with atomic.replace_path(copy) as new:
        if isinstance(original, Path):
            new.chmod(_mode(original))
        new.write_bytes(data)


def _mode(file: Path) -> int:
    """A file's permissions, for a copy that its owner can replace."""
    return file.stat().st_mode & 0o777 | stat.S_IWUSR


class ModelFolder:
    """A folder that has a model's ``config.json``, or an adapter's ``adapter_config.json``."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.is_adapter = not (location / CONFIG).is_file()
        self.config: dict[str, Any] = {} if self.is_adapter else _read_json(location / CONFIG)
        self.quantization: dict[str, Any] | None = self.config.get(QUANTIZATION)
        if not isinstance(self.quantization, dict | None):
            raise DamagedFileError(f'"{QUANTIZATION}" in {location / CONFIG} is no JSON object. Correct it.')

    def quantized_by(self) -> str | None:
        """The method of another library, if the config names one."""
        entry = self.quantization or {}
        method = entry.get("quant_method")
        if not method and (entry.get("load_in_4bit") or entry.get("load_in_8bit")):
            return "bitsandbytes"
        return str(method or "another library") if entry and method != METHOD else None

    def scheme(self) -> dict[str, Any] | None:
        """All that the folder says of how another library quantized it, with a ``quant_method``."""
        if self.quantization and not self.quantized_by():
            return None
        for key, method in _SCHEME_KEYS.items():
            if self._has_scheme(key):
                return self.config[key] | {"quant_method": method}
        entry = (self.quantization or {}) | (
            {"quant_method": self.quantized_by()} if self.quantization else {}
        )
        for name, method in _SCHEME_FILES.items():
            if (file := self.location / name).is_file():
                entry = {"quant_method": method} | _read_json(file) | entry
        return entry | {"quant_method": str(entry["quant_method"]).lower()} if entry else None

    def _has_scheme(self, key: str) -> bool:
        entry = self.config.get(key)
        return isinstance(entry, dict) and bool(entry.keys() & {"bits", "config_groups"})

    def side_files(self) -> dict[str, Location]:
        """What the model needs besides its weights, by relative path."""
        return _own_files(self.location)

    def check_target(self, target: Location) -> None:
        """Refuse a folder in which this model would be mixed with files of another."""
        if resolved(target) == resolved(self.location):
            return
        ours = self.side_files()
        if different := [
            name for name, file in _own_files(target).items() if self._differs(name, file, ours)
        ]:
            raise UnsupportedError(
                f"{target} holds another model: its {listing(different)} would not match the weights of "
                f"{self.location}. Convert into a new folder, or delete that model first."
            )

    def _differs(self, name: str, file: Location, ours: dict[str, Location]) -> bool:
        if _matches(name, _DOCUMENTS):
            return False
        if name not in ours:
            return True
        if name == CONFIG:
            ignored = dict.fromkeys(_COPY_KEYS)
            # As text, since a NaN is unequal to itself.
            return len({json.dumps(c | ignored, sort_keys=True) for c in (_read_json(file), self.config)}) > 1
        return file.read_bytes() != ours[name].read_bytes()

    def copy_to(self, target: Location, weights: Iterable[Location], original: Location | None) -> None:
        """Put the side files beside ``weights``, which become as private as the ``original`` ones."""
        if resolved(target) == resolved(self.location):
            return
        for file in weights:
            if isinstance(file, Path) and isinstance(original, Path):
                file.chmod(_mode(file) & _mode(original))
        files = self.side_files()
        for name, file in files.items():
            if name != CONFIG and not exists_now(copy := target / name):
                _write_like(file, copy, file.read_bytes())
        if left := [name for name in self._other_files(files) if not _matches(name, _UNNEEDED)]:
            warn(
                f"{listing(left)} stayed behind in {self.location}, as only a model's own files are copied. "
                "If it needs one of them, copy that yourself."
            )

    def _other_files(self, own: dict[str, Location]) -> Iterator[str]:
        return (
            name for name, entry in _entries(self.location).items() if name not in own and entry.is_file()
        )

    def write_config(self, target: Location, dtype: str | None, quantization: dict[str, Any] | None) -> None:
        """Give ``target`` this config, with the dtype of a cast and the entry that describes its weights."""
        if self.is_adapter:
            return
        config = dict(self.config)
        config.pop("transformers_weights", None)  # it names the file to load, in place of the usual one
        if dtype:
            config.pop("torch_dtype", None)
            config["dtype"] = dtype
        if not quantization or quantization is not self.quantization:
            for key in filter(self._has_scheme, _SCHEME_KEYS):
                del config[key]
        if quantization:
            config[QUANTIZATION] = quantization
        elif self.quantization:
            del config[QUANTIZATION]
        if not exists_now(file := target / CONFIG) or _read_json(file) != config:
            _write_like(self.location / CONFIG, file, (json.dumps(config, indent=2) + "\n").encode())


def our_entry(recipe: dict[str, Any]) -> dict[str, Any]:
    """A config's entry for weights that we quantized with this recipe, as JSON."""
    return {"quant_method": METHOD, "recipe": recipe}


def beside(file: Location) -> ModelFolder | None:
    """The model's folder that a file of weights is in, if it is."""
    if isinstance(file, Url) and file.is_web and "?" in file.path:  # a signed address opens only that file
        return None
    return ModelFolder(file.parent) if (file.parent / CONFIG).is_file() else None


def find(location: Location) -> ModelFolder | None:
    """The model folder at ``location``, if there is one."""
    has_config = location.is_dir() and any((location / name).is_file() for name in (CONFIG, ADAPTER_CONFIG))
    return ModelFolder(location) if has_config else None
