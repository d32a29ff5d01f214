"""A transformers tokenizer, in the terms of llama.cpp, which has tokenizers of its own.

What it can't imitate is refused. ``importers/gguf_vocabulary.py`` is the way back.
"""

import json
import re
import unicodedata
from typing import Any, NamedTuple

from torchstow.errors import ExportError
from torchstow.importers.gguf_vocabulary import (
    KNOWN_STOPS,
    NFC,
    PREPEND_SCHEME,
    PREPEND_SPACE,
    REPLACE_SPACES,
    SPACE,
    SPLITTERS,
    STOP_ROLES,
    phi3_stripping,
)
from torchstow.llm.sampling import stop_tokens
from torchstow.text import listing

#: Where llama.cpp can't put spaces as a tokenizer does, the nearer of its two ways, and the report's note.
_INEXACT = {
    "none, for chats": (
        "Chats get the tokenizer's own tokens. Begin a plain prompt with a space, which llama.cpp won't add."
    ),
    "every, for plain text": (
        "llama.cpp may add a space after an added token, as SentencePiece does and this tokenizer does not."
    ),
    "every, even a second": (
        "llama.cpp adds a space after an added token, and before a text, even if there is one already. "
        "SentencePiece does so too, and this tokenizer does not."
    ),
}
_NOT_COMPOSED = (
    "llama.cpp doesn't join a letter and a separate accent (NFC), as this tokenizer does. Nearly all text is "
    "in that form already."
)
# Contractions, numbers, code, accents and symbols are where the rules for splitting words differ.
_PROBE = (
    "It's 2048 tokens, and they'LL cost $13.50 (x_1 += f(y));\n\nSo:  caf\u00e9, \u4f60\u597d \U0001f600!"
)


class Vocabulary(NamedTuple):
    splitter: str | None  # None for SentencePiece's kind
    space_prefix: str  # which parts of a text get a space in front: see `_space_prefix`
    tokens: list[str]
    kinds: list[str]  # names in `gguf.TokenType`
    merges: list[list[str]]
    special: dict[str, int]  # by role, such as "bos"
    adds_bos: bool
    adds_eos: bool
    strips_as_phi3: bool  # whether spaces after its added tokens are dropped
    composes: bool  # whether a text is first put in Unicode's form NFC


def _refusal(reason: str, remedy: str = "Pass the model's own, from AutoTokenizer.") -> ExportError:
    return ExportError(
        f"llama.cpp can't use this tokenizer: {reason}. {remedy} Or use target='onnx', and ship the "
        "tokenizer's files with it."
    )


