"""Where bytes live: opening, ranged reads, mapping, and atomic replacement."""
