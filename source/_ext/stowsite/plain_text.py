"""Write a Markdown copy of each page beside it, and ``llms.txt``, which lists them."""

import re
from pathlib import Path

from bs4 import BeautifulSoup
from markdownify import markdownify
from sphinx.application import Sphinx
from sphinx.util.typing import ExtensionMetadata

from stowsite.claims import reading_order

HEAD = """# Torchstow

> A course on saving, loading, shrinking, quantizing and exporting PyTorch models, and the library behind it.
> Each example ran when the site was built, and shows its real output.
"""


def as_markdown(page: Path) -> str:
    soup = BeautifulSoup(page.read_text(encoding="utf-8"), "html.parser")
    article = soup.select_one("article.bd-article") or soup
    for unwanted in article.select(".headerlink, .plot-phone, .tutorial-links, .sd-summary-state-marker"):
        unwanted.decompose()
    for picture in article.select("svg[aria-label], .stow-control"):
        picture.replace_with(f"[Picture: {picture.get('aria-label', 'an interactive control')}]")
    text = markdownify(str(article), heading_style="ATX", escape_underscores=False)
    return re.sub(r"\n{3,}", "\n\n", re.sub(r"(\]\((?!http)[^)#]*)\.html", r"\1.md", text)).strip() + "\n"


def write_copies(app: Sphinx, error: Exception | None) -> None:
    if error:
        return
    sections: dict[str, list[str]] = {}
    for docname in dict.fromkeys(reading_order(app.env, app.config.root_doc)):
        page = Path(app.outdir, f"{docname}.html")
        page.with_name(f"{page.stem}.md").write_text(as_markdown(page), encoding="utf-8")
        section = (
            docname.rpartition("/")[0].replace("generated", "API").replace("howto", "how-to") or "overview"
        )
        sections.setdefault(section, []).append(f"- [{app.env.titles[docname].astext()}]({docname}.md)\n")
    lists = (f"\n## {name[0].upper()}{name[1:]}\n\n{''.join(links)}" for name, links in sections.items())
    Path(app.outdir, "llms.txt").write_text(HEAD + "".join(lists), encoding="utf-8")


def setup(app: Sphinx) -> ExtensionMetadata:
    app.connect("build-finished", write_copies)
    return {}
