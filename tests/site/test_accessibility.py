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
