"""Boxes, arrows and text as SVG. The ink is the theme's, with a plain one for use outside a page."""

from html import escape

#: Every drawing is as wide as a phone's column, so that its text is never smaller than it is set here.
WIDTH = 360
_SIZE, _LEADING = 12, 14.5
_INK = "var(--pst-color-text-base, #222832)"
_COLOURS = {"blue": "#3b9ad9", "orange": "#e8951c", "green": "#2fae85", "grey": "#8d96a0"}


class Drawing:
    def __init__(self, height: float, description: str) -> None:
        self.height, self.description = height, " ".join(description.split())
        self._marks: list[str] = []

    def text(self, x: float, y: float, text: str, anchor: str = "middle", *, bold: bool = False) -> None:
        """Lines of text, centred on ``y``."""
        lines, weight = text.split("\n"), 600 if bold else 400
        for number, line in enumerate(lines):
            baseline = y + (number - (len(lines) - 1) / 2) * _LEADING + _SIZE / 3
            self._marks.append(
                f'<text x="{x:g}" y="{baseline:g}" text-anchor="{anchor}" font-weight="{weight}">'
                f"{escape(line)}</text>"
            )

    def heading(self, y: float, text: str) -> None:
        self.text(4, y, text, "start", bold=True)

    def box(
        self, x: float, y: float, width: float, height: float, text: str = "", colour: str = "grey"
    ) -> None:
        """The colour ``"none"`` gives a dashed outline, for something that is not there."""
        paint = _COLOURS.get(colour)
        style = (
            f'fill="{paint}" fill-opacity=".24" stroke="{paint}"'
            if paint
            else 'fill="none" stroke="#8d96a0" stroke-dasharray="3 3"'
        )
        self._marks.append(
            f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" rx="3" {style}/>'
        )
        self.text(x + width / 2, y + height / 2, text)

    def row(
        self,
        y: float,
        height: float,
        cells: list[tuple[str, str]],
        *,
        left: float = 4,
        right: float = WIDTH - 4,
        gap: float = 2,
    ) -> list[float]:
        """Equal boxes side by side, each a text and a colour. Returns their centres."""
        step = (right - left + gap) / len(cells)
        for number, (text, colour) in enumerate(cells):
            self.box(left + number * step, y, step - gap, height, text, colour)
        return [left + number * step + (step - gap) / 2 for number in range(len(cells))]

    def dot(self, x: float, y: float, colour: str) -> None:
        self._marks.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4" fill="{_COLOURS[colour]}"/>')

    def line(self, points: list[tuple[float, float]], colour: str, width: float = 1.5) -> None:
        path = "L".join(f"{x:.1f} {y:.1f}" for x, y in points)
        self._marks.append(
            f'<path d="M{path}" fill="none" stroke="{_COLOURS[colour]}" stroke-width="{width:g}"/>'
        )

    def arrow(self, x1: float, y1: float, x2: float, y2: float) -> None:
        along = complex(x2 - x1, y2 - y1) / abs(complex(x2 - x1, y2 - y1))
        a, b = (complex(x2, y2) - along * complex(5, side) for side in (3, -3))
        path = (
            f"M{x1:g} {y1:g}L{x2:g} {y2:g}M{a.real:.1f} {a.imag:.1f}L{x2:g} {y2:g}L{b.real:.1f} {b.imag:.1f}"
        )
        self._marks.append(f'<path d="{path}" fill="none" style="stroke:{_INK}" stroke-width="1.2"/>')

    def svg(self, background: str = "none") -> str:
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {self.height:g}" '
            f'width="{1.4 * WIDTH:g}" role="img" aria-label="{escape(self.description)}" font-size="{_SIZE}" '
            f'font-family="system-ui, sans-serif" style="fill:{_INK};background:{background}">'
            f"{''.join(self._marks)}</svg>"
        )
