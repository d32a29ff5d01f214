"""The benchmarks' result files on the page: a table for each, and one chart of wins and losses."""

import csv
import io
import math
from typing import ClassVar

from benchmarks import results
from docutils import nodes
from docutils.parsers.rst import directives
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective
from sphinx.util.typing import ExtensionMetadata, OptionSpec

from stowsite.drawing import WIDTH, Drawing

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
        usual, *others = sorted(machines, key=lambda name: -len(machines[name]))
        note = f"Measured on {usual}." + "".join(
            f" Except {'; '.join(machines[name])}: {name}." for name in others
        )
        table = f".. csv-table:: {self.options.get('caption', '')}\n   :header-rows: 1\n\n{body}"
        return [*self.parse_text_to_nodes(table), nodes.paragraph("", note, classes=["claim-note"])]


def chart() -> Drawing:
    """Bars on a log scale, from a line that stands for a tie."""
    tie, per_tenfold, step = 84, 104, 50
    ranked = sorted(results.HEADLINES, key=lambda headline: -headline.lead())
    summary = "; ".join(f"{each.measure}: {each.lead():.2f} times" for each in ranked)
    drawing = Drawing(step * len(ranked), f"Bar chart of Torchstow's lead over a peer. {summary}.")
    for number, each in enumerate(ranked):
        top, lead, (ours, theirs) = step * number, each.lead(), each.figures()
        length = max(
            1.0, min(abs(math.log10(lead)) * per_tenfold, WIDTH - tie - 50 if lead >= 1 else tie - 4)
        )
        drawing.heading(top + 8, each.measure)
        drawing.text(4, top + 22, f"{ours} {each.unit} against {theirs} ({_brief(each.peer)})", "start")
        drawing.box(
            tie if lead >= 1 else tie - length, top + 31, length, 11, "", "blue" if lead >= 1 else "orange"
        )
        factor = max(lead, 1 / lead)
        verdict = (
            f"{factor:.{0 if factor >= 10 else 1}f}\N{MULTIPLICATION SIGN}{'' if lead >= 1 else ' worse'}"
        )
        drawing.text(tie + 5 + length * (lead >= 1), top + 37, verdict, "start")
    return drawing


def _brief(peer: str) -> str:
    return peer.rpartition(": ")[2].partition(" pure Q4_0")[0]


class Headlines(SphinxDirective):
    def run(self) -> list[nodes.Node]:
        return [nodes.container("", nodes.raw("", chart().svg(), format="html"), classes=["diagram"])]


def setup(app: Sphinx) -> ExtensionMetadata:
    app.add_directive("results", Results)
    app.add_directive("headlines", Headlines)
    return {}
