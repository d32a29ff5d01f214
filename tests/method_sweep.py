"""Call every public Tensor method on a quantized weight, and its float twin. They agree, or ours raises."""

import warnings

import torch

import torchstow as stow

# These describe the memory or the object, are random, or leave their result unset.
UNCOMPARED = {
    *(
        "data_ptr",
        "const_data_ptr",
        "storage",
        "untyped_storage",
        "storage_type",
        "is_set_to",
        "new",
        "new_empty",
    ),
    *("register_hook", "bernoulli", "multinomial", "new_empty_strided", "requires_grad_", "share_memory_"),
    *("copy_", "module_load"),  # which quantize their argument
}


def arguments():
    same, index = torch.rand(16, 16) + 1, torch.tensor([1, 0])
    return [
        *(
            (),
            (0,),
            (2,),
            (0.5,),
            (0, 1),
            (1, 2, 3),
            ((256,),),
            (torch.float64,),
            (abs,),
            (same,),
            (same > 1.5,),
        ),
        *((same, same), (same > 1.5, 2.0), (0, index), (0, index, same[:2]), (0, index, 2.0), (same, min)),
    ]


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
    else:  # a product rounds its other factor to 8 bits
        torch.testing.assert_close(got, wanted, atol=0.1, rtol=0.02, equal_nan=True)


def main():
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    source, agreed = torch.randn(16, 16), 0
    methods = [
        name
        for name in dir(torch.Tensor)
        if not name.startswith("_") and callable(getattr(torch.Tensor, name))
    ]
    for name in methods:
        print(name, flush=True)  # so that a crash is named
        for args in arguments():
            weight = stow.IntxTensor.from_float(source, stow.IntxConfig())
            twin = weight.dequantize()
            try:
                wanted = plain(getattr(twin, name)(*args))
                got = plain(getattr(weight, name)(*args))
            except Exception:
                continue
            if name not in UNCOMPARED:
                assert_agree(got, wanted)
                assert_agree(weight.dequantize(), twin)  # a write took effect in both
                agreed += 1
    print(agreed)


if __name__ == "__main__":
    main()
