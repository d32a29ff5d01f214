"""The controls are claims too. Each is moved over its whole range in Chromium, and compared with Python."""

import argparse
import io
import itertools
import json
import pickle
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from playwright.sync_api import expect

import torchstow as stow
from sample_trees import rezip, tied_model, training_state
from torchstow import lab
from torchstow.quant import packing

pytestmark = [pytest.mark.site, pytest.mark.slow]

RESULTS = """root => Object.fromEntries(
    [...root.querySelectorAll('[data-name]')].map(n => [n.dataset.name, n.dataset.value]))"""
# Set the inputs as a user's events do, and read what the control then shows.
SWEEP = f"""(root, settings) => settings.map(setting => {{
    let input;
    for (const [name, value] of Object.entries(setting)) {{
        input = root.querySelector(`[name="${{name}}"]`);
        input[input.type === "checkbox" ? "checked" : "value"] = value;
    }}
    input.dispatchEvent(new Event("input", {{ bubbles: true }}));
    return ({RESULTS})(root);
}})"""


@pytest.fixture
def control(site_url, page):
    def find(name):
        page.goto(site_url + "playground.html")
        return page.locator(f"[data-control={name}]")

    return find


def sweep(root, **ranges):
    """Yield each combination of the values, with the numbers shown. A slider takes a value's position."""
    combinations = list(itertools.product(*(enumerate(values) for values in ranges.values())))
    settings = [
        {
            n.replace("_", "-"): v if isinstance(v, str | bool) else i
            for n, (i, v) in zip(ranges, each, strict=True)
        }
        for each in combinations
    ]
    for each, shown in zip(combinations, root.evaluate(SWEEP, settings), strict=True):
        yield [value for _, value in each], {name: float(value) for name, value in shown.items()}


def values_in(tensors):
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values()) // 4


def test_views(control):
    root, x, ends, wanted = control("views"), torch.arange(16.0), range(17), {}
    for (a, b, c, d), shown in sweep(root, a_start=ends, a_stop=ends, b_start=ends, b_stop=ends):
        key = tuple(sorted((i, j) if i < j else (0, 0) for i, j in [(a, b), (c, d)]))
        if key not in wanted:
            views = [x[a:b], x[c:d]]
            ways = {"torch": views, "clone": [view.clone() for view in views], "stow": stow.compact(views)}
            if len(wanted) % 40 == 0:  # a sample goes through real files
                for name, tree in ways.items():
                    (stow.save if name == "stow" else torch.save)(
                        views if name == "stow" else tree, file := io.BytesIO()
                    )
                    ways[name] = torch.load(io.BytesIO(file.getvalue()))
            wanted[key] = {name: values_in(tree) for name, tree in ways.items()}
        assert shown == wanted[key], (a, b, c, d)


def test_a_slice_can_be_dragged(control, page):
    root = control("views")
    cells = root.locator("[data-slice=a] .stow-cell")
    cells.nth(15).hover()
    box = cells.nth(12).bounding_box()  # the cells are redrawn during the drag
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    page.mouse.up()
    expect(root).to_contain_text("a = x[12:16]")
    assert root.evaluate(RESULTS)["stow"] == "9"


def test_quantization(control):
    ranges = {
        "bits": range(1, 9),
        "group": [8, 16, 32, 64, 128, None],
        "outlier": [0, 2, 4, 8, 16],
        "zero": [False, True],
    }
    for (bits, group, outlier, zero), shown in sweep(control("quantization"), **ranges):
        weight, others = lab.sample_weights(), torch.ones(256, dtype=torch.bool)
        if outlier:
            weight[:, 5], others[5] = outlier * weight.abs().amax(1), False
        packed = stow.IntxTensor.from_float(weight, stow.IntxConfig(bits, group, zero))
        error = (packed.dequantize() - weight)[:, others].norm() / weight[:, others].norm()
        assert shown == {"bytes": packed.nbytes, "error": pytest.approx(float(error), rel=1e-5)}, (
            bits,
            group,
            outlier,
            zero,
        )


