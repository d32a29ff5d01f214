"""``shrink_`` for a transformers model: it writes its own examples, and can aim at a GGUF file."""

from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer

from torchstow.export.targets import gguf
from torchstow.hf.model import mark_quantized, unwrapped
from torchstow.hf.samples import default_calibration
from torchstow.quant import ggml
from torchstow.quant.config import IntxConfig
from torchstow.quant.tensor import IntxTensor
from torchstow.quantize.selection import Candidate
from torchstow.shrink.report import ShrinkReport
from torchstow.shrink.search import shrink
from torchstow.shrink.target import Target

_TEXTS = 128  # of which a quarter are held out
_BLOCK_TYPES = {4: ggml.TYPES["Q4_0"], 5: ggml.TYPES["Q5_0"], 8: ggml.TYPES["Q8_0"]}


def shrink_(
    model: Any,
    examples: Any = None,
    *,
    size: int | str | None = None,
    error: float | None = None,
    target: Literal["gguf"] | None = None,
    tokenizer: Any = None,
) -> ShrinkReport:
    """:func:`torchstow.shrink_` for a transformers model. A language model needs no examples.

    The model is marked as quantized, so ``save_pretrained`` and ``from_pretrained`` work as usual.

    Args:
        model: A transformers model in float. It is changed in place.
        examples: Real inputs. Without them, a language model writes about 16,000 tokens of its own, with
            :func:`sample_batches`.
        size: The most that the file of weights may take, such as ``"78MB"``. For GGUF that is the whole file.
        error: How far the outputs may move, in place of a size.
        target: With ``"gguf"``, weights get only what :func:`torchstow.export` can write for llama.cpp
            without rounding them again, and the report's size is that file's.
        tokenizer: For ``"gguf"``, as the file holds it too. By default, the one that came with the model.

    Returns:
        A report with the size, the error and KL divergence on held-out examples, and a recipe.

    Raises:
        BudgetError: The file can't be made that small. The message gives the nearest size that works.

    >>> import torchstow.hf, transformers
    >>> config = transformers.GPT2Config(vocab_size=100, n_positions=8, n_embd=64, n_layer=1, n_head=2)
    >>> model = transformers.GPT2LMHeadModel(config)
    >>> torchstow.hf.shrink_(model, size="60kB").size <= 60_000
    True
    """
    model = unwrapped(model, "shrink_")
    if target not in (None, "gguf"):
        raise ValueError(f"target must be 'gguf', or None for Torchstow's own files, not {target!r}.")
    aim = _Gguf(model, tokenizer) if target else Target()
    report = shrink(model, _own_examples(model) if examples is None else examples, size, error, aim)
    if report.quantized:
        mark_quantized(model)
    return report


def _own_examples(model: Any) -> Iterator[Tensor]:
    """Lazy, so that a budget which can't be met is refused before any text is written."""
    yield torch.cat(default_calibration(model, _TEXTS))


class _Gguf(Target):
    """A file for llama.cpp, which has neither rotation nor zero points."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._overhead = gguf.overhead(model, _own_tokenizer(model) if tokenizer is None else tokenizer)

    def options(self, candidate: Candidate) -> dict[Any, int]:
        weight = candidate.held.tensor
        fitting = {bits: kind for bits, kind in _BLOCK_TYPES.items() if weight.shape[-1] % kind.width == 0}
        return {None: weight.nbytes} | {
            IntxConfig(bits): k.nbytes(weight.shape) for bits, k in fitting.items()
        }

    def file_size(self, model: nn.Module) -> int:
        def nbytes(weight: Tensor) -> int:
            if not isinstance(weight, IntxTensor):
                return weight.nbytes
            kind = next(kind for bits, kind in _BLOCK_TYPES.items() if bits >= weight.config.bits)
            return kind.nbytes(weight.shape)

        return self._overhead + sum(nbytes(weight) for weight in model.parameters() if weight.ndim > 1)

    def margin(self, model: nn.Module) -> int:
        return 0


def _own_tokenizer(model: Any) -> Any:
    """The one in the folder or repository that the model was loaded from. None for a model that was built."""
    try:
        return AutoTokenizer.from_pretrained(model.name_or_path) if model.name_or_path else None
    except (OSError, ValueError) as error:
        raise ValueError(
            f"A GGUF file holds the tokenizer too, and {model.name_or_path!r} has none. Pass tokenizer=."
        ) from error
