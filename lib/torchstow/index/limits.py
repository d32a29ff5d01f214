"""What a file may ask of the reader. Each limit is well above real use."""

from torchstow.errors import UnsupportedError

MAX_HEADER_BYTES = 512 << 20  # a million tensors take about 100 MiB of JSON
MAX_TENSORS = 4_000_000
MAX_DIMENSIONS = 64
MAX_NAMES = 10_000  # distinct classes and functions that one pickle mentions
# Weights hardly compress, but zeros do, a thousandfold. So the ratio applies only above a floor.
MAX_INFLATION = 100
FREE_INFLATED_BYTES = 1 << 30
FREE_INFLATED_HEADER_BYTES = 16 << 20


def check(what: str, amount: int, limit: int) -> None:
    if amount > limit:
        raise UnsupportedError(
            f"{what} is {amount:,}, past the limit of {limit:,}. If the checkpoint is genuine, "
            "store it uncompressed and in several smaller files."
        )