def build():
    return torch.nn.Sequential(*(torch.nn.Linear(2000, 2000, bias=False) for _ in range(8)))


def copied(path, **options):
    (model := build()).load_state_dict(state := torch.load(path, **options))
    return model, state


def assigned(path):
    with torch.device("meta"):
        model = build()
    model.load_state_dict(torch.load(path), assign=True)
    return model


def used(path, **options):
    model = stow.load_model(build, path, **options)
    return model, [weight.sum() for weight in model.parameters()]


def test_memory(control, tmp_path):
    """The multiples of the file and of the built model are measured, and then must hold over the range."""
    ways = {
        "build, then load_state_dict": copied,
        "the same, with mmap=True": lambda path: copied(path, mmap=True),
        "meta and assign, no mmap": assigned,
        "stow.load_model": used,
        "stow.load_model, with mmap=True": lambda path: used(path, mmap=True),
    }
    torch.save(build().bfloat16().state_dict(), path := tmp_path / "m.pt")
    multiples = {"stow.load_model, sharded": None}  # the ranks' own tests measure that each reads its share
    for name, way in ways.items():
        usage = lab.probe(way, path, setup=lambda: assigned(path) and None)
        own, shared = (round(nbytes / path.stat().st_size) for nbytes in (usage.anonymous, usage.file_backed))
        multiples[name] = own // 2, own % 2, shared  # the built model is twice this file
    bytes_each = {"bfloat16": 2, "float32": 4}
    for bits in (8, 4):
        bytes_each[f"{bits}-bit weights"] = (
            stow.IntxTensor.from_float(torch.ones(64, 64), stow.IntxConfig(bits)).nbytes / 4096
        )
    sizes = [135e6, 1e9, 3e9, 8e9, 32e9, 70e9, 405e9]
    for (count, dtype, way, ranks), shown in sweep(
        control("memory"), parameters=sizes, dtype=bytes_each, way=multiples, ranks=[1, 2, 4, 8]
    ):
        wanted = {"file": (file := count * bytes_each[dtype])}
        if multiples[way] or "bit" not in dtype:
            built, files, shared = multiples[way] or (0, 1 / ranks, 0)
            own = built * 4 * count + files * file
            wanted |= {"rank": own, "host": ranks * own, "mapped": shared * file}
        assert shown == pytest.approx(wanted), (count, dtype, way, ranks)


def test_packing(control):
    root = control("packing")
    for (bits, _), shown in sweep(root, bits=range(1, 9), code=range(8)):
        codes = torch.zeros(16, 32, dtype=torch.int8)
        codes[0, ::4] = torch.tensor([shown[f"code{j}"] - 2 ** (bits - 1) for j in range(8)])
        packed, _, _ = packing.pack(codes, torch.ones(16, 1), None, bits, 32)
        assert packed[0, 0, :: packing.LINE_BYTES].tolist() == [shown[f"byte{i}"] for i in range(bits)]
    root.locator("[data-name=code3]").hover()
    lit = root.locator(".stow-used").all_inner_texts()
    assert int("".join(lit[1:]), 2) == int(lit[0]) == shown["code3"]


def checkpoints():
    table = torch.randn(50, 20)
    return {
        "training": training_state(),
        "module": tied_model(),
        "row": {"row": table[3], "far": table[40:42], "empty": table[:0]},
        "columns": {"a": table[:, 0], "b": table[:, 7], "wide": torch.ones(3).expand(9, 3)},
        "overlap": [table[:4], table[2:9], table[:4]],
        "dtypes": {
            str(dtype): torch.ones(3).to(dtype)
            for dtype in (torch.bool, torch.bfloat16, torch.uint16, torch.float8_e5m2)
        },
        "objects": {"w": torch.nn.Parameter(table), "args": argparse.Namespace(lr=0.1)},
        "one tensor": table.T,
    }


def dropped(root, path):
    root.locator("input").set_input_files(path)
    expect(root.locator("[data-file]")).to_have_attribute("data-file", path.name)
    return root.evaluate(RESULTS)


