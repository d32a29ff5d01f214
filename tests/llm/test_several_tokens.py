"""Guesses and batches put several tokens through one pass. That saves passes, and changes no text."""

import pytest
import torch

import torchstow as stow
from small_models import TOKENS, causal, tokenizer
from torchstow import Decoder, IntxConfig
from torchstow.llm.guessing import Guesser
from torchstow.llm.native_engine import NativeModel
from torchstow.quant.backends import native

PROMPT = TOKENS[0].tolist()


def quantized(family="Llama", recipe=None, **settings):
    model = causal(family, **settings)
    stow.quantize_(model, recipe or IntxConfig())
    return model


@pytest.fixture(scope="module")
def model():
    return quantized()


@pytest.fixture
def passes(monkeypatch):
    """Each pass of the kernels: its model, and how many tokens it read."""
    seen, run = [], NativeModel.run

    def recorded(self, readings):
        seen.append((self.description.head, sum(len(reading.tokens) for reading in readings)))
        return run(self, readings)

    monkeypatch.setattr(NativeModel, "run", recorded)
    return seen


@pytest.mark.parametrize("path", native.available_paths() or ["scalar"])
@pytest.mark.parametrize("window", [None, 20])
def test_logits_are_the_same_bits_however_a_text_is_cut_and_shared_among_threads(path, window):
    model = quantized("Mistral", sliding_window=window, num_key_value_heads=1, head_dim=40)
    text, threads, found = torch.randint(320, (270,)).tolist(), torch.get_num_threads(), []
    with native.using_path(path):
        try:
            for count, first in [(1, 270), (3, 250), (2, 127)]:
                torch.set_num_threads(count)
                decoder = Decoder(model)
                decoder.start(text[:first])
                decoder.start(text[: first + 5])
                found.append([decoder.start(text[:266]), *map(decoder.step, text[266:])][-1])
        finally:
            torch.set_num_threads(threads)
        assert all(torch.equal(logits, Decoder(model).start(text)) for logits in found)


@pytest.mark.parametrize("options", [{}, {"temperature": 0.3, "seed": 1}], ids=["greedy", "sampled"])
@pytest.mark.parametrize("recipe", [None, {"*": IntxConfig(), "lm_head": None}], ids=["packed", "float head"])
def test_guessing_saves_passes_and_changes_no_token(recipe, options, passes):
    model = quantized(recipe=recipe, initializer_range=0.1)
    model.model.norm.weight.data *= 8  # sure of itself, and so given to repeating
    expected = Decoder(model, guess=False).generate(PROMPT, 200, **options)
    assert len(passes) == 200
    draft = quantized(recipe=IntxConfig(8), initializer_range=0.1)
    draft.model.norm.weight.data *= 8
    for guess, most in [(True, 199), (draft, 150)]:
        passes.clear()
        assert Decoder(model, guess=guess).generate(PROMPT, 200, **options) == expected
        own = [count for head, count in passes if head is model.lm_head]
        assert len(own) <= most
        assert sum(own) > len(PROMPT) + 200, "some guesses should have been wrong"


def test_a_copy_is_guessed_at_length_and_a_chance_match_is_not():
    original = list(range(100, 160))
    assert Guesser(None)([*original, 1, *original[:30]], most=99) == original[30:37]
    assert Guesser(None)([*original, 1, *original[:30]], most=3) == original[30:33]
    assert Guesser(None)([*original, 1, 110], most=99) == []
    assert Guesser(None)([5], most=99) == []


def test_a_copy_is_taken_up_again_where_an_edit_broke_it_off():
    original = [*range(100, 140), 1, 2, *range(140, 170), 1, 2, 170]
    guesser, text = Guesser(None), [*original, 0]
    for token in [*original[:39], 9, 1, 2]:
        guessed = guesser(text := [*text, token], most=1)
    assert guessed == [140]


def test_just_after_an_edit_one_matching_token_is_enough_to_guess_on():
    original = list(range(100, 160))
    guesser, text = Guesser(None), [*original, 0]
    for token in [*original[:20], 9, 120]:
        guessed = guesser(text := [*text, token], most=99)
    assert guessed[:3] == [121, 122, 123]


def test_guesses_that_keep_failing_stop():
    guesser, text, lengths = Guesser(None), [], []
    for other in range(100, 130):
        text += [other, 1, 2, 3, 4, 5, 6]
        lengths.append(len(guesser(text, most=99)))
    assert lengths[1] > 0 == lengths[-1]


def test_a_draft_that_cannot_help_is_refused(model):
    with pytest.raises(ValueError, match="400 tokens, and the model 320"):
        Decoder(model, guess=quantized(vocab_size=400))
    with pytest.raises(ValueError, match="Quantize it"), pytest.warns(stow.TorchstowWarning):
        Decoder(model, guess=causal())
    with pytest.raises(ValueError, match="guess is True, False or a causal"):
        Decoder(model, guess="small")


@pytest.mark.filterwarnings("ignore:Decoder runs this model in PyTorch")
@pytest.mark.parametrize(("build", "count"), [(quantized, 20), (causal, 3)])
def test_a_batch_gives_what_each_prompt_gives_alone(build, count):
    decoder = Decoder(build())
    prompts = [torch.randint(320, (1 + 7 * i,)).tolist() for i in range(count)]
    stops = range(25)  # so that the texts end at different times
    alone = [decoder.generate(each, 12, stops, top_k=9, seed=5 + i) for i, each in enumerate(prompts)]
    assert len(set(map(len, alone))) > 1
    assert decoder.generate_batch(prompts, 12, stops, top_k=9, seed=5) == alone


def test_a_batch_shares_its_passes(model, passes):
    Decoder(model).generate_batch(TOKENS.T, 5)
    assert [count for _, count in passes] == [8] * 5


def test_a_batch_sees_new_weights():
    decoder = Decoder(model := quantized())
    before = decoder.generate_batch([PROMPT], 4)
    model.model.layers[0].input_layernorm.weight.data = torch.ones(64)
    assert decoder.generate_batch([PROMPT], 4) == [Decoder(model).generate(PROMPT, 4)] != before


def test_a_batch_of_text_and_of_nothing(model):
    decoder, prompts = Decoder(model, tokenizer=tokenizer()), ["The cat", "It is"]
    assert decoder.generate_batch(prompts, 6) == [decoder.generate(prompt, 6) for prompt in prompts]
    assert (decoder.generate_batch([], 6), decoder.generate_batch(prompts, 0)) == ([], ["", ""])
    with pytest.raises(TypeError, match="list of prompts"):
        decoder.generate_batch("The cat", 6)
