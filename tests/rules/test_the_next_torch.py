"""Rule 7: what the next torch may remove or change does not stop the library."""

import os
import subprocess
import sys

import pytest

from torchstow.quant.backends import native


@pytest.mark.slow
def test_it_works_without_the_names_that_torch_means_to_remove(tmp_path):
    script = """if True:
        import torch, torch._dynamo
        for name in ("quint2x4", "quint4x2", "qint8", "quint8", "qint32", "QUInt2x4Storage", "QInt8Storage"):
            delattr(torch, name)
        torch.empty(0).set_(torch.UntypedStorage())  # torch's own C++ looks TypedStorage up, once
        del torch.storage.TypedStorage, torch._utils._rebuild_qtensor
        import torchstow as stow
        for name in ("x.pt", "x.safetensors"):
            stow.save({"w": torch.ones(2)}, name)
            assert stow.load(name)["w"].sum() == 2
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_the_kernels_come_only_from_the_installation(tmp_path, monkeypatch):
    (tmp_path / "torchstow").mkdir()
    (tmp_path / "torchstow" / native.LIBRARY_NAME).touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys.modules["torchstow"], "__path__", [os.devnull])
    assert not native.library_file().is_relative_to(tmp_path)
