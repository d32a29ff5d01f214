import functools
import http.server
import os
import shutil
import sys
import textwrap
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[2]
sys.path[:0] = [str(ROOT / "source" / "_ext"), str(ROOT)]  # as in conf.py


@pytest.fixture
def build(tmp_path, capsys):
    """Build a small site from {path: text} with ``-W``, as the real one is built."""
    from sphinx.cmd.build import build_main

    def build(files, conf='extensions = ["stowsite.claims"]'):
        for name, text in {"source/conf.py": conf, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))
        status = build_main([str(tmp_path / "source"), str(tmp_path / "html"), "-W", "-q", "--no-color"])
        log = "".join(capsys.readouterr())
        return SimpleNamespace(
            ok=status == 0, log=log, page=lambda name: (tmp_path / "html" / name).read_text()
        )

    return build


@pytest.fixture(scope="session")
def site():
    """The built site. SITE_DIR names another folder than build/html."""
    folder = ROOT / os.environ.get("SITE_DIR", "build/html")
    assert (folder / "index.html").is_file(), f"No site in {folder}: run `make docs` first."
    return folder


@pytest.fixture(scope="session")
def site_url(site):
    class Quiet(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Quiet, directory=site)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


# Not for the whole session: Playwright's event loop would be in the way of the notebook tests' own.
@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    names = ("chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "Chromium is not on PATH: apt install chromium"
        )
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser):
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        context.set_default_timeout(120_000)
        yield context.new_page()
