"""What torchdata's ``StatefulDataLoader`` has no public word for."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch.utils.data import DataLoader


def may_exist() -> bool:
    """False if nobody has imported torchdata, which spares a search for its loaders."""
    return "torchdata.stateful_dataloader" in sys.modules


def is_resumable(node: Any) -> bool:
    """Whether it is such a loader. Told without importing torchdata."""
    return isinstance(node, DataLoader) and "next_iter_state" in vars(node)


def around_next_start(loader: Any, context: Callable[[], AbstractContextManager[Any]]) -> None:
    """Have the loader make its next iterator, and only that one, inside ``context``."""

    def start() -> Any:
        del loader._get_iterator
        with context():
            return loader._get_iterator()

    loader._get_iterator = start
