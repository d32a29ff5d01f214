"""Bytes to an index and back. ``registry`` lists the formats, each of which has a file or a folder here."""
