"""What the formats call each dtype."""

from typing import TypeVar

import torch

BY_NAME = {f"torch.{name}": value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}

_Value = TypeVar("_Value")


def _known(table: dict[str, _Value]) -> dict[torch.dtype, _Value]:
    """A table by dtype, of those dtypes that this torch has: it means to remove the quantized ones."""
    return {BY_NAME[f"torch.{name}"]: value for name, value in table.items() if f"torch.{name}" in BY_NAME}


# Newer dtypes have no storage class: a file gives them an untyped storage and names the dtype.
STORAGE_CLASSES = _known(
    {
        "float64": "DoubleStorage",
        "float32": "FloatStorage",
        "float16": "HalfStorage",
        "bfloat16": "BFloat16Storage",
        "int64": "LongStorage",
        "int32": "IntStorage",
        "int16": "ShortStorage",
        "int8": "CharStorage",
        "uint8": "ByteStorage",
        "bool": "BoolStorage",
        "complex128": "ComplexDoubleStorage",
        "complex64": "ComplexFloatStorage",
        "qint8": "QInt8Storage",
        "qint32": "QInt32Storage",
        "quint8": "QUInt8Storage",
        "quint4x2": "QUInt4x2Storage",
        "quint2x4": "QUInt2x4Storage",
    }
)

# PyTorch's own quantized dtypes: the integer that holds them, and how many values it holds.
QUANTIZED = _known(
    {
        "qint8": (torch.int8, 1),
        "quint8": (torch.uint8, 1),
        "qint32": (torch.int32, 1),
        "quint4x2": (torch.uint8, 2),
        "quint2x4": (torch.uint8, 4),
    }
)

SAFETENSORS = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F4": torch.float4_e2m1fn_x2,  # the file counts values, torch counts pairs
}


def short_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
