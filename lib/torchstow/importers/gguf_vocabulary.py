"""A GGUF file's vocabulary, as the tokenizer's files of a model's folder. They split text as llama.cpp does.

llama.cpp has two kinds of byte-pair encoding: GPT-2's, on bytes, and SentencePiece's, on characters. For the
first, a file names the rule that splits a text into words. ``export/targets/gguf_vocabulary.py`` is the way
there, and uses these tables too.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torchstow.errors import UnsupportedError

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's
REPLACE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
PREPEND_SPACE = {"type": "Prepend", "prepend": SPACE}
#: Two settings that llama.cpp reads, and applies only to other kinds of vocabulary.
NFC, PREPEND_SCHEME = "tokenizer.ggml.normalizer.nfc", "tokenizer.ggml.metaspace.prepend_scheme"
#: llama.cpp stops at tokens of these names unasked. A file can name three more.
KNOWN_STOPS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"),
    *("<end_of_turn>", "<|end|>"),
)
STOP_ROLES = ("eos", "eot", "eom")
#: The kinds of token, from number 1 on.
KINDS = ("NORMAL", "UNKNOWN", "CONTROL", "USER_DEFINED", "UNUSED", "BYTE")
_ADDED = ("UNKNOWN", "CONTROL", "USER_DEFINED")
_LONGEST = 256  # characters in a token that merges may make


class Splitter(NamedTuple):
    steps: tuple[str, ...]  # each is a regular expression, or the name of a step of the tokenizers library
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges make of it


_ENDINGS, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_letters(digits: str, marks: str = "") -> tuple[str]:
    letters = rf"[\p{{L}}{marks}]" if marks else r"\p{L}"
    return (rf"{_ENDINGS}|{_LEAD}{letters}+|{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*{_SPACES}",)


def _by_case(digits: str, ending: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*{_SPACES}",)


#: By llama.cpp's name. Of names for one rule, the first is written.
SPLITTERS = {
    **dict.fromkeys(("gpt-2", "phi-2"), Splitter(("ByteLevel",))),
    **dict.fromkeys(("smollm", "starcoder", "refact"), Splitter(("Digits", "ByteLevel"))),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), Splitter(_by_letters(r"\p{N}"))),
    "qwen35": Splitter(_by_letters(r"\p{N}", r"\p{M}")),
    **dict.fromkeys(("smaug-bpe", "dbrx"), Splitter(_by_letters(r"\p{N}{1,3}"))),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), Splitter(_by_letters(r"\p{N}{1,3}"), True)),
    "tekken": Splitter(_by_case(r"\p{N}"), True),
    "gpt-4o": Splitter(_by_case(r"\p{N}{1,3}", f"{_ENDINGS}?")),
}


def phi3_stripping(tokens: Sequence[str], kinds: Sequence[str]) -> set[str]:
    """The tokens after which llama.cpp drops spaces, if a model's name says that it is a Phi-3."""
    added = {token for token, kind in zip(tokens, kinds, strict=True) if kind in _ADDED}
    return added - {"<unk>", "<s>", "<|endoftext|>"}


def special_ids(settings: Mapping[str, Any]) -> dict[str, int]:
    """By role, such as "bos"."""
    usual = {"unknown": 0, "bos": 1, "eos": 2} if settings["tokenizer.ggml.model"] == "llama" else {}
    keys = {role: f"tokenizer.ggml.{role}_token_id" for role in ("bos", *STOP_ROLES, "unknown", "padding")}
    found = usual | {role: settings[key] for role, key in keys.items() if key in settings}
    return {role: n for role, n in found.items() if 0 <= n < len(settings["tokenizer.ggml.tokens"])}


def stop_ids(settings: Mapping[str, Any]) -> list[int]:
    named = [number for role, number in special_ids(settings).items() if role in STOP_ROLES]
    known = [number for number, token in enumerate(settings["tokenizer.ggml.tokens"]) if token in KNOWN_STOPS]
    return list(dict.fromkeys(named + known))


