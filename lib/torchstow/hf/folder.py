"""Opening a model's folder, or a GGUF file, with transformers: for ``convert`` and for a chat."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping

from torchstow.checkpoint.reader import Reader
from torchstow.checkpoint.verify import check_all
from torchstow.errors import KeyMatchError, UnsupportedError, warn
from torchstow.formats.gguf import GgufIndex
from torchstow.formats.model_folder import CONFIG, QUANTIZATION, ModelFolder
from torchstow.hf.quantizer import TorchstowConfig
from torchstow.modules.load_model import load_model
from torchstow.quant.config import Recipe
from torchstow.quant.stored import is_encoded
from torchstow.storage.locations import Location, masking_errors
from torchstow.text import listing


@contextmanager
def read(
    folder: ModelFolder, reader: Reader, recipe: Recipe
) -> Iterator[tuple[nn.Module | None, dict[str, Tensor] | None]]:
    """Yield the folder's model on the meta device, or else None, and its quantized state dict, or else None.

    Usually the file has the model's own keys, and the caller quantizes it as it writes. The state dict is
    made only if transformers must load the model, to rename and fuse its keys.
    """
    model = on_meta(folder)
    if model is None or isinstance(reader.index, GgufIndex) or not _converts_keys(model, reader.index.tree):
        yield model, None
        return
    refuse_quantized(folder, reader)
    with LocalModel(folder, reader) as local:
        config = TorchstowConfig(recipe)
        config.spill_to = local.scratch
        yield model, local.pretrained(type(model), quantization_config=config).state_dict()


def refuse_quantized(folder: ModelFolder, reader: Reader) -> None:
    if folder.quantization or reader.index.imported:
        raise UnsupportedError(
            f"{reader.name} is quantized already. Start from the float model, or else from a folder that "
            "dequantizing it gives."
        )


def on_meta(folder: ModelFolder) -> Any:
    """None unless it is one of transformers' own models. A folder's code is never run."""
    name = next(iter(folder.config.get("architectures") or ()), "")
    kind = getattr(transformers, name, None) if isinstance(name, str) else None
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        return None
    plain = {key: value for key, value in folder.config.items() if key != QUANTIZATION}
    try:
        with torch.device("meta"):
            return kind(kind.config_class.from_dict(plain))  # type: ignore[attr-defined]
    except ImportError:  # transformers names the package that this model needs
        raise
    except Exception as error:  # a wrong value surfaces as anything, even a bare KeyError
        raise UnsupportedError(
            f"transformers {transformers.__version__} can't build a {name} from {folder.location / CONFIG} "
            f"({type(error).__name__}: {error}). Correct that value, or upgrade transformers."
        ) from error


def refuse_converted_keys(folder: ModelFolder, reader: Reader) -> None:
    """Another library's weights keep their keys when repacked, and can't then be renamed or fused."""
    packed = [key for key, node in reader.index.tree.items() if is_encoded(node)]
    if (model := on_meta(folder)) is not None and _converts_keys(model, packed):
        raise UnsupportedError(
            f"transformers renames or fuses the weights of a {type(model).__name__} as it loads them, which "
            f"it can't do with the packed ones of {reader.name}. Pass dequantize=True, or --dequantize. "
            "The folder that this gives can be quantized again."
        )


def _converts_keys(model: Any, keys: Iterable[str]) -> bool:
    conversions = get_model_conversion_mapping(model)
    return any(each.rename_source_key(key)[1] for key in keys for each in conversions)


class LocalModel(ExitStack):
    """A model's files on this machine. Those of the Hub go into its cache, and others last until the exit."""

    def __init__(self, folder: ModelFolder, reader: Reader) -> None:
        super().__init__()
        self._folder, self._reader = folder, reader
        self.scratch = Path(self.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        self._home: Path | None = None

    def _fetched(self, file: Location | None) -> Path:
        if file is None:
            raise UnsupportedError("To run a model, give its path or its URL, and not an open file.")
        if isinstance(file, Path):
            return file
        with masking_errors():
            if file.address.startswith("hf://"):
                from huggingface_hub import hf_hub_download

                at = file.fs.resolve_path(file.path)
                place = {"repo_type": at.repo_type, "revision": at.revision}
                return Path(hf_hub_download(at.repo_id, at.path_in_repo, **place))
            file.fs.get_file(file.path, os.fspath(self.scratch / file.name))
        return self.scratch / file.name

    def _side_files(self) -> Path:
        """The folder that has them."""
        if self._home is None:
            files = self._folder.side_files()  # those in subfolders are for other programs
            self._home = {name: self._fetched(files[name]) for name in files if "/" not in name}[
                CONFIG
            ].parent
        return self._home

    def _weights(self) -> Path:
        """The first file of them."""
        first, *_ = [self._fetched(source.location) for source in self._reader.index.sources]
        return first

    def tokenizer(self) -> Any:
        home = self._side_files()
        # Without its files, transformers would make a tokenizer that knows no word.
        if not any(name.startswith(("tokenizer.", "vocab.", "tekken.")) for name in os.listdir(home)):
            raise UnsupportedError(
                f"{self._folder.location} has no tokenizer. Add it, with tokenizer.save_pretrained(folder)."
            )
        return transformers.AutoTokenizer.from_pretrained(home, trust_remote_code=False)

    def model(self, blank: Any, dtype: torch.dtype | None = None, quantize: Recipe | None = None) -> Any:
        """The model that ``blank`` is on the meta device, with its weights, in eval mode."""
        index = self._reader.index
        if not (index.imported or isinstance(index, GgufIndex)):
            options = {} if quantize is None else {"quantization_config": TorchstowConfig(quantize)}
            return self.pretrained(type(blank), dtype=dtype or "auto", **options)
        home = self._side_files()
        model = load_model(lambda: type(blank)(blank.config), self._weights(), dtype=dtype, quantize=quantize)
        if (home / "generation_config.json").is_file():
            model.generation_config = transformers.GenerationConfig.from_pretrained(home)
        return model.eval()

    def pretrained(self, kind: Any, **options: Any) -> Any:
        if any(block.crc is not None for block in self._reader.index.blocks):
            check_all(self._reader)  # transformers reads the files itself
        self._weights()
        model, found = kind.from_pretrained(self._side_files(), output_loading_info=True, **options)
        if missing := sorted(found["missing_keys"]):
            raise KeyMatchError(
                f"{self._folder.location} lacks {listing(missing)}, which a {kind.__name__} needs. Correct "
                '"architectures" in its config.json.'
            )
        if extra := sorted(found["unexpected_keys"]):
            warn(f"A {kind.__name__} has no use for {listing(extra)}, so the result lacks them.")
        return model
