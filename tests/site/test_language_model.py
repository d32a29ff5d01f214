"""The language model in the page, against transformers and the library."""

import copy

import pytest
import torch
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect
from transformers import RepetitionPenaltyLogitsProcessor

import torchstow as stow
from page_controls import RESULTS
from stowsite import language_model

pytestmark = [pytest.mark.site, pytest.mark.slow, pytest.mark.hub]

PAGE = "playground/language-model.html"
WIDTHS = [8, 7, 6, 5, 4, 3, 2]  # in the slider's order
PROMPT = "Scientists have found that"


@pytest.fixture(scope="module")
def original():
    return language_model.load()


def start(page, url):
    page.goto(url)
    root = page.locator("[data-control=language_model]")
    root.get_by_role("button", name="Load the model").click()
    root.locator("[aria-busy=false]").wait_for()
    return root


def ask(root, prompt=PROMPT, bits=4, rotate=False, everything=False):
    """The changes come faster than answers, so this also shows that the last one is answered."""
    root.get_by_label("prompt").fill(prompt)
    root.get_by_label("bits a weight").fill(str(WIDTHS.index(bits)))
    root.get_by_label("rotation").set_checked(rotate)
    root.get_by_label("embedding and head too").set_checked(everything)
    root.locator("[aria-busy=false]").wait_for()
    return root.evaluate(RESULTS)


def tokens_in(text):
    return [int(token) for token in text.split(",")]


def quantized(model, scales, bits, rotate, everything):
    """A copy whose matrices the library has rounded, and its bytes with the rest in float16."""
    rounded, size = copy.deepcopy(model), 0
    for weight, target in zip(model.parameters(), rounded.parameters(), strict=True):
        if weight.ndim == 2:
            fragile = len(weight) == language_model.VOCABULARY and not everything
            config = stow.IntxConfig(8 if fragile else bits, weight_only=True, rotate=rotate and not fragile)
            packed = stow.IntxTensor.from_float(
                weight, config, input_scales=scales[weight] if config.rotate else None
            )
            target.copy_(packed.dequantize())
        size += packed.nbytes if weight.ndim == 2 else weight.half().nbytes
    return rounded, size


def assert_same_output(shown, side, model, prompt):
    """Returns the prompt, and after it the tokens that the page wrote."""
    shares = {
        int(name.split()[1]): float(value)
        for name, value in shown.items()
        if name.removeprefix(f"{side} ").isdigit()
    }
    written = tokens_in(shown[f"{side} tokens"])
    text = torch.tensor([prompt + written])
    logits = model(text).logits[0, len(prompt) - 1 : -1]
    first = logits[0].softmax(-1)
    assert int(first.argmax()) in shares
    assert shares == pytest.approx({token: float(first[token]) for token in shares}, rel=1e-2)
    penalty = RepetitionPenaltyLogitsProcessor(1.3)
    for step, token in enumerate(written):  # of two that tie, either will do
        scores = penalty(text[:, : len(prompt) + step], logits[None, step])[0]
        assert scores[token] > scores.max() - 1e-2, (side, step)
    return text


def test_its_numbers_are_the_librarys(site_url, page, original):
    model, tokenizer = original
    root, scales = start(page, site_url + PAGE), language_model.input_scales(model, tokenizer)
    prompt, damage = tokenizer.encode(PROMPT).ids, {}
    plain, rotated = [(bits, False, False) for bits in WIDTHS], [(bits, True, False) for bits in (4, 3)]
    for settings in [*plain, *rotated, (5, True, True)]:
        shown = ask(root, PROMPT, *settings)
        rounded, size = quantized(model, scales, *settings)
        assert (int(shown["float bytes"]), int(shown["quantized bytes"])) == (
            2 * model.num_parameters(),
            size,
        )
        text = assert_same_output(shown, "float", model, prompt)
        assert_same_output(shown, "quantized", rounded, prompt)
        p, q = (each(text).logits[0, len(prompt) - 1 : -1].log_softmax(-1) for each in (model, rounded))
        damage[settings[:2]] = float(shown["divergence"])
        assert damage[settings[:2]] == pytest.approx(float((p.exp() * (p - q)).sum(-1).mean()), rel=1e-2)
    # What the page tells the reader to look for.
    assert damage[8, False] < 0.01
    assert damage[2, False] > 1
    assert all(damage[bits - 1, False] > 2 * damage[bits, False] for bits in WIDTHS[:-1])
    assert all(damage[bits, True] < damage[bits, False] for bits in (4, 3))


def test_any_prompt_is_read_as_its_tokenizer_reads_it(site_url, page, original):
    model, tokenizer = original
    root = start(page, site_url + PAGE)
    for text in [
        "She didn't   pay $1,024.50 -- I'LL\tsay",
        "<img src=x onerror=alert(1)> <|endoftext|>",
        "nai\u0308ve 東京 \U0001f600\N{NO-BREAK SPACE}x\u202e",
        "one word after another " * 20,
    ]:
        shown = ask(root, text)
        assert tokens_in(shown["prompt"]) == tokenizer.encode(text.rstrip(" ")).ids[-32:], text
        assert not root.locator("img").count()
    expect(root).to_contain_text("only the last 32 tokens")
    assert_same_output(shown, "float", model, tokens_in(shown["prompt"]))
    assert_same_output(ask(root, ""), "float", model, [model.config.bos_token_id])


def test_it_is_fetched_only_when_asked_and_a_failed_download_can_be_tried_again(site, site_url, page):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(site_url + PAGE, wait_until="networkidle")
    assert not [url for url in requests if "_static/language-model" in url]
    pages = [path for path in site.rglob("*.html") if "_static/language-model" in path.read_text()]
    assert pages == [site / PAGE]

    page.route("**/weights-3.js", lambda route: route.abort(), times=1)
    load = page.get_by_role("button", name="Load the model (26.3 MB)")
    load.click()
    expect(page.locator(".stow-error")).to_contain_text("could not be downloaded")
    load.click()
    page.locator("[aria-busy=false]").wait_for()
    expect(page.get_by_label("bits a weight")).to_be_focused()


def test_it_runs_from_the_disk_and_is_accessible_on_a_phone(site, page):
    page.set_viewport_size({"width": 360, "height": 740})
    root = start(page, (site / PAGE).as_uri())
    assert root.evaluate("box => box.scrollWidth <= box.clientWidth")
    for theme in ("light", "dark"):
        page.evaluate("theme => document.documentElement.dataset.theme = theme", theme)
        assert Axe().run(page, context=".stow-control").response["violations"] == []
