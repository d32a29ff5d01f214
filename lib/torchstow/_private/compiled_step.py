"""Compiling a function of plain tensors with AOTInductor, to be called with the least overhead."""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

# Inductor derives the name that it calls from the op's; the label points that name at our library's.
_DIRECT_LINEAR = (
    "AOTITorchError aoti_torch_cpu_linear(AtenTensorHandle, AtenTensorHandle, AtenTensorHandle, "
    "AtenTensorHandle*, AtenTensorHandle*, int64_t, int64_t, int64_t, int64_t, AtenTensorHandle*) "
    f'__asm__("{"_" if sys.platform == "darwin" else ""}torchstow_linear")'
)


def compile_flat(
    program: torch.export.ExportedProgram, *, direct: bool
) -> Callable[[list[Tensor]], list[Tensor]]:
    """Compile ``program`` into a function from its flattened inputs to its flattened outputs.

    That skips the public wrapper, whose flattening takes as long as a small transformer layer. With
    ``direct``, the code calls the native linear kernel itself, and skips the dispatcher too.
    """
    import torch._inductor

    settings: dict[str, Any] = {"cpp.min_chunk_size": 4096}  # less work than this is not worth a thread
    if direct:
        settings["aot_inductor.custom_ops_to_c_shims"] = {
            torch.ops.torchstow.linear.default: [_DIRECT_LINEAR]
        }
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "step.pt2"))
        torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=settings)
        return torch._inductor.aoti_load_package(path, run_single_threaded=True).loader.run
