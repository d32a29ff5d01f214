"""The file inspector, against ``stow.inspect``, ``stow.verify`` and ``torch.load``."""

import argparse
import json
import pickle
import re
import shutil
import struct
import zipfile
import zlib
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
from playwright.sync_api import expect

import torchstow as stow
from page_controls import RESULTS
from sample_trees import exotic, ordinary_objects, portable, rezip, tied_model, training_state
from torchstow import lab
from torchstow.tensors.trees import walk

pytestmark = [pytest.mark.site, pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

KEPT = [Path(__file__).parents[1] / "golden", Path(lab.old_file("state_dict.pt")).parent]
ROWS = (
    "root => [...root.querySelectorAll('tbody tr')].map(row => [...row.cells].map(cell => cell.textContent))"
)


@pytest.fixture
def inspector(site_url, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page.goto(site_url + "playground/inspector.html")
    return page.locator("[data-control=inspector]")


def drop(inspector, path):
    inspector.locator("[type=file]").set_input_files(path)
    inspector.locator("[data-file]").wait_for()  # it is set once the data has been checked
    return inspector.evaluate(RESULTS)


def torch_refuses(path):
    """As in a process that has imported nothing else."""
    added = torch.serialization.get_safe_globals()
    torch.serialization.clear_safe_globals()
    torch.serialization.add_safe_globals(
        [each for each in added if "torch.nested" in getattr(each, "__module__", "")]
    )
    try:
        torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError):
        return True
    finally:
        torch.serialization.add_safe_globals(added)
    return False


def run_its_code(inspector, path):
    """The tensors that the suggested code gives, if it is run in the file's folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(path.parent)
        exec(inspector.locator("pre").inner_text(), names := {})
    return [
        leaf for _, leaf in walk(names["state"]) if isinstance(leaf, torch.Tensor) or torch.is_storage(leaf)
    ]


def assert_agrees(inspector, path):
    """Returns what the page says of the data, or None if it refuses the file."""
    shown = drop(inspector, path)
    try:
        report = stow.inspect(path)
    except stow.CheckpointError:
        assert shown == {}, path
        return None
    try:
        status = stow.verify(path).status
    except stow.DamagedFileError as error:
        status, message = "damaged", str(error)
    if status == "damaged":
        assert shown.get("data", "damaged") == "damaged", path  # it may have stopped at the header
        assert not inspector.locator("pre").count(), path
        named = {row[0] for row in inspector.evaluate(ROWS) if "damaged" in row[4]}
        assert named == {info.name for info in report.tensors if repr(info.name) in message}, path
        return status

    wanted = {"data": status, "format": report.format, "tensors": len(report.tensors)}
    wanted["refused"] = int(report.format in ("zip", "legacy", "torchscript") and torch_refuses(path))
    wanted["shared"] = sum(info.shares is not None for info in report.tensors)
    if not any("torchao" in note for note in report.notes):  # the library gives their size once packed
        wanted |= {"memory": report.memory_bytes, "wasted": report.wasted_bytes}
    assert {name: shown.get(name) for name in wanted} == {
        name: str(value) for name, value in wanted.items()
    }, path
    rows = [[info.name, info.dtype, str(list(info.shape))] for info in report.tensors]
    assert sorted(row[:3] for row in inspector.evaluate(ROWS)) == sorted(rows), path
    loaded = run_its_code(inspector, path)
    assert sorted(
        str(list(each.size())) for each in loaded if torch.is_tensor(each) and not each.is_nested
    ) == sorted(
        str(list(info.shape)) for info in report.tensors if info.kind not in ("nested", "jagged", "storage")
    ), path
    return status


def test_every_file_that_the_project_keeps(inspector):
    statuses = []
    for path in sorted(path for folder in KEPT for path in folder.rglob("*") if path.is_file()):
        if (
            path.suffix in (".json", ".distcp") or path.name == ".metadata"
        ):  # they make sense only in a folder
            assert drop(inspector, path) == {}
            expect(inspector.locator(".stow-error")).to_contain_text(re.compile("shard|folder"))
        elif path.suffix != ".gguf":  # see test_gguf
            statuses.append(assert_agrees(inspector, path))
    assert statuses.count("good") > 20
    assert {"unverifiable", None} < set(statuses)


def quantized_model():
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
    model[1].weight = model[0].weight
    stow.quantize_(model, stow.IntxConfig(4, zero_point=True))
    return model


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
        "portable": portable(),
        "exotic": exotic(),
        "ordinary": ordinary_objects(),
        "quantized": quantized_model().state_dict(),
        "names": {name: torch.ones(2) for name in ("é", "\U0001f600", "\uff5e", "10", "9")},
    }


def test_every_kind_of_tree_in_every_format(inspector, tmp_path):
    for name, tree in checkpoints().items():
        torch.save(tree, f"{name}.pt")
        stow.save(tree, f"{name}-ours.pt")
        if name in ("training", "module", "row", "objects"):
            torch.save(tree, f"{name}-4.pt", pickle_protocol=4)
            torch.save(tree, f"{name}-legacy.pt", _use_new_zipfile_serialization=False)
        if name not in ("objects", "exotic", "ordinary"):
            stow.save(tree, f"{name}.safetensors")
    safetensors.torch.save_file(checkpoints()["dtypes"], 'it\'s "plain".safetensors')
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(training_state(), "no checksums.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert {assert_agrees(inspector, path) for path in sorted(tmp_path.iterdir())} == {"good", "unverifiable"}


def test_a_zip_that_is_named_safetensors(inspector, tmp_path):
    torch.save(training_state(), path := tmp_path / "model.pt")
    drop(inspector, path := path.rename(tmp_path / "model.safetensors"))
    assert run_its_code(inspector, path)


def test_zips_that_were_made_again(inspector, tmp_path):
    torch.save(training_state(), original := tmp_path / "original.pt")
    ways = {
        "deflated": {"compression": zipfile.ZIP_DEFLATED},
        "zip64": {"zip64": True},
        "no folder": {"change": lambda name, data: (name.partition("/")[2], data)},
        "two folders": {"change": lambda name, data: (f"outer/{name}", data)},
    }
    refused = {}
    for name, options in ways.items():
        assert assert_agrees(inspector, rezip(original, tmp_path / f"{name}.pt", **options)) == "good"
        refused[name] = inspector.evaluate(RESULTS)["refused"]
    assert refused == {"deflated": "0", "zip64": "0", "no folder": "1", "two folders": "1"}


@pytest.mark.parametrize("save", [torch.save, stow.save, "safetensors"])
def test_damage_is_found_and_no_code_is_offered(inspector, tmp_path, save):
    """Each file has the path of the one before it."""
    tree = {f"layer{i}": torch.randn(100_000) for i in range(3)} | {"large": torch.randn(1_100_001)}
    path = tmp_path / ("model.safetensors" if save == "safetensors" else "model.pt")
    (stow.save if save == "safetensors" else save)(tree, path)
    good = path.read_bytes()
    assert assert_agrees(inspector, path) == "good"
    first, last = (good.index(tree[name][-4:].numpy().tobytes()) + 15 for name in ("layer1", "large"))
    for at, new in [
        (first, bytes([good[first] ^ 1])),
        (last, bytes([good[last] ^ 128])),
        (first - 99_999, bytes(1 << 16)),
    ]:
        path.write_bytes(good[:at] + new + good[at + len(new) :])
        assert assert_agrees(inspector, path) == "damaged"
        expect(inspector).not_to_contain_text("will open it")
    path.write_bytes(good)
    assert assert_agrees(inspector, path) == "good"


@pytest.mark.torch_bound
def test_torchao(inspector, tmp_path):
    quantization = pytest.importorskip("torchao.quantization")
    for config in (quantization.Int8WeightOnlyConfig(), quantization.IntxWeightOnlyConfig()):
        quantization.quantize_(model := torch.nn.Sequential(torch.nn.Linear(64, 32)), config)
        torch.save(model.state_dict(), path := tmp_path / "torchao.pt")
        shown = drop(inspector, path)
        assert (shown["data"], shown["wasted"], shown["refused"]) == ("good", "0", "1")
        rows = sorted(row[:3] for row in inspector.evaluate(ROWS))
        assert rows == [["0.bias", "float32", "[32]"], ["0.weight", "float32", "[32, 64]"]]
        assert type(model[0].weight) in map(type, run_its_code(inspector, path))


def test_gguf(inspector, tmp_path):
    writer = gguf.GGUFWriter(made := tmp_path / "model.gguf", "mine")
    writer.add_token_list([f"token {i}" for i in range(30_000)])  # a header that takes more than one read
    writer.add_token_scores([0.5] * 30_000)
    for name in ("F32", "F16", "BF16", "Q4_0", "Q8_0", "Q4_K", "Q6_K", "IQ4_NL"):
        kind = gguf.GGMLQuantizationType[name]
        width, nbytes = gguf.GGML_QUANT_SIZES[kind]
        writer.add_tensor(name, np.zeros((3, 256 // width * nbytes), np.uint8), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    for path in [made, *KEPT[0].rglob("*.gguf")]:
        shown, tensors = drop(inspector, path), gguf.GGUFReader(path).tensors
        assert (shown["format"], shown["data"]) == (stow.inspect(path).format, stow.verify(path).status)
        assert int(shown["memory"]) == sum(tensor.n_bytes for tensor in tensors)
        assert [row[:3] for row in inspector.evaluate(ROWS)] == [
            [tensor.name, tensor.tensor_type.name, str(tensor.shape[::-1].tolist())] for tensor in tensors
        ]
        assert len(run_its_code(inspector, path)) == len(stow.inspect(path).tensors)
    whole = made.read_bytes()
    for damaged in (whole[:-100], whole[:5000], whole[:8] + b"\xff" * 8 + whole[16:]):
        made.write_bytes(damaged)
        assert assert_agrees(inspector, made) is None


def write_sparse(path, size):
    """A safetensors file of ours whose one tensor is all zeros, with a checksum that is wrong."""
    layout = '{"version":1}'
    meaning = json.dumps([layout, [["w", "U8", [size]]]], separators=(",", ":"))
    metadata = {"torchstow.crc32": f"{zlib.crc32(meaning.encode()):08x}{1:08x}", "torchstow": layout}
    entry = {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}
    header = json.dumps({"__metadata__": metadata, "w": entry}).encode()
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(8 + len(header) + size)


def test_ten_gigabytes_are_listed_before_they_are_read_and_nothing_is_sent(inspector, page, tmp_path):
    write_sparse(flat := tmp_path / "big.safetensors", 10**10)
    with torch.serialization.skip_data():
        torch.save(
            {"w": torch.empty(10**10, dtype=torch.uint8), "b": torch.empty(2)}, zipped := tmp_path / "big.pt"
        )
    page.wait_for_load_state("networkidle")
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.evaluate("""() => {
        const read = Blob.prototype.arrayBuffer;
        window.largestRead = 0;
        Blob.prototype.arrayBuffer = function () {
            largestRead = Math.max(largestRead, this.size);
            return read.call(this);
        };
    }""")
    inspector.locator("[type=file]").set_input_files(flat)
    page.wait_for_function("document.querySelector('progress')?.value > 0")
    expect(inspector).to_contain_text("Not checked yet")
    assert inspector.evaluate(RESULTS)["memory"] == str(10**10)
    inspector.get_by_role("button", name="Stop").click()
    expect(inspector).to_contain_text("Not checked: you stopped the check")
    assert "stow.load" in inspector.locator("pre").inner_text()  # which does check

    inspector.locator("[type=file]").set_input_files(flat)  # and the next file stops that check
    assert drop(inspector, zipped)["memory"] == str(10**10 + 8)
    expect(inspector).to_contain_text("skip_data")
    assert page.evaluate("largestRead") <= 1 << 22
    assert all(url.endswith("/logo.svg") for url in requests)  # the tab's icon may come late


def test_a_long_list_on_a_phone(inspector, page, tmp_path):
    page.set_viewport_size({"width": 390, "height": 800})
    names = [
        f"model.language_model.encoder.layers.{i}.self_attention.query_key_value.weight" for i in range(520)
    ]
    torch.save({name: torch.ones(2, 2) for name in names}, path := tmp_path / "long.pt")
    drop(inspector, path)
    inspector.locator("button", has_text="Show more").click()
    assert [row[0] for row in inspector.evaluate(ROWS)] == names
    assert inspector.locator(".stow-table").evaluate("box => box.scrollWidth <= box.clientWidth")
    inspector.locator("[name=filter]").fill(".519.")
    assert [row[0] for row in inspector.evaluate(ROWS)] == names[-1:]
    inspector.locator(".stow-code button").click()
    assert page.evaluate("navigator.clipboard.readText()") == inspector.locator("pre").inner_text()


def test_names_stay_text_and_other_files_are_explained(inspector, tmp_path):
    torch.save({"<img src=x onerror=alert(1)>\u202e": torch.ones(1)}, good := tmp_path / "good.pt")
    drop(inspector, good)
    expect(inspector.locator("td").first).to_have_text("<img src=x onerror=alert(1)>\\u{202e}")
    assert not inspector.locator("img").count()
    others = {
        "cut short, before": good.read_bytes()[:-100],
        "fails its checksum": good.read_bytes().replace(b"onerror", b"onerrar"),
        "not what its header says": safetensors.torch.save({"w": torch.ones(4)})[:-1],
        "it is cut short.": Path(lab.old_file("state_dict.pt")).read_bytes()[:-1],
        "torch.export program": (KEPT[0] / "program-1.pt2").read_bytes(),
        "Unzip it": Path(shutil.make_archive("outer", "zip", base_dir=good.name)).read_bytes(),
        "Git LFS": b"version https://git-lfs.github.com/spec/v1",
        "a web page": b"<!DOCTYPE html><title>Log in</title>",
        "gzip": b"\x1f\x8b" + bytes(range(50)),
        "a plain pickle": pickle.dumps({"weight": [1.0, 2.0]}),
        "empty": b"",
        "zeros": bytes(5000),
        "not a PyTorch, safetensors or GGUF file": bytes(range(100)),
    }
    for says, data in others.items():
        (path := tmp_path / "other.pt").write_bytes(data)
        assert assert_agrees(inspector, path) is None
        expect(inspector.locator(".stow-error")).to_contain_text(says)
