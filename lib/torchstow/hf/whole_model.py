"""The conversions that need a language model in memory: those that calibrate, and those to GGUF."""

from dataclasses import replace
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
from torchstow.hf.shrink import shrink_
from torchstow.hf.text_file import read_text, text_batches
from torchstow.quant.config import Recipe, needs_calibration
from torchstow.quantize.model import dequantize_
from torchstow.quantize.request import Request
from torchstow.quantize.selection import Plan, plan_of, rotates, survey
from torchstow.storage import atomic
from torchstow.storage.locations import PathLike

_TEXTS, _SEARCH_TEXTS = 32, 64  # a search holds some of its texts out
_EXAMPLE = "The file is run beside the model on this sentence, and is kept only if the two agree."


class WholeModel(LocalModel):
    """A causal language model's folder, or a GGUF file. Every refusal comes before the slow work."""

    def __init__(self, folder: ModelFolder | None, reader: Reader) -> None:
        blank = None if folder is None else on_meta(folder)
        if folder is None or not writes_text(blank):
            raise UnsupportedError(
                f"{reader.name} is not a whole causal language model that transformers knows. GGUF, chats "
                "and calibration need its folder, with config.json and the tokenizer. For any other model, "
                "call torchstow.shrink_, quantize_ or export in Python, with examples of its inputs."
            )
        super().__init__(folder, reader)
        self.blank: Any = blank
        self.cost = ""  # what meeting a size did to the outputs

    def _plan(self, recipe: Recipe) -> Plan:
        return plan_of(self.blank, survey(self.blank, recipe))

    def quantized(self, request: Request, target: Literal["gguf"] | None = None) -> Any:
        refuse_quantized(self._folder, self._reader)
        recipe, calibration = request.recipe, request.calibration
        text = read_text(calibration) if calibration else None
        tokenizer = self.tokenizer() if text or target else None
        if recipe is None:
            model = self.model(self.blank, request.dtype)
            examples = None if text is None else _batches(model, text, tokenizer, _SEARCH_TEXTS)
            report = shrink_(model, examples, size=request.size, target=target, tokenizer=tokenizer)
            self.cost = report.summary()
            return model
        if calibration is False and rotates(recipe):
            raise needs_calibration()
        self._plan(recipe)
        model = self.model(self.blank, request.dtype)
        batches = None if calibration is False else _batches(model, text, tokenizer, _TEXTS)
        quantize_(model, recipe, calibration=batches)
        return model

    def write_gguf(self, target: PathLike, request: Request) -> Path:
        path, tokenizer, recipe = pipeline.checked_path(target, "gguf"), self.tokenizer(), request.recipe
        atomic.rehearse(path)
        gguf.prepare(self.blank, tokenizer)
        if recipe is not None:
            configs = dict.fromkeys(each.config for each in self._plan(recipe).values())
            for config in configs:
                gguf.check_config(config)
            if request.calibration is None and all(config.bits == 8 for config in configs):
                request = replace(request, calibration=False)  # there is next to nothing to gain
        if request.quantizes:
            model = self.quantized(request, "gguf")
        else:
            model = self.model(self.blank, request.dtype)
            if request.dequantize:
                dequantize_(model)
        example = torch.tensor([tokenizer(_EXAMPLE)["input_ids"][: model.config.max_position_embeddings]])
        for note in pipeline.export(model, example, path, target="gguf", tokenizer=tokenizer).notes:
            warn(f"{path}: {note}")
        return path


def _batches(model: Any, text: str | None, tokenizer: Any, count: int) -> list[Tensor]:
    """The user's text. Where there is too little of it for a good fit, the model writes the rest."""
    length = min(128, getattr(model.config, "max_position_embeddings", 128))
    own = [] if text is None else text_batches(text, tokenizer, count, length)
    return own if len(own) == count else own + default_calibration(model, count - len(own))
