import os
import sys

import pytest
import torch
from torch.export import Dim

import torchstow as stow
from exported import error, in_fresh_process, quantized
from torchstow.lab.model import tokens

pytestmark = pytest.mark.slow

# The profiler sees each call that the compiled code makes into our library.
PROFILED = """
import torchstow, torch._inductor
compiled = torch._inductor.aoti_load_package(path)
with torch.profiler.profile() as profile:
    logits = compiled(x)
calls = [event.name for event in profile.events() if event.name.startswith("torchstow::")]
y = logits, calls, compiled.get_constant_fqns()
"""


def test_the_package_calls_our_kernels_in_a_fresh_process(tmp_path):
    model, x = quantized(config=stow.IntxConfig()), tokens(3, 40, seed=1)
    shapes = ({0: Dim("batch"), 1: Dim("length")},)
    report = stow.export(model, (tokens(),), tmp_path / "model.pt2", target="aoti", dynamic_shapes=shapes)
    assert [check.shapes for check in report.checks] == [((2, 16),), ((3, 17),)]
    assert sys.platform != "linux" or os.fsencode(sys.prefix + os.sep) not in report.path.read_bytes()
    logits, calls, constants = in_fresh_process(PROFILED, report.path, x)
    assert logits.dtype == torch.float32
    assert error(logits, model(x)) < 5e-3
    assert calls == ["torchstow::embedding"] + ["torchstow::linear"] * 5
    assert sum(name.endswith("codes") for name in constants) == 5  # the head has none of its own
