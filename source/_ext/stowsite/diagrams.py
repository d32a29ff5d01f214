"""The site's diagrams, and the ``diagram`` directive. Each function draws the one of its name."""

import io
import json
import zipfile
from collections.abc import Callable

import safetensors.torch
import torch
from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective
from sphinx.util.typing import ExtensionMetadata

from stowsite.drawing import Drawing
from stowsite.quality_chart import size_and_quality

DIAGRAMS: dict[str, Callable[[], Drawing]] = {"size_and_quality": size_and_quality}


def diagram(draw: Callable[[], Drawing]) -> Callable[[], Drawing]:
    DIAGRAMS[draw.__name__] = draw
    return draw


@diagram
def overview() -> Drawing:
    d = Drawing(
        188,
        """A model is saved to a checkpoint and loaded from it. The checkpoint can be quantized to a smaller
        one, and that can be exported as a program for a server or a phone.""",
    )
    d.box(4, 6, 116, 54, "your model\nin memory", "green")
    d.box(220, 6, 136, 54, "checkpoint\nits weights, in a file", "blue")
    d.arrow(124, 24, 216, 24)
    d.text(170, 13, "save", bold=True)
    d.arrow(216, 42, 124, 42)
    d.text(170, 54, "load", bold=True)
    d.arrow(288, 64, 288, 122)
    d.text(280, 93, "quantize", "end", bold=True)
    d.box(220, 126, 136, 54, "smaller checkpoint\n4 bits a weight", "blue")
    d.arrow(216, 153, 124, 153)
    d.text(170, 142, "export", bold=True)
    d.box(4, 126, 116, 54, "program for a\nserver or a phone", "orange")
    return d


@diagram
def state_dict() -> Drawing:
    state = torch.nn.Sequential(torch.nn.Linear(2, 64), torch.nn.BatchNorm1d(64)).state_dict()
    d = Drawing(
        190,
        """A model is code and tensors. The state dict holds the tensors by name, and only that goes into the
        file. The code stays in your program.""",
    )
    d.heading(10, "A model")
    d.box(4, 22, 104, 116, "code\n\nthe layers,\nand forward()", "green")
    d.text(240, 10, "its state dict", bold=True)
    for number, (name, tensor) in enumerate(list(state.items())[:5]):
        d.box(124, 22 + 23.5 * number, 232, 22, f"{name}   {list(tensor.shape)}", "blue")
    for x, text in ((56, "stays in\nyour program"), (240, "goes into\nthe file")):
        d.arrow(x, 141, x, 155)
        d.text(x, 172, text)
    return d


@diagram
def mapping() -> Drawing:
    d = Drawing(
        262,
        """An ordinary load reads every page of the file into the page cache and copies it into the process.
        A mapped load copies nothing, and reads only the pages that are used.""",
    )
    for top, title, used in ((0, "An ordinary load", range(6)), (134, "A mapped load", (1, 2))):
        mapped = len(used) < 6
        d.heading(top + 9, title)
        rows = {
            "tensors": [("", "none") if mapped else ("copy", "orange")] * 6,
            "page cache": [("read", "blue") if page in used else ("", "none") for page in range(6)],
            "file": [(f"page {page}", "grey") for page in range(6)],
        }
        if mapped:
            rows["tensors"][1:3] = [("used", "none")] * 2
        for number, (label, cells) in enumerate(rows.items()):
            d.text(4, top + 33 + 40 * number, label, "start")
            centres = d.row(top + 22 + 40 * number, 22, cells, left=84)
        for page in used:
            d.arrow(centres[page], top + 100, centres[page], top + 86)
            ends = (top + 46, top + 60) if mapped else (top + 60, top + 46)
            d.arrow(centres[page], ends[0], centres[page], ends[1])
    return d


@diagram
def views() -> Drawing:
    table = torch.arange(12).view(3, 4)
    d = Drawing(
        176,
        """A table, one of its rows and one of its columns are three windows on one storage of twelve values.
        Each has its own offset and strides.""",
    )
    for number, (name, view) in enumerate(
        {"table": table, "table[1]": table[1], "table[:, 2]": table[:, 2]}.items()
    ):
        d.heading(10 + 58 * number, name)
        place = f"offset {view.storage_offset()}, shape {tuple(view.shape)}, strides {view.stride()}"
        d.text(356, 10 + 58 * number, place, "end")
        d.row(21 + 58 * number, 26, [(str(i), "blue" if i in view else "none") for i in range(12)])
    return d


