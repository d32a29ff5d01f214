"""Bytes to an index and back.

``opening.open_index`` reads any format into an ``index.Index``, ``tensors.materialize`` maps its tree,
and ``writing.write`` streams such a tree to files.
"""

from torchstow.formats.index import Foreign

__all__ = ["Foreign"]
