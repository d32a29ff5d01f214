"""The ``claim``, ``unverified``, ``run`` and ``claim-index`` directives, and their enforcement.

Every fault is a Sphinx warning, which ``-W`` turns into a failed build.
"""

import importlib.util
import re
from pathlib import Path
from typing import Any, ClassVar

from docutils import nodes
from docutils.parsers.rst import directives
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.util import logging
from sphinx.util.docutils import SphinxDirective
from sphinx.util.nodes import make_refnode
from sphinx.util.typing import ExtensionMetadata, OptionSpec
from sphinx_gallery.py_source_parser import split_code_and_text_blocks

from stowsite import blocks
from stowsite.environment import TORCH, covers, packages_are_due
from stowsite.runner import Block, run_page

logger = logging.getLogger(__name__)
_TESTS = Path(__file__).parents[3] / "tests"


def _releases(argument: str) -> str:
    if not re.fullmatch(r"\d+\.\d+\+?", argument or ""):
        raise ValueError('give a release such as "2.13", or "2.16+" for that one and later')
    return argument


class Statement(SphinxDirective):
    """One sentence in a box that can be linked to."""

    required_arguments = 1
    final_argument_whitespace = True

    def box(self, css_class: str, notes: list[str]) -> nodes.container:
        text, messages = self.parse_inline(self.arguments[0], lineno=self.lineno)
        sentence = nodes.paragraph("", "", *text, classes=["claim-sentence"])
        anchor = nodes.make_id("-".join(["claim", *sentence.astext().split()[:8]]))
        if anchor in self.state.document.ids:
            anchor += f"-{self.env.new_serialno('claim')}"
        box = nodes.container("", sentence, *messages, classes=["statement", css_class], ids=[anchor])
        self.state.document.set_id(box)
        self.set_source_info(box)
        if notes:
            box += nodes.paragraph("", " ".join(notes), classes=["claim-note"])
        return box


class Claim(Statement):
    """A statement about behaviour. The body holds the doctest that proves it."""

    has_content = True
    option_spec: ClassVar[OptionSpec] = {"torch": _releases, "needs": directives.unchanged_required}

    def run(self) -> list[nodes.Node]:
        notes, not_run = [], ""
        if releases := self.options.get("torch"):
            notes.append(f"For torch {releases.replace('+', ' and later')}.")
            if not covers(releases):
                not_run = f"is for torch {releases}"
        for package in self.options.get("needs", "").split():
            notes.append(f"Needs {package}.")
            if not not_run and importlib.util.find_spec(package) is None:
                not_run = f"needs {package}"
                if packages_are_due():
                    logger.warning(
                        "claim needs %s, which CI must install", package, location=self.get_location()
                    )
        if not_run:
            notes.append(f"Not run in this build, which used torch {TORCH}.")
        box = self.box("claim", notes)
        box["status"] = f"not run: {not_run}" if not_run else f"torch {TORCH}"
        box["classes"] += ["not-run"] if not_run else []
        box += self.parse_content_to_nodes()
        return [box]


class Unverified(Statement):
    """A statement that no build can check, because it needs hardware such as a GPU.

    ``:test:`` names the test that checks it on a machine which has that hardware.
    """

    option_spec: ClassVar[OptionSpec] = dict.fromkeys(("needs", "test"), directives.unchanged_required)

    def run(self) -> list[nodes.Node]:
        needs = self.options.get("needs", "a GPU")
        note = f"Unverified: needs {needs}."
        if test := self.options.get("test"):
            sources = (path.read_text(encoding="utf-8") for path in _TESTS.rglob("test_*.py"))
            if not any(f"def {test}(" in source for source in sources):
                raise self.error(f"there is no test named {test}")
            note = f"Unverified by this build: needs {needs}. Where there is one, the tests check it."
        box = self.box("not-run", [note])
        box["status"] = f"unverified: needs {needs}"
        return [box]


class Run(SphinxDirective):
    """Plain Python that is run in its place on the page."""

    has_content = True

    def run(self) -> list[nodes.Node]:
        code = "\n".join(self.content)
        block = nodes.literal_block(code, code, language="python", run=True)
        self.set_source_info(block)
        return [block]


class ClaimIndex(SphinxDirective):
    """Stands for the list of all claims, which is known only when every page has been read."""

    def run(self) -> list[nodes.Node]:
        return [nodes.container(classes=["claim-index"])]


