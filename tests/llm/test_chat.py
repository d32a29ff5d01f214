"""A decoder that has a tokenizer takes and gives text."""

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import torchstow as stow
from small_models import causal, tokenizer
from torchstow import Decoder
from torchstow.llm import tokenizing

TOKENIZER = tokenizer()


@pytest.fixture(scope="module")
def model():
    model = causal(vocab_size=len(TOKENIZER))
    stow.quantize_(model, stow.IntxConfig(8))
    return model


@pytest.fixture
def decoder(model):
    return Decoder(model, 64, tokenizer=TOKENIZER)


def turns(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": each} for i, each in enumerate(contents)]


def test_text_gives_the_text_of_the_tokens(decoder):
    expected = TOKENIZER.decode(decoder.generate(TOKENIZER.encode("The cat"), 20), skip_special_tokens=True)
    assert decoder.generate("The cat", 20) == "".join(decoder.stream("The cat", 20)) == expected != ""


@settings(max_examples=30)
@given(st.text(st.sampled_from("a é猫🐈\n."), max_size=12))
def test_pieces_are_whole_characters(text):
    assert "".join(tokenizing.pieces(TOKENIZER, TOKENIZER.encode(text))) == text


def test_a_word_keeps_the_space_that_a_tokenizer_drops_at_the_start():
    vocabulary = {"<unk>": 0, "<s>": 1, "</s>": 2, "▁the": 3, "▁cat": 4}
    llama = transformers.LlamaTokenizer(vocab=vocabulary, merges=[])
    assert list(tokenizing.pieces(llama, [3, 1, 4])) == ["the", " cat"]
    assert list(tokenizing.pieces(llama, [4], before=[3])) == [" cat"]


def test_a_chat_uses_the_template_and_keeps_the_conversation(decoder):
    first = decoder.chat("The cat", 6)
    second = "".join(decoder.stream_chat("The mat", 6))
    assert decoder.messages == turns("The cat", first, "The mat", second)
    assert decoder.reused > 0
    assert second == decoder.generate(f"The cat<end>{first}<end>The mat<end>", 6)
    decoder.messages.clear()
    assert decoder.chat("The cat", 6) == first != second


def test_an_answer_ends_at_the_tokenizers_last_token_which_is_not_shown(model, decoder):
    tokens = decoder.generate(TOKENIZER.encode("The cat<end>"), 8)
    other = tokenizer()
    other.eos_token = other.convert_ids_to_tokens(tokens[4])
    assert Decoder(model, tokenizer=other).chat("The cat") == other.decode(tokens[: tokens.index(tokens[4])])


def test_a_typed_special_token_is_text():
    tokens = tokenizing.chat_tokens(TOKENIZER, turns("a<end>b"))
    assert tokens.count(TOKENIZER.eos_token_id) == 1
    assert TOKENIZER.decode(tokens) == "a<end>b<end>"


def test_an_interrupted_answer_keeps_only_what_was_shown(decoder, monkeypatch):
    stream = decoder.stream_chat("The cat")
    assert decoder.messages == []
    shown = turns("The cat", next(stream) + next(stream))
    stream.close()
    assert decoder.messages == shown

    def interrupt(*args, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(TOKENIZER, "decode", interrupt)
    for call in (lambda: decoder.chat("Again"), lambda: list(decoder.stream_chat("Again"))):
        with pytest.raises(KeyboardInterrupt):
            call()
    assert decoder.messages == shown


def test_what_a_chat_cannot_do_is_refused_with_a_remedy(model, decoder):
    with pytest.raises(ValueError, match=r"leaves none of 64.*messages\.clear"):
        decoder.chat("The cat sat. " * 30)
    with pytest.raises(TypeError, match=r"decoder\.messages"):
        decoder.chat(turns("Hello"))
    assert decoder.messages == []
    with pytest.raises(TypeError, match="tokenizer=tokenizer"):
        Decoder(model).chat("Hello")
    base = tokenizer()
    base.chat_template = None
    with pytest.raises(ValueError, match=r"no chat template.*generate"):
        Decoder(model, tokenizer=base).chat("Hello")
