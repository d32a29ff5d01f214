import torch
from torch import nn

from torchstow import IntxConfig
from torchstow.quantize.examples import Batch
from torchstow.quantize.selection import survey
from torchstow.shrink import sensitivity
from torchstow.shrink.target import Target

CONFIG = IntxConfig(4, rotate=True)


def estimate(layer, x):
    found = sensitivity.measure(layer, survey(layer, {"**": CONFIG}), [Batch((x,), {})], kl=False)
    stake, shares = found["weight"].shares([CONFIG], Target().rounded)
    return stake * shares[CONFIG] * float(layer(x).detach().square().sum())  # no longer relative


def test_one_huge_weight_on_a_loud_input_does_not_hide_the_other_rows():
    layer, x = nn.Linear(512, 256, bias=False), torch.randn(64, 512)
    layer.weight.data[:, 0], x[:, 0] = 0, 300
    without = estimate(layer, x)
    layer.weight.data[7, 0] = 0.5
    assert estimate(layer, x) > 0.5 * without
