"""The site's Sphinx extension: claims and their proofs, the gallery, notebooks and the API pages."""

from sphinx.application import Sphinx
from sphinx.util.typing import ExtensionMetadata


def setup(app: Sphinx) -> ExtensionMetadata:
    for part in ("claims", "symptoms", "repository", "gallery", "notebooks", "api"):
        app.setup_extension(f"{__name__}.{part}")
    return {}
