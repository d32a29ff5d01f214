"""Calibration helps where it can, and is never much worse than none."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import torchstow as stow
from exported import error
from torchstow import IntxConfig
from torchstow.quantize import gptq, observer, patches
from torchstow.quantize.statistics import InputStatistics, OutputStatistics

PLAIN, ROTATED = IntxConfig(4), IntxConfig(4, rotate=True)


def quantized(model, config=PLAIN, batches=None):
    stow.quantize_(model := copy.deepcopy(model), {"**": config}, calibration=batches)
    return model


@torch.no_grad()
def gain(model, batches, x, config=PLAIN):
    """The error on ``x`` with calibration, beside that without."""
    return error(quantized(model, config, batches)(x), model(x)) / error(quantized(model)(x), model(x))


def correlated(*shape, seed=0):
    mixing = torch.randn(8, shape[-1], generator=torch.Generator().manual_seed(seed))
    return torch.randn(*shape[:-1], 8) @ mixing + 0.1 * torch.randn(shape)


def bell_shaped(*sizes):
    """As trained weights are. A new layer's are uniform, which suits plain rounding better than rotation."""
    nn.init.normal_((layer := nn.Linear(*sizes)).weight)
    return layer


def same_codes(one, other):
    return all(map(torch.equal, one.parameters(), other.parameters()))


@pytest.mark.parametrize("config", [PLAIN, ROTATED], ids=str)
@pytest.mark.parametrize("count", [1, 2, 16, 40])
def test_a_few_samples_do_no_harm(config, count):
    x = torch.randn(200, 256).relu()
    assert gain(bell_shaped(256, 256), [x[:count]], x[40:], config) < 1.15


@pytest.mark.parametrize("config", [PLAIN, ROTATED], ids=str)
@pytest.mark.parametrize("alive", [8, 64, 120])
def test_inputs_that_were_dead_in_calibration_still_work(config, alive):
    samples = torch.randn(1000, 128)
    samples[:, torch.randperm(128)[alive:]] = 0
    assert gain(bell_shaped(128, 64), [samples], torch.randn(200, 128), config) < 1.5


def test_a_fit_that_fails_on_the_inputs_held_back_gives_way_to_plain_rounding():
    layer, fitted = nn.Linear(64, 64), correlated(1792, 64)
    assert same_codes(quantized(layer, PLAIN, [fitted, torch.randn(256, 64)]), quantized(layer))
    assert not same_codes(quantized(layer, PLAIN, [fitted, correlated(256, 64)]), quantized(layer))


def test_errors_go_to_the_outputs_that_matter_least():
    model = nn.Sequential(nn.Linear(64, 192), nn.Linear(192, 8))
    samples, x = torch.randn(2000, 64), torch.randn(500, 64)  # nothing to gain from the inputs alone
    plain, calibrated = copy.deepcopy(model), copy.deepcopy(model)
    stow.quantize_(plain, {"0": PLAIN})
    stow.quantize_(calibrated, {"0": PLAIN}, calibration=[samples])
    assert error(calibrated(x), model(x)) < 0.6 * error(plain(x), model(x))


class Amplifying(nn.Linear):
    """The first row of a batch never varies and decides much, as a language model's first token does."""

    def forward(self, x):
        y = super().forward(x)
        return y + 10 * y[0]


def test_a_row_that_matters_more_is_kept_better():
    def batch():
        return torch.cat([torch.linspace(-2, 2, 64)[None], torch.randn(63, 64)])

    assert gain(Amplifying(64, 32), [batch() for _ in range(16)], batch()) < 0.4


class Masked(nn.Linear):
    def __init__(self, differentiable):
        super().__init__(64, 64)
        self.differentiable = differentiable

    def forward(self, x, attention_mask):
        y = super().forward(x)
        return y if self.differentiable else torch.from_numpy(y.numpy())


@pytest.mark.parametrize("differentiable", [True, False])
def test_what_padding_holds_makes_no_difference(differentiable):
    layer, x, mask = Masked(differentiable), correlated(8, 50, 64), torch.ones(8, 50)
    mask[:, 20:] = 0
    one, other = (
        quantized(layer, ROTATED, [{"x": x.where(mask[..., None] == 1, filler), "attention_mask": mask}])
        for filler in (0.0, 100 * torch.randn_like(x))
    )
    assert same_codes(one, other)


def test_padding_in_a_language_model_makes_no_difference():
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    ids, mask = torch.randint(50, (8, 24)), (torch.arange(24) < 10).expand(8, 24)
    one, other = (
        quantized(model, ROTATED, [{"input_ids": ids.where(mask, pad), "attention_mask": mask.long()}])
        for pad in (0, 7)
    )
    assert same_codes(one, other)


def test_sparse_inputs_count_as_their_values():
    layer, x = nn.Linear(64, 16), correlated(300, 64).relu()
    assert same_codes(quantized(layer, PLAIN, [x.to_sparse()]), quantized(layer, PLAIN, [x]))


