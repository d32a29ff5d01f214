"""The binding declares PyTorch's C functions itself, so its declarations must be the real ones."""

import subprocess
from pathlib import Path

import pytest
import torch

pytestmark = [pytest.mark.slow, pytest.mark.posix]

HEADER = (Path(__file__).parents[2] / "kernels" / "shim.h").read_text(encoding="utf-8")
COMPARISON = """
#include <torch/csrc/stable/c/shim.h>
#include <type_traits>
namespace stow {
#define SAME(name, ...) static_assert(std::is_same_v<decltype(::name), __VA_ARGS__>, #name " differs");
STOW_TORCH_FUNCTIONS(SAME)
#ifdef TORCH_VERSION_2_13_0
STOW_NEWER_TORCH_FUNCTIONS(SAME)
#endif
}
"""


def errors(header):
    command = [
        "c++",
        "-std=c++20",
        "-fsyntax-only",
        f"-I{Path(torch.__file__).parent / 'include'}",
        "-xc++",
        "-",
    ]
    done = subprocess.run(command, input=header + COMPARISON, capture_output=True, text=True)
    return done.stderr if done.returncode else ""


def test_our_declarations_are_pytorchs():
    assert errors(HEADER) == ""
    assert "torch_get_num_threads differs" in errors(HEADER.replace("Error(uint32_t*)", "Error(int*)"))
