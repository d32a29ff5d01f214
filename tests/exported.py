"""What the tests of export share."""

import subprocess
import sys

import torch
from torch import nn
from torch.export import Dim

import torchstow as stow
from torchstow.lab.model import tiny_transformer

LENGTH = ({1: Dim("length", max=64)},)


def quantized(model=None, config=None):
    model = tiny_transformer(depth=1) if model is None else model
    stow.quantize_(model, config or stow.IntxConfig.for_executorch())
    return model.eval()


def mlp(config=None):
    return quantized(nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32)), config)


def error(got, wanted):
    return float((got.float() - wanted.detach().float()).norm() / wanted.detach().float().norm())


def in_fresh_process(code, path, x):
    """Run code that makes ``y`` from ``path`` and ``x``."""
    exchange = path.with_suffix(".io")
    torch.save(x, exchange)
    start = "import sys, torch; path, exchange = sys.argv[1:]; x = torch.load(exchange)"
    command = [sys.executable, "-c", f"{start}\n{code}\ntorch.save(y, exchange)", path, exchange]
    done = subprocess.run(command, capture_output=True, text=True, cwd=path.parent)
    assert done.returncode == 0, done.stderr
    return torch.load(exchange)


class Calls(nn.Module):
    """A module whose forward is ``function(self, ...)``."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)
        self.eval()

    def forward(self, x):
        return self.function(self, x)
