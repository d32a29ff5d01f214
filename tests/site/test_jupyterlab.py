"""A control in real JupyterLab: it shows, and follows its slider."""

import json
import os
import subprocess
import sys
import time

import nbformat
import pytest
from playwright.sync_api import expect

pytestmark = [pytest.mark.site, pytest.mark.slow]


@pytest.fixture
def lab_url(tmp_path):
    cell = nbformat.v4.new_code_cell("from torchstow import lab\nlab.explore_slices()")
    kernel = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(
        nbformat.v4.new_notebook(cells=[cell], metadata={"kernelspec": kernel}), tmp_path / "w.ipynb"
    )
    folders = ("JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR")
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"),
        # JupyterLab would otherwise ask the internet for news, updates and extensions.
        "--LabApp.news_url=",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    home = tmp_path / ".jupyter"
    server = subprocess.Popen(command, cwd=tmp_path, env=os.environ | dict.fromkeys(folders, str(home)))
    try:
        deadline = time.monotonic() + 180
        while not list(home.glob("jpserver-*-open.html")):  # written once the server's details are
            assert server.poll() is None, "JupyterLab stopped"
            assert time.monotonic() < deadline, "JupyterLab did not start"
            time.sleep(0.2)
        details = json.loads(next(home.glob("jpserver-*.json")).read_text())
        yield f"{details['url']}lab/tree/w.ipynb?token={details['token']}"
    finally:
        server.terminate()
        server.wait(60)


def test_moving_a_slider_redraws_the_widget(lab_url, page):
    page.goto(lab_url)
    page.get_by_text("| Idle").wait_for()
    page.locator(".jp-Notebook .jp-CodeCell .cm-content").first.click()
    page.keyboard.press("Shift+Enter")

    control = page.locator(".jp-OutputArea .stow-control")
    written = control.locator("[data-name=clone]")
    before = int(written.get_attribute("data-value", timeout=180_000))
    control.locator("[name=a-stop]").press("ArrowRight")
    expect(written).to_have_attribute("data-value", str(before + 1))
