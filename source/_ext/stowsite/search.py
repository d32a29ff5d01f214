"""Index the finished site with Pagefind, which ranks by relevance. ``search.js`` asks it."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from sphinx.application import Sphinx
from sphinx.util.typing import ExtensionMetadata

#: What repeats other pages, or is not read as text.
_LEFT_OUT = (
    ".headerlink, .claim-index, .lesson-cards, .tutorial-links, .sphx-glr-script-out, #search-results, svg"
)


def write_index(app: Sphinx, error: Exception | None) -> None:
    if error or "notebooks" in app.tags:
        return
    shutil.rmtree(Path(app.outdir, "pagefind"), ignore_errors=True)
    options = ["--root-selector", "article.bd-article", "--exclude-selectors", _LEFT_OUT, "--silent"]
    subprocess.run([sys.executable, "-m", "pagefind", "--site", str(app.outdir), *options], check=True)


def add_script(app: Sphinx, page: str, *_: Any) -> None:
    if page == "search":
        app.add_js_file("search.js", loading_method="defer")


def setup(app: Sphinx) -> ExtensionMetadata:
    app.connect("html-page-context", add_script)
    app.connect("build-finished", write_index)
    return {}
