"""Which torch this build runs on, and whether something missing is an error."""

import os
import re
from importlib import metadata
from pathlib import Path

TORCH = metadata.version("torch").partition("+")[0]


def in_ci() -> bool:
    return os.environ.get("CI", "").lower() in ("true", "1")


def packages_are_due() -> bool:
    """In CI on the pinned torch, every extra must be there. Some extras exist for no other release."""
    constraints = (Path(__file__).parents[3] / "constraints.txt").read_text(encoding="utf-8")
    return in_ci() and TORCH in re.findall(r"^torch==([\d.]+)", constraints, re.MULTILINE)


def covers(releases: str, version: str = TORCH) -> bool:
    """Whether ``releases``, such as "2.13" or "2.16+", includes ``version``."""
    ours, theirs = (tuple(map(int, re.findall(r"\d+", text)[:2])) for text in (version, releases))
    return ours >= theirs if releases.endswith("+") else ours == theirs
