"""A decoder gives what ``model.forward`` and ``model.generate`` give, whatever is done to it or the model."""

import copy
import threading
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

import torchstow as stow
from exported import error
from small_models import TOKENS, causal
from torchstow import Decoder, IntxConfig
from torchstow.llm import eager_engine, native_engine
from torchstow.quant.backends import native

pytestmark = pytest.mark.filterwarnings("ignore:Decoder runs this model in PyTorch")
PROMPT = TOKENS[0].tolist()
#: Rounding each layer's inputs to 8 bits moves the logits by a few hundredths. A stale cache moves them more.
ROUNDING = 0.08


def quantized(family="Llama", **settings):
    model = causal(family, **settings)
    stow.quantize_(model, IntxConfig(8))
    return model


@torch.no_grad()
def forward(model, tokens):
    return model(torch.tensor([tokens], device=model.device)).logits[0, -1].cpu()


def generated(model, count, **options):
    return model.generate(TOKENS.to(model.device), max_new_tokens=count, **options)[0, len(PROMPT) :].tolist()


def test_it_stops_at_any_of_the_models_stop_tokens():
    model = quantized()
    decoder = Decoder(model)
    tokens = decoder.generate(PROMPT, 12)
    model.generation_config.eos_token_id = [tokens[9], tokens[3]]
    assert (
        decoder.generate(PROMPT, 12) == list(decoder.stream(PROMPT)) == tokens[: tokens.index(tokens[3]) + 1]
    )
    assert decoder.generate(PROMPT, 12, stop=()) == tokens


def test_the_models_repetition_penalty_applies():
    model = causal()
    plain = Decoder(model).generate(PROMPT, 30)
    model.generation_config.repetition_penalty = 3.0
    assert plain != Decoder(model).generate(PROMPT, 30) == generated(model, 30)


@pytest.mark.parametrize(
    "asked", [{}, {"temperature": 2.0, "top_k": 9, "top_p": 0.8}, {"min_p": 0.3}], ids=str
)
def test_it_samples_from_the_tokens_that_the_model_would(asked):
    model = causal(initializer_range=0.1)
    model.generation_config.update(do_sample=True, **asked)
    result = model.generate(TOKENS, max_new_tokens=1, output_scores=True, return_dict_in_generate=True)
    possible = set(result.scores[0][0].isfinite().nonzero().flatten().tolist())
    decoder = Decoder(model)
    logits = decoder.start(PROMPT)
    decoder._runner.prefill = lambda text: logits  # so that many draws are quick
    assert {decoder.generate(PROMPT, 1, seed=seed)[0] for seed in range(600)} == possible
    assert decoder.generate(PROMPT, 1, temperature=0) == [logits.argmax()]


def test_a_setting_that_it_cannot_apply_is_refused():
    model = quantized()
    model.generation_config.no_repeat_ngram_size = 2
    with pytest.raises(ValueError, match=r"no_repeat_ngram_size=2.*= None"):
        Decoder(model).generate(PROMPT, 2)
    model.generation_config.no_repeat_ngram_size = None
    assert len(Decoder(model).generate(PROMPT, 2)) == 2


def prompt_tuned():
    import peft

    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return peft.get_peft_model(causal(), config).eval()


def phi3():
    factors = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    return causal("Phi3", rope_parameters=factors, original_max_position_embeddings=10)


OTHER_CACHES = {
    "recurrent": lambda: causal("Mamba", initializer_range=0.5),
    "hybrid": lambda: causal(
        "Bamba", mamba_n_heads=8, mamba_d_state=8, mamba_chunk_size=8, attn_layer_indices=[1]
    ),
    "past the original context": phi3,
    "none": lambda: causal("OpenAIGPT"),
    "with the adapter's own tokens": prompt_tuned,
}


@pytest.mark.parametrize("build", OTHER_CACHES.values(), ids=OTHER_CACHES)
def test_later_turns_and_steps_with_other_caches(build):
    model, text = build(), torch.randint(320, (16,)).tolist()
    decoder = Decoder(model)
    for turn in (4, 8):
        assert error(decoder.start(text[:turn]), forward(model, text[:turn])) < 1e-4
    for length in range(9, 13):
        assert error(decoder.step(text[length - 1]), forward(model, text[:length])) < 1e-4
    decoder.start(text[:8])
    assert error(decoder.start(text), forward(model, text)) < 1e-4


def shift(module, inputs, output):
    return output + 1


def replace_forward(module):
    own = module.forward
    module.forward = lambda x: own(x) + 1


CUSTOMIZATIONS = {
    "hook": lambda mlp: mlp.register_forward_hook(shift),
    "pre-hook": lambda mlp: mlp.register_forward_pre_hook(lambda module, inputs: 2 * inputs[0]),
    "global hook": lambda mlp: torch.nn.modules.module.register_module_forward_hook(
        lambda module, inputs, output: output + 1 if module is mlp else None
    ),
    "forward": replace_forward,
    "module": lambda mlp: setattr(mlp, "act_fn", torch.nn.ReLU()),
}


