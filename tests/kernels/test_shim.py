"""C functions can't be overloaded, so a prototype of ours that differs from the real one is an error."""

import re
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow

KERNELS = Path(__file__).parents[2] / "kernels"
INCLUDES = [Path(torch.__file__).parent / "include", sysconfig.get_path("include")]


def errors_after(real, names, ours):
    uses = "".join(f"using ::{name};" for name in re.findall(rf"\b({names})\(", ours))
    source = f"#include <{real}>\nnamespace known {{ {uses} }}\n{ours}"
    command = ["c++", "-std=c++20", "-fsyntax-only", *(f"-I{folder}" for folder in INCLUDES), "-xc++", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    return done.stderr if done.returncode else ""


def errors_after_torch(ours):
    return errors_after("torch/csrc/stable/c/shim.h", r"(?:aoti_)?torch_\w+", ours)


def test_our_prototypes_are_pytorchs():
    header = (KERNELS / "shim.h").read_text()
    assert errors_after_torch(header) == ""
    assert "conflicting" in errors_after_torch(header.replace("num_threads(uint32_t*)", "num_threads(int*)"))


def test_our_prototypes_are_pythons():
    header = (KERNELS / "python_abi.h").read_text()
    header += """
        #include <cstddef>
        static_assert(sizeof(stow::FastMethod) == sizeof(PyMethodDef));
        static_assert(offsetof(stow::FastMethod, function) == offsetof(PyMethodDef, ml_meth));
        static_assert(offsetof(stow::FastMethod, flags) == offsetof(PyMethodDef, ml_flags));
        static_assert(stow::FastMethod{}.flags == (METH_FASTCALL | METH_KEYWORDS));
    """
    assert errors_after("Python.h", r"Py\w+", header) == ""
    assert "conflicting" in errors_after("Python.h", r"Py\w+", header.replace("long long Py", "int Py"))
