"""Random generators of torch, NumPy and Python, as plain values that any safe loader reads."""

import random
from typing import Any

import numpy as np
import torch

from torchstow.errors import UnsupportedError, damaged, warn
from torchstow.tensors.trees import map_tree

#: The key that marks a saved generator. Its value is the format's version.
MARK = "torchstow.generator"
VERSION = 1
#: The generators that code draws from if it names none. The two modules stand for their own.
GLOBAL = {"python": random, "numpy": np.random, "torch": torch.default_generator}
# The other libraries' generators, by the name in the "library" field. torch's have a "device" instead.
_LIBRARIES = {random.Random: "python", np.random.Generator: "numpy", np.random.RandomState: "numpy.legacy"}
_ALGORITHMS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def check_version(name: str, version: Any, newest: int) -> None:
    if type(version) is not int:
        raise damaged(f"its {name} entry has no version")
    if version > newest:
        raise UnsupportedError(
            f"It is stored in {name} format version {version}, and this Torchstow reads versions up to "
            f"{newest}. Upgrade Torchstow."
        )


def is_generator(node: Any) -> bool:
    return type(node) in _LIBRARIES or isinstance(node, torch.Generator)


def is_encoded(node: Any) -> bool:
    return type(node) is dict and MARK in node


def get_state(generator: Any) -> Any:
    """It also takes the modules ``random`` and ``numpy.random``, for their global generators."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if hasattr(generator, "getstate"):
        return generator.getstate()
    modern = isinstance(generator, np.random.Generator)
    state = generator.bit_generator.state if modern else generator.get_state(legacy=False)
    return map_tree(state, lambda node: node.tolist() if isinstance(node, np.ndarray | np.generic) else node)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(state.cpu().clone())  # set_state ignores a view's offset
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = _with_arrays(state)
    else:
        generator.set_state(_with_arrays(state))


def _with_arrays(state: Any) -> Any:
    return map_tree(state, lambda node: np.array(node, dtype=np.uint64) if type(node) is list else node)


def encode(generator: Any) -> dict[str, Any]:
    if isinstance(generator, torch.Generator):
        return {MARK: VERSION, "device": str(generator.device), "state": get_state(generator)}
    return {MARK: VERSION, "library": _LIBRARIES[type(generator)], "state": get_state(generator)}


def _unseeded(node: dict[str, Any]) -> Any:
    if node["library"] == "python":
        return random.Random()
    if (algorithm := node["state"]["bit_generator"]) not in _ALGORITHMS:
        raise ValueError(algorithm)
    cls = np.random.Generator if node["library"] == "numpy" else np.random.RandomState
    return cls(getattr(np.random, algorithm)())


def decode(node: dict[str, Any]) -> Any:
    state = node.get("state")
    check_version(MARK, node[MARK], VERSION)
    if not ("library" in node or isinstance(state, torch.Tensor)):
        raise damaged("a random generator is malformed")
    if isinstance(state, torch.Tensor) and state.is_meta:
        return node
    try:
        generator = _unseeded(node) if "library" in node else torch.Generator(str(node.get("device")))
        set_state(generator, state)
    except (RuntimeError, TypeError, ValueError, LookupError, OverflowError):
        warn(
            f"A random generator for {node.get('device') or node.get('library')!r} can't be made here, so a "
            "dict with its state stands in its place. Load it on a machine that has that device or algorithm."
        )
        return node
    return generator
