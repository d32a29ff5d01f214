import collections

import pytest
import torch
import transformers

import torchstow as stow
from exported import error
from small_models import TOKENS, causal
from torchstow import Decoder, IntxConfig
from torchstow.llm.sampling import Sampler, Sampling
from torchstow.quant.backends import native

PROMPT = TOKENS[0].tolist()
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def quantized(model, recipe=None):
    samples = [torch.randint(320, (4, 32))]
    stow.quantize_(model, recipe or IntxConfig(8, rotate=True), calibration=samples)
    return model


@pytest.fixture(scope="module")
def model():
    return quantized(causal("Qwen2"), IntxConfig(zero_point=True))


@pytest.fixture
def decoder(model):
    return Decoder(model, max_length=24)


@pytest.fixture(params=native.available_paths() or ["scalar"])
def each_path(request):
    with native.using_path(request.param):
        yield


MODELS = {
    "llama": lambda: causal(tie_word_embeddings=True),
    "stretched positions": lambda: causal(rope_parameters={"rope_type": "linear", "factor": 4.0}),
    "biases": lambda: causal("Qwen2"),
    "head norms": lambda: causal("Qwen3", head_dim=24),
    "sliding window": lambda: causal("Mistral", sliding_window=20),
    "layers without positions": lambda: causal("SmolLM3", no_rope_layers=[1, 0]),
    "eight queries a key": lambda: causal(num_attention_heads=8, num_key_value_heads=1),
    "gemma": lambda: causal(
        "Gemma3Text", head_dim=24, sliding_window=20, layer_types=["sliding_attention", "full_attention"]
    ),
    "fused layers": lambda: causal("Phi3"),
    "heads turned in part": lambda: causal("Phi3", partial_rotary_factor=0.5),
}


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
@torch.no_grad()
def test_the_kernels_compute_the_models_logits(build):
    """Across a page of the cache, which then grows, and across the pieces in which a prompt is read."""
    model, text = quantized(build()), torch.randint(320, (1, 270))
    decoder, expected = Decoder(model, 300), model(text).logits[0]
    assert decoder.native
    logits = [decoder.start(text[0, :250]), *(decoder.step(token) for token in text[0, 250:].tolist())]
    # Rounding inputs to 8 bits moves this model's logits about as much. One position off gives over 1.
    assert error(torch.stack(logits), expected[249:]) < 0.08


@pytest.mark.parametrize("build", [MODELS["biases"], MODELS["gemma"], MODELS["fused layers"]])
@torch.no_grad()
def test_weight_only_layers_keep_their_inputs_exact(build):
    model = quantized(build(), {"**": IntxConfig(zero_point=True, weight_only=True)})
    decoder = Decoder(model)
    assert decoder.native
    logits = [decoder.start(PROMPT[:6]), *map(decoder.step, PROMPT[6:])]
    assert error(torch.stack(logits), model(TOKENS).logits[0, 5:]) < 0.003  # the cache is float16


