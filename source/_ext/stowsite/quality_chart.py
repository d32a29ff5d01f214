"""The chart of size against quality, from the benchmarks' results."""

import math

from benchmarks import results

from stowsite.drawing import WIDTH, Drawing

_LEFT, _TOP, _BOTTOM = 44, 70, 320
_MEGABYTES, _KL = (60, 152), (0.002, 0.5)
_WEIGHTED = "llama.cpp {}, importance matrix"
#: Each series' colour, and the label of each of its rows.
_SERIES = {
    "Torchstow, no data": ("grey", {f"{bits} bits, no data": "" for bits in (4, 5, 8)}),
    "llama.cpp, with an importance matrix": (
        "orange",
        {_WEIGHTED.format(kind): kind for kind in ("pure Q4_0", "IQ4_NL", "Q4_K_M")}
        | {"llama.cpp Q8_0": "Q8_0"},
    ),
    "Torchstow's shrink_": (
        "blue",
        {"shrink_ to 78 MB": "own file", "shrink_ to 92 MB of GGUF, run by llama.cpp": "GGUF"},
    ),
}


def _place(megabytes: float, kl: float) -> tuple[float, float]:
    across = (megabytes - _MEGABYTES[0]) / (_MEGABYTES[1] - _MEGABYTES[0])
    up = math.log(kl / _KL[0]) / math.log(_KL[1] / _KL[0])
    return _LEFT + across * (WIDTH - 4 - _LEFT), _BOTTOM - up * (_BOTTOM - _TOP)


def size_and_quality() -> Drawing:
    rows = {
        row["Method"]: (float(row["File (MB)"]), float(row["KL"])) for row in results.read("quality-135M")
    }
    shown = (name for _, labels in _SERIES.values() for name in labels)
    summary = "; ".join(f"{name}: {rows[name][1]} in {rows[name][0]} MB" for name in shown)
    drawing = Drawing(_BOTTOM + 40, f"KL divergence against file size, for SmolLM2-135M. {summary}.")
    drawing.heading(_TOP - 8, "KL divergence of SmolLM2-135M")
    for kl in (0.01, 0.1):
        drawing.line(ends := [_place(size, kl) for size in _MEGABYTES], "grey", 0.4)
        drawing.text(_LEFT - 5, ends[0][1], f"{kl:g}", "end")
    for size in range(80, 150, 20):
        drawing.text(_place(size, 1)[0], _BOTTOM + 10, str(size))
    drawing.text((_LEFT + WIDTH) / 2, _BOTTOM + 28, "file size (MB)")
    for number, (title, (colour, labels)) in enumerate(_SERIES.items()):
        drawing.dot(9, 8 + 16 * number, colour)
        drawing.text(18, 8 + 16 * number, title, "start")
        drawing.line(points := [_place(*rows[name]) for name in labels], colour)
        for (x, y), label in zip(points, labels.values(), strict=True):
            drawing.dot(x, y, colour)
            if label == "Q4_K_M":  # on the left, it would seem to name our own GGUF file
                drawing.text(x + 6, y - 8, label, "start")
            else:
                drawing.text(x + 2, y + 13, label, "end")  # the lines all pass above and to the right
    return drawing
