import functools
import os
import signal

import pytest
import torch
from hypothesis import settings

from buckets import s3, server, url  # noqa: F401  (fixtures)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell starts a background job with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

if "PYTEST_XDIST_WORKER" in os.environ:
    # Workers share the cores, and threads that spin while they wait would starve each other.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@functools.cache
def _start_lazy_backend():
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()


@pytest.fixture(params=["cpu", "lazy", *["cuda"] * torch.cuda.is_available()])
def device(request):
    """Every machine has the lazy device, so it stands for an accelerator."""
    if request.param == "lazy":
        _start_lazy_backend()
    return request.param


@pytest.fixture
def saved(tmp_path):
    """Write a tree with stock torch.save, and give the path."""
    paths = (tmp_path / f"saved-{number}.pt" for number in range(1000))

    def save(tree):
        path = next(paths)
        torch.save(tree, path)
        return path

    return save


@pytest.fixture(autouse=True)
def _hub(request):
    """Offline, tests that need the Hub are skipped. In CI they run, and fail."""
    if request.node.get_closest_marker("hub") and not os.environ.get("CI"):
        from torchstow import lab

        try:
            lab.require(hub="HuggingFaceTB/SmolLM2-135M-Instruct")
        except lab.Unavailable as error:
            pytest.skip(str(error))
