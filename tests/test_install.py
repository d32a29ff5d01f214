"""The package as users get it: built from the sources, and installed outside the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
CHECK = """
import doctest, sys, torchstow
assert torchstow.__file__.startswith(sys.prefix), torchstow.__file__
assert torchstow.kernel_path() != "reference"
assert not {"matplotlib", "transformers", "safetensors", "torch._dynamo"} & set(sys.modules)
results = doctest.testfile(sys.argv[1], module_relative=False, optionflags=doctest.ELLIPSIS)
assert results.attempted and not results.failed
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def as_wheel(source):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)  # by way of the sdist
    (wheel,) = (source / "dist").glob("*.whl")
    return wheel


def as_git_url(source):
    run("git", "init", "-q", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-qm", "all", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("packaged", [as_wheel, as_git_url])
def test_the_readme_example_runs(tmp_path, packaged):
    source, environment = tmp_path / "source", tmp_path / "environment"
    ignored = shutil.ignore_patterns(".git", ".venv*", ".*_cache", "build", "dist", "source", "__pycache__")
    shutil.copytree(ROOT, source, ignore=ignored)
    venv.create(environment)
    python = environment / "bin" / "python"
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-deps",
        packaged(source),
        cwd=tmp_path,
    )
    shutil.rmtree(source)
    # Borrow the dependencies. A plain path does not activate this checkout's editable install.
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    run(python, "-c", CHECK, ROOT / "README.md", cwd=tmp_path)
    assert "inspect" in run(environment / "bin" / "torchstow", "--help", cwd=tmp_path)
