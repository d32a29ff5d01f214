"""Call every public Tensor method on a quantized weight and on its float twin.

Whenever the twin's call works, ours gives the same result, or refuses to write.
"""

import warnings

import torch

import torchstow as stow

# These describe the memory or the object, are random, or leave their result unset. They must only not crash.
UNCOMPARED = {
    *("data_ptr", "const_data_ptr", "storage", "untyped_storage", "storage_type", "is_set_to"),
    *("new", "new_empty", "new_empty_strided", "bernoulli", "multinomial"),
    *("register_hook", "requires_grad_", "share_memory_"),
    *("copy_", "module_load"),  # which quantize their argument
}


def arguments():
    # Each row is 128ths up to 255, which a product's rounding to int8 leaves as they are.
    same = torch.randint(1, 255, (16, 16)).fill_diagonal_(255) / 128
    index, mask = torch.tensor([1, 0]), same > 1
    yield from [(), (0,), (2,), (0.5,), (0, 1), (1, 2, 3), ((256,),), (torch.float64,), (abs,)]
    yield from [(same,), (mask,), (same, same), (mask, 2.0), (same, min)]
    yield from [(0, index), (0, index, same[:2]), (0, index, 2.0)]


def plain(value):
    if isinstance(value, stow.IntxTensor):
        return value.dequantize()
    if isinstance(value, tuple | list):
        return [plain(each) for each in value]
    if isinstance(value, torch.Tensor):
        return value.detach().to_dense().as_subclass(torch.Tensor)
    return value


def assert_agree(got, wanted):
    if isinstance(wanted, str | torch.dtype | type):
        assert got == wanted
    else:
        torch.testing.assert_close(got, wanted, atol=1e-5, rtol=1e-6, equal_nan=True)


def agrees(name, args, weight):
    """Whether the call was compared. It raises if ours differs, or fails with no good reason."""
    twin, before = weight.dequantize(), weight.dequantize()
    try:
        wanted = plain(getattr(twin, name)(*args))
    except Exception:  # these arguments are not for this method
        return False
    try:
        got = plain(getattr(weight, name)(*args))
    except Exception as error:
        if name not in UNCOMPARED and not (name.endswith("_") and "read-only" in str(error)):
            raise
        assert torch.equal(weight.dequantize(), before)
        return False
    if name in UNCOMPARED:
        return False
    assert_agree(got, wanted)
    assert_agree(weight.dequantize(), twin)  # a write took effect in both
    return True


def main():
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    source, agreed = stow.IntxTensor.from_float(torch.randn(16, 16), stow.IntxConfig()), 0
    for name in dir(torch.Tensor):
        if not name.startswith("_") and callable(getattr(torch.Tensor, name)):
            print(name, flush=True)  # so that a crash is named
            agreed += sum(agrees(name, args, source.clone()) for args in arguments())
    print(agreed)


if __name__ == "__main__":
    main()
