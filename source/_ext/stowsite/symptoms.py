"""Make the troubleshooting page findable by pasting an error.

Sphinx's search wants every word of a query to match, and a pasted error is full of the reader's own
names and paths. So the headings, which quote the fixed part of each message, go to ``symptoms.js``.
"""

import json
from typing import Any

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util import logging
from sphinx.util.typing import ExtensionMetadata

from stowsite import blocks

logger = logging.getLogger(__name__)
PAGE = "troubleshooting"


def _squeeze(text: str) -> str:
    return " ".join(text.split())


def collect(app: Sphinx, doctree: nodes.document) -> None:
    """A heading in code font is a message: each part of it must be in its section's checked output."""
    if app.env.current_document.docname != PAGE:
        return
    symptoms = app.env.metadata[PAGE]["symptoms"] = []
    for section in doctree.findall(nodes.section):
        message, url = section[0].astext(), f"{PAGE}.html#{section['ids'][0]}"
        if not isinstance(section[0].children[0], nodes.literal):
            if "no-message" in section.parent["ids"]:  # a symptom in words
                symptoms.append({"message": message, "url": url, "words": True})
            continue
        output = " ".join(e.want for block in blocks.all_blocks(section) for e in blocks.examples(block))
        if not all(_squeeze(part) in _squeeze(output) for part in message.split("...")):
            logger.warning("no doctest in this section reproduces %r", message, location=section)
        section["classes"].append("symptom")
        symptoms.append({"message": message, "url": url})


def add_script(app: Sphinx, page: str, *_: Any) -> None:
    if page in (PAGE, "search"):
        symptoms = json.dumps(app.env.metadata[PAGE].get("symptoms", [])).replace("<", "\\u003c")
        app.add_js_file(None, body=f"const SYMPTOMS = {symptoms};")
        app.add_js_file("symptoms.js", loading_method="defer")


def setup(app: Sphinx) -> ExtensionMetadata:
    app.connect("doctree-read", collect)
    app.connect("html-page-context", add_script)
    return {}
