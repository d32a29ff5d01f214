import pytest
import torch

from torchstow import IntxConfig, IntxTensor
from torchstow.quant import rounding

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


@pytest.mark.parametrize("options", VARIANTS)
@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("columns", [5, 100, 1024])
def test_the_native_search_is_as_good_as_the_reference(options, bits, columns):
    config = IntxConfig(bits=bits, **options)
    matrix = torch.randn(70, columns, generator=torch.Generator().manual_seed(bits)) ** 3
    matrix[0], matrix[1], matrix[2], matrix[3] = 0, 3, matrix[2].abs(), matrix[3] * 1e-30
    groups = rounding.grouped(matrix, config)
    found = torch.ops.torchstow.search_grids(groups, bits, config.zero_point, config.positive_scales)
    native, reference = rounding.Grid(*found.split(1, -1)), rounding.search(groups, config)

    def loss(grid):
        rounded = (rounding.nearest_codes(groups, grid, bits) - grid.zeros) * grid.scales
        return ((rounded - groups).double() * groups).square().sum(-1)

    # Sums in another order can break a tie between two candidates the other way.
    assert torch.isclose(native.scales, reference.scales, rtol=1e-5, atol=0).float().mean() > 0.9
    assert ((loss(native) - loss(reference)).abs() <= 1e-5 * groups.double().pow(4).sum(-1)).all()


@pytest.mark.parametrize(
    ("groups", "bits"), [(torch.ones(2, 8), 4), (torch.ones(1, 2, 8).half(), 4), (torch.ones(1, 2, 8), 9)]
)
def test_the_native_search_refuses_what_it_cannot_read(groups, bits):
    with pytest.raises((ValueError, RuntimeError), match="must be"):
        torch.ops.torchstow.search_grids(groups, bits, False, False)