def _tutorial_code(app: Sphinx, docname: str) -> set[str]:
    """The lines of code that sphinx-gallery runs for this page; none unless it is a tutorial."""
    script = Path(app.srcdir, f"{docname}.py")
    if not script.is_file():
        return set()
    parts = split_code_and_text_blocks(str(script))[1]
    return {""} | {
        line.strip() for part in parts if part.type == "code" for line in part.content.splitlines()
    }


def check_page(app: Sphinx, doctree: nodes.document) -> None:
    docname = app.env.current_document.docname
    script = _tutorial_code(app, docname)
    to_run = []
    for block in blocks.all_blocks(doctree):
        if blocks.enclosing(block, "sphx-glr-script-out") or not blocks.is_python(block):
            continue
        if any(map(blocks.is_weakened, blocks.examples(block))):
            logger.warning("doctest is skipped, or ignores the error's message", location=block)
        if blocks.is_doctest(block) and blocks.enclosing(block, "py"):
            continue  # a docstring: pytest runs it, in its module's namespace
        if block.get("run") or blocks.is_doctest(block):
            if not blocks.enclosing(block, "not-run"):
                to_run.append(block)
        elif not {line.strip() for line in block.astext().splitlines()} <= script:
            logger.warning(
                "Python block that nothing runs: make it a doctest or a `run` block", location=block
            )

    if to_run and "notebooks" not in app.tags:  # a build that is only for those shows no page
        reports = run_page([Block(block.astext(), blocks.is_doctest(block)) for block in to_run])
        for block, (report, session, tracebacks) in zip(to_run, reports, strict=True):
            claim = blocks.enclosing(block, "claim")
            if report and claim:
                claim["status"] = "failed"
                logger.warning("false claim: %s\n%s", claim[0].astext(), report, location=claim)
            elif report:
                logger.warning("code on the page failed\n%s", report, location=block)
            block["session"], block["tracebacks"] = session, list(tracebacks)

    statements = [box for box in doctree.findall(nodes.container) if "statement" in box["classes"]]
    for box in statements:
        proof = [example for block in blocks.all_blocks(box) for example in blocks.examples(block)]
        if "claim" in box["classes"] and not any(map(blocks.checks_output, proof)):
            logger.warning("claim has no checked output: %s", box[0].astext(), location=box)
    app.env.metadata[docname]["statements"] = [
        (box["ids"][0], _plain(box[0]), box["status"]) for box in statements
    ]


def _plain(sentence: nodes.Node) -> list[tuple[str, bool]]:
    """The sentence as (text, is code) pieces, which can be pickled and shown on another page."""
    return [(text.astext(), isinstance(text.parent, nodes.literal)) for text in sentence.findall(nodes.Text)]


def reading_order(env: BuildEnvironment, docname: str) -> list[str]:
    below = env.toctree_includes.get(docname, [])
    return [docname, *(name for child in below for name in reading_order(env, child))]


def fill_index(app: Sphinx, doctree: nodes.document, here: str) -> None:
    for index in [box for box in doctree.findall(nodes.container) if "claim-index" in box["classes"]]:
        statuses = []
        for docname in reading_order(app.env, app.config.root_doc):
            items = nodes.bullet_list()
            for anchor, pieces, status in app.env.metadata[docname].get("statements", []):
                words = [nodes.literal("", text) if code else nodes.Text(text) for text, code in pieces]
                link = make_refnode(app.builder, here, docname, anchor, words)
                badge = nodes.inline("", status, classes=["claim-status", status.split()[0].rstrip(":")])
                items += nodes.list_item("", nodes.paragraph("", "", link, nodes.Text(" "), badge))
                statuses.append(status.split()[0])
            if items.children:
                index += [nodes.rubric("", app.env.titles[docname].astext()), items]
        summary = (
            f"This build checked {statuses.count('torch')} claims on torch {TORCH}. It did not run "
            f"{statuses.count('not')} that need another release or a missing package, and "
            f"{statuses.count('unverified:')} statements are unverified."
        )
        index.insert(0, nodes.paragraph("", summary, classes=["claim-summary"]))
        logger.info(summary)


def every_page(app: Sphinx, env: BuildEnvironment, *_: Any) -> list[str]:
    """A page that has not changed can still become false, so no build reuses an earlier one's checks."""
    return list(env.found_docs)


def setup(app: Sphinx) -> ExtensionMetadata:
    app.setup_extension("stowsite.sessions")
    app.add_directive("claim", Claim)
    app.add_directive("unverified", Unverified)
    app.add_directive("run", Run)
    app.add_directive("claim-index", ClaimIndex)
    app.connect("env-get-outdated", every_page)
    app.connect("doctree-read", check_page)
    app.connect("doctree-resolved", fill_index)
    return {"parallel_read_safe": False}
