"""Finding the right page: from a question, or from a pasted error."""

import json
import re
from pathlib import Path
from urllib.parse import quote

import pytest
import torch
from IPython.core.ultratb import FormattedTB
from playwright.sync_api import expect
from torch import nn

pytestmark = [pytest.mark.site, pytest.mark.slow]
expect.set_options(timeout=60_000)

# What newcomers ask, in their own words, and the pages that answer each. They are model-written.
QUESTIONS = {
    "save and load a model": ["tutorials/plot_00_first_model"],
    "continue training where I left off": ["tutorials/plot_18_resume", "howto/resume"],
    "calculator": ["playground/calculator"],
    "inspector": ["playground/inspector"],
    "how do I make my model file smaller?": ["howto/smaller"],
    "my model is too big for my RAM": ["howto/big"],
    "is it safe to open a .pt file from the internet": ["howto/strangers", "tutorials/plot_09_untrusted"],
    "load a GPU checkpoint on a laptop without cuda": ["tutorials/plot_25_devices", "guide/devices"],
    "use pretrained weights with a different number of classes": [
        "howto/finetune",
        "tutorials/plot_19_finetune",
    ],
    "convert pth to safetensors": ["tutorials/plot_11_convert"],
    "what does quantization mean": ["tutorials/plot_17_quantization"],
    "run my model on a phone": ["tutorials/plot_14_deploy", "howto/ship"],
    "save checkpoints to s3": ["howto/remote"],
    "saving with multiple gpus": ["tutorials/plot_15_distributed", "guide/distributed"],
    "checkpoint got corrupted when the job was killed": ["tutorials/plot_10_crashes"],
    "saving slows down my training loop": ["tutorials/plot_20_background"],
    "merge a lora adapter": ["tutorials/plot_22_lora"],
    "upload my model to hugging face": ["tutorials/plot_21_share", "howto/ship"],
    "fp16 or bf16, which should I use": ["tutorials/plot_05_dtype", "guide/choosing"],
    "open an old torchscript model": ["tutorials/plot_16_versions"],
}

PASTED = """Traceback (most recent call last):
  File "/home/me/train.py", line 88, in <module>
    net.load_state_dict(torch.load(args.resume))
RuntimeError: Error(s) in loading state_dict for ResNet:
	size mismatch for fc.weight: copying a param with shape torch.Size([1000, 512]) from checkpoint,
	the shape in current model is torch.Size([10, 512])."""


def results(page, site_url, query):
    page.goto(f"{site_url}search.html?q={quote(query)}")
    page.wait_for_selector("#search-results .search-summary")
    links = page.locator("#search-results li > a:first-child").evaluate_all("all => all.map(a => a.href)")
    return [link.removeprefix(site_url).removesuffix(".html") for link in links]


def test_a_newcomers_question_finds_its_page(site_url, page):
    first_three = {question: results(page, site_url, question)[:3] for question in QUESTIONS}
    missed = {
        question: found for question, found in first_three.items() if not {*found} & {*QUESTIONS[question]}
    }
    assert len(missed) <= 2, json.dumps(missed, indent=1)
    assert not {"calculator", "inspector"} & missed.keys()


def test_a_query_stays_text(site_url, page):
    query = "<img src=x onerror='window.ran=1'> [(* checkpoint"
    assert results(page, site_url, query)
    assert not page.evaluate("window.ran")
    assert results(page, site_url, "?!") == []


def test_search_works_in_a_site_opened_from_the_disk(site, page):
    page.goto(f"{(site / 'search.html').as_uri()}?q=set_crc32_options")
    expect(page.locator("#search-results a[href*='guide/archive']").first).to_be_visible()


def test_search_finds_a_pasted_error(site_url, page):
    page.goto(site_url)
    page.keyboard.press("Control+k")
    page.locator("dialog input[type=search]").fill(" ".join(PASTED.split()))
    page.keyboard.press("Enter")
    page.locator("#symptom-matches a").first.click()
    expect(page.locator("section:target h3")).to_contain_text("size mismatch for")
    expect(page.locator("section:target")).to_contain_text("Fix:")


