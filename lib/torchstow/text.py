"""Text for people: sizes, lists of names, and tables that show in a terminal and in a notebook."""

import html
import re
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

_SIZE = re.compile(r"(\d{1,30}(?:\.\d*)?|\.\d+)(e\+?\d{1,2})?\s*(?:([kmgt])(i?)b?|b|bytes?)?", re.IGNORECASE)
# A password may hold any character but a space. On the web, a user's name alone is often a token.
# The repeats are bounded, since a message may quote a long name from a file.
_PASSWORD = re.compile(r"(\w:[/\\]{1,2}[^\s:/@\[]*:)(?!\d+/|:)(?:(?!::\w+://)\S){0,500}(?=@)")
_WEB_USER = re.compile(r"(https?:[/\\]{1,2})[^\s/]+(?=@)", re.IGNORECASE)
_QUERY = re.compile(r"(\w\w:[/\\]{1,2}[^\s?]{0,2000}\?)\S*[^\s'\".,:)]")

#: A table of more rows than this is folded in a notebook, and cut short in a ``repr``.
SHORT_TABLE = 40
_MOST_HTML_ROWS = 2000


def parse_size(size: int | float | str) -> int:
    """A number of bytes. kB, MB, GB and TB count in thousands; KiB, MiB, GiB and TiB in 1024s.

    >>> parse_size("5GB"), parse_size("1.5 MiB"), parse_size(2e9)
    (5000000000, 1572864, 2000000000)
    """
    match = _SIZE.fullmatch(re.sub(r"(?<=\d)_(?=\d)", "", str(size).strip()))
    if match:
        number, exponent, prefix, binary = match.groups()
        unit = (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1) if prefix else 1
        if (nbytes := int(Fraction(number + (exponent or "")) * unit)) > 0:
            return nbytes
    raise ValueError(
        f"{size!r} is not a size. Give a positive number of bytes, or a number with a unit and no commas, "
        "such as '5GB' or '1.5 GiB'."
    )


def human(nbytes: float, *, decimal: bool = False) -> str:
    """A number of bytes in the largest unit that fits: in 1024s, or with ``decimal`` in thousands.

    >>> human(999), human(1536), human(5 << 30)
    ('999 B', '1.5 KiB', '5.0 GiB')
    >>> human(1_577, decimal=True), human(269_000_000, decimal=True)
    ('1.6 kB', '269 MB')
    """
    step, units = (
        (1000, ("B", "kB", "MB", "GB", "TB")) if decimal else (1024, ("B", "KiB", "MiB", "GiB", "TiB"))
    )
    power = 0
    while abs(nbytes) >= step - 0.5 and power < len(units) - 1:
        nbytes, power = nbytes / step, power + 1
    whole = not power or (decimal and abs(nbytes) >= 99.95)
    return f"{nbytes:.{0 if whole else 1}f} {units[power]}"


def percent(share: float) -> str:
    """A share with at least two digits, however small it is.

    >>> percent(0.256), percent(0.0256), percent(0.000256), percent(0)
    ('25.6%', '2.6%', '0.026%', '0%')
    """
    return f"{share:.1%}" if share >= 0.01 else f"{100 * share:.2g}%"


def listing(names: Iterable[object], most: int = 5) -> str:
    """Quote the first few names for a message. ``repr`` keeps a file's control characters inert.

    >>> listing("abcd", most=2)
    "'a', 'b' and 2 more"
    """
    names = list(names)
    shown = ", ".join(map(repr, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def inert(text: str, most: int | None = None) -> str:
    r"""Text from a file, with whatever a terminal would act on spelled out.

    >>> print(inert("a\x1b[2Jb\u202e"))
    a\x1b[2Jb\u202e
    """
    if most is not None and len(text) > most:
        text = f"{text[: most // 2]}...{text[-(most // 2) :]}"
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def masked(text: str) -> str:
    """Text with the password and the query of each URL hidden. A query often holds a token.

    >>> masked("Can't open sftp://me:hunter2@host/a.pt or 'https://host/a.pt?sig=abc'.")
    "Can't open sftp://me:***@host/a.pt or 'https://host/a.pt?***'."
    """
    for secret in (_PASSWORD, _WEB_USER, _QUERY):
        text = secret.sub(r"\1***", text)
    return text


class Table(NamedTuple):
    """Rows of text under headings. ``right`` names the columns that are aligned to the right.

    >>> table = Table(("name", "size"), [("a", "1 B"), ("bias", "20 B"), ("c", "3 B")], right=("size",))
    >>> print("\\n".join(table.lines(most=2)))
    name  size
    a      1 B
    bias  20 B
    and 1 more
    """

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    right: Sequence[str] = ()

    def _shown(self, most: int | None) -> tuple[list[list[str]], list[str]]:
        """The first rows, made safe to print, and a remark on the rest if there are more."""
        rows = [[inert(cell, 120) for cell in row] for row in self.rows[:most]]
        return rows, [f"and {len(self.rows) - len(rows):,} more"] * (len(rows) < len(self.rows))

    def lines(self, most: int | None = None) -> list[str]:
        rows, rest = self._shown(most)
        rows.insert(0, list(self.headings))
        formats = [
            f"{'>' if column[0] in self.right else '<'}{max(map(len, column))}"
            for column in zip(*rows, strict=True)
        ]
        return ["  ".join(map(format, row, formats)).rstrip() for row in rows] + rest

    def html(self, summary: str) -> str:
        """The table under a line that folds it away. A long one starts folded."""
        rows, rest = self._shown(_MOST_HTML_ROWS)
        body = "".join(map(html_row, [*rows, *([remark] for remark in rest)]))
        return (
            f"<details{' open' * (len(rows) <= SHORT_TABLE)}><summary>{html.escape(summary)}</summary>"
            '<div style="overflow:auto;max-height:40em" tabindex="0">'
            f'<table class="table"><thead>{html_row(self.headings, "th")}</thead>'
            f"<tbody>{body}</tbody></table></div></details>"
        )


def html_row(cells: Iterable[str], tag: str = "td") -> str:
    # The classes keep MathJax from reading a name's dollar signs as markup.
    opening = f'<{tag} class="tex2jax_ignore mathjax_ignore" style="text-align:left">'
    return "<tr>" + "".join(f"{opening}{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"
