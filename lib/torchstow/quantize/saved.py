"""Forwards to the driver, until its callers do."""

from typing import Any

from torchstow.quantize import driver


def quantize_stored(name: str, node: Any, choice: Any, band: int = 0) -> Any:
    return driver.quantize_weight(name, node, choice)


def quantize_tree(tree: Any, chosen: Any, cast: Any) -> Any:
    return driver.quantize_tree(tree, {name: choice for name, (_, choice) in chosen.items()}, cast)
