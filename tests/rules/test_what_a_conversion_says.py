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
        "small": torch.tensor([tiny, -tiny, 0, 1], dtype=torch.float64),
    }
    with pytest.warns(stow.PrecisionWarning, match=r"became 0 in 'small' \(50%\)\."):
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


def codes(dtype, *shape):
    return torch.ones(shape or (4, 4)).to(dtype)


SCALES = torch.tensor([0.1, 1e-9])
FOREIGN = {
    "bitsandbytes": {"weight": codes(torch.uint8), "weight.absmax": SCALES, "weight.quant_map": SCALES},
    "bitsandbytes in floats": {"weight": codes(torch.float32), "weight.absmax": SCALES},
    "bitsandbytes at 8 bits": {"weight": codes(torch.int8), "SCB": SCALES},
    "GPTQ": {"qweight": codes(torch.int32), "qzeros": codes(torch.int32), "scales": SCALES},
    "FP8": {"weight": codes(torch.float8_e4m3fn), "weight_scale_inv": SCALES},
    "MLX": {"weight": codes(torch.uint32), "scales": SCALES, "biases": SCALES},
}


@pytest.mark.parametrize("layout", FOREIGN)
def test_another_librarys_weights_are_kept_by_a_cast_and_never_quantized(saved, tmp_path, layout):
    theirs = {f"layer.{name}": value for name, value in FOREIGN[layout].items()}
    path = saved(theirs | {"layer.bias": torch.ones(4), "embed.weight": torch.ones(4, 32)})
    with pytest.warns(stow.PrecisionWarning, match="nor were their scales"):
        back = stow.load(stow.convert(path, tmp_path / "x.pt", dtype=torch.float16))
    assert {name: back[name].dtype for name in theirs} == {name: v.dtype for name, v in theirs.items()}
    assert back["layer.bias"].dtype == back["embed.weight"].dtype == torch.float16
    for options in ({"quantize": Q4}, {"dequantize": True}):
        with pytest.raises(stow.UnsupportedError, match=f"quantized already, with {layout.split()[0]}"):
            stow.convert(path, path, **options)


def test_a_mask_beside_a_scale_is_no_quantized_weight(saved, tmp_path):
    path = saved(
        {"attn.bias": codes(torch.uint8), "attn.scale": torch.ones(()), "fc.weight": torch.ones(4, 32)}
    )
    assert isinstance(stow.load(stow.convert(path, path, quantize=Q4))["fc.weight"], stow.IntxTensor)


@pytest.mark.parametrize("way", ["convert", "load_model", "to_dtype"])
@pytest.mark.parametrize("saved_as", [torch.float32, torch.bfloat16], ids=str)
def test_batch_norm_keeps_its_statistics_under_float16(saved, tmp_path, way, saved_as):
    def build():
        return nn.Sequential(
            nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2, eps=1e-12), nn.Linear(2, 2)
        ).eval()

    model, x = build().to(saved_as), torch.tensor([[1e-4, 300.0]])
    model[0].weight.data.copy_(torch.eye(2))
    model[1].running_var.copy_(torch.tensor([1e-8, 1e5]))  # the one would vanish, and the other overflow
    path, expected = saved(model.state_dict()), model.float()(x)
    with pytest.warns(stow.PrecisionWarning, match=r"are in torch\.float32"):  # noqa: PT031
        if way == "convert":
            half = stow.load_model(build, stow.convert(path, tmp_path / "x.pt", dtype=torch.float16))
        elif way == "load_model":
            half = stow.load_model(build, path, dtype=torch.float16)
        else:
            half = stow.to_dtype(model.to(saved_as), torch.float16)
    torch.testing.assert_close(half(x.half()), expected.half(), atol=5e-3, rtol=5e-3)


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
