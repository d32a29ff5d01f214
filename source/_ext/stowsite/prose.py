"""A parsed page as the pieces of a notebook: Markdown, and code."""

import base64
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from docutils import nodes
from sphinx import addnodes
from sphinx.environment import BuildEnvironment
from sphinx.util import docname_join, logging
from sphinx_gallery.directives import imgsgnode

from stowsite import blocks
from stowsite.diagrams import DIAGRAMS
from stowsite.repository import site_url

logger = logging.getLogger(__name__)
SITE_ONLY = {"site-only", "sphx-glr-script-out", "sphx-glr-timing", "plot", "cell-checks"}
UNSHOWN = (nodes.Invisible, nodes.raw, nodes.system_message, imgsgnode)
#: The notebook that lists the others.
START = "0_start.ipynb"


class Piece(NamedTuple):
    text: str
    is_code: bool = False
    folded_as: str = ""  # the title under which the page folds it away


class Markdown:
    """Renders the prose of one page."""

    def __init__(self, env: BuildEnvironment, docname: str, notebooks: dict[str, str]) -> None:
        self.env, self.docname, self.notebooks = env, docname, notebooks  # each lesson's, by its name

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
            case nodes.reference() if "://" in node.get("refuri", ""):  # a notebook is not on the site
                return f"[{inner}]({node['refuri']})"
            case addnodes.pending_xref() if node["reftype"] in ("doc", "ref"):
                return self.link(node, inner)
        return inner

    def link(self, node: addnodes.pending_xref, text: str) -> str:
        """Another tutorial is the notebook beside this one. Other pages are on the site, if there is one."""
        if node["reftype"] == "doc":
            docname, anchor = docname_join(self.docname, node["reftarget"]), ""
            title = self.env.titles[docname].astext() if docname in self.env.titles else text
        else:
            docname, anchor, title = self.env.domains.standard_domain.labels.get(
                node["reftarget"], ("", "", text)
            )
        text = text if node["refexplicit"] else title
        folder, _, name = docname.partition("/")
        if folder == "tutorials":
            return f"[{text}]({START if name == 'index' else self.notebooks[name]})"
        site = site_url(self.env.config.repository)
        return f"[{text}]({site}{docname}.html#{anchor})" if site else f"*{text}*"

    def block(self, node: nodes.Element) -> str:
        match node:
            case nodes.paragraph():
                return self.inline(node)
            case nodes.term() | nodes.rubric() | nodes.title():
                return f"**{self.inline(node)}**"
            case nodes.literal_block() | nodes.doctest_block():
                return f"```{node.get('language', '').lower().replace('none', '')}\n{node.astext()}\n```"
            case nodes.container() if "diagram" in node:
                drawing = DIAGRAMS[node["diagram"]]()
                data = base64.b64encode(drawing.svg(background="white").encode()).decode()
                return f"![{drawing.description}](data:image/svg+xml;base64,{data})"
            case nodes.field_list():
                fields = map(_elements, _elements(node))
                return "  \n".join(f"**{name.astext()}:** {self.body(value)}" for name, value in fields)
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

    def pieces(self, section: nodes.Element, depth: int = 0) -> Iterator[Piece]:
        """Everything in the section, in order."""
        for node in _elements(section):
            if isinstance(node, nodes.section):
                yield from self.pieces(node, depth + 1)
            elif "cell-exercise" in node["classes"]:
                yield from self.pieces(node, depth)
            elif "cell-solution" in node["classes"]:  # as text, so that Run All answers nothing
                title, *body = _elements(_elements(node)[0])
                text = "\n\n".join(map(self.block, body))
                yield Piece(f"<details><summary>{title.astext()}</summary>\n\n{text}\n\n</details>")
            elif "cell-plot" in node["classes"]:
                caption, *pieces = self.pieces(_elements(node)[0])
                yield from (piece._replace(folded_as=caption.text.strip("*")) for piece in pieces)
            elif isinstance(node, nodes.title):
                yield Piece(f"{'#' * depth} {self.inline(node)}")
            elif isinstance(node, nodes.literal_block) and node.get("language", "").lower() in blocks.PYTHON:
                yield Piece(node.astext(), is_code=True)
            else:
                yield Piece(self.block(node))


def _elements(parent: nodes.Element) -> list[nodes.Element]:
    """The children that belong in a notebook: not outputs, which the reader's own run makes."""
    return [
        node
        for node in parent.children
        if isinstance(node, nodes.Element)
        and not isinstance(node, UNSHOWN)
        and not SITE_ONLY.intersection(node["classes"])
    ]
