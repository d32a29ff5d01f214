import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from torchstow._torch import dispatch
from torchstow.quant.backends import native


def test_the_view_of_the_keys_is_live():
    keys = dispatch.thread_keys(native.torch_library("libc10"))
    assert keys.value == 0
    with torch.inference_mode():
        assert keys.value == dispatch.HARMLESS_KEYS
    with FlopCounterMode(display=False):
        assert keys.value & ~dispatch.HARMLESS_KEYS


@pytest.mark.parametrize(("index", "context"), [(0, torch.profiler.profile), (1, forward_ad.dual_level)])
def test_each_flag_follows_its_feature(index, context):
    module, name, quiet = dispatch.QUIET_FLAGS[index]
    with context():
        assert getattr(module, name) != quiet
    assert getattr(module, name) is quiet


def test_transforms_are_noticed():
    seen = []

    def look(x):
        seen.append(dispatch.is_transformed())
        return x.sum()

    for f in (look, torch.func.functionalize(look), torch.func.vmap(look), torch.func.grad(look)):
        f(torch.ones(1))
    assert seen == [False, False, True, True]


def test_an_unknown_layout_is_not_guessed(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.12.1")
    with pytest.raises(OSError, match="not known"):
        dispatch.object_layout(native.torch_library("libtorch_python"))
