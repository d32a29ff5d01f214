"""What the tutorials share: a demo model, a memory probe, one plot style, and widgets.

Needs the ``lab`` extra, which :ref:`the install command <install>` brings.
"""

from torchstow.lab.exercises import checker
from torchstow.lab.folders import old_file, scratch
from torchstow.lab.memory import Reading, Usage, probe
from torchstow.lab.model import Transformer, tiny_transformer, tokens
from torchstow.lab.needs import Unavailable, require
from torchstow.lab.panels import (
    explore_file,
    explore_floats,
    explore_memory,
    explore_packing,
    explore_quantization,
    explore_slices,
    sample_weights,
)
from torchstow.lab.plots import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, bars, figure, human
from torchstow.lab.ranks import measure, on_ranks
from torchstow.lab.widgets import explore_checkpoint

__all__ = [
    "BLUE",
    "GREEN",
    "GREY",
    "ORANGE",
    "PURPLE",
    "RED",
    "Reading",
    "Transformer",
    "Unavailable",
    "Usage",
    "bars",
    "checker",
    "explore_checkpoint",
    "explore_file",
    "explore_floats",
    "explore_memory",
    "explore_packing",
    "explore_quantization",
    "explore_slices",
    "figure",
    "human",
    "measure",
    "old_file",
    "on_ranks",
    "probe",
    "require",
    "sample_weights",
    "scratch",
    "tiny_transformer",
    "tokens",
]