@diagram
def meta() -> Drawing:
    d = Drawing(
        196,
        """The usual way allocates random weights and copies the checkpoint's over them, so there are two
        sets. A model on the meta device has only shapes, and takes the checkpoint's own tensors.""",
    )
    ways = [
        (
            "Build, then copy: two sets of weights",
            ("model\nrandom weights", "orange"),
            "copied\nover them",
            (228, 134),
        ),
        ("Meta, then assign: one set", ("model on meta\nshapes only", "none"), "points\nto them", (134, 228)),
    ]
    for number, (title, (text, colour), verb, (start, end)) in enumerate(ways):
        top = 100 * number
        d.heading(top + 10, title)
        d.box(4, top + 24, 126, 64, text, colour)
        d.box(232, top + 24, 124, 64, "checkpoint\ntrained weights", "blue")
        d.arrow(start, top + 70, end, top + 70)
        d.text(181, top + 48, verb)
    return d


@diagram
def formats() -> Drawing:
    state = torch.nn.Linear(16, 8).state_dict()
    torch.save(state, zipped := io.BytesIO())
    sizes = {info.filename.partition("/")[2]: info.file_size for info in zipfile.ZipFile(zipped).infolist()}
    flat = safetensors.torch.save(state)
    length = int.from_bytes(flat[:8], "little")
    entries = sorted(json.loads(flat[8 : 8 + length]).items(), key=lambda item: item[1]["data_offsets"])
    d = Drawing(
        232,
        """The bytes of one linear layer in both formats. A zip has a pickle, a record for each storage, and a
        directory at its end. Safetensors has a length, a JSON header, and each tensor's bytes.""",
    )
    d.heading(10, f"model.pt, a zip of {zipped.tell():,} bytes")
    rest = zipped.tell() - sum(sizes[name] for name in ("data.pkl", "data/0", "data/1"))
    records = [
        (f"{name}\n{sizes[name]} B", colour)
        for name, colour in (("data.pkl", "orange"), ("data/0", "blue"), ("data/1", "blue"))
    ]
    centres = d.row(22, 40, [*records, (f"the rest\n{rest:,} B", "grey")])
    for x, text in zip(
        centres,
        (
            "pickled names\nand shapes",
            "the weight's\nvalues",
            "the bias's\nvalues",
            "headers and\nthe directory",
        ),
        strict=True,
    ):
        d.text(x, 82, text)
    d.heading(130, f"model.safetensors, {len(flat):,} bytes")
    tensors = [(f"{name}\n{state[name].nbytes} B", "blue") for name, _ in entries]
    centres = d.row(142, 40, [("length\n8 B", "grey"), (f"header\n{length} B", "orange"), *tensors])
    texts = ["of the\nheader", "names, shapes\nas JSON", *(f"the {name}'s\nvalues" for name, _ in entries)]
    for x, text in zip(centres, texts, strict=True):
        d.text(x, 202, text)
    return d


@diagram
def subclass() -> Drawing:
    d = Drawing(
        228,
        """A linear layer calls F.linear as ever. PyTorch sees that the weight is a subclass and hands it the
        call. The subclass runs an integer kernel on its codes and scales, and returns an ordinary tensor.""",
    )
    steps = [
        ("nn.Linear calls F.linear(x, weight)", "grey", "the weight is a subclass,\nso PyTorch asks it"),
        (
            "IntxTensor: looks like a float matrix,\nholds packed codes and scales",
            "blue",
            "an integer kernel reads\nthe packed bytes",
        ),
        ("an ordinary float tensor comes back", "green", ""),
    ]
    for number, (text, colour, between) in enumerate(steps):
        d.box(40, 4 + 90 * number, 280, 40, text, colour)
        if between:
            d.arrow(130, 47 + 90 * number, 130, 91 + 90 * number)
            d.text(140, 69 + 90 * number, between, "start")
    return d


