"""The conversions that need a language model in memory: those that calibrate, and those to GGUF."""

from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from torchstow.checkpoint.reader import Reader
from torchstow.errors import UnsupportedError, warn
from torchstow.export import pipeline
from torchstow.export.targets import gguf
from torchstow.formats.model_folder import ModelFolder
from torchstow.hf.folder import LocalModel, on_meta, refuse_quantized
from torchstow.hf.model import quantize_
from torchstow.hf.samples import default_calibration, writes_text
from torchstow.hf.text_file import read_text, text_batches
from torchstow.quant.config import IntxConfig, Recipe, needs_calibration
from torchstow.quantize.model import dequantize_
from torchstow.quantize.selection import plan_of, rotates, survey
from torchstow.storage import atomic
from torchstow.storage.locations import PathLike, resolved

#: A file of text, False for no calibration, or None for text that the model writes.
Calibration = PathLike | Literal[False] | None

_EXAMPLE = "The file is run beside the model on this sentence, and is kept only if the two agree."


class WholeModel(LocalModel):
    """A causal language model's folder, or a GGUF file. Every refusal comes before the slow work."""

    def __init__(self, folder: ModelFolder | None, reader: Reader) -> None:
        blank = None if folder is None else on_meta(folder)
        if folder is None or not writes_text(blank):
            raise UnsupportedError(
                f"{reader.name} is not a whole causal language model that transformers knows. GGUF, chats "
                "and calibration need its folder, with config.json and the tokenizer. For any other model, "
                "call torchstow.quantize_(model, config, calibration=batches) or torchstow.export."
            )
        super().__init__(folder, reader)
        self.blank = blank

    def quantized(self, recipe: Recipe, calibration: Calibration, dtype: torch.dtype | None = None) -> Any:
        refuse_quantized(self._folder, self._reader)
        if calibration is False and rotates(recipe):
            raise needs_calibration()
        text = read_text(calibration) if calibration else None
        tokenizer = self.tokenizer() if text else None
        plan_of(self.blank, survey(self.blank, recipe))
        model = self.model(self.blank, dtype)
        quantize_(
            model, recipe, calibration=None if calibration is False else _batches(model, text, tokenizer)
        )
        return model

    def write_gguf(
        self,
        target: PathLike,
        dtype: torch.dtype | None,
        recipe: Recipe | None,
        dequantize: bool,
        calibration: Calibration,
    ) -> Path:
        path, tokenizer = pipeline.checked_path(target, "gguf"), self.tokenizer()
        atomic.check_target(resolved(path))
        with atomic.staging(resolved(path)):  # which fails if its folder is missing or read-only
            gguf.prepare(self.blank, tokenizer)
        if recipe is None:
            model = self.model(self.blank, dtype)
            if dequantize:
                dequantize_(model)
        else:
            configs = [recipe] if isinstance(recipe, IntxConfig) else list(filter(None, recipe.values()))
            for config in configs:
                gguf.check_config(config)
            is_fine = calibration is None and all(config.bits == 8 for config in configs)
            model = self.quantized(recipe, False if is_fine else calibration, dtype)
        example = torch.tensor([tokenizer(_EXAMPLE)["input_ids"][: model.config.max_position_embeddings]])
        for note in pipeline.export(model, example, path, target="gguf", tokenizer=tokenizer).notes:
            warn(f"{path}: {note}")
        return path


def _batches(model: Any, text: str | None, tokenizer: Any) -> list[Tensor]:
    """The user's text. Where there is too little of it for a good fit, the model writes the rest."""
    if text is None:
        return default_calibration(model)
    count, length = 32, min(128, getattr(model.config, "max_position_embeddings", 128))
    own = text_batches(text, tokenizer, count, length)
    return own if len(own) == count else own + default_calibration(model)[len(own) :]
