"""What ``convert`` needs from transformers, to quantize a model's folder."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping

from torchstow.checkpoint.reader import Reader
from torchstow.checkpoint.verify import check_all
from torchstow.errors import KeyMatchError, UnsupportedError, warn
from torchstow.formats.model_folder import CONFIG, ModelFolder
from torchstow.hf.quantizer import TorchstowConfig
from torchstow.hf.samples import writes_text
from torchstow.quant.config import Recipe, needs_calibration
from torchstow.quantize.selection import rotates
from torchstow.storage.locations import Location, masking_errors
from torchstow.text import listing


@contextmanager
def read(
    folder: ModelFolder, reader: Reader, recipe: Recipe
) -> Iterator[tuple[nn.Module | None, dict[str, Tensor] | None]]:
    """Yield the folder's model on the meta device, or else None, and its quantized state dict, or else None.

    Usually the file has the model's own keys, and the caller quantizes it as it writes. The state dict is
    made only if transformers must load the model: to rename and fuse its keys, or to run it for calibration.
    """
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        model = _on_meta(folder)
        if rotates(recipe) and not writes_text(model):
            raise needs_calibration()
        if model is None or not (rotates(recipe) or _converts_keys(model, reader)):
            yield model, None
        else:
            if any(block.crc is not None for block in reader.index.blocks):
                check_all(reader)  # transformers reads the files itself
            yield model, _load(type(model), folder, reader, recipe, Path(temporary))


def _on_meta(folder: ModelFolder) -> Any:
    """None unless it is one of transformers' own models. A folder's code is never run."""
    name = next(iter(folder.config.get("architectures") or ()), "")
    kind = getattr(transformers, name, None) if isinstance(name, str) else None
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        return None
    try:
        with torch.device("meta"):
            return kind(kind.config_class.from_dict(dict(folder.config)))  # type: ignore[attr-defined]
    except ImportError:  # transformers names the package that this model needs
        raise
    except Exception as error:  # a wrong value surfaces as anything, even a bare KeyError
        raise UnsupportedError(
            f"transformers {transformers.__version__} can't build a {name} from {folder.location / CONFIG} "
            f"({type(error).__name__}: {error}). Correct that value, or upgrade transformers."
        ) from error


def _converts_keys(model: Any, reader: Reader) -> bool:
    conversions = get_model_conversion_mapping(model)
    return any(each.rename_source_key(key)[1] for key in reader.index.tree for each in conversions)


def _local(folder: ModelFolder, reader: Reader, scratch: Path) -> Path:
    if isinstance(folder.location, Path):
        return folder.location
    files: list[Location | None] = [
        *folder.side_files().values(),
        *(s.location for s in reader.index.sources),
    ]
    for file in files:
        if file is not None and not isinstance(file, Path) and file.parent == folder.location:
            with masking_errors():
                file.fs.get_file(file.path, str(scratch / file.name))
    return scratch


def _load(kind: Any, folder: ModelFolder, reader: Reader, recipe: Recipe, scratch: Path) -> dict[str, Tensor]:
    if "quantization_config" in folder.config:
        raise UnsupportedError(
            f"{folder.location} is quantized already. Start from the float model's folder."
        )
    config = TorchstowConfig(recipe)
    config.spill_to = scratch
    model, found = kind.from_pretrained(
        _local(folder, reader, scratch), quantization_config=config, output_loading_info=True
    )
    if missing := sorted(found["missing_keys"]):
        raise KeyMatchError(
            f"{folder.location} lacks {listing(missing)}, which a {kind.__name__} needs. Correct "
            '"architectures" in its config.json.'
        )
    if extra := sorted(found["unexpected_keys"]):
        warn(f"A {kind.__name__} has no use for {listing(extra)}, so the result lacks them.")
    return model.state_dict()