@pytest.mark.parametrize("customize", CUSTOMIZATIONS.values(), ids=CUSTOMIZATIONS)
def test_a_customized_model_runs_its_own_forward(customize):
    model = quantized()
    decoder = Decoder(model)
    before = decoder.start(PROMPT)
    handle = customize(model.model.layers[0].mlp)
    try:
        with pytest.warns(stow.TorchstowWarning, match="hook|replaced|ReLU"):
            logits = decoder.start(PROMPT)
        assert error(logits, forward(model, PROMPT)) < 1e-4 < ROUNDING < error(logits, before)
    finally:
        if handle:
            handle.remove()


def test_the_hooks_that_record_hidden_states_keep_the_kernels():
    model = quantized()
    model(TOKENS, output_hidden_states=True)
    assert Decoder(model).native


def test_a_switched_off_adapter_leaves_nothing_in_the_cache():
    import peft

    model = peft.get_peft_model(causal(), peft.LoraConfig(init_lora_weights=False)).eval()
    decoder = Decoder(model)
    decoder.start(PROMPT[:4])
    with model.disable_adapter():
        assert error(decoder.start(PROMPT), forward(model, PROMPT)) < 1e-4


@pytest.mark.parametrize("max_length", [None, 100])
def test_the_models_context_is_never_passed(max_length):
    decoder = Decoder(quantized(max_position_embeddings=12), max_length)
    assert len(list(decoder.stream(PROMPT))) == 4
    for call in (lambda: decoder.generate(PROMPT, 5), lambda: decoder.start([1] * 13)):
        with pytest.raises(ValueError, match="model's context of 12"):
            call()


def other_weights(model):
    torch.manual_seed(1)
    other = type(model)(model.config)
    if isinstance(model.model.layers[0].mlp.up_proj.weight, stow.IntxTensor):
        stow.quantize_(other, IntxConfig(8))
    return other.state_dict()


CHANGES = {
    "load_state_dict": lambda model, weights: model.load_state_dict(weights),
    "assign": lambda model, weights: model.load_state_dict(weights, assign=True),
    "one weight": lambda model, weights: model.load_state_dict(
        {name: weight for name, weight in weights.items() if "0.self_attn.v_proj" in name}, strict=False
    ),
}


@pytest.mark.parametrize("build", [quantized, causal])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_new_weights_take_effect_at_the_next_token(build, change):
    model = build()
    decoder = Decoder(model)
    stream = decoder.stream(PROMPT, 6)
    text = [*PROMPT, next(stream), next(stream)]
    before = Decoder(model).generate(text, 4)
    change(model, other_weights(model))
    assert list(stream) == Decoder(model).generate(text, 4) != before


@pytest.mark.parametrize("inference", [False, True])
def test_a_write_that_raises_no_version_is_seen_at_the_next_prompt(inference):
    with torch.inference_mode(inference):
        model = quantized()
        decoder = Decoder(model)
        decoder.start(PROMPT)
        model.model.layers[0].input_layernorm.weight.data.neg_()
        assert error(decoder.start(PROMPT), forward(model, PROMPT)) < ROUNDING


def test_weights_may_move_in_the_middle_of_a_text():
    model = quantized()
    decoder = Decoder(model)
    stream = decoder.stream(PROMPT, 6)
    text = [*PROMPT, next(stream)]
    model.share_memory()
    assert list(stream) == Decoder(model).generate(text, 5)


@pytest.mark.parametrize("build", [quantized, causal])
def test_threads_share_a_decoder(build):
    decoder, barrier = Decoder(build()), threading.Barrier(2, timeout=60)

    def work(prompt, wait=barrier.wait):
        decoder.start(prompt)
        wait()
        logits = decoder.step(7)
        return logits.tolist(), [(wait(), token)[1] for token in decoder.stream(prompt[1:], 8)]

    prompts = [PROMPT, PROMPT[::-1]]
    alone = [work(prompt, lambda: None) for prompt in prompts]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, prompts)) == alone


@pytest.mark.parametrize("build", [quantized, causal])
def test_the_default_device_does_not_matter(build):
    model = build()
    expected = Decoder(model).generate(PROMPT, 4, top_k=5, seed=0)
    with torch.device("meta"):
        assert Decoder(model).generate(PROMPT, 4, top_k=5, seed=0) == expected


def test_the_cache_takes_memory_as_it_fills():
    model = quantized(max_position_embeddings=1 << 20)
    tracemalloc.start()  # which counts NumPy's arrays, written to or not
    try:
        Decoder(model, 1 << 20).generate(PROMPT, 4)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20  # a full cache is 256 MiB
    finally:
        tracemalloc.stop()


def test_without_the_kernels_it_runs_in_pytorch(monkeypatch):
    model = quantized()
    with monkeypatch.context() as patch:
        patch.setattr(native, "load", lambda: OSError("no compiler"))
        with warnings.catch_warnings(action="error", category=stow.TorchstowWarning):  # a layer says it, once
            decoder = Decoder(model)
    assert decoder.generate(PROMPT, 6) == generated(model, 6)
    assert not decoder.native


