import copy
import pickle
import warnings

import pytest
import torch
from torch import nn

import torchstow as stow
from mappings import is_mapped
from torchstow.lab.model import Transformer, tiny_transformer, tokens

pytestmark = pytest.mark.filterwarnings("error::torchstow.PrecisionWarning")


@pytest.fixture(params=["to_dtype", "load_model"])
def override(request, saved):
    """The two routes to one result."""
    if request.param == "to_dtype":
        return stow.to_dtype
    return lambda model, dtype: stow.load_model(model, saved(model.state_dict()), dtype=dtype)


def test_only_what_a_checkpoint_holds_is_cast(override):
    model = tiny_transformer()
    model.extra = nn.BatchNorm1d(2)
    with pytest.warns(
        stow.PrecisionWarning, match=r"checkpoint is torch.float32, and torch.bfloat16"
    ) as caught:
        override(model, torch.bfloat16)
    assert [warning.filename for warning in caught] == [__file__]
    assert torch.equal(model.frequencies, Transformer().frequencies)
    assert (model.extra.running_var.dtype, model.extra.num_batches_tracked.dtype) == (
        torch.bfloat16,
        torch.int64,
    )
    assert model.head.weight is model.embed.weight
    assert model(tokens()).dtype == torch.bfloat16
    assert stow.checkpoint_dtype(model) == torch.float32


def test_overflow_is_an_error_that_changes_nothing(override):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].bias.data[0] = 1e5
    with pytest.raises(stow.PrecisionError, match=r"'1.bias' holds 100000, which overflows.*bfloat16"):
        override(model, torch.float16)
    assert {p.dtype for p in model.parameters()} == {torch.float32}


def test_an_infinite_mask_is_no_overflow(override):
    model = nn.Module()
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    assert override(model, torch.float16).mask.tolist() == [0, -torch.inf]


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn, "bfloat16"])
def test_other_dtypes_are_refused(override, dtype):
    with pytest.raises(ValueError, match="dtype must be one of"):
        override(nn.Linear(2, 2), dtype)


def test_the_checkpoints_dtype_is_the_default_and_a_round_trip_is_silent(saved):
    state = tiny_transformer().bfloat16().state_dict()
    model = stow.load_model(Transformer, saved(state))
    assert model.norm.weight.dtype == torch.bfloat16
    stow.to_dtype(model, torch.float32)
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert stow.checkpoint_dtype(twin) == torch.bfloat16
    torch.testing.assert_close(stow.to_dtype(model, torch.bfloat16).state_dict(), state, rtol=0, atol=0)


def test_parameters_stay_the_same_objects_and_gradients_follow():
    model = nn.Linear(2, 2)
    weight = model.weight
    model(torch.ones(2)).sum().backward()
    stow.to_dtype(model, torch.float64)
    assert model.weight is weight
    assert weight.grad.dtype == torch.float64


def quietly(function, *args, **kwargs):
    with warnings.catch_warnings(action="ignore", category=stow.PrecisionWarning):
        return function(*args, **kwargs)


def codes(model):
    return [
        part for p in model.parameters() if isinstance(p, stow.IntxTensor) for part in (p.codes, p.scales)
    ]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("calibration", [None, [(tokens(4, 32),)]], ids=["no data", "calibrated"])
def test_codes_come_from_the_checkpoint_in_any_order(saved, dtype, calibration):
    original, config = tiny_transformer(depth=1), stow.IntxConfig(8)
    path = saved(original.state_dict())

    def load(**options):
        return quietly(stow.load_model, lambda: Transformer(depth=1), path, **options)

    models = [load(dtype=dtype), quietly(stow.to_dtype, load(mmap=True), dtype)]
    for model in (original, *models):
        stow.quantize_(model, config, calibration=calibration)
    if calibration is None:
        models.append(load(dtype=dtype, quantize=config))
    for model in (*models, quietly(stow.to_dtype, copy.deepcopy(original), dtype)):
        torch.testing.assert_close(codes(model), codes(original), rtol=0, atol=0)
        assert (model(tokens()).dtype, stow.checkpoint_dtype(model)) == (dtype, torch.float32)


def test_weights_that_changed_since_the_override_are_quantized_as_they_are(saved):
    model = quietly(
        stow.load_model, nn.Linear(8, 8), saved(nn.Linear(8, 8).state_dict()), dtype=torch.bfloat16
    )
    model.weight.data.fill_(2)
    stow.quantize_(model, stow.IntxConfig())
    assert model.weight.dequantize().unique().tolist() == [2]


def test_quantizing_warns_where_the_exact_values_are_gone():
    model = quietly(stow.to_dtype, nn.Linear(8, 8), torch.bfloat16)
    with pytest.warns(stow.PrecisionWarning, match="Quantize first"):
        stow.quantize_(model, stow.IntxConfig())


def test_quantized_weights_stay_mapped_and_are_checked_for_overflow(tmp_path):
    model = nn.Linear(8, 8, bias=False)
    model.weight.data[0, 0] = 1e5
    stow.quantize_(model, stow.IntxConfig())
    stow.save(model, tmp_path / "q.pt")
    model = stow.load_model(
        lambda: nn.Linear(8, 8, False), tmp_path / "q.pt", dtype=torch.bfloat16, mmap=True
    )
    assert is_mapped(model.weight.codes)
    with pytest.raises(stow.PrecisionError, match="overflows"):
        stow.to_dtype(model, torch.float16)


def test_the_override_reaches_weights_that_are_already_quantized(saved):
    model = nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8, bias=False))
    stow.quantize_(model, {"0": stow.IntxConfig(8)})
    fresh = nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8, bias=False))
    stow.load_model(fresh, saved(model.state_dict()), dtype=torch.bfloat16, quantize=stow.IntxConfig(4))
    assert [(p.config.bits, p.dtype) for p in fresh.parameters()] == [
        (8, torch.bfloat16),
        (4, torch.bfloat16),
    ]