def refused(path):
    try:
        torch.load(path)
    except pickle.UnpicklingError:
        return True
    return False


@pytest.mark.filterwarnings("ignore")
def test_the_inspector_agrees_with_inspect(control, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, tree in checkpoints().items():
        torch.save(tree, f"{name}.pt")
        torch.save(tree, f"{name}-4.pt", pickle_protocol=4)
        stow.save(tree, f"{name}-ours.pt")
        if name != "objects":
            stow.save(tree, f"{name}.safetensors")
    safetensors.torch.save_file(checkpoints()["dtypes"], 'it\'s "plain".safetensors')
    rezip(tmp_path / "row.pt", tmp_path / "deflated.pt", compression=zipfile.ZIP_DEFLATED)
    root = control("inspector")
    for path in sorted(tmp_path.iterdir()):
        shown, report = dropped(root, path), stow.inspect(path)
        wanted = {
            "format": report.format,
            "tensors": len(report.tensors),
            "shared": sum(info.shares is not None for info in report.tensors),
            "memory": report.memory_bytes,
            "wasted": report.wasted_bytes,
            "refused": int(path.suffix == ".pt" and refused(path)),
        }
        assert shown == {name: str(value) for name, value in wanted.items()}, path.name
        rows = [row.split("\t")[:3] for row in root.locator("tr").all_inner_texts()[1:]]
        assert sorted(row[1:] for row in rows) == sorted(
            [info.dtype, str(list(info.shape))] for info in report.tensors
        )
        assert {row[0] or "tensor" for row in rows} == {info.name or "tensor" for info in report.tensors}
        exec(root.locator("pre").inner_text(), names := {})
        assert "state" in names


def test_the_inspector_reads_only_the_header_and_sends_nothing(control, page, tmp_path):
    header = json.dumps({"w": {"dtype": "U8", "shape": [10**10], "data_offsets": [0, 10**10]}}).encode()
    with open(flat := tmp_path / "big.safetensors", "wb") as file:  # both files are sparse
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + 10**10)
    with torch.serialization.skip_data():
        torch.save(
            {"w": torch.empty(10**10, dtype=torch.uint8), "b": torch.empty(2)}, zipped := tmp_path / "big.pt"
        )
    root, requests = control("inspector"), []
    page.wait_for_load_state("networkidle")
    page.on("request", requests.append)
    page.evaluate("""() => {
        const read = Blob.prototype.arrayBuffer;
        window.bytesRead = 0;
        Blob.prototype.arrayBuffer = function () { bytesRead += this.size; return read.call(this); };
    }""")
    assert [dropped(root, path)["memory"] for path in (flat, zipped)] == [str(10**10), str(10**10 + 8)]
    assert page.evaluate("bytesRead") < 100_000
    assert all(request.url.endswith("/logo.svg") for request in requests)  # the tab's icon may come late


def test_the_inspector_keeps_names_as_text_and_explains_other_files(control, tmp_path):
    root, name = control("inspector"), "<img src=x onerror=alert(1)>\u202e"
    torch.save({name: torch.ones(1)}, good := tmp_path / "good.pt")
    dropped(root, good)
    expect(root.locator("td").first).to_have_text("<img src=x onerror=alert(1)>\\u{202e}")
    assert not root.locator("img").count()
    others = {
        "cut short": good.read_bytes()[:-100],
        "fails its checksum": good.read_bytes().replace(b"onerror", b"onerrar"),
        "not what its header says": safetensors.torch.save({"w": torch.ones(4)})[:-1],
        "Git LFS": b"version https://git-lfs.github.com/spec/v1",
        "before 1.6": Path(lab.old_file("state_dict.pt")).read_bytes(),
        "empty": b"",
        "neither": bytes(range(100)),
    }
    for number, (says, data) in enumerate(others.items()):
        (path := tmp_path / f"{number}.pt").write_bytes(data)
        assert dropped(root, path) == {}
        expect(root.locator(".stow-error")).to_contain_text(says)