def test_an_offloaded_model():
    import accelerate

    model = causal()
    expected = generated(model, 4)
    assert Decoder(accelerate.cpu_offload(model, "cpu")).generate(PROMPT, 4) == expected


@pytest.mark.cuda
@pytest.mark.parametrize("build", [quantized, causal])
def test_a_model_on_cuda(build):
    model = build()
    decoder = Decoder(model)
    decoder.start(PROMPT)
    model.cuda()
    assert error(decoder.step(3), forward(model, [*PROMPT, 3])) < ROUNDING
    assert not decoder.native
    assert decoder.generate(TOKENS.cuda(), 6) == generated(model, 6)
    model.cpu()
    with torch.device("cuda"):
        logits = decoder.start(PROMPT)
    assert decoder.native == (build is quantized)
    assert error(logits, forward(model, PROMPT)) < ROUNDING


TOKEN = st.integers(0, 319)


class DecoderMachine(RuleBasedStateMachine):
    """Any sequence of calls and changes, against ``forward`` on the whole text."""

    originals: dict = {}  # noqa: RUF012  (built once)

    @initialize(
        build=st.sampled_from([quantized, quantized, causal, OTHER_CACHES["recurrent"]]), drafts=st.booleans()
    )
    def make(self, build, drafts):
        if build not in self.originals:
            model = build()
            torch.manual_seed(1)
            other = type(model)(model.config)
            if build is quantized:
                stow.quantize_(other, IntxConfig(8))
            self.originals[build] = model, [model.state_dict(), other.state_dict()]
        self.model, self.weights = copy.deepcopy(self.originals[build])
        self.weights = copy.deepcopy(self.weights)  # apart from the model's
        # The draft is right until other weights are loaded, and then is wrong.
        self.decoder = Decoder(self.model, guess=self.originals[build][0] if drafts else True)
        self.hook = None
        self.started, self.last, self.streams = None, PROMPT, []

    def agrees(self, logits, text):
        assert error(logits, forward(self.model, text)) < ROUNDING

    def is_likeliest(self, token, text):
        logits = forward(self.model, text)
        assert logits.max() - logits[token] < 3 * ROUNDING * logits.std()

    def prompt(self, keep, more):
        """Most prompts share a beginning with an earlier text, and some cross a page of the cache."""
        self.last = [*self.last[:keep], *more]
        return list(self.last)

    prompts = {  # noqa: RUF012
        "keep": st.sampled_from([0, 3, 200]),
        "more": st.lists(TOKEN, min_size=1, max_size=4) | st.sampled_from([list(range(118)), [7, 8] * 9]),
    }

    @rule(**prompts)
    def start(self, keep, more):
        self.started = self.prompt(keep, more)
        self.agrees(self.decoder.start(self.started), self.started)

    @precondition(lambda self: self.started)
    @rule(token=TOKEN)
    def step(self, token):
        self.started.append(token)
        self.agrees(self.decoder.step(token), self.started)

    @rule(**prompts)
    def open_stream(self, keep, more):
        text = self.prompt(keep, more)
        self.streams.append((self.decoder.stream(text, 100, stop=()), text))
        self.advance_stream(-1)

    @precondition(lambda self: self.streams)
    @rule(which=st.sampled_from([0, -1]))
    def advance_stream(self, which):
        stream, text = self.streams[which]
        for token in (next(stream), next(stream)):  # the second may leave guesses waiting
            self.is_likeliest(token, text)
            text.append(token)
        self.last = list(text)

    @rule(**prompts)
    def generate_batch(self, keep, more):
        texts = [self.prompt(keep, more), [*PROMPT]]
        for text, tokens in zip(texts, self.decoder.generate_batch(texts, 2, stop=()), strict=True):
            self.is_likeliest(tokens[0], text)
            self.is_likeliest(tokens[1], [*text, tokens[0]])

    @precondition(lambda self: self.streams)
    @rule()
    def abandon_stream(self):
        self.streams.pop(0)[0].close()

    @rule(which=st.integers(0, 1), assign=st.booleans())
    def load_weights(self, which, assign):
        self.model.load_state_dict(copy.deepcopy(self.weights[which]), assign=assign)

    @rule()
    def toggle_hook(self):
        if self.hook:
            self.hook = self.hook.remove()
        else:
            self.hook = self.model.get_input_embeddings().register_forward_hook(shift)

    @precondition(lambda self: self.started)
    @rule(token=TOKEN)
    def interrupt_step(self, token):
        """Ctrl-C arrives when the cache has been written. The token does not count."""
        with pytest.MonkeyPatch.context() as patch:
            for owner, name in ((native_engine.NativeModel, "run"), (eager_engine.EagerEngine, "read")):
                patch.setattr(owner, name, interrupted(getattr(owner, name)))
            with pytest.raises(KeyboardInterrupt):
                self.decoder.step(token)


def interrupted(read):
    def wrapper(*args):
        read(*args)
        raise KeyboardInterrupt

    return wrapper


DecoderMachine.TestCase.settings = settings(max_examples=20, stateful_step_count=16)
TestDecoderMachine = DecoderMachine.TestCase
