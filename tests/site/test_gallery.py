"""Which tutorials run, what their pages say, and what their notebooks hold."""

import importlib.util
import subprocess
import tarfile
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import nbformat
import pytest
from IPython import InteractiveShell
from packaging.utils import canonicalize_name

from stowsite import gallery
from stowsite.repository import ARCHIVE, install_cell, link_source

pytestmark = pytest.mark.slow

CONF = """
extensions = ["sphinx_gallery.gen_gallery"]
extensions += [f"stowsite.{part}" for part in ("claims", "repository", "gallery", "notebooks")]
sphinx_gallery_conf = {
    "examples_dirs": "../tutorials",
    "gallery_dirs": "tutorials",
    "image_scrapers": ("stowsite.gallery.scrape_figures",),
    "write_computation_times": False,
}
html_theme = "pydata_sphinx_theme"
"""
HOME = ".. _install:\n\nSite\n====\n\n.. install::\n\n.. toctree::\n\n   tutorials/index\n"
PAGE = "tutorials/plot_a.html"
HEAD = '''"""
A title
=======

Summary.

.. lesson::
   :track: start
   :order: 1
   :seconds: 5

   - one thing
"""

# %%
# Prose.

from torchstow import lab
'''
EXERCISE = """
# %% checks

assert lab, "only our values hold"

# %% exercise

from torchstow.lab.exercises.quantization import check_bits_per_weight

bits = ...
check_bits_per_weight(bits)

# %% solution
# Like so.

bits = 27 / 8
check_bits_per_weight(bits)

# %% trials

wrong = {"Add the zero point": 3.25}
"""


@pytest.fixture
def tutorial(build, monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.delenv("TUTORIALS", raising=False)

    def tutorial(code, conf=""):
        files = {
            "source/index.rst": HOME,
            "tutorials/GALLERY_HEADER.rst": "Tutorials\n=========\n",
            "tutorials/plot_a.py": f"{HEAD}{code}\n",
        }
        return build(files, CONF + conf)

    return tutorial


@pytest.fixture
def offline(monkeypatch):
    def refuse(*args, **kwargs):
        raise ConnectionError("no network")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("# %% checks\n\nassert 1 > 2, 'the prose is wrong'", "the prose is wrong"),
        ("# %% checks\n\nassert 2 > 1", "has no message"),
        ("assert 2 > 1, 'true'", "an assertion is in the lesson"),
        ("lab.figure('Empty axes.')", "plotting code is in the lesson"),
        ("# %% chekcs\n\npass", "is not a cell's mark"),
        ("# %% solution\n\nanswer = 42", "an exercise is three cells"),
        ("if True:\n    bits = 4  # try 2", "an invitation must be a whole line"),
        ("# %% plot\n\nhidden = 1\n\n# %%\n\nprint(hidden)", "'hidden' comes from a `plot` fold"),
        (EXERCISE.replace("3.25", "3.375"), "must say 'Add the zero point', and said: Correct."),
        ("import matplotlib.pyplot as plt\nplt.plot([1])", "no alt text"),
        ("# %%\n# .. code-block:: Python\n#\n#    never_run()\n\npass", "nothing runs"),
        ("name = 'numpy'\nlab.require(name)", "literal strings"),
    ],
)
def test_a_fault_fails_the_build(tutorial, code, message):
    result = tutorial(code)
    assert not result.ok
    assert message in result.log


def test_alt_text_reaches_the_page(tutorial):
    result = tutorial("# %% plot\n\nlab.figure('A line that rises.')[1].plot([0, 1])")
    assert result.ok, result.log
    assert 'alt="A line that rises."' in result.page(PAGE)
    assert "Not run" not in result.page(PAGE)
    assert "mybinder" not in result.page(PAGE)


def test_downloads_run_neither_our_checks_nor_the_solution(tutorial, tmp_path):
    result = tutorial("import os\nos.mkdir('saved')\n" + EXERCISE)
    assert result.ok, result.log
    assert "only our values" in result.page(PAGE)
    assert "3.25" not in result.page(PAGE)
    assert not (tmp_path / "tutorials" / "saved").exists()
    (script,) = (tmp_path / "html").glob("_downloads/*/1.1_a.py")
    (notebook,) = (tmp_path / "html").glob("_downloads/*/1.1_a.ipynb")
    cells = nbformat.read(notebook, 4).cells
    for code in (script.read_text(), "".join(cell.source for cell in cells if cell.cell_type == "code")):
        assert "bits = ..." in code
        assert not [text for text in ("only our values", "27 / 8", "3.25") if text in code]
    assert "Like so.\n\n```python\nbits = 27 / 8" in cells[-2].source


def test_without_a_repository_the_site_offers_the_source(tutorial, tmp_path):
    page = tutorial("pass").page("index.html")
    assert f'href="{ARCHIVE}"' in page
    assert "git+" not in page
    with tarfile.open(tmp_path / "html" / ARCHIVE) as archive:
        names = {name.removeprefix("torchstow/") for name in archive.getnames()}
    assert {"pyproject.toml", "README.md", "kernels/CMakeLists.txt", "lib/torchstow/__init__.py"} <= names
    assert not [name for name in names if name.endswith((".so", ".pyc"))]


def test_without_a_repository_the_first_cell_installs_that_download(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ImportError, match=f"Download {ARCHIVE}"):
        pip_commands(install_cell("", {}), lacking="torchstow")
    (tmp_path / ARCHIVE).touch()
    assert f'"./{ARCHIVE}[lab]"' in pip_commands(install_cell("", {}), lacking="torchstow")[0]


