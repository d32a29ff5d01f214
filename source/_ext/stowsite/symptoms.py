"""Make the troubleshooting page findable by pasting an error, and hold its entries to their word.

A pasted error is full of the reader's own names and paths. So the fixed part of each message, from the
headings and the ``wordings`` directives, goes to ``symptoms.js``. That takes the first entry on the page
that fits, so an entry must come before any more general one.
"""

import json
from pathlib import Path
from typing import Any, ClassVar

from docutils import nodes
from docutils.parsers.rst import directives
from sphinx.application import Sphinx
from sphinx.util import logging
from sphinx.util.docutils import SphinxDirective
from sphinx.util.typing import ExtensionMetadata, OptionSpec

from stowsite import blocks

logger = logging.getLogger(__name__)
PAGE = "troubleshooting"


class Wordings(SphinxDirective):
    """Other messages with the same cause, one a line. ``:elsewhere:`` says what they need that we lack."""

    has_content = True
    option_spec: ClassVar[OptionSpec] = {"elsewhere": directives.unchanged_required}

    def run(self) -> list[nodes.Node]:
        elsewhere = self.options.get("elsewhere")
        line = nodes.paragraph("", f"With {elsewhere}:" if elsewhere else "Also:", classes=["wordings"])
        for message in self.content:
            line += [nodes.Text(" "), nodes.literal("", message, wording=True, reproduced=not elsewhere)]
        return [line]


def _shows(text: str, message: str) -> bool:
    text = " ".join(text.lower().split())
    return all(" ".join(part.split()) in text for part in message.lower().split("..."))


def _check(section: nodes.section, messages: list[str]) -> None:
    """The entry's code must give each message, and each claim must go on to something that works."""
    code = blocks.all_blocks(section)
    expected = [example.want for block in code for example in blocks.examples(block)]
    shown = " ".join([*expected, *(text for block in code for text in block.get("tracebacks", ()))])
    for message in messages:
        if not _shows(shown, message) and any(block.get("session") for block in code):
            logger.warning("no doctest in this section reproduces %r", message, location=section)
    for block in code:
        if (examples := blocks.examples(block)) and examples[-1].exc_msg is not None:
            logger.warning("this example ends in its error: run the fix too", location=block)


def collect(app: Sphinx, doctree: nodes.document) -> None:
    if app.env.current_document.docname != PAGE:
        return
    symptoms = app.env.metadata[PAGE]["symptoms"] = []
    tracebacks = {}
    for section in doctree.findall(nodes.section):
        title, url = section[0].astext(), f"{PAGE}.html#{section['ids'][0]}"
        if isinstance(section[0].children[0], nodes.literal):  # a heading in code font is a message
            others = [each for each in section.findall(nodes.literal) if each.get("wording")]
            _check(section, [title, *(each.astext() for each in others if each["reproduced"])])
            section["classes"].append("symptom")
            messages = [title, *(each.astext() for each in others)]
            symptoms.append({"title": title, "url": url, "messages": messages})
            tracebacks[url] = [text for b in blocks.all_blocks(section) for text in b.get("tracebacks", ())]
        elif "no-message" in section.parent["ids"]:  # a symptom in words
            symptoms.append({"title": title, "url": url, "messages": []})
    tracebacks_file(Path(app.outdir)).write_text(json.dumps(tracebacks, indent=1), encoding="utf-8")


def tracebacks_file(site: Path) -> Path:
    """The errors that the page's code raised, for the tests. Its paths are not for publishing."""
    return site.with_name(f"{site.name}-tracebacks.json")


def add_script(app: Sphinx, page: str, *_: Any) -> None:
    if page in (PAGE, "search"):
        symptoms = json.dumps(app.env.metadata[PAGE].get("symptoms", [])).replace("<", "\\u003c")
        app.add_js_file(None, body=f"const SYMPTOMS = {symptoms};")
        app.add_js_file("symptoms.js", loading_method="defer")


def setup(app: Sphinx) -> ExtensionMetadata:
    app.add_directive("wordings", Wordings)
    app.connect("doctree-read", collect, priority=600)  # after the page's code has run
    app.connect("html-page-context", add_script)
    return {}
