"""What the copy buttons give must run as pasted: a page's blocks in order, in an empty folder."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest

from stowsite import lessons

pytestmark = [pytest.mark.site, pytest.mark.slow]
ROOT = Path(__file__).parents[2]

# Press each button, and catch what it puts on the clipboard.
PRESS_ALL = """() => {
    for (const fold of document.querySelectorAll("details")) fold.open = true;
    let copied;
    document.addEventListener("copy", () => { copied = document.activeElement.value; });
    return [...document.querySelectorAll("article .copybtn")]
        .filter(button => button.closest(".highlight-pycon, .highlight-python, .highlight-Python"))
        .filter(button => !button.closest(".not-run"))
        .map(button => {
            copied = null;
            button.click();
            const shown = document.querySelector(button.dataset.clipboardTarget).textContent;
            // A traceback that lists files is another process's, which the block only prints.
            const errors = shown.match(/^Traceback \\(most recent.*\\n(?! +File )/gm)?.length ?? 0;
            return { code: copied, errors, prompt: !!button.closest(".highlight-pycon") };
        });
}"""

# As at a prompt, an error ends one statement. A block may raise only as often as the page shows it doing.
PASTE = """
import ast, code, json, os, sys, tempfile, traceback, types, warnings
import torch, torchstow  # once, for all the pages' processes

def paste(blocks):
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    for block in blocks:
        raised = []
        if block.get("prompt"):  # line by line, and then Enter
            console = code.InteractiveConsole(vars(main))
            console.showtraceback = console.showsyntaxerror = lambda *args, **kwargs: raised.append(
                traceback.format_exc()
            )
            if [console.push(line) for line in block["code"].split("\\n")][-1]:
                return f"{block['code']}\\nleaves the prompt waiting"
        for statement in [] if block.get("prompt") else ast.parse(block["code"]).body:
            try:
                exec(compile(ast.Module([statement], []), "<pasted>", "exec"), vars(main))
            except Exception:
                raised.append(traceback.format_exc())
        if len(raised) != block["errors"]:
            return f"{block['code']}\\n{''.join(raised) or 'did not raise'}"

warnings.simplefilter("ignore")
for name, blocks in json.load(sys.stdin).items():
    with tempfile.TemporaryDirectory() as folder:
        if not (child := os.fork()):
            os.chdir(folder)
            if fault := paste(blocks):
                print(fault, file=sys.stderr, flush=True)
            os._exit(bool(fault))
        if os.waitpid(child, 0)[1]:
            print("FAILED:", name, file=sys.stderr, flush=True)
"""


@pytest.fixture(scope="module")
def copied(site, site_url, browser):
    """The blocks of each page that has any."""
    with browser.new_context() as context:
        page, found = context.new_page(), {}
        for path in sorted(site.rglob("*.html")):
            if "_static" not in path.parts and "highlight-py" in path.read_text().lower():
                name = path.relative_to(site).as_posix()
                page.goto(site_url + name)
                page.locator(".copybtn").first.wait_for(state="attached")
                found[name] = page.evaluate(PRESS_ALL)
    return {name: blocks for name, blocks in found.items() if blocks}


def failures(pages, folder):
    done = subprocess.run(
        [sys.executable, "-c", PASTE], input=json.dumps(pages), cwd=folder, capture_output=True, text=True
    )
    return done.stderr if done.returncode or "FAILED:" in done.stderr else ""


def test_a_pages_blocks_run_in_order_in_an_empty_folder(copied, tmp_path):
    pages = {name: blocks for name, blocks in copied.items() if not name.startswith("tutorials/")}
    assert {"index.html", "troubleshooting.html", "generated/torchstow.save.html"} <= pages.keys()
    assert not (report := failures(pages, tmp_path)), report


def test_a_block_that_needs_hidden_code_is_noticed(tmp_path):
    assert "NameError" in failures({"page": [{"code": "stow.load('model.pt')", "errors": 0}]}, tmp_path)


def test_a_block_that_fails_only_at_the_prompt_is_noticed(tmp_path):
    block = {"code": "def one():\n    return 1\none()", "errors": 0, "prompt": True}
    assert "SyntaxError" in failures({"page": [block]}, tmp_path)


@pytest.mark.parametrize("script", sorted(ROOT.glob("tutorials/*.py")), ids=lambda script: script.stem)
def test_a_tutorials_blocks_are_the_script_that_the_build_ran(copied, script):
    pasted = "\n".join(block["code"] for block in copied[f"tutorials/{script.stem}.html"])
    cells = lessons.read(script).cells[1:]  # after the docstring
    statements = [each for cell in cells if cell.mark != "trials" for each in cell.statements]
    assert list(map(ast.unparse, ast.parse(pasted).body)) == list(map(ast.unparse, statements))