def tokenizer_files(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The JSON of each file, by its name."""
    model, rule = settings.get("tokenizer.ggml.model"), settings.get("tokenizer.ggml.pre", "default")
    if model != "llama" and (model != "gpt2" or rule not in SPLITTERS):
        raise UnsupportedError(
            f"Torchstow can't rebuild its tokenizer ({model!r}, with the rule {rule!r}). Convert to a "
            ".safetensors file, and take the config and the tokenizer from the original model."
        )
    tokens = settings["tokenizer.ggml.tokens"]
    kinds = [KINDS[number - 1] for number in settings.get("tokenizer.ggml.token_type", [1] * len(tokens))]
    used = max(number for number, kind in enumerate(kinds) if kind != "UNUSED") + 1
    vocabulary = {token: number for number, token in enumerate(tokens[:used])}
    special = {role: tokens[number] for role, number in special_ids(settings).items()}
    if model == "llama":
        tokenizer, adds_bos = _on_characters(settings, vocabulary, special.get("unknown")), True
    else:
        tokenizer, adds_bos = _on_bytes(settings, vocabulary, SPLITTERS[rule]), SPLITTERS[rule].whole_words
    tokenizer["model"] |= {"type": "BPE", "vocab": vocabulary}
    is_phi3 = "phi3" in str(settings.get("general.name")).lower().replace("phi-3", "phi3")
    stripping = phi3_stripping(tokens, kinds) if is_phi3 else ()
    plain = {"single_word": False, "lstrip": False, "normalized": False}
    tokenizer["added_tokens"] = [
        {"id": number, "content": token, "special": kind != "USER_DEFINED", "rstrip": token in stripping}
        | plain
        for number, (token, kind) in enumerate(zip(tokens, kinds, strict=True))
        if kind in _ADDED and token
    ]
    before = [special["bos"]] if settings.get("tokenizer.ggml.add_bos_token", adds_bos) else []
    after = [special["eos"]] if settings.get("tokenizer.ggml.add_eos_token") else []
    tokenizer["post_processor"] = _frame(before, after, vocabulary)
    roles = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    config |= {name: special[role] for role, name in roles.items() if role in special}
    if template := settings.get("tokenizer.chat_template"):
        config["chat_template"] = template
    return {"tokenizer.json": {"version": "1.0", **tokenizer}, "tokenizer_config.json": config}


def _on_bytes(settings: Mapping[str, Any], vocabulary: dict[str, int], splitter: Splitter) -> dict[str, Any]:
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    steps: list[dict[str, Any]] = [
        {"type": "Digits", "individual_digits": True}
        if step == "Digits"
        else {"type": "Split", "pattern": {"Regex": step}, "behavior": "Isolated", "invert": False}
        for step in splitter.steps
        if step != "ByteLevel"
    ]
    steps.append(as_bytes | {"use_regex": "ByteLevel" in splitter.steps})
    pairs = (pair.partition(" ")[::2] for pair in settings["tokenizer.ggml.merges"])
    # The tokenizers library would refuse the whole file for a merge that leads to no token.
    merges = [pair for pair in pairs if all(token in vocabulary for token in (*pair, "".join(pair)))]
    return {
        "normalizer": {"type": "NFC"} if settings.get(NFC) else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": as_bytes,
        "model": {"merges": merges, "ignore_merges": splitter.whole_words},
    }


def _on_characters(
    settings: Mapping[str, Any], vocabulary: dict[str, int], unknown: str | None
) -> dict[str, Any]:
    """A file has no merges. Any two tokens may be joined, and first those whose result has the best score."""
    scores = settings.get("tokenizer.ggml.scores") or [0] * len(settings["tokenizer.ggml.tokens"])
    ranked = sorted(
        (-scores[number], -len(token), -cut, token)
        for token, number in vocabulary.items()
        for cut in range(1, min(len(token), _LONGEST))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    )
    merges = [[token[:-cut], token[-cut:]] for *_, cut, token in ranked]
    decoders: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    only_first = settings.get(PREPEND_SCHEME) == "first"
    prefixed = settings.get("tokenizer.ggml.add_space_prefix", True)
    if only_first or prefixed:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    if only_first:
        metaspace = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "first", "split": False}
        spacing = {"pre_tokenizer": metaspace}
    else:
        normalizers = [PREPEND_SPACE, REPLACE_SPACES] if prefixed else [REPLACE_SPACES]
        spacing = {"normalizer": {"type": "Sequence", "normalizers": normalizers}}
    model = {"merges": merges, "byte_fallback": True, "fuse_unk": True, "unk_token": unknown}
    return spacing | {"decoder": {"type": "Sequence", "decoders": decoders}, "model": model}


def _frame(before: list[str], after: list[str], vocabulary: dict[str, int]) -> dict[str, Any]:
    """The step that puts tokens around a text."""

    def around(text: str) -> list[dict[str, Any]]:
        first, last = (
            [{"SpecialToken": {"id": token, "type_id": 0}} for token in each] for each in (before, after)
        )
        return [*first, {"Sequence": {"id": text, "type_id": 0}}, *last]

    named = {token: {"id": token, "ids": [vocabulary[token]], "tokens": [token]} for token in before + after}
    templates = {"single": around("A"), "pair": around("A") + around("B")}
    return {"type": "TemplateProcessing", **templates, "special_tokens": named}
