"""The site's Sphinx extension: claims and their proofs, the course, its pictures, and the other formats."""

from sphinx.application import Sphinx
from sphinx.util.typing import ExtensionMetadata

_CONTENT = (
    "claims",
    "symptoms",
    "repository",
    "gallery",
    "diagrams",
    "controls",
    "result_tables",
    "terms",
    "api",
)
_OUTPUT = ("notebooks", "plain_text", "search")


def setup(app: Sphinx) -> ExtensionMetadata:
    for part in (*_CONTENT, *_OUTPUT):
        app.setup_extension(f"{__name__}.{part}")
    return {}