def test_search_finds_a_name(site_url, page):
    page.goto(f"{site_url}search.html?q={quote('set_crc32_options')}")
    expect(page.locator("#search-results a[href*='guide/archive']").first).to_be_visible()


def first_match(page, paste):
    """The first link to an entry, as (address, title)."""
    script = """text => {
        const box = Object.assign(document.getElementById("pasted-error"), {value: text});
        box.dispatchEvent(new Event("input"));
        const link = document.querySelector("#symptom-matches li a");
        return [link?.getAttribute("href"), link?.textContent];
    }"""
    return tuple(page.evaluate(script, paste))


def test_each_whole_traceback_finds_the_entry_whose_fix_the_build_ran(site, site_url, page):
    from stowsite.symptoms import tracebacks_file

    made = json.loads(tracebacks_file(site).read_text())
    pastes = [(url, text) for url, texts in made.items() for text in texts]
    assert len({re.findall(r"^[\w.]+(?:: .*)?$", text, re.MULTILINE)[-1] + url for url, text in pastes}) >= 60
    page.goto(site_url + "troubleshooting.html")
    for arrives_as in (str, lambda text: text.replace("\n", "\r\n"), lambda text: " ".join(text.split())):
        found = [(url, first_match(page, arrives_as(text))[0]) for url, text in pastes]
        assert [(url, match) for url, match in found if match != url] == []


def load_bytes(data):
    Path("best.pth").write_bytes(data)
    torch.load("best.pth", weights_only=False)


def load_under(prefix):
    net = nn.ModuleDict({"fc": nn.Linear(4, 2), "norm": nn.BatchNorm1d(2)})
    net.load_state_dict({prefix + key: value for key, value in net.state_dict().items()})


# Jupyter shows much of torch's source, which has other errors' messages in it.
IN_A_NOTEBOOK = {
    "Unsupported operand 118": lambda: load_bytes(b"version https://git-lfs"),
    "EOFError": lambda: load_bytes(b""),
    "failed finding central directory": lambda: load_bytes(b"PK\3\4" + bytes(100)),
    'Unexpected key(s) in state_dict: "module.': lambda: load_under("module."),
    "Missing key(s) in state_dict: ... Unexpected": lambda: load_under("model."),
    "Parent directory": lambda: torch.save({}, "out/best.pth"),
}


def test_a_traceback_from_jupyter_finds_its_entry(site_url, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page.goto(site_url + "troubleshooting.html")
    for title, mistake in IN_A_NOTEBOOK.items():
        with pytest.raises(Exception) as caught:  # noqa: PT011
            mistake()
        paste = FormattedTB(mode="Context").text(caught.type, caught.value, caught.tb)
        assert title in first_match(page, paste)[1]


def test_an_unknown_error_gets_a_next_step(site_url, page):
    page.goto(site_url + "troubleshooting.html")
    for paste in ("ZeroDivisionError: division by zero", "ModuleNotFoundError: No module named 'cv2'"):
        page.fill("#pasted-error", paste)
        expect(page.locator("#symptom-matches")).to_contain_text("No known error matches.")
        expect(page.locator("#symptom-matches a")).to_have_text(["file inspector", "search the site"])


def test_back_keeps_the_matches(site_url, page):
    page.goto(site_url + "troubleshooting.html")
    page.fill("#pasted-error", PASTED)
    page.goto(site_url + "index.html")
    page.go_back()
    expect(page.locator("#symptom-matches a")).to_contain_text("size mismatch for")


TYPED = {
    "Weights only load failed": "Unsupported global",
    "size mismatch for fc.weight": "size mismatch for",
    "failed locating file data.pkl": "failed locating file",
    "incomplete metadata, file not fully covered": "incomplete metadata",
    "MetadataIncompleteBuffer": "incomplete metadata",
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 MiB": "allocate memory",
    "Missing key(s)": "Missing key(s)",
    "different outputs after loading": "The outputs are different",
    "loss spike after resuming": "The loss jumps",
    "huge file": "larger than the model",
}


def test_a_few_typed_words_find_their_entry(site_url, page):
    page.goto(site_url + "troubleshooting.html")
    for typed, heading in TYPED.items():
        page.fill("#pasted-error", typed)
        assert heading in "".join(page.locator("#symptom-matches a").all_inner_texts()[:1]), typed
