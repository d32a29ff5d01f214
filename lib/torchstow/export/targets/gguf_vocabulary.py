"""A transformers tokenizer, in the terms of llama.cpp, which has tokenizers of its own.

It knows two kinds of byte-pair encoding: GPT-2's, on bytes, and SentencePiece's, on characters. For the first
it also needs the name of the rule that splits a text into words.
"""

import json
import re
from typing import Any, NamedTuple

from torchstow.errors import ExportError

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
#: llama.cpp's name for each sequence of splitting steps.
_SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_CONTRACTIONS + r"\p{N}" + _REST, "ByteLevel"): "qwen2",
    (_CONTRACTIONS + r"\p{N}{1,3}" + _REST, "ByteLevel"): "llama-bpe",
}


class Vocabulary(NamedTuple):
    splitter: str | None  # None for SentencePiece's kind
    tokens: list[str]
    kinds: list[str]  # names in ``gguf.TokenType``
    merges: list[list[str]]


def _refusal(reason: str) -> ExportError:
    return ExportError(
        f"llama.cpp can't use this tokenizer: {reason}. Pass the model's own, from AutoTokenizer. If this is "
        "that one, use target='onnx', and ship the tokenizer's files with it."
    )


def _splitter(steps: dict[str, Any] | None) -> str:
    each = (steps or {}).get("pretokenizers", [steps] if steps else [])
    names = tuple(step.get("pattern", {}).get("Regex", step["type"]) for step in each)
    if names not in _SPLITTERS:
        raise _refusal("it splits words by a rule other than GPT-2's, SmolLM's, Qwen's or Llama 3's")
    return _SPLITTERS[names]


def describe(tokenizer: Any, size: int) -> Vocabulary:
    """The tokenizer of a model that has ``size`` rows in its embedding."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise _refusal(f"a {type(tokenizer).__name__} is not backed by the tokenizers library")
    saved = json.loads(tokenizer.backend_tokenizer.to_str())
    if (model := saved["model"])["type"] != "BPE":
        raise _refusal(f"it is {model['type']}, and not byte-pair encoding")
    splitter = None if model["byte_fallback"] else _splitter(saved["pre_tokenizer"])
    entries = {
        number: (token, "BYTE" if not splitter and re.fullmatch("<0x[0-9A-F]{2}>", token) else "NORMAL")
        for token, number in model["vocab"].items()
    }
    for added in saved["added_tokens"]:
        kind = "CONTROL" if added["special"] else "USER_DEFINED"
        unknown = not splitter and added["content"] == model["unk_token"]
        entries[added["id"]] = added["content"], "UNKNOWN" if unknown else kind
    if max(entries) >= size:
        raise _refusal(f"it has {max(entries) + 1:,} tokens, and the model only {size:,}")
    tokens, kinds = zip(*(entries.get(i, (f"[PAD{i}]", "UNUSED")) for i in range(size)), strict=True)
    return Vocabulary(splitter, list(tokens), list(kinds), model["merges"])


def add(writer: Any, tokenizer: Any, size: int) -> list[str]:
    """Give a ``gguf.GGUFWriter`` the tokenizer, and return notes for the report."""
    import gguf

    splitter, tokens, kinds, merges = describe(tokenizer, size)
    writer.add_tokenizer_model("gpt2" if splitter else "llama")
    writer.add_tokenizer_pre(splitter or "default")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType[kind] for kind in kinds])
    if splitter:
        writer.add_token_merges([" ".join(pair) for pair in merges])
    else:  # there, the pair whose result has the highest score is merged first
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith("\N{LOWER ONE EIGHTH BLOCK}"))
    for role in ("bos", "eos", "unk", "pad"):
        if (number := getattr(tokenizer, f"{role}_token_id")) is not None:
            getattr(writer, f"add_{role}_token_id")(number)
    framed = tokenizer("a")["input_ids"]
    writer.add_add_bos_token(framed[0] == tokenizer.bos_token_id)
    writer.add_add_eos_token(framed[-1] == tokenizer.eos_token_id)
    if not (template := tokenizer.chat_template):
        return ["The tokenizer has no chat template, so the file is for completing text."]
    named = template.items() if isinstance(template, dict) else ()
    writer.add_chat_template([{"name": name, "template": text} for name, text in named] or template)
    return []
