"""What the build lets through, and what it refuses."""

import textwrap

import pytest

from stowsite import claims, environment

pytestmark = pytest.mark.slow
THIS_RELEASE = ".".join(environment.TORCH.split(".")[:2])


def page(body):
    return {"source/index.rst": "Title\n=====\n\n" + textwrap.dedent(body) + "\n\n.. claim-index::\n"}


def claim(*lines, options=""):
    return f".. claim:: It is so.\n   {options}\n\n" + "".join(f"   {line}\n" for line in lines)


RAISES = (">>> int('x')", "Traceback (most recent call last):")
FAULTS = {
    "false claim": (claim(">>> 1 + 1", "3"), "false claim: It is so."),
    "false on this release": (claim(">>> 1", "2", options=f":torch: {THIS_RELEASE}"), "false claim"),
    "wrong error message": (claim(*RAISES, "ValueError: other words"), "false claim"),
    "unshown warning": (claim(">>> import warnings; warnings.warn('x'); 1", "1"), "false claim"),
    "crash": (claim(">>> import os; os._exit(1)", "1"), "died"),
    "empty claim": (claim(), "no checked output"),
    "claim of prose": (claim("Trust us."), "no checked output"),
    "claim without output": (claim(">>> x = 1"), "no checked output"),
    "claim that matches anything": (claim(">>> print('a\\nb')", "<BLANKLINE>", "..."), "no checked output"),
    "empty claim for another release": (claim(options=":torch: 1.4"), "no checked output"),
    "skipped doctest": (claim(">>> 1  # doctest: +SKIP", "2"), "skipped"),
    "ignored message": (
        claim(">>> int('x')  # doctest: +IGNORE_EXCEPTION_DETAIL", RAISES[1], "ValueError: other words"),
        "ignores the error's message",
    ),
    "false doctest outside a claim": (">>> 1\n2\n", "code on the page failed"),
    "failing run block": (".. run::\n\n   assert False\n", "code on the page failed"),
    "python block": (".. code-block:: python\n\n   x = 1\n", "nothing runs"),
    "python block in a claim": (claim(">>> 1", "1", "", ".. code:: python", "", "   x = 1"), "nothing runs"),
    "unlabelled python block": ("Do this::\n\n   torch.save(x, path)\n", "nothing runs"),
    "python labelled as text": (".. code-block:: text\n\n   import torch\n", "nothing runs"),
    "malformed release": (claim(">>> 1", "1", options=":torch: new"), "give a release"),
}


@pytest.mark.parametrize(("body", "message"), FAULTS.values(), ids=FAULTS)
def test_a_fault_fails_the_build(build, body, message):
    result = build(page(body))
    assert not result.ok
    assert message in result.log


def test_true_claims_build_and_are_indexed_with_the_torch_that_checked_them(build):
    setup = ".. run::\n\n   secret = 41\n\n.. code-block:: bash\n\n   echo $(date)\n\n"
    result = build(
        page(setup + claim(">>> secret + 1", "42") + "\n" + claim(*RAISES, "ValueError: invalid ..."))
    )
    assert result.ok, result.log
    html = result.page("index.html")
    assert f"checked 2 claims on torch {environment.TORCH}" in html
    assert 'href="#claim-it-is-so"' in html
    assert "invalid literal for int() with base 10" in html  # the real message, not the source's wildcard


@pytest.mark.parametrize("options", [":torch: 1.4", ":torch: 99.0+", ":needs: no_such_package"])
def test_a_claim_that_cannot_run_here_says_so(build, monkeypatch, options):
    monkeypatch.setattr(claims, "packages_are_due", lambda: False)
    result = build(page(claim(">>> 1", "2", options=options)))
    assert result.ok, result.log
    assert "Not run in this build" in result.page("index.html")
    assert "checked 0 claims" in result.page("index.html")


def test_a_missing_package_fails_where_it_is_due(build, monkeypatch):
    monkeypatch.setattr(claims, "packages_are_due", lambda: True)
    result = build(page(claim(">>> 1", "1", options=":needs: no_such_package")))
    assert not result.ok
    assert "CI must install" in result.log


def test_an_unchanged_page_is_checked_again(build, tmp_path):
    fact = tmp_path / "fact"
    fact.write_text("true")
    assert build(page(claim(f">>> open({str(fact)!r}).read()", "'true'"))).ok
    fact.write_text("false")
    conf = tmp_path / "source" / "conf.py"
    assert "false claim" in build({}, conf=conf.read_text()).log


def test_an_error_can_come_through_an_earlier_blocks_function(build):
    setup = ">>> x = 1\n>>> y = 2\n>>> def fail(): int('x')\n\n"
    assert build(page(setup + claim(">>> fail()", RAISES[1], "ValueError: invalid ..."))).ok


def test_pages_share_no_state(build):
    files = page(
        ".. toctree::\n\n   a\n\n" + claim(">>> import torch; torch.get_default_dtype()", "torch.float32")
    )
    files["source/a.rst"] = "A\n=\n\n>>> import torch; torch.set_default_dtype(torch.float64)\n"
    assert build(files).ok


def test_a_troubleshooting_heading_must_be_reproduced(build):
    section = (
        "``{}``\n" + "-" * 50 + "\n\n" + claim(*RAISES, "ValueError: invalid literal for int() ...") + "\n"
    )
    text = "Errors\n======\n\n" + section.format("invalid ... for int()") + section.format("made up")
    files = {**page(".. toctree::\n\n   troubleshooting"), "source/troubleshooting.rst": text}
    result = build(files, conf='extensions = ["stowsite.claims", "stowsite.symptoms"]')
    assert not result.ok
    assert result.log.count("reproduces") == 1
    assert "'made up'" in result.log


@pytest.mark.parametrize(
    ("releases", "version", "expected"),
    [
        ("2.13", "2.13.1", True),
        ("2.13", "2.16.0", False),
        ("2.16+", "2.9.0", False),
        ("2.16+", "3.0.0a0", True),
    ],
)
def test_releases_compare_as_numbers(releases, version, expected):
    assert environment.covers(releases, version) is expected
