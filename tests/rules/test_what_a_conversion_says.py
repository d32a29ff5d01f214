"""Rule 5: a conversion says what it lost or left out."""

import warnings

import pytest
import torch
from torch import nn

import torchstow as stow

Q4 = stow.IntxConfig(bits=4)


class Holder(nn.Module):
    def __init__(self, state):
        super().__init__()
        for name, value in state.items():
            self.register_parameter(name, nn.Parameter(value.clone(), requires_grad=False))


@pytest.fixture(params=["convert", "load_model", "to_dtype"])
def cast(request, saved, tmp_path):
    """Each way to cast, as a function from a state dict to the cast one."""

    def run(state, dtype):
        if request.param == "convert":
            return stow.load(stow.convert(saved(state), tmp_path / "cast.pt", dtype=dtype))
        if request.param == "to_dtype":
            return stow.to_dtype(Holder(state), dtype).state_dict()
        return stow.load_model(lambda: Holder(state), saved(state), dtype=dtype).state_dict()

    return run


@pytest.mark.parametrize(
    ("dtype", "tiny"), [(torch.float16, 1e-9), (torch.bfloat16, 1e-44), (torch.float32, 1e-60)]
)
def test_values_that_vanish_are_named(cast, dtype, tiny):
    state = {
        "fine": torch.tensor([0.0, 0.1]),
        "exp_avg_sq": torch.tensor([tiny, -tiny, 0, 1], dtype=torch.float64),
    }
    with pytest.warns(stow.PrecisionWarning, match=r"became 0 in 'exp_avg_sq' \(50%\)\."):
        cast(state, dtype)


def test_a_cast_that_changes_no_value_is_silent(cast):
    with warnings.catch_warnings(action="error"):
        cast({"w": torch.tensor([0.0, 0.5, float("nan"), float("inf")])}, torch.float16)


def test_float8_weights_keep_their_scales(cast):
    state = {
        "weight": torch.ones(4, 4).to(torch.float8_e4m3fn),
        "weight_scale_inv": torch.tensor([0.1]),
        "bias": torch.ones(4),
    }
    with pytest.warns(stow.PrecisionWarning, match="nor were their scales.*weight_scale_inv"):
        result = cast(state, torch.bfloat16)
    assert [value.dtype for value in result.values()] == [torch.float8_e4m3fn, torch.float32, torch.bfloat16]


def test_a_warning_that_is_an_error_leaves_the_target(saved):
    path = saved({"w": torch.tensor([1e-9])})
    with warnings.catch_warnings(action="error"), pytest.raises(stow.PrecisionWarning):
        stow.convert(path, path, dtype=torch.float16)
    assert stow.load(path)["w"].dtype == torch.float32


def test_matrices_left_in_float_are_named_with_their_share(saved, tmp_path):
    def build():
        return nn.ModuleDict(
            {"experts": Holder({"up": torch.randn(3, 32, 32)}), "head": nn.Linear(32, 32, bias=False)}
        )

    path, says = saved(build().state_dict()), r"'experts.up' stayed in float: 12.0 KiB, which is 75%"
    with pytest.warns(stow.TorchstowWarning, match=says):
        stow.convert(path, tmp_path / "q.pt", quantize=Q4)
    with pytest.warns(stow.TorchstowWarning, match=says):
        stow.load_model(build, path, quantize=Q4)
    with warnings.catch_warnings(action="error"):
        stow.convert(path, tmp_path / "q.pt", quantize={"*": Q4, "experts": None})


def test_keys_that_the_model_does_not_match_are_named(saved, tmp_path):
    path = saved({"0.weight": torch.randn(32, 32), "renamed.weight": torch.randn(32, 32)})
    with pytest.warns(stow.TorchstowWarning, match=r"'renamed.weight' stayed in float.*50%"):
        stow.convert(
            path, tmp_path / "q.pt", quantize=Q4, model=nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
        )
