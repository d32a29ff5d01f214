"""Tell which blocks of a page are Python, and which of them are checked."""

import ast
import doctest
import re

from docutils import nodes

PYTHON = {"python", "python3", "py", "py3", "pycon", "ipython", "ipython3"}
UNLABELLED = {"", "default", "none", "text"}


def is_doctest(block: nodes.Element) -> bool:
    return block.astext().lstrip().startswith(">>>")


def is_python(block: nodes.Element) -> bool:
    """Whether the block is labelled as Python, or is unlabelled and reads as Python that does something."""
    language = block.get("language", "").lower()
    if language not in UNLABELLED:
        return language in PYTHON
    if re.search(r"^\s*>>> ", block.astext(), re.MULTILINE):
        return True
    try:
        tree = ast.parse(block.astext())
    except SyntaxError:
        return False
    return any(isinstance(node, ast.Call | ast.Import | ast.ImportFrom) for node in ast.walk(tree))


def examples(block: nodes.Element) -> list[doctest.Example]:
    return doctest.DocTestParser().get_examples(block.astext()) if is_doctest(block) else []


def checks_output(example: doctest.Example) -> bool:
    """Whether the example expects something: an ellipsis alone matches any output."""
    expected = example.exc_msg or example.want
    return bool(expected.replace("...", "").replace(doctest.BLANKLINE_MARKER, "").strip())


def is_weakened(example: doctest.Example) -> bool:
    return any(example.options.get(flag) for flag in (doctest.SKIP, doctest.IGNORE_EXCEPTION_DETAIL))


def enclosing(node: nodes.Node, css_class: str) -> nodes.Element | None:
    """The nearest element at or above ``node`` that has the class."""
    at: nodes.Node | None = node
    while at is not None:
        if isinstance(at, nodes.Element) and css_class in at["classes"]:
            return at
        at = at.parent
    return None


def all_blocks(root: nodes.Element) -> list[nodes.Element]:
    return [
        node
        for node in root.findall(nodes.Element)
        if isinstance(node, nodes.literal_block | nodes.doctest_block)
    ]
