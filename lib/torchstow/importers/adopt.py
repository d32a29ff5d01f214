"""The one list of importers, which every checkpoint goes through as it is opened."""

from torchstow.importers import manifest, torchao
from torchstow.index.contents import Index

#: Each rewrites the tree of an index that has its layout, and leaves any other alone.
ADOPTERS = (manifest.adopt, torchao.adopt)


def adopt(index: Index) -> None:
    for each in ADOPTERS:
        each(index)
