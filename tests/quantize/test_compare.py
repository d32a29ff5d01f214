"""``compare``, and the forms in which examples come."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchstow as stow
from small_models import causal
from torchstow.quantize.examples import batches_of
from torchstow.quantize.outputs import probe


def nudged(model):
    twin = copy.deepcopy(model)
    for parameter in twin.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    return twin


@pytest.fixture
def pair():
    torch.manual_seed(0)
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(16, 5), nn.Dropout())
    return model, nudged(model), torch.randn(40, 16)


def refilled(x):
    buffer = torch.empty(10, 16)
    for part in x.split(10):
        yield buffer.copy_(part)


FORMS = {
    "tensor": lambda x, y: x,
    "array": lambda x, y: x.double().numpy(),
    "list": lambda x, y: list(x.split(7)),
    "tuples": lambda x, y: [(part,) for part in x.split(7)],
    "pairs": lambda x, y: list(zip(x.split(7), y.split(7), strict=True)),
    "one pair": lambda x, y: [x, y],
    "dataset": TensorDataset,
    "loader": lambda x, y: DataLoader(TensorDataset(x, y), batch_size=6),
    "keywords": lambda x, y: {"input": x, "label": y},
    "named pairs": lambda x, y: [{"image": x, "label": y}],
    "one buffer": lambda x, y: refilled(x),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_examples_gives_the_textbook_figures(pair, form):
    model, changed, x = pair
    before = x.clone()
    found = stow.compare(model, changed, FORMS[form](x, torch.arange(40)))
    assert model.training
    assert changed.training
    assert torch.equal(x, before)
    with torch.no_grad():
        old, new = model.eval()(x), changed.eval()(x)
    kl = F.kl_div(new.log_softmax(-1), old.log_softmax(-1), reduction="batchmean", log_target=True)
    assert found.error == pytest.approx(float((new - old).norm() / old.norm()), rel=1e-4)
    assert found.agreement == int((old.argmax(1) == new.argmax(1)).sum()) / 40 < 1
    assert found.kl == pytest.approx(float(kl), rel=1e-3)


def test_a_loaders_labels_are_dropped_but_an_input_that_the_model_needs_is_not():
    class Optional(nn.Linear):
        def forward(self, x, mask=None): ...

    class Timed(nn.Linear):
        def forward(self, x, step): ...

    x, y = torch.ones(4, 2), torch.arange(4)
    counts = [
        len(next(batches_of(kind(2, 2), DataLoader(TensorDataset(*tensors), batch_size=2))).args)
        for kind, tensors in ((Optional, (x, y)), (Optional, (x, x, y)), (Optional, (x, x)), (Timed, (x, y)))
    ]
    assert counts == [1, 2, 2, 2]


def test_padding_and_the_loss_do_not_count():
    changed, tokens = nudged(model := causal()), torch.randint(320, (1, 6))
    padded = F.pad(tokens, (0, 9))
    batch = {"input_ids": padded, "attention_mask": (torch.arange(15) < 6)[None].long(), "labels": padded}
    plain, found = stow.compare(model, changed, tokens), stow.compare(model, changed, batch)
    assert (found.error, found.kl) == pytest.approx((plain.error, plain.kl), rel=1e-3)


def test_an_encoder_decoder_writes_its_decoders_input():
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    config.decoder_start_token_id = 0
    model = transformers.T5ForConditionalGeneration(config)
    assert 0 < stow.compare(model, nudged(model), torch.randint(2, 50, (2, 5))).error < 1


def test_of_several_outputs_the_worst_counts_however_small_it_is():
    class Two(nn.Linear):
        def forward(self, x):
            return {"boxes": 1e3 * x, "depth": 1e-3 * super().forward(x)}

    changed = copy.deepcopy(model := Two(4, 4, bias=False))
    changed.weight.data *= 1.5
    assert stow.compare(model, changed, torch.randn(3, 4)) == stow.Comparison(pytest.approx(0.5), None, None)


def test_ruled_out_choices_are_no_error_and_nan_is_an_infinite_one(pair):
    model, changed, x = pair
    model[1].bias.data[0] = changed[1].bias.data[0] = -math.inf
    found = stow.compare(model, changed, x)
    assert 0 < found.kl < found.error < 1
    changed[1].bias.data[1] = math.nan
    assert stow.compare(model, changed, x).error == math.inf
    with pytest.raises(stow.PrecisionError, match="original model's output holds NaN"):
        stow.compare(changed, model, x)


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ([], "empty"),
        (None, "not NoneType"),
        ("text", "list of texts"),
        (["text"], "tokenizer"),
        ([3], "not int"),
    ],
)
def test_what_is_no_example_is_refused(pair, examples, message):
    with pytest.raises((TypeError, ValueError), match=message):
        stow.compare(*pair[:2], examples)


def test_a_model_is_not_compared_with_itself(pair):
    with pytest.raises(ValueError, match="deepcopy"):
        stow.compare(pair[0], pair[0], pair[2])


def test_a_probe_measures_the_kl_divergence():
    torch.manual_seed(0)
    logits, change = 2 * torch.randn(6), 0.02 * torch.randn(6)
    along = probe(logits.expand(20_000, 6), True, torch.Generator().manual_seed(0)) @ change
    old, new = logits.double().log_softmax(0), (logits + change).double().log_softmax(0)
    assert float(along.square().mean() / 2) == pytest.approx(float(old.exp() @ (old - new)), rel=0.05)


def test_the_pieces_of_a_split_tensor_are_batches_and_not_one_calls_arguments():
    class Masked(nn.Linear):
        def forward(self, x, mask=None):
            seen.append(mask is not None)
            return super().forward(x)

    seen, model, x = [], Masked(4, 2), torch.randn(6, 4)
    stow.compare(model, Masked(4, 2), x.split(3))
    assert seen == [False] * 4
    stow.compare(model, Masked(4, 2), (x, torch.ones(6, 4)))
    assert seen[4:] == [True] * 2
