"""The controls are claims too. Each is moved over its whole range in Chromium, and compared with Python."""

import io
import math

import pytest
import torch
from playwright.sync_api import expect

import torchstow as stow
from page_controls import RESULTS, SWEEP, sweep
from torchstow import lab
from torchstow.quant import packing

pytestmark = [pytest.mark.site, pytest.mark.slow]


@pytest.fixture
def control(site_url, page):
    def find(name):
        page.goto(site_url + "playground.html")
        return page.locator(f"[data-control={name}]")

    return find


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


FLOATS = ["float32", "bfloat16", "float16", "float8_e5m2", "float8_e4m3fn"]


def numbers_to_try():
    """Values from all over each format's range, the ties between them, what is next to a tie, and others."""
    generator, found = torch.Generator().manual_seed(0), []
    for dtype in (torch.float8_e5m2, torch.float8_e4m3fn, torch.float16, torch.bfloat16):
        whole = torch.int8 if dtype.itemsize == 1 else torch.int16
        values = torch.arange(torch.iinfo(whole).max + 1).to(whole).view(dtype).double()
        values = values[values.isfinite()]
        beyond = 2 * values[-1:] - values[-2:-1]  # where the next value would be, were the range larger
        ties = ((values + torch.cat([values[1:], beyond])) / 2).float()
        some = [*range(0, len(values), len(values) // 40), -1]
        found += [
            values[some],
            ties[some],
            *(ties[some].nextafter(torch.tensor(way)) for way in (0, math.inf)),
        ]
    found.append(-(10 ** (100 * torch.rand(100, generator=generator, dtype=torch.float64) - 55)))
    return [*torch.cat(found).tolist(), -0.0, 0.1, 1e300, math.inf, -math.inf]


def test_floats(control):
    root, numbers, fates = control("floats"), numbers_to_try(), set()
    for number, shown in zip(
        numbers, root.evaluate(SWEEP, [{"number": repr(n)} for n in numbers]), strict=True
    ):
        for name in FLOATS:
            dtype = getattr(torch, name)
            cast = torch.tensor([number]).to(dtype)
            bits = "".join(f"{byte:08b}" for byte in reversed(cast.view(torch.uint8).tolist()))
            value = cast.double().item()
            assert shown[f"{name} bits"] == bits, (name, number)
            assert float(shown[name]) == pytest.approx(value, rel=0, abs=0, nan_ok=True), (name, number)
            # E4M3 may saturate instead. Its range ends half a step above its largest value, 448.
            lost = not math.isfinite(value) or (dtype == torch.float8_e4m3fn and abs(number) > 464)
            fate = "Exact" if value == number else "Overflows" if lost else "Rounds" if value else "Vanishes"
            assert shown[f"{name} fate"] == fate, (name, number)
            fates.add((name, fate))
    assert len(fates) == 4 * len(FLOATS)


def test_floats_follow_an_example_and_refuse_what_is_no_number(control):
    root = control("floats")
    root.get_by_label("example").select_option("a large activation")
    assert root.evaluate(RESULTS)["float16"] == "Infinity"
    for text in ("1,5", "", "0x10"):
        root.locator("[name=number]").fill(text)
        expect(root.locator(".stow-error")).to_contain_text("Type a number")
    root.locator("[name=number]").fill(" \N{MINUS SIGN}1_024 ")
    assert root.evaluate(RESULTS)["float16"] == "-1024"
