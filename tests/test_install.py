"""The package as users get it: built from the sources, and installed outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch

pytestmark = [pytest.mark.slow, pytest.mark.posix]

ROOT = Path(__file__).parents[1]
CHECK = """
import doctest, sys, torchstow
assert torchstow.__file__.startswith(sys.prefix), torchstow.__file__
assert not {"matplotlib", "transformers", "safetensors", "torch._dynamo"} & set(sys.modules)
results = doctest.testfile(sys.argv[1], module_relative=False, optionflags=doctest.ELLIPSIS)
assert results.attempted and not results.failed
print(torchstow.kernel_path())
"""
WHOLE_JOB = """
import sys, warnings, torch, transformers, torchstow as stow, torchstow.hf
torch.manual_seed(0)
sizes = dict(vocab_size=300, hidden_size=96, intermediate_size=99, num_hidden_layers=2, num_attention_heads=4)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    torchstow.hf.quantize_(model, stow.IntxConfig(bits=4))
    model.save_pretrained(sys.argv[1])
    loaded = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
    torch.save(stow.Decoder(loaded).start(list(range(3, 20))), "logits.pt")
print(*(each.message for each in caught if each.category is stow.TorchstowWarning), sep="\\n")
"""


def run(*command, cwd, **variables):
    done = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True)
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


def installed(tmp_path, packaged, **variables):
    """The folder of programs of a new environment that has only Torchstow of its own."""
    source, environment = tmp_path / "source", tmp_path / "environment"
    ignored = shutil.ignore_patterns(".*", "build", "dist", "source", "__pycache__", "*.so")
    shutil.copytree(ROOT, source, ignore=ignored)
    venv.create(environment)
    pip = (sys.executable, "-m", "pip", "--python", environment / "bin" / "python")
    run(*pip, "install", "--no-deps", packaged(source), cwd=tmp_path, **variables)
    shutil.rmtree(source)
    # Borrow the dependencies. A plain path does not activate this checkout's editable install.
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return environment / "bin"


@pytest.fixture(autouse=True)
def _only_the_installed_package(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


def test_the_wheel_has_kernels_and_runs_the_readme_example(tmp_path):
    programs = installed(tmp_path, as_wheel)
    assert run(programs / "python", "-c", CHECK, ROOT / "README.md", cwd=tmp_path).strip() != "reference"
    assert "inspect" in run(programs / "torchstow", "--help", cwd=tmp_path)


def test_with_no_compiler_a_git_url_installs_and_a_whole_job_gives_the_same_logits(tmp_path):
    import transformers

    import torchstow.hf  # noqa: F401  (lets transformers load the folder)

    python = installed(tmp_path, as_git_url, CC="no-such-compiler", CXX="no-such-compiler") / "python"
    assert run(python, "-c", CHECK, ROOT / "README.md", cwd=tmp_path).strip() == "reference"
    (advice,) = run(python, "-c", WHOLE_JOB, "small", cwd=tmp_path).splitlines()
    assert "compiler" in advice
    with_kernels = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "small")
    wanted = with_kernels(torch.arange(3, 20)[None]).logits[0, -1]
    # An input that falls on the other side of a rounding step moves the logits by about a thousandth.
    assert (torch.load(tmp_path / "logits.pt") - wanted).norm() < 0.01 * wanted.norm()