@pytest.mark.parametrize(
    ("remote", "expected"),
    [
        ("git@github.com:owner/name.git", "owner/name"),
        ("https://user:secret@github.com/owner/name.js", "owner/name.js"),
        ("https://notgithub.com/owner/name.git", ""),
    ],
)
def test_the_git_remote_names_the_repository(remote, expected, tmp_path):
    for command in (["init", "-q"], ["remote", "add", "origin", remote]):
        subprocess.run(["git", *command], cwd=tmp_path, check=True)
    config = SimpleNamespace(repository="", html_theme_options={})
    link_source(SimpleNamespace(confdir=tmp_path), config)
    assert config.repository == expected


def test_offline_the_page_says_that_it_was_not_run(tutorial, offline):
    result = tutorial("lab.require(hub='some/model')\nraise RuntimeError")
    assert result.ok, result.log
    assert "This page was not run" in result.page(PAGE)
    assert "some/model is not cached" in result.page(PAGE)


def test_in_ci_a_page_that_needs_the_hub_must_run(tutorial, offline, monkeypatch):
    monkeypatch.setenv("CI", "true")
    result = tutorial("lab.require(hub='some/model')")
    assert not result.ok
    assert "must run in CI" in result.log


@pytest.mark.parametrize("pinned", [True, False])
def test_in_ci_an_extra_may_be_missing_only_on_another_torch(tutorial, monkeypatch, pinned):
    monkeypatch.setenv("CI", "true")
    monkeypatch.setattr(gallery, "packages_are_due", lambda: pinned)
    result = tutorial("lab.require('no_such_package')")
    assert result.ok is not pinned
    assert "no_such_package is not installed" in (result.log if pinned else result.page(PAGE))


def test_an_unchanged_tutorial_runs_again(tutorial, tmp_path):
    log = tmp_path / "runs"
    for _ in range(2):
        assert tutorial(f"with open({str(log)!r}, 'a') as file:\n    file.write('x')").ok
    assert log.read_text() == "xx"


def test_the_repository_setting_drives_binder_and_installation(tutorial, tmp_path):
    result = tutorial("lab.require('numpy')", conf='repository = "owner/name"')
    assert result.ok, result.log
    notebook = "source/tutorials/notebooks/1.1_a.ipynb"
    assert f"mybinder.org/v2/gh/owner/name/HEAD?urlpath=lab/tree/{notebook}" in result.page(PAGE)
    assert "git+https://github.com/owner/name" in result.page("index.html")
    cells = nbformat.read(tmp_path / notebook, 4).cells
    assert pip_commands(cells[1].source) == []
    (command,) = pip_commands(cells[1].source, lacking="torchstow")
    assert '"torchstow[lab] @ git+https://github.com/owner/name"' in command
    assert f"torch=={metadata.version('torch')}" in command.split()
    assert "--upgrade" not in command


@pytest.mark.parametrize("address", ["", "owner/name"])
def test_the_first_cell_installs_a_missing_extra_that_suits_the_torch_at_hand(address):
    cell = install_cell(address, {"executorch": "executorch", "numpy": "numpy"})
    (command,) = pip_commands(cell, lacking="executorch", torch="2.11.0+cu128")
    assert command.split()[:4] == ["install", "--quiet", "executorch~=1.2.0", "torch==2.11.0+cu128"]


def pip_commands(cell, lacking=None, **versions):
    """Run a cell in IPython as if one package were missing, and give what it asks of pip."""
    shell, commands = InteractiveShell(), []
    shell.register_magic_function(lambda line: commands.append(line), magic_name="pip")
    find_spec, version = importlib.util.find_spec, metadata.version
    with (
        mock.patch("importlib.util.find_spec", lambda name: None if name == lacking else find_spec(name)),
        mock.patch("importlib.metadata.version", lambda name: versions.get(name) or version(name)),
    ):
        exec(shell.transform_cell(cell), shell.user_ns)
    return commands


PROSE = """
# %%
# A section
# ---------
# See :func:`~torchstow.save`, :doc:`/index` and `a link <https://example.org>`_: ``code``, *this*, $5.
#
# - one
# - two
#
# .. note:: Mind ``that``.
#
# = =
# a b
# = =
# 1 2
# = =

print("output")
"""


def test_notebook_prose_is_markdown(tutorial, tmp_path):
    assert tutorial(PROSE).ok
    (download,) = (tmp_path / "html").glob("_downloads/*/1.1_a.ipynb")
    *_, prose, code, _ending = nbformat.read(download, 4).cells
    assert prose.source.split("\n\n") == [
        "## A section",
        r"See `save()`, *Site* and [a link](https://example.org): `code`, *this*, \$5.",
        "-  one\n-  two",
        "> Mind `that`.",
        "| a | b |\n| --- | --- |\n| 1 | 2 |",
    ]
    assert (code.cell_type, code.source) == ("code", 'print("output")')


def test_a_first_cell_installs_each_package_by_the_name_that_pip_knows():
    from stowsite import lessons

    installed = metadata.packages_distributions()
    for script in (Path(__file__).parents[2] / "tutorials").glob("plot_*.py"):
        for module, package in lessons.to_install(script).items():
            if module in installed:
                assert canonicalize_name(package) in map(canonicalize_name, installed[module]), script.name
