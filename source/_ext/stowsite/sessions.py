"""Show each doctest as the session that it really was, and let its copy button give only the code.

A page's source has wildcards, for matching. The reader gets what the build printed, errors in full.
"""

import codeop
import re
from collections.abc import Iterator
from typing import Any

from docutils import nodes
from pygments.lexer import Lexer
from pygments.lexers.python import PythonLexer
from pygments.token import Generic
from sphinx.application import Sphinx
from sphinx.util.typing import ExtensionMetadata

from stowsite import blocks

_PART = re.compile(r"^(?P<code>>>> .*\n(?:\.\.\.(?: .*)?\n)*)|^.*\n", re.MULTILINE)


class SessionLexer(Lexer):
    """Whatever has no prompt is output. Pygments' own lexer takes parts of an error's message for code."""

    def get_tokens_unprocessed(self, text: str) -> Iterator[tuple[int, Any, str]]:
        for part in _PART.finditer(text):
            if not part["code"]:
                yield part.start(), Generic.Output, part[0]
                continue
            lines = part[0].splitlines()
            prompts, at_start = iter(line[:4] for line in lines), True
            for _, kind, token in PythonLexer().get_tokens_unprocessed(
                "".join(f"{line[4:]}\n" for line in lines)
            ):
                for piece in token.splitlines(keepends=True):
                    if at_start:
                        yield part.start(), Generic.Prompt, next(prompts)
                    yield part.start(), kind, piece
                    at_start = piece.endswith("\n")


def _as_at_a_prompt(part: re.Match[str]) -> str:
    """At Python's prompt a block ends at an empty line, and only there. A doctest has no such rule."""
    if not part["code"]:
        return part[0]

    def is_whole(lines: list[str]) -> bool:
        return codeop.compile_command("\n".join(line[4:] for line in lines)) is not None

    typed: list[str] = []
    for line in part[0].splitlines():
        if line[4:].strip() or not is_whole([*typed, "..."]):
            typed.append(line)
    if not is_whole(typed):
        typed.append("...")
    return "".join(f"{line}\n" for line in typed)


def show_real_output(app: Sphinx, doctree: nodes.document) -> None:
    for block in filter(blocks.is_doctest, blocks.all_blocks(doctree)):
        text = _PART.sub(_as_at_a_prompt, (block.get("session") or block.astext()) + "\n").removesuffix("\n")
        block.replace_self(nodes.literal_block(text, text, language="pycon"))


def setup(app: Sphinx) -> ExtensionMetadata:
    app.add_lexer("pycon", SessionLexer)
    app.connect("doctree-read", show_real_output, priority=800)  # after those that read what was expected
    return {}
