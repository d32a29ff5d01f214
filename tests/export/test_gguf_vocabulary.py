"""llama.cpp splits a text as the tokenizer does, and stops where the model does. So does a folder that
is made from the file.
"""

import functools
import json

import llama_cpp
import pytest
import tokenizers
import transformers
from tokenizers import Regex, normalizers, pre_tokenizers, processors
from transformers.models.qwen3_5 import tokenization_qwen3_5 as qwen3_5

import torchstow as stow
from small_models import TOKENS, causal
from torchstow.importers.gguf_vocabulary import SPLITTERS
from torchstow.lab import quality

pytestmark = pytest.mark.slow
PROSE = quality.evaluation_text()[:24_000]
LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|"
    r"\s+(?!\S)|\s+"
)
TEXTS = [
    PROSE[-4000:],
    "They'LL pay 1234567.89, in 2048!\r\n\n\tx  =  y   \n",
    "caf\u00e9, \u4f60\u597d \U0001f600",
    "zebra, a zebra",
    "<s>Hi</s>\n<s>a<tool>b",
]
AFTER_A_SPACE = [" one", "  two", "<s> Hi </s> <tool> there", "<tool>  two"]


@functools.cache
def trained(on_bytes):
    """A vocabulary and its merges."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    if on_bytes:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "special_tokens": ["<s>", "</s>"]}
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        options = {"special_tokens": ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]}
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=600, show_progress=False, **options)
    backend.train_from_iterator([PROSE[:20_000], "2048 123 456 " * 40], trainer)
    model = json.loads(backend.to_str())["model"]
    return model["vocab"], [tuple(pair) for pair in model["merges"]]


def with_a_tool(tokenizer):
    tokenizer.add_tokens(transformers.AddedToken("<tool>", normalized=False))
    return tokenizer


def wrapped(backend, **options):
    options = {"bos_token": "<s>", "eos_token": "</s>"} | options
    return with_a_tool(transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options))


def sentencepiece(**options):
    return with_a_tool(transformers.LlamaTokenizer(*trained(False), add_bos_token=True, **options))


def sentencepiece_by_normalizers():
    """As in the tokenizer.json of Llama 2."""
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(*trained(False), byte_fallback=True, unk_token="<unk>")
    )
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")]
    )
    return wrapped(backend, unk_token="<unk>")


def on_bytes(rule=LLAMA_3, ignore_merges=True, unreachable=True, normalizer=None, **options):
    """As Llama 3's. No merges lead to its token "zebra"."""
    vocabulary, merges = trained(True)
    vocabulary = vocabulary | ({"zebra": len(vocabulary)} if unreachable else {})
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, ignore_merges=ignore_merges))
    backend.normalizer, backend.decoder = normalizer, tokenizers.decoders.ByteLevel()
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(rule), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.add_special_tokens(["<s>"])
    return wrapped(backend, **options)


def qwen(**options):
    options |= {"eos_token": "</s>", "extra_special_tokens": ["<s>"]}
    return with_a_tool(transformers.Qwen2Tokenizer(*trained(True), **options))


def gemma():
    """Its runs of spaces are added tokens."""
    vocabulary, merges = trained(False)
    vocabulary, merges = vocabulary | {"\u2581\u2581": len(vocabulary)}, [("\u2581", "\u2581"), *merges]
    roles = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>", "mask_token": "<unk>"}
    tokenizer = transformers.GemmaTokenizer(vocabulary, merges, add_bos_token=True, **roles)
    tokenizer.add_tokens(transformers.AddedToken("\u2581\u2581", normalized=False))
    return with_a_tool(tokenizer)


def phi3():
    """Most of its added tokens take the spaces after them."""
    tokenizer = sentencepiece_by_normalizers()
    tokenizer.add_tokens("<|endoftext|>", special_tokens=True)
    stripping = (transformers.AddedToken(text, rstrip=True, normalized=False) for text in ("</s>", "<tool>"))
    tokenizer.backend_tokenizer.add_special_tokens(list(stripping))
    return tokenizer


QWEN = LLAMA_3.replace("{1,3}", "")


@pytest.fixture
def exported(tmp_path):
    opened = []

    def export(tokenizer, model=None):
        model = model or causal(vocab_size=640)
        report = stow.export(model, TOKENS, tmp_path / "m.gguf", target="gguf", tokenizer=tokenizer)
        opened.append(llama_cpp.Llama(str(report.path), n_ctx=16, n_threads=1, verbose=False))
        return opened[-1]

    yield export
    for llama in opened:
        llama.close()


TOKENIZERS = {
    "SentencePiece without a first space": lambda: sentencepiece(add_prefix_space=False),
    "SentencePiece by normalizers": sentencepiece_by_normalizers,
    "Llama 3": on_bytes,
    "Llama 3 without ignore_merges": lambda: on_bytes(ignore_merges=False),
    "Llama 3 whose first token has no role": lambda: on_bytes(bos_token=None),
    "Qwen": qwen,
    "Qwen with its digit counted": lambda: on_bytes(LLAMA_3.replace("{1,3}", "{1}"), ignore_merges=False),
    "Qwen 3.5": lambda: on_bytes(qwen3_5.PRETOKENIZE_REGEX, ignore_merges=False),
    "Mistral's Tekken": lambda: on_bytes(*SPLITTERS["tekken"].steps),
    "GPT-4o": lambda: on_bytes(*SPLITTERS["gpt-4o"].steps, ignore_merges=False),
    "Gemma": gemma,
    "Phi-3": phi3,
    "Qwen with an idle ignore_merges": lambda: on_bytes(QWEN, unreachable=False),
}


