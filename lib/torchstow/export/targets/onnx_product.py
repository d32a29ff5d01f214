"""A quantized product as ONNX Runtime's ``MatMulNBits``. Importing this needs onnxscript."""

from typing import Any

import onnxscript
from onnxscript import FLOAT, UINT8

microsoft = onnxscript.values.Opset("com.microsoft", 1)


@onnxscript.script()
def _matmul_nbits(
    x: FLOAT, codes: UINT8, scales: FLOAT, zeros: UINT8, K: int, N: int, bits: int, size: int
) -> FLOAT:
    # Accuracy level 4 rounds the inputs to int8, as our own kernels do.
    return microsoft.MatMulNBits(
        x, codes, scales, zeros, K=K, N=N, bits=bits, block_size=size, accuracy_level=4
    )


def product(
    x: Any, codes: Any, scales: Any, zeros: Any, rows: int, columns: int, bits: int, block: int
) -> Any:
    return _matmul_nbits(x, codes, scales, zeros, K=columns, N=rows, bits=bits, size=block)
