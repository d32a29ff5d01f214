"""The one list of importers, which every checkpoint goes through as it is opened."""

from torch import nn

from torchstow.importers import gguf, hub, manifest, torchao
from torchstow.index.contents import Index

#: Each rewrites the tree of an index that has its layout, and leaves any other alone.
ADOPTERS = (gguf.adopt, manifest.adopt, torchao.adopt)


def adopt(index: Index, model: nn.Module | None = None) -> None:
    """If it is for a ``model`` that has another library's quantized layers, those get their own tensors."""
    for each in ADOPTERS:
        each(index)
    if model is None or not hub.has_quantized_layers(model):
        hub.adopt(index)