@pytest.mark.parametrize("left", ["lm_head", "embed_tokens"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_embedding_or_a_head_may_stay_in_float(left, dtype):
    model = quantized(causal().to(dtype), {"*": IntxConfig(8), left: None})
    decoder = Decoder(model)
    assert decoder.native
    assert error(decoder.start(PROMPT), model(TOKENS).logits[0, -1]) < 0.15


def test_greedy_takes_the_likeliest_and_ends_at_any_stop(decoder):
    tokens = decoder.generate(PROMPT, 16)
    assert tokens == list(decoder.stream(TOKENS))
    assert len(set(tokens)) > 5
    logits = [decoder.start(PROMPT), *map(decoder.step, tokens[:-1])]
    assert [int(each.argmax()) for each in logits] == tokens
    end = tokens.index(tokens[3]) + 1
    assert decoder.generate(PROMPT, 16, tokens[3]) == tokens[:end]
    assert decoder.generate(PROMPT, 16, [tokens[9], tokens[3]]) == tokens[:end]


@pytest.mark.parametrize("options", [{"temperature": 0.7}, {"top_k": 3}, {"top_p": 0.5}], ids=str)
def test_sampling_follows_transformers_distribution(model, decoder, options):
    ((name, value),) = options.items()
    warper = {"temperature": "Temperature", "top_k": "TopK", "top_p": "TopP"}[name] + "LogitsWarper"
    expected = getattr(transformers, warper)(value)(None, decoder.start(PROMPT)[None])[0].softmax(-1)
    sample, logits = Sampler(Sampling.requested(model, **options), seed=0), decoder.start(PROMPT).numpy()
    counts = collections.Counter(sample(logits, PROMPT) for _ in range(2000))
    found = torch.tensor([counts[token] / 2000 for token in range(320)])
    assert not found[expected == 0].any()
    assert (found - expected).abs().max() < 0.035


def test_a_seed_repeats_a_text(decoder):
    first, again, other = (decoder.generate(PROMPT, 12, temperature=1, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_the_cache_carries_over_between_turns(model, decoder):
    chat = [*PROMPT, *decoder.generate(PROMPT, 6), 9, 8, 7]
    logits = decoder.start(chat)
    assert decoder.reused == len(PROMPT) + 5
    assert error(logits, Decoder(model).start(chat)) < 0.05
    decoder.start([*PROMPT[:3], 1, 2, 3])
    assert decoder.reused == 3


def test_two_streams_can_take_turns(decoder):
    alone = [decoder.generate(prompt, 4) for prompt in (PROMPT, [1, 2, 3])]
    together = zip(decoder.stream(PROMPT, 4), decoder.stream([1, 2, 3], 4), strict=True)
    assert list(map(list, zip(*together, strict=True))) == alone


def test_it_runs_on_the_models_own_weights(model, decoder):
    scales = model.model.layers[1].mlp.down_proj.weight.scales
    before = decoder.start([1, 2])
    scales.neg_()
    after = decoder.start([1, 2])
    scales.neg_()
    assert not torch.allclose(before, after, atol=0.01)


@pytest.mark.parametrize(
    ("arguments", "options", "kind", "message"),
    [
        (([1, 2], 23), {}, ValueError, "don't fit max_length=24"),
        (([], 5), {}, ValueError, "at least one token"),
        (([320], 5), {}, IndexError, "Token 320 is not among"),
        (("Hello", 5), {}, TypeError, "token ids of one text"),
        (([[1], [2]], 5), {}, TypeError, "token ids of one text"),
        (([1], 5), {"top_p": 0}, ValueError, "top_p must be above 0"),
        (([1], 5), {"temperature": -1}, ValueError, "temperature must be 0"),
    ],
)
def test_bad_requests_are_refused(decoder, arguments, options, kind, message):
    with pytest.raises(kind, match=message):
        decoder.generate(*arguments, **options)


def test_steps_stay_inside_the_cache(decoder):
    with pytest.raises(ValueError, match="call start"):
        decoder.step(1)
    decoder.start([1] * 23)
    assert decoder.step(2).isfinite().all()
    with pytest.raises(ValueError, match="don't fit max_length=24"):
        decoder.step(2)


def with_an_adapter():
    import peft

    return peft.get_peft_model(quantized(causal()), peft.LoraConfig(init_lora_weights=False)).eval()


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (causal, "are not quantized"),
        (lambda: quantized(causal("Granite", logits_scaling=4.0)), "GraniteForCausalLM is not one of"),
        (lambda: quantized(causal(rope_parameters={"rope_type": "dynamic", "factor": 2.0})), "rotations"),
        (lambda: quantized(causal("Qwen3Moe", **EXPERTS), IntxConfig(8)), "mixture of experts"),
        (with_an_adapter, "PeftModel is not one of"),
    ],
    ids=["float", "other family", "dynamic rotation", "experts", "adapter"],
)
def test_other_models_run_in_pytorch_and_say_why(build, reason):
    model = build()
    with pytest.warns(stow.TorchstowWarning, match=reason):
        decoder = Decoder(model)
    expected = model.generate(TOKENS, max_new_tokens=8, do_sample=False)[0, len(PROMPT) :]
    assert decoder.generate(PROMPT, 8) == expected.tolist()
