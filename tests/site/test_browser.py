"""The built site, read as files and driven in headless Chromium."""

import functools
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import nbformat
import pytest
from bs4 import BeautifulSoup
from playwright.sync_api import expect

import torchstow

pytestmark = [pytest.mark.site, pytest.mark.slow]
expect.set_options(timeout=60_000)


@functools.cache
def parse(path):
    return BeautifulSoup(path.read_text(), "html.parser")


def pages(site):
    return sorted(path for path in site.rglob("*.html") if "_static" not in path.parts)


def test_no_internal_link_is_broken(site):
    broken, anchors = [], functools.cache(lambda path: {tag["id"] for tag in parse(path).select("[id]")})
    for path in pages(site):
        for tag in parse(path).select("[href], [src]"):
            link = urlsplit(tag.get("href") or tag.get("src") or "")
            if link.scheme or link.netloc:
                continue
            target = (path.parent / unquote(link.path)).resolve() if link.path else path
            if not target.is_file() or (link.fragment and unquote(link.fragment) not in anchors(target)):
                broken.append((path.name, link.geturl()))
    assert not broken


def test_every_page_loads_cleanly_and_fits_a_phone(site, site_url, page):
    faults = []

    def note_outside(request):
        if not request.url.startswith((site_url, "data:")):
            faults.append((page.url, f"fetches {request.url}"))

    page.on("request", note_outside)
    page.on("console", lambda message: message.type == "error" and faults.append((page.url, message.text)))
    page.on("pageerror", lambda error: faults.append((page.url, str(error))))
    page.set_viewport_size({"width": 360, "height": 740})
    for path in pages(site):
        page.goto(site_url + path.relative_to(site).as_posix())
        # The theme lets the article scroll by itself, which would hide an overflow from the page.
        widths = "[document.documentElement, document.querySelector('.bd-article-container')]"
        if excess := page.evaluate(f"Math.max(...{widths}.map(box => box.scrollWidth - box.clientWidth))"):
            faults.append((page.url, f"scrolls sideways by {excess}px"))
    assert not faults, "\n".join(map(str, faults))


def test_llms_txt_lists_a_text_copy_of_each_page(site):
    listed = re.findall(r"\]\((.*)\.md\)", (site / "llms.txt").read_text())
    assert {site / f"{name}.html" for name in listed} == set(pages(site)) - {site / "search.html"}
    lesson = (site / "tutorials/plot_00_first_model.md").read_text()
    assert lesson.startswith("# Saving and loading your first model")
    assert 'torch.save(model.state_dict(), folder / "spirals.pt")' in lesson


def test_downloads_work(site_url, page):
    page.goto(site_url + "tutorials/plot_03_views.html")
    texts = []
    for label in ("Notebook", "Script"):
        with page.expect_download() as download:
            page.locator(".tutorial-links a", has_text=label).click()
        texts.append(Path(download.value.path()).read_text())
    assert nbformat.reads(texts[0], 4).cells[0].source.startswith("# Views and storages")
    assert texts[1].startswith('"""\nViews and storages')
    assert "torch.save(" in texts[1]
    assert "\nassert " not in texts[1]  # a check of our values would stop a learner who changes them


def test_copying_a_doctest_gives_code_that_runs(site_url, page):
    page.goto(site_url + "guide/tensors.html")
    block = page.locator(".claim .highlight", has_text="a is b").first
    block.hover()
    block.locator(".copybtn").click()
    copied = page.evaluate("navigator.clipboard.readText()")
    assert copied.strip().splitlines() == ["t = torch.ones(2)", "a, b = round_trip([t, t])", "a is b"]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_plots_follow_the_colour_scheme(site_url, page, scheme):
    page.emulate_media(color_scheme=scheme)
    page.goto(site_url + "tutorials/plot_03_views.html")
    expect(page.locator("html")).to_have_attribute("data-theme", scheme)
    applied = page.locator("img.sphx-glr-single-img").first.evaluate(
        "image => getComputedStyle(image).filter"
    )
    assert ("invert" in applied) is (scheme == "dark")


def test_every_tutorial_that_ran_has_a_described_plot(site):
    tutorials = [parse(path) for path in site.glob("tutorials/plot_*.html")]
    assert len(tutorials) >= 14
    for soup in tutorials:
        images = soup.select("img.sphx-glr-single-img")
        assert images or "This page was not run" in soup.text, soup.title.text
        assert all(len(image["alt"].split()) >= 8 for image in images), soup.title.text


def test_the_index_lists_every_claim(site):
    index = parse(site / "claims.html")
    on_pages = sum(len(parse(path).select(".statement")) for path in pages(site))
    assert len(index.select(".claim-status")) == on_pages
    assert int(re.search(r"checked (\d+) claims on torch \d", index.text)[1]) >= 100


def test_every_public_name_has_a_page(site):
    for name in torchstow.__all__:
        assert (
            name.startswith("_")
            or parse(site / f"generated/torchstow.{name}.html").select_one("dd").text.strip()
        )
    assert parse(site / "generated/torchstow.save.html").select("a[href*='plot_03_views']")


def test_no_sentence_of_a_docstring_is_taken_for_a_type(site):
    """Sphinx reads whatever comes before a colon, in a result or a property, as its type."""
    for path in pages(site):
        for field in parse(path).select("dl.field-list > dt"):
            if field.text in ("Type:", "Return type:"):
                text = field.find_next_sibling("dd").text
                assert not re.search(r"\w \w", text), f"{path.name}: {text}"
