import gguf
import numpy as np
import pytest
import torch

from packed_weights import as_block_type
from torchstow.quant import ggml

every_type = pytest.mark.parametrize("kind", ggml.TYPES.values(), ids=ggml.TYPES)


def their_values(data, kind):
    return torch.from_numpy(gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[kind.name]))


@every_type
def test_any_bytes_decode_as_the_gguf_package_decodes_them(kind):
    data = torch.randint(256, (40, kind.nbytes([512])), dtype=torch.uint8)
    codes, scales = kind.decode(data)
    values = codes * scales.repeat_interleave(kind.group_size, 1)
    with np.errstate(invalid="ignore"):
        torch.testing.assert_close(values, their_values(data, kind), rtol=0, atol=0, equal_nan=True)


@every_type
@pytest.mark.parametrize("size", [1e-5, 1e-3, 0.05, 300])
def test_a_weight_of_a_type_is_found_and_encoded_exactly(kind, size):
    floats = torch.randn(40, 512) * size
    floats[3] = 0
    weight = as_block_type(floats, kind)
    data = torch.cat([kind.encode(*band) for band in ggml.bands(weight, kind)])
    assert data.nbytes == kind.nbytes(weight.shape)
    assert torch.equal(their_values(data, kind), weight.dequantize())
    if size > 1e-5:  # below that, float16 has so few values that a smaller type may hold them too
        assert ggml.smallest_type(weight) is kind
        assert (weight.dequantize() - floats).norm() < 0.25 * floats.norm()
