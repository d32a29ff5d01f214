"""Calibration batches from a file of the user's own text."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchstow.errors import UnsupportedError
from torchstow.storage.locations import PathLike

_PIECES, _PIECE = 64, 1 << 14  # of a longer text, this many stretches of this many characters are looked at


def read_text(path: PathLike) -> str:
    remedy = "Save the calibration text as plain text in UTF-8."
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig").strip()
    except UnicodeDecodeError as error:
        raise UnsupportedError(f"{path} is not UTF-8, from byte {error.start:,} on. {remedy}") from None
    if not text or "\0" in text:
        raise UnsupportedError(f"{path} is {'binary, or UTF-16' if text else 'empty'}. {remedy}")
    return text


def text_batches(text: str, tokenizer: Any, count: int, length: int) -> list[Tensor]:
    """At most ``count`` batches of [1, length] tokens, from all over the text. A short text gives fewer."""
    if len(text) > _PIECES * _PIECE:
        text = "\n".join(text[at : at + _PIECE] for at in range(0, len(text), len(text) // _PIECES))
    first = [token for token in tokenizer("")["input_ids"][:1] if token == tokenizer.bos_token_id]
    tokens, step = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], length - len(first)
    count = min(count, -(-len(tokens) // step))
    starts = (max(len(tokens) - step, 0) * number // max(count - 1, 1) for number in range(count))
    return [torch.tensor([first + tokens[start : start + step]]) for start in starts]