def describe(tokenizer: Any, model: Any) -> Vocabulary:
    """What goes into the file. Raises ``ExportError`` if llama.cpp would give other tokens."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise _refusal(f"a {type(tokenizer).__name__} is not backed by the tokenizers library")
    saved = json.loads(tokenizer.backend_tokenizer.to_str())
    splitter, space_prefix = _preparation(tokenizer, saved)
    tokens, kinds = _tokens(saved, len(model.get_input_embeddings().weight))
    before, after = _frame(tokenizer)
    special = _special_tokens(tokenizer, model, tokens, before, after)
    merges = saved["model"]["merges"]
    composes = {"type": "NFC"} in _steps(saved["normalizer"], "normalizers")
    switches = bool(before), bool(after), _strips_as_phi3(saved, tokens, kinds), composes
    return Vocabulary(splitter, space_prefix, tokens, kinds, merges, special, *switches)


def _preparation(tokenizer: Any, saved: dict[str, Any]) -> tuple[str | None, str]:
    """What happens to a text before the merges: the rule that splits it, and where it gets spaces."""
    if (kind := saved["model"]["type"]) != "BPE":
        raise _refusal(f"it is {kind}, and not byte-pair encoding")
    normalizers = _steps(saved["normalizer"], "normalizers")
    splitting = _steps(saved["pre_tokenizer"], "pretokenizers")
    if saved["model"]["byte_fallback"]:
        return None, _space_prefix(tokenizer, normalizers, splitting)
    if others := [step["type"] for step in normalizers if step["type"] != "NFC"]:
        raise _refusal(f"it first changes a text by {listing(others)}")
    return _splitter(splitting, tokenizer, saved), "none"


def _steps(step: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if step is None:
        return []
    return [inner for each in step[key] for inner in _steps(each, key)] if key in step else [step]


def _splitter(steps: list[dict[str, Any]], tokenizer: Any, saved: dict[str, Any]) -> str:
    if any(step.get("add_prefix_space") for step in steps):
        raise _refusal("it adds a space before a text", "Load it with add_prefix_space=False.")
    rule = tuple(
        step.get("pattern", {}).get("Regex", step["type"]).replace(r"\p{N}{1}", r"\p{N}")
        for step in steps
        if step.get("use_regex", True)  # without it, a ByteLevel step splits nothing
    )
    names = [name for name, splitter in SPLITTERS.items() if splitter.steps == rule]
    if not names or not all(step.get("individual_digits", True) for step in steps):
        raise _refusal("it splits words by a rule that is not GPT's, SmolLM's, Qwen's, Mistral's or Llama's")
    whole_words = bool(saved["model"].get("ignore_merges"))
    if exact := [name for name in names if SPLITTERS[name].whole_words == whole_words]:
        return exact[0]
    if not _merges_reach_every_token(tokenizer, saved):
        raise _refusal(f"it has ignore_merges={whole_words}, unlike llama.cpp with this rule for words")
    return names[0]


def _merges_reach_every_token(tokenizer: Any, saved: dict[str, Any]) -> bool:
    """If so, ``ignore_merges`` only saves time."""
    strict = saved | {"model": saved["model"] | {"ignore_merges": False}}
    encoding = tokenizer.backend_tokenizer.from_str(json.dumps(strict)).model
    words = saved["model"]["vocab"].keys() - {added["content"] for added in saved["added_tokens"]}
    return all(len(encoding.tokenize(word)) == 1 for word in words)


def _space_prefix(tokenizer: Any, normalizers: list[dict[str, Any]], splitting: list[dict[str, Any]]) -> str:
    """Added tokens cut a text into parts. llama.cpp puts a space before every part, or before none.

    Some tokenizers do something in between, which gives a key of ``_INEXACT``.
    """
    if REPLACE_SPACES in normalizers:  # Gemma's then splits at spaces, of which there are none
        splitting = [step for step in splitting if step.get("pattern") != {"String": " "}]
    if not splitting and normalizers in ([REPLACE_SPACES], [PREPEND_SPACE, REPLACE_SPACES]):
        return "every" if PREPEND_SPACE in normalizers else "none"
    if normalizers or [step["type"] for step in splitting] != ["Metaspace"]:
        raise _refusal("it prepares a text in another way than Llama 2's and Mistral's do")
    scheme = splitting[0]["prepend_scheme"]
    if scheme == "first":
        return "none, for chats" if _chats_begin_with_added_token(tokenizer) else "every, for plain text"
    return "none" if scheme == "never" else "every, even a second"


def _chats_begin_with_added_token(tokenizer: Any) -> bool:
    if not tokenizer.chat_template:
        return False
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
    return chat.startswith((" ", *tokenizer.get_added_vocab()))


def _tokens(saved: dict[str, Any], size: int) -> tuple[list[str], list[str]]:
    """The text and kind of each of the embedding's rows."""
    encoding = saved["model"]
    has_bytes = encoding["byte_fallback"]
    entries = {
        number: (token, "BYTE" if has_bytes and re.fullmatch("<0x[0-9A-F]{2}>", token) else "NORMAL")
        for token, number in encoding["vocab"].items()
    }
    for added in saved["added_tokens"]:
        text, kind = added["content"], "CONTROL" if added["special"] else "USER_DEFINED"
        if _is_spaces(text) and text in encoding["vocab"]:
            continue
        entries[added["id"]] = text, "UNKNOWN" if has_bytes and text == encoding["unk_token"] else kind
    if max(entries) >= size:
        raise _refusal(f"it has {max(entries) + 1:,} tokens, and the model only {size:,}")
    rows = [entries.get(number, (f"[PAD{number}]", "UNUSED")) for number in range(size)]
    return [text for text, _ in rows], [kind for _, kind in rows]


def _is_spaces(token: str) -> bool:
    """Gemma lists runs of spaces as added tokens. Merges make them, and llama.cpp must print them as such."""
    return not token.strip(SPACE)


def _strips_as_phi3(saved: dict[str, Any], tokens: list[str], kinds: list[str]) -> bool:
    """No file can say which tokens take the spaces around them. llama.cpp knows only Phi-3's."""
    stripping = {added["content"] for added in saved["added_tokens"] if added["rstrip"]}
    needed = {"<unk>", "<s>", "</s>", "<|endoftext|>"}
    as_phi3 = stripping == phi3_stripping(tokens, kinds) and needed <= set(tokens)
    for added in saved["added_tokens"]:
        if added["lstrip"] or added["single_word"] or (added["rstrip"] and not as_phi3):
            raise _refusal(
                f"how its token {added['content']!r} is found depends on the spaces around it",
                "If the model can do without that, call tokenizer.add_tokens(transformers.AddedToken("
                f"{added['content']!r}, special={added['special']}, normalized=False)) first.",
            )
    return as_phi3