@pytest.mark.parametrize("build", TOKENIZERS.values(), ids=TOKENIZERS)
def test_the_tokens_are_the_same(build, exported):
    tokenizer = build()
    back = read_back(llama := exported(tokenizer))
    for text in TEXTS + AFTER_A_SPACE:
        expected = tokenizer(text)["input_ids"]
        assert llama.tokenize(text.encode(), special=True) == back(text)["input_ids"] == expected, text
    assert back.decode(back(TEXTS[1])["input_ids"], skip_special_tokens=True) == TEXTS[1]


def read_back(llama):
    folder = stow.convert(llama.model_path, f"{llama.model_path}-folder/").parent
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("build", [qwen, sentencepiece, lambda: sentencepiece(chat_template="<s>")])
def test_what_llama_cpp_does_not_apply_still_comes_back(build, exported):
    back = read_back(exported(tokenizer := build()))
    for text in ["cafe\u0301", *TEXTS, *AFTER_A_SPACE]:
        assert back(text)["input_ids"] == tokenizer(text)["input_ids"], text


def test_llama_cpp_prints_gemmas_runs_of_spaces_as_spaces(exported):
    llama = exported(gemma())
    assert llama.detokenize(llama.tokenize(b"a    b", add_bos=False)) == b"a    b"


def test_a_phi3_whose_tokens_take_no_spaces_keeps_them(exported):
    llama = exported(tokenizer := qwen(), causal("Phi3", vocab_size=640))
    assert llama.tokenize(b"<tool>  two") == tokenizer("<tool>  two")["input_ids"]


def test_a_sentencepiece_chat_gets_no_space_after_an_added_token(exported):
    template = "{% for turn in messages %}<s>[INST] {{ turn['content'] }}</s>\n{% endfor %}"
    tokenizer = sentencepiece(chat_template=template)
    llama = exported(tokenizer)
    chat = [{"role": "user", "content": text} for text in TEXTS + AFTER_A_SPACE]
    prompt = tokenizer.apply_chat_template(chat, tokenize=False).encode()
    assert (
        llama.tokenize(prompt, add_bos=False, special=True)
        == tokenizer.apply_chat_template(chat)["input_ids"]
    )


def test_sentencepiece_for_plain_text(exported):
    llama = exported(tokenizer := sentencepiece())
    for text in TEXTS[:-1]:
        assert llama.tokenize(text.encode()) == tokenizer(text)["input_ids"], text


def test_a_legacy_tokenizer_is_sentencepiece_itself(exported):
    llama, original = exported(sentencepiece(legacy=True)), sentencepiece_by_normalizers()
    for text in TEXTS + AFTER_A_SPACE:
        assert llama.tokenize(text.encode(), add_bos=False, special=True) == original(text)["input_ids"], text


def stripping():
    tokenizer = qwen()
    tokenizer.add_tokens(transformers.AddedToken("<strip>", rstrip=True))
    return tokenizer


REFUSED = {
    "ignore_merges": lambda: on_bytes(QWEN),
    "Lowercase": lambda: on_bytes(normalizer=normalizers.Lowercase()),
    "add_prefix_space=False": lambda: qwen(add_prefix_space=True),
    "spaces around it": stripping,
    "Set tokenizer.eos_token": lambda: on_bytes(eos_token=None),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_llama_cpp_cannot_imitate_is_refused(message, exported):
    with pytest.raises(stow.ExportError, match=message):
        exported(REFUSED[message]())


def test_the_remedy_for_a_token_that_strips_spaces_works(exported):
    tokenizer = stripping()
    tokenizer.add_tokens(transformers.AddedToken("<strip>", special=False, normalized=False))
    assert exported(tokenizer).tokenize(b"<strip> a") == tokenizer("<strip> a")["input_ids"]


def test_it_stops_at_each_of_the_models_stop_tokens(exported):
    tokenizer, model = qwen(), causal(vocab_size=640)
    names = ["<|endoftext|>", "<one>", "<|im_end|>", "<two>", "</s>"]
    tokenizer.add_tokens([*names, "<three>"], special_tokens=True)
    model.generation_config.eos_token_id = stops = tokenizer.convert_tokens_to_ids(names)
    vocabulary = llama_cpp.llama_model_get_vocab(exported(tokenizer, model).model)
    assert {token for token in range(640) if llama_cpp.llama_vocab_is_eog(vocabulary, token)} == set(stops)
    model.generation_config.eos_token_id.append(tokenizer.convert_tokens_to_ids("<three>"))
    with pytest.raises(stow.ExportError, match="three tokens that end a text"):
        exported(tokenizer, model)


@pytest.mark.parametrize(("build", "expected"), [(qwen, 7), (on_bytes, 0)])
def test_the_first_token_is_the_tokenizers_or_else_the_configs(build, expected, exported):
    assert exported(build(), causal(vocab_size=640, bos_token_id=7)).token_bos() == expected
