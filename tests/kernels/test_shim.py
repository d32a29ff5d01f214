import re
import subprocess
from pathlib import Path

import pytest
import torch

SHIM = Path(__file__).parents[2] / "kernels" / "shim.h"


def compile_after_torch(header):
    """C functions can't be overloaded, so a prototype that differs from PyTorch's is an error."""
    uses = "".join(f"using ::{name};" for name in re.findall(r"\b((?:aoti_)?torch_\w+)\(", header))
    source = f"#include <torch/csrc/stable/c/shim.h>\nnamespace known {{ {uses} }}\n{header}"
    include = Path(torch.__file__).parent / "include"
    command = ["c++", "-std=c++20", "-fsyntax-only", f"-I{include}", "-xc++", "-"]
    return subprocess.run(command, input=source, capture_output=True, text=True)


@pytest.mark.slow
def test_our_prototypes_are_the_installed_ones():
    header = SHIM.read_text()
    done = compile_after_torch(header)
    assert done.returncode == 0, done.stderr
    wrong = compile_after_torch(
        header.replace("torch_get_num_threads(uint32_t*)", "torch_get_num_threads(int*)")
    )
    assert "conflicting" in wrong.stderr