def _frame(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The tokens that are put before a text, and after it."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids, added = encoded["input_ids"], encoded["special_tokens_mask"]
    before, after = ids[: added.index(0)], ids[len(ids) - added[::-1].index(0) :]
    if len(before) > 1 or len(after) > 1:
        raise _refusal("it puts several tokens before or after a text")
    return before, after


def _special_tokens(
    tokenizer: Any, model: Any, tokens: list[str], before: list[int], after: list[int]
) -> dict[str, int]:
    """From the tokenizer, or else the model. Without a first or last token, llama.cpp would take 11."""

    def valid(*numbers: Any) -> list[int]:
        return list(dict.fromkeys(n for n in numbers if isinstance(n, int) and 0 <= n < len(tokens)))

    stops = valid(*after, tokenizer.eos_token_id, *stop_tokens(model)) or valid(model.config.eos_token_id)
    if not stops:
        raise _refusal("it has no token that ends a text", "Set tokenizer.eos_token.")
    stops[1:] = [number for number in stops[1:] if tokens[number] not in KNOWN_STOPS]
    if len(stops) > len(STOP_ROLES):
        raise _refusal(
            f"a file can name three tokens that end a text, and there are {[tokens[n] for n in stops]}",
            "Leave the rarest out of model.generation_config.eos_token_id.",
        )
    others = {
        "bos": valid(*before, tokenizer.bos_token_id, model.config.bos_token_id, stops[0]),
        "unk": valid(tokenizer.unk_token_id),
        "pad": valid(tokenizer.pad_token_id, model.config.pad_token_id),
    }
    return dict(zip(STOP_ROLES, stops, strict=False)) | {role: ids[0] for role, ids in others.items() if ids}


def add(writer: Any, tokenizer: Any, model: Any, name: str) -> list[str]:
    """Give a ``gguf.GGUFWriter`` the tokenizer and the model's name. Return notes for the report."""
    import gguf

    found = describe(tokenizer, model)
    writer.add_name("Phi3" if found.strips_as_phi3 else name.replace("Phi3", "Phi"))  # llama.cpp goes by it
    writer.add_tokenizer_model("gpt2" if found.splitter else "llama")
    writer.add_tokenizer_pre(found.splitter or "default")
    writer.add_token_list(found.tokens)
    writer.add_token_types([gguf.TokenType[kind] for kind in found.kinds])
    if found.splitter:
        writer.add_token_merges([" ".join(pair) for pair in found.merges])
    else:  # there, the pair whose result has the highest score is merged first
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(found.merges)))}
        writer.add_token_scores([-float(ranks.get(token, len(found.merges))) for token in found.tokens])
        writer.add_add_space_prefix(found.space_prefix.startswith("every"))
    if found.space_prefix in ("every, for plain text", "none, for chats"):
        writer.add_string(PREPEND_SCHEME, "first")
    notes = [_INEXACT[found.space_prefix]] if found.space_prefix in _INEXACT else []
    if found.composes:
        writer.add_bool(NFC, True)
        notes.append(_NOT_COMPOSED)
    for role, number in found.special.items():
        getattr(writer, f"add_{role}_token_id")(number)
    writer.add_add_bos_token(found.adds_bos)
    writer.add_add_eos_token(found.adds_eos)
    if not (template := tokenizer.chat_template):
        return [*notes, "The tokenizer has no chat template, so the file is for completing text."]
    named = template.items() if isinstance(template, dict) else ()
    writer.add_chat_template([{"name": name, "template": text} for name, text in named] or template)
    return notes


def check(llama: Any, tokenizer: Any) -> None:
    """Compare a ``llama_cpp.Llama``'s tokens with the tokenizer's, on what is known to set them apart."""
    backend = tokenizer.backend_tokenizer
    size = backend.get_vocab_size(with_added_tokens=False)
    added = [token for token in tokenizer.get_added_vocab() if not _is_spaces(token)]
    words = unicodedata.normalize("NFC", backend.decode(list(range(0, size, size // 500 + 1))))
    for token in added:
        words = words.replace(token, "")
    plain, joined = [_PROBE, "a " + words], [f"a{token}b{token}\nc" for token in added]
    spaced = [" a", *(f"a {token} b" for token in added)]
    # What the report's note admits to is left out.
    texts = {
        "none, for chats": [" " + text for text in plain + joined + spaced],
        "every, for plain text": plain,
        "every, even a second": plain + joined,
    }.get(_preparation(tokenizer, json.loads(backend.to_str()))[1], plain + joined + spaced)
    for text in texts:
        theirs, ours = (
            llama.tokenize(text.encode(), special=True),
            tokenizer(text, verbose=False)["input_ids"],
        )
        if theirs != ours:
            raise _refusal(
                f"it splits {text[:80]!r} into {ours[:40]}, and llama.cpp into {theirs[:40]}",
                "Add any tokens of your own as transformers.AddedToken(text, normalized=False).",
            )