@diagram
def atomic() -> Drawing:
    d = Drawing(
        206,
        """Writing in place passes through a moment when the only file is half written. Writing to a temporary
        name and renaming leaves a whole file under the real name at every moment.""",
    )
    for x, moment in zip((124, 218, 312), ("before", "while saving", "after"), strict=True):
        d.text(x, 10, moment)
    old, new, half, nothing = (
        ("old, whole", "blue"),
        ("new, whole", "green"),
        ("half written", "orange"),
        ("", "none"),
    )
    d.heading(32, "In place")
    d.heading(108, "Write, then rename")
    for top, name, cells in (
        (44, "last.pt", [old, half, new]),
        (120, "last.pt", [old, old, new]),
        (170, "last.pt.tmp", [nothing, half, nothing]),
    ):
        d.text(4, top + 15, name, "start")
        d.row(top, 30, cells, left=80, gap=6)
    d.text(215, 85, "a crash here loses both")
    d.arrow(250, 168, 290, 153)
    return d


@diagram
def graphs() -> Drawing:
    d = Drawing(
        236,
        """Eager mode goes back to Python between operations. Compiling fuses the operations into generated
        code, still called from Python. Exporting writes a graph to a file, which runs without Python.""",
    )
    d.heading(10, "Eager: Python runs each operation in turn")
    d.row(
        22,
        40,
        [cell for name in ("linear", "add", "gelu") for cell in (("Python", "orange"), (name, "blue"))],
    )
    d.heading(90, "Compile: Python calls generated code")
    d.box(4, 102, 57, 40, "Python", "orange")
    d.box(63, 102, 175, 40, "linear + add + gelu, fused", "blue")
    d.heading(170, "Export: a file runs without your Python")
    d.box(4, 182, 175, 48, "graph and weights\nmodel.pt2 or model.pte", "blue")
    d.arrow(183, 206, 228, 206)
    d.box(232, 182, 124, 48, "a runtime on a\nserver or a phone", "green")
    return d


@diagram
def shards() -> Drawing:
    rows = torch.arange(12)
    d = Drawing(
        206,
        """Two ranks each save half of a weight's twelve rows. Three ranks load a third each, and the middle
        one reads from both files.""",
    )
    d.heading(10, "Two ranks save")
    d.row(
        22, 30, [(f"rank {n}: rows {part[0]} to {part[-1]}", "green") for n, part in enumerate(rows.chunk(2))]
    )
    centres = d.row(88, 28, [(str(int(row)), "blue" if row < 6 else "orange") for row in rows])
    d.row(
        150,
        36,
        [(f"rank {n}\nrows {part[0]} to {part[-1]}", "green") for n, part in enumerate(rows.chunk(3))],
    )
    for n, x in enumerate((92, 268)):
        d.arrow(x - 45, 55, x - 45, 85)
        d.text(x - 38, 72, f"to __{n}_0.distcp", "start")
    for row in (1.5, 4.5, 6.5, 9.5):
        between = (centres[int(row)] + centres[int(row) + 1]) / 2
        d.arrow(between, 119, between, 147)
    d.heading(198, "Three ranks load")
    return d


@diagram
def data_path() -> Drawing:
    d = Drawing(
        318,
        """A path is found and sniffed, and its format's parser gives an index. The reader reads and checks
        that for load and load_model. Casting, quantizing and writing follow for convert. A save enters at the
        index.""",
    )
    steps = [
        ("find and sniff", "formats", "grey", ""),
        ("index", "index", "blue", "inspect"),
        ("read and check", "checkpoint", "blue", "load, verify,\ndiff"),
        ("cast and quantize", "cast, quantize", "blue", "load_model"),
        ("write, then replace", "formats, storage", "grey", "save,\nconvert"),
    ]
    for number, (step, package, colour, verbs) in enumerate(steps):
        top = 4 + 66 * number
        d.box(76, top, 164, 44, f"{step}\n({package})", colour)
        if number:
            d.arrow(158, top - 20, 158, top - 2)
            d.arrow(243, top + 22, 266, top + 22)
            d.text(272, top + 22, verbs, "start", bold=True)
    for top, text in ((4, "path\nor URL"), (70, "live\ntensors")):
        d.text(4, top + 22, text, "start")
        d.arrow(50, top + 22, 73, top + 22)
    return d


class Diagram(SphinxDirective):
    """Its argument names one of the functions above."""

    required_arguments = 1

    def run(self) -> list[nodes.Node]:
        name = self.arguments[0]
        picture = nodes.raw("", DIAGRAMS[name]().svg(), format="html")
        return [nodes.container("", picture, classes=["diagram"], diagram=name)]


def setup(app: Sphinx) -> ExtensionMetadata:
    app.add_directive("diagram", Diagram)
    return {}
