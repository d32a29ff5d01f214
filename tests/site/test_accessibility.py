"""The built site for those who use a keyboard, a screen reader, a dark theme or a phone."""

import pytest
from axe_playwright_python.sync_playwright import Axe

pytestmark = [pytest.mark.site, pytest.mark.slow]


def addresses(site):
    return sorted(p.relative_to(site).as_posix() for p in site.rglob("*.html") if "_static" not in p.parts)


def serious(page):
    page.evaluate("document.querySelectorAll('article details').forEach(fold => fold.open = true)")
    found = Axe().run(page, options={"resultTypes": ["violations"]}).response["violations"]
    return [
        f"{page.url}: {violation['id']}: {node['html'][:200]}: {node['failureSummary']}"
        for violation in found
        if violation["impact"] in ("serious", "critical")
        for node in violation["nodes"][:2]
    ]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_axe_finds_no_serious_violation(site, site_url, page, scheme):
    page.emulate_media(color_scheme=scheme, reduced_motion="reduce")
    faults = []
    for address in addresses(site):
        page.goto(site_url + address)
        faults += serious(page)
    assert not faults, "\n".join(faults)


def test_axe_notices_faint_text(page):
    page.set_content("<html lang=en><title>A page</title><p style='color: #ccc'>faint</p></html>")
    assert "color-contrast" in "".join(serious(page))


def test_a_home_card_shows_that_it_has_the_focus(site_url, page):
    page.goto(site_url)
    card = page.locator(".sd-card").first
    ring = "card => getComputedStyle(card).outlineStyle"
    assert card.evaluate(ring) == "none"
    page.keyboard.press("Tab")  # browsers draw the ring only for those who use the keyboard
    card.locator("a").first.focus()
    assert card.evaluate(ring) == "solid"


def test_on_a_phone_code_wraps_and_a_printed_table_keeps_its_rows(site_url, page):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(site_url + "tutorials/plot_01_mmap.html")
    code = page.locator(".highlight-Python pre", has_text="archive.infolist()").first
    assert code.evaluate("block => block.scrollWidth <= block.clientWidth")
    table = page.locator(".sphx-glr-script-out pre", has_text="model/data.pkl")
    shown = table.evaluate("block => block.clientHeight / parseFloat(getComputedStyle(block).lineHeight)")
    assert shown < len(table.text_content().splitlines()) + 3  # the rest is padding