def test_a_loader_may_reuse_its_buffer():
    layer, batches, buffer = nn.Linear(64, 16), [correlated(50, 64) for _ in range(4)], torch.empty(50, 64)
    reusing = (buffer.copy_(batch) for batch in batches)
    assert same_codes(quantized(layer, PLAIN, reusing), quantized(layer, PLAIN, batches))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_makes_no_difference_and_no_gradient_is_left(mode):
    model, x = nn.Sequential(nn.Linear(64, 64), nn.ReLU(True), nn.Linear(64, 8)), correlated(300, 64)
    expected = quantized(model, PLAIN, [x])
    with mode():
        stow.quantize_(model, {"**": PLAIN}, calibration=[x.clone()])
    assert same_codes(model, expected)
    assert all(each.grad is None for each in (*model.parameters(), *expected.parameters()))


@pytest.mark.parametrize(("shape", "most"), [((40, 64), 256), ((1, 2000), 0)])
def test_a_backward_pass_never_gets_a_large_batch(shape, most):
    model, followed = nn.Sequential(nn.Embedding(9, 32), nn.Linear(32, 8)), [0]
    model.register_forward_pre_hook(
        lambda _, args: followed.append(args[0].numel() * torch.is_grad_enabled())
    )
    assert stow.quantize_(model, {"1": PLAIN}, calibration=[torch.randint(9, shape)])["1"].calibrated
    assert max(followed) == most


def test_a_model_that_draws_random_numbers_is_calibrated():
    class Noisy(nn.Linear):
        def forward(self, x):
            return super().forward(x + 0.01 * torch.randn_like(x))

    assert gain(nn.Sequential(Noisy(64, 64), Noisy(64, 16)), [correlated(500, 64)], correlated(200, 64)) < 0.7


def test_autograd_keeps_no_float32_copy_of_a_narrow_weight():
    weight, x = torch.randn(8, 4).bfloat16(), torch.randn(3, 4, requires_grad=True)
    with observer.keeping_weights_narrow():
        y = F.linear(x, wide := observer.widened(weight))
    memory = weakref.ref(wide.untyped_storage())
    del wide
    assert memory() is None
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], weight.float().sum(0).expand(3, 4))


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv1d(3, 5, 4, stride=2, padding=3, dilation=2, bias=False),
        nn.Conv2d(3, 5, (3, 2), stride=(1, 2), padding=(1, 0), bias=False),
        nn.Conv2d(3, 5, (3, 4), padding="same", dilation=(2, 1), bias=False),
        nn.Conv3d(3, 5, 2, padding="valid", bias=False),
    ],
)
@pytest.mark.parametrize("examples", [(), (2,)])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_a_convolution_is_its_patches_times_its_weight(layer, examples):
    dimensions = layer.weight.ndim - 2
    x = torch.randn(*examples, 3, *[20] * dimensions)
    rows = patches.patches(x, layer.kernel_size, layer.stride, layer.padding, layer.dilation)
    torch.testing.assert_close(rows @ layer.weight.flatten(1).T, patches.outputs(layer(x), dimensions))


def test_convolutions_are_calibrated():
    model = nn.Sequential(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 1))
    samples, x = (correlated(8, 12, 12, 16).movedim(-1, 1) for _ in range(2))
    assert gain(model, [samples], x) < 0.8


def test_whisper_is_calibrated_on_sound_alone():
    sizes = {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads")}
    sizes |= {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "max_source_positions": 20}
    tokens = {f"{name}_token_id": i for i, name in enumerate(("pad", "bos", "eos", "decoder_start"))}
    config = transformers.WhisperConfig(vocab_size=60, begin_suppress_tokens=None, **sizes, **tokens)
    model = transformers.WhisperForConditionalGeneration(config)
    report = stow.quantize_(model, {"**": ROTATED}, calibration=[{"input_features": torch.randn(2, 80, 40)}])
    assert all(each.calibrated for each in report.quantized if "embed_positions" not in each.name)


@pytest.mark.parametrize(
    "config", [IntxConfig(1), IntxConfig(3, 16, True), IntxConfig(4, None), ROTATED], ids=str
)
def test_bands_that_do_not_divide_the_rows_keep_each_row_in_its_place(config):
    weight, cpu = torch.randn(150, 70), torch.device("cpu")
    inputs, outputs = InputStatistics(70, 2000, cpu), OutputStatistics(150, 64, cpu)
    inputs.add(correlated(2000, 70), torch.ones(2000))
    outputs.add(g := correlated(2000, 150), g.square().sum(1))
    x, g = correlated(300, 70), correlated(300, 150)
    errors = [
        (g @ (gptq.quantize(weight, config, False, False, seen).dequantize() - weight) @ x.T).norm()
        for seen in ({0: gptq.Statistics(inputs, outputs)}, {0: gptq.Statistics(inputs, None)})
    ]
    assert errors[0] < errors[1]


def test_an_embedding_is_rounded_to_keep_the_outputs():
    model = nn.Sequential(nn.Embedding(500, 64), nn.Linear(64, 8))  # only 8 of a row's 64 directions matter
    seen, fresh = torch.randint(250, (8, 64)), torch.arange(250, 500)
    plain, fitted = copy.deepcopy(model), copy.deepcopy(model)
    stow.quantize_(plain, {"0": PLAIN})
    assert stow.quantize_(fitted, {"0": PLAIN}, calibration=[seen])["0"].calibrated
    assert error(fitted(fresh), model(fresh)) < 0.7 * error(plain(fresh), model(fresh))
    assert not any(layer._forward_hooks for layer in fitted)
