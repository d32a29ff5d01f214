"""Text for people: sizes, lists of names, and tables."""

import re
from collections.abc import Iterable
from fractions import Fraction

_SIZE = re.compile(r"(\d{1,30}(?:\.\d*)?|\.\d+)(e\+?\d{1,2})?\s*(?:([kmgt])(i?)b?|b|bytes?)?", re.IGNORECASE)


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


def human(nbytes: int) -> str:
    """
    >>> human(999), human(1536), human(5 << 30)
    ('999 B', '1.5 KiB', '5.0 GiB')
    """
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{nbytes} B"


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
