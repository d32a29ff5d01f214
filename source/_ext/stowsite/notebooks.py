"""Write each tutorial's notebook from its parsed page.

sphinx-gallery converts prose with regular expressions, which leaves roles, tables and directives in the
notebook as raw reStructuredText. Its notebooks are replaced with these.
"""

import textwrap
from collections.abc import Iterator
from pathlib import Path

import nbformat
from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.util import docname_join, logging
from sphinx.util.typing import ExtensionMetadata
from sphinx_gallery.directives import imgsgnode

from stowsite import blocks
from stowsite.gallery import requirements
from stowsite.repository import install_cell

logger = logging.getLogger(__name__)
SITE_ONLY = {"site-only", "sphx-glr-script-out", "sphx-glr-timing"}
UNSHOWN = (nodes.Invisible, nodes.raw, nodes.system_message, imgsgnode)
KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}


class Markdown:
    """Renders the prose of one page."""

    def __init__(self, env: BuildEnvironment, docname: str) -> None:
        self.env, self.docname = env, docname

    def inline(self, node: nodes.Node) -> str:
        if not isinstance(node, nodes.Element):
            text = node.astext().replace("\n", " ")
            return "".join(f"\\{character}" if character in "*$<" else character for character in text)
        inner = "".join(map(self.inline, node.children))
        match node:
            case nodes.literal():
                return "`" + node.astext().replace("\n", " ") + "`"
            case nodes.strong():
                return f"**{inner}**"
            case nodes.emphasis() | nodes.title_reference():
                return f"*{inner}*"
            case nodes.math():
                return f"${node.astext()}$"
            case nodes.reference() if "refuri" in node:
                return f"[{inner}]({node['refuri']})"
            case addnodes.pending_xref() if node["reftype"] == "doc" and not node["refexplicit"]:
                # A notebook travels alone, so another page is named rather than linked.
                title = self.env.titles.get(docname_join(self.docname, node["reftarget"]))
                return f"*{title.astext()}*" if title else inner
        return inner

    def block(self, node: nodes.Element) -> str:
        match node:
            case nodes.paragraph():
                return self.inline(node)
            case nodes.term() | nodes.rubric() | nodes.title():
                return f"**{self.inline(node)}**"
            case nodes.literal_block() | nodes.doctest_block():
                return f"```{node.get('language', '').replace('none', '')}\n{node.astext()}\n```"
            case nodes.math_block():
                return f"$${node.astext()}$$"
            case nodes.bullet_list() | nodes.enumerated_list():
                marker = "-  " if isinstance(node, nodes.bullet_list) else "1. "
                return "\n".join(
                    marker + textwrap.indent(self.body(item), "   ")[3:] for item in _elements(node)
                )
            case nodes.table():
                rows = [
                    [self.body(cell).replace("|", "\\|") for cell in _elements(row)]
                    for row in node.findall(nodes.row)
                ]
                rows.insert(1, ["---"] * len(rows[0]))
                return "\n".join(f"| {' | '.join(row)} |" for row in rows)
            case nodes.Admonition() | nodes.block_quote():
                return textwrap.indent(self.body(node), "> ", lambda line: True)
            case (
                nodes.container()
                | nodes.definition_list()
                | nodes.definition_list_item()
                | nodes.definition()
            ):
                return self.body(node)
        logger.warning("a notebook cannot show a %s", node.tagname, location=node)
        return ""

    def body(self, node: nodes.Element) -> str:
        return "\n\n".join(map(self.block, _elements(node)))

    def pieces(self, section: nodes.Element, depth: int = 0) -> Iterator[tuple[bool, str]]:
        """Yield (is code, text) for everything in the section, in order."""
        for node in _elements(section):
            if isinstance(node, nodes.section):
                yield from self.pieces(node, depth + 1)
            elif isinstance(node, nodes.title):
                yield False, f"{'#' * depth} {self.inline(node)}"
            elif isinstance(node, nodes.literal_block) and node.get("language", "").lower() in blocks.PYTHON:
                yield True, node.astext()
            else:
                yield False, self.block(node)


def _elements(parent: nodes.Element) -> list[nodes.Element]:
    """The children that belong in a notebook: not outputs, which the reader's own run makes."""
    return [
        node
        for node in parent.children
        if isinstance(node, nodes.Element)
        and not isinstance(node, UNSHOWN)
        and not SITE_ONLY.intersection(node["classes"])
    ]


def write_notebooks(app: Sphinx, env: BuildEnvironment) -> None:
    for script in sorted(Path(app.srcdir, "tutorials").glob("*.py")):
        docname = f"tutorials/{script.stem}"
        cells: list[nbformat.NotebookNode] = []
        for is_code, text in Markdown(env, docname).pieces(env.get_doctree(docname)):
            if is_code:
                cells.append(nbformat.v4.new_code_cell(text))
            elif cells and cells[-1].cell_type == "markdown" and not text.startswith("## "):
                cells[-1].source += f"\n\n{text}"
            else:
                cells.append(nbformat.v4.new_markdown_cell(text))
        cells.insert(
            1, nbformat.v4.new_code_cell(install_cell(app.config.repository, requirements(script)[0]))
        )
        for number, cell in enumerate(cells):
            cell.id = f"cell-{number}"  # random by default, which would change the file on every build
        notebook = nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": KERNEL})
        nbformat.write(notebook, script.with_suffix(".ipynb"))


def setup(app: Sphinx) -> ExtensionMetadata:
    app.connect("env-updated", write_notebooks)
    return {}
