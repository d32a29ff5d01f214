import pytest
import torch
import transformers

import torchstow as stow
from torchstow.lab.decode import Decoder

pytestmark = pytest.mark.slow

SIZES = {
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "eos_token_id": None,
}


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    model = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**SIZES)).eval()  # has biases
    for name, bias in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(bias)
    stow.quantize_(model, stow.IntxConfig(zero_point=True))
    return model


@pytest.fixture(scope="module")
def decoder(model):
    return Decoder(model, max_length=24)


@pytest.mark.parametrize("prompt", [[5, 17, 3, 90], [7]])
def test_generates_what_transformers_does(model, decoder, prompt):
    count = 24 - len(prompt)
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0, len(prompt) :]
    assert len(expected.unique()) > 5
    assert decoder.generate(prompt, count) == list(decoder.stream(prompt)) == expected.tolist()
    stop = int(expected[3])
    assert decoder.generate(prompt, count, stop) == expected.tolist()[: expected.tolist().index(stop) + 1]


def test_runs_on_the_models_own_weights(model, decoder):
    scales = model.model.layers[1].mlp.down_proj.weight.scales
    decoder.start([1, 2])
    before = decoder.step(3)
    decoder.start([1, 2])
    scales.neg_()
    after = decoder.step(3)
    scales.neg_()
    assert not torch.allclose(before, after, atol=0.01)


def test_lengths_are_checked(decoder):
    with pytest.raises(ValueError, match="don't fit max_length=24"):
        decoder.generate([1, 2], 23)
    with pytest.raises(ValueError, match="1 to 23 tokens, not 0"):
        decoder.generate([], 5)
    decoder.start([1] * 23)
    assert decoder.step(2).isfinite().all()
    with pytest.raises(ValueError, match="reached max_length=24"):
        decoder.step(2)


@pytest.fixture
def programs(monkeypatch):
    """Runs the exported layers as they are, which saves waiting for a compiler, and lists them."""
    exported = []

    def interpret(program, direct):
        exported.append(module := program.module())
        return lambda inputs: [module(*inputs[:4], inputs[4:])]

    monkeypatch.setattr("torchstow.lab.decode.compile_flat", interpret)
    return exported


def test_only_layers_that_are_alike_share_code(programs):
    config = transformers.SmolLM3Config(**SIZES, no_rope_layers=[1, 0, 1], pad_token_id=0, bos_token_id=1)
    model = transformers.SmolLM3ForCausalLM(config).eval()
    decoder = Decoder(model, max_length=16)
    assert len(programs) == 2
    with pytest.raises(ValueError, match="call start"):
        decoder.step(1)
    decoder.start([4, 5, 6])
    torch.testing.assert_close(
        decoder.step(7), model(torch.tensor([[4, 5, 6, 7]])).logits[0, -1], atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2), "not built like Llama"),
        (transformers.MistralConfig(**SIZES, sliding_window=8), "not sliding_window"),
        (transformers.GraniteConfig(**SIZES, logits_scaling=4.0), "step is off by"),
        (transformers.GraniteConfig(**SIZES, embedding_multiplier=12.0), "step is off by"),
        (
            transformers.LlamaConfig(**SIZES, rope_parameters={"rope_type": "dynamic", "factor": 2.0}),
            "rotations change",
        ),
    ],
    ids=["gpt2", "sliding", "scaled logits", "scaled embedding", "dynamic rotation"],
)
def test_other_architectures_are_refused_and_left_working(config, message, programs):
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    tokens = torch.tensor([[1, 2, 3]])
    before = model(tokens).logits
    with pytest.raises(ValueError, match=message):
        Decoder(model, max_length=16)
    assert torch.equal(model(tokens).logits, before)
