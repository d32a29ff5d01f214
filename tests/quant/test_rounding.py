import pytest
import torch

from torchstow import IntxConfig, IntxTensor

VARIANTS = [{}, {"zero_point": True}, {"positive_scales": True}, {"group_size": None}]


def error(matrix, config):
    values = IntxTensor.from_float(matrix, config).dequantize().double()
    return float((values - matrix).norm() / matrix.double().norm())


@pytest.mark.parametrize("options", VARIANTS)
def test_each_bit_cuts_the_error(options):
    matrix = torch.randn(64, 256)
    errors = [error(matrix, IntxConfig(bits, **options)) for bits in range(1, 9)]
    assert errors[0] < 0.75  # a 1-bit code that is all zeros would give 1
    assert all(more < 0.8 * fewer for fewer, more in zip(errors, errors[1:], strict=False))  # noqa: RUF007
    assert errors[-1] < 0.008


def test_one_bit_keeps_every_sign():
    matrix = torch.randn(16, 64)
    assert torch.equal(IntxTensor.from_float(matrix, IntxConfig(1)).dequantize().sign(), matrix.sign())


def test_zero_points_fit_lopsided_groups():
    matrix = torch.rand(64, 256)
    assert error(matrix, IntxConfig(zero_point=True)) < 0.6 * error(matrix, IntxConfig())


@pytest.mark.parametrize("options", VARIANTS)
@pytest.mark.parametrize("magnitude", [1e-30, 1e-8, 1e30])
def test_the_error_does_not_depend_on_magnitude(options, magnitude):
    matrix, config = torch.randn(32, 128), IntxConfig(**options)
    assert error(matrix * magnitude, config) == pytest.approx(error(matrix, config), rel=0.03)


@pytest.mark.parametrize("options", VARIANTS)
@pytest.mark.parametrize("bits", range(1, 9))
def test_zeros_stay_zero_and_constants_stay_close(options, bits):
    config = IntxConfig(bits, **options)
    assert not IntxTensor.from_float(torch.zeros(3, 40), config).dequantize().any()
    for constant in (0.3, -0.3):
        assert error(torch.full((3, 40), constant), config) < 0.01


@pytest.mark.parametrize("bits", range(1, 9))
def test_positive_scales(bits):
    assert (
        IntxTensor.from_float(torch.randn(32, 64), IntxConfig(bits, positive_scales=True)).scales > 0
    ).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bits", [4, 8])
def test_codes_depend_on_values_and_not_on_their_dtype(dtype, bits):
    narrow = torch.randn(48, 96).to(dtype)
    first, second = (IntxTensor.from_float(m, IntxConfig(bits)) for m in (narrow, narrow.float()))
    assert torch.equal(first.codes, second.codes)
    assert torch.equal(first.scales, second.scales)


@pytest.mark.parametrize(
    "arguments",
    [
        {"bits": 0},
        {"bits": 9},
        {"bits": 4.0},
        {"bits": True},
        {"group_size": 0},
        {"group_size": 12},
        {"group_size": "32"},
        {"zero_point": "no"},
        {"scale_dtype": torch.float64},
    ],
)
def test_a_bad_config_names_its_field(arguments):
    with pytest.raises(ValueError, match=f"{next(iter(arguments))} must be"):
        IntxConfig(**arguments)
