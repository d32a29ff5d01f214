"""The benchmarks' result files on the page: a table for each, and one chart of wins and losses."""

import csv
import io
import math
import re
from html import escape
from typing import ClassVar

from benchmarks import results
from docutils import nodes
from docutils.parsers.rst import directives
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective
from sphinx.util.typing import ExtensionMetadata, OptionSpec

_RATIOS = ("Lead", "Over PyTorch")


class Results(SphinxDirective):
    """Its argument names a result file."""

    required_arguments = 1
    option_spec: ClassVar[OptionSpec] = {"caption": directives.unchanged, "fastest-in-bold": directives.flag}

    def run(self) -> list[nodes.Node]:
        if not (rows := results.read(self.arguments[0])):
            raise self.error(f"there are no results for {self.arguments[0]}")
        machines: dict[str, list[str]] = {}
        for row in rows:
            label, *columns, _ = row
            machines.setdefault(row.pop(results.MACHINE), []).append(row[label])
            if "fastest-in-bold" in self.options:
                times = {
                    name: float(row[name].replace(",", ""))
                    for name in columns
                    if row[name] and name not in _RATIOS
                }
                fastest = min(times, key=times.__getitem__)
                row[fastest] = f"**{row[fastest]}**"
        text = io.StringIO()
        csv.writer(text).writerows([rows[0].keys(), *(row.values() for row in rows)])
        body = "".join(f"   {line}\n" for line in text.getvalue().splitlines())
        body = re.sub(r"_\b", r"\\_", body)  # or a name such as shrink_ would be a link
        usual, *others = sorted(machines, key=lambda name: -len(machines[name]))
        note = f"Measured on {usual}." + "".join(
            f" Except {'; '.join(machines[name])}: {name}." for name in others
        )
        table = f".. csv-table:: {self.options.get('caption', '')}\n   :header-rows: 1\n\n{body}"
        shown = self.parse_text_to_nodes(table)
        assert isinstance(shown[0], nodes.table)
        shown[0]["ids"].append(f"results-{self.arguments[0]}")
        return [*shown, nodes.paragraph("", note, classes=["claim-note", "measured"])]


def chart() -> str:
    """A list with a bar for each headline, on a log scale. It is HTML so that it can rewrap on a phone."""
    ranked = sorted(results.HEADLINES, key=lambda headline: -headline.lead())
    logs = [math.log(each.lead()) for each in ranked]
    least, most = min(0, *logs), max(0, *logs)
    per_log = 78 / (most - least)  # in percent of the width; the rest is for the longest bar's label
    tie = -least * per_log
    items = []
    for each, log in zip(ranked, logs, strict=True):
        (ours, theirs), factor, wins = each.figures(), math.exp(abs(log)), log >= 0
        verdict = f"{factor:.{0 if factor >= 10 else 1}f}\N{MULTIPLICATION SIGN}"
        verdict += "" if wins or factor < 1.05 else " worse"
        figures = f"{ours} {each.unit} against {theirs} ({_brief(each.peer)})"
        bar = f"margin-left:{tie + min(log, 0) * per_log:.1f}%;width:{abs(log) * per_log:.1f}%"
        items.append(
            f'<li><a href="#results-{each.table}"><strong>{escape(each.measure)}</strong></a> '
            f'<span class="bar" style="--tie:{tie:.1f}%">'
            f'<span class="{"win" if wins else "loss"}" style="{bar}"></span>'
            f'{verdict}</span> <span class="figures">{escape(figures)}</span></li>'
        )
    return f'<ul class="headlines">{"".join(items)}</ul>'


def _brief(peer: str) -> str:
    return peer.rpartition(": ")[2].partition(" pure Q4_0")[0]


class Headlines(SphinxDirective):
    def run(self) -> list[nodes.Node]:
        return [nodes.raw("", chart(), format="html")]


def setup(app: Sphinx) -> ExtensionMetadata:
    app.add_directive("results", Results)
    app.add_directive("headlines", Headlines)
    return {}
