"""Measuring what quantization costs a language model, on text that comes with Python."""

import importlib
import re
from collections.abc import Callable, Iterable
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Standard library modules with long docstrings, none of them about the language itself.
_DOCUMENTED = (
    "pickletools difflib heapq decimal argparse statistics random doctest http.cookies tarfile "
    "logging.handlers smtplib configparser subprocess threading email.policy urllib.request mailbox "
    "ipaddress tempfile shutil zipfile fractions textwrap ftplib imaplib socketserver http.server pathlib"
)


def _prose(texts: Iterable[str]) -> str:
    """The paragraphs that are sentences, unwrapped: no code, tables or headings."""
    paragraphs = (" ".join(part.split()) for text in texts for part in re.split(r"\n\s*\n", text))
    kept = (p for p in paragraphs if len(p) > 200 and p[-1] == "." and not re.search(r">>>|::=|---|\| ", p))
    return "\n\n".join(dict.fromkeys(kept))


def evaluation_text() -> str:
    """English technical prose: Python's language reference."""
    return _prose(text for _, text in sorted(topics.items()))


def calibration_text() -> str:
    """Other English prose: docstrings of the standard library."""
    modules = [importlib.import_module(name) for name in _DOCUMENTED.split()]
    members = [each for module in modules for each in (module, *filter(callable, vars(module).values()))]
    return _prose(each.__doc__ for each in members if isinstance(each.__doc__, str))


def token_batches(tokenizer: Callable[..., Any], text: str, count: int, length: int = 256) -> list[Tensor]:
    """``count`` disjoint [1, length] windows, spread evenly over the text."""
    ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if count * length > len(ids):
        raise ValueError(f"The text has {len(ids)} tokens, too few for {count} windows of {length}")
    return [ids[None, start : start + length] for start in range(0, len(ids), len(ids) // count)[:count]]


class Agreement(NamedTuple):
    """How closely one model's next-token distributions follow another's."""

    kl: float  #: mean Kullback-Leibler divergence from the reference, in nats a token
    top1: float  #: the share of positions at which both pick the same token


@torch.no_grad()
def log_probabilities(model: Callable[..., Any], batches: Iterable[Tensor]) -> list[Tensor]:
    """For each batch, [tokens, vocabulary] in float32. The model returns logits, or has them as a field."""
    outputs = (model(batch) for batch in batches)
    return [getattr(output, "logits", output).float().flatten(0, -2).log_softmax(-1) for output in outputs]


def agreement(model: Callable[..., Any], batches: Iterable[Tensor], reference: list[Tensor]) -> Agreement:
    """Compare a model with the :func:`log_probabilities` of a reference on the same batches."""
    divergences, matches = [], []
    for batch, expected in zip(batches, reference, strict=True):
        (actual,) = log_probabilities(model, [batch])
        divergences.append((expected - actual).mul_(expected.exp()).sum(-1))
        matches.append(expected.argmax(-1) == actual.argmax(-1))
    return Agreement(float(torch.cat(divergences).mean()), float(torch.cat(matches).float().mean()))
