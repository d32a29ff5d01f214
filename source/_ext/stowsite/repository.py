"""Where a reader gets Torchstow: from the ``repository`` on GitHub, or else as a download from the site.

If that setting is empty, the checkout's git remote gives it. Without either, nothing links to a repository.
"""

import re
import shutil
import subprocess
import tarfile
from importlib import metadata
from pathlib import Path

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.config import Config
from sphinx.errors import ExtensionError
from sphinx.util.docutils import SphinxDirective
from sphinx.util.typing import ExtensionMetadata

#: The source, which pip installs on any system, as it would from the repository.
ARCHIVE = f"torchstow-{metadata.version('torchstow')}.tar.gz"
_ARCHIVED = ("pyproject.toml", "README.md", "LICENSE", "lib", "kernels")
_GITHUB_REMOTE = re.compile(r"^origin\s\S*[@/]github\.com[:/]([\w.-]+/[\w.-]+?)(?:\.git)?/? ", re.MULTILINE)

# Naming the versions at hand stops pip from replacing them, which would break what was built for them.
_INSTALL_MISSING = """\
needed = {ENTRIES}
missing = [needed[name] for name in needed if importlib.util.find_spec(name) is None]
if missing:
    have = filter(importlib.util.find_spec, ["torch", "torchvision", "torchaudio", "transformers", "numpy"])
    kept = [f"{name}=={importlib.metadata.version(name)}" for name in have]
    %pip install --quiet {" ".join(missing + kept)}
    importlib.invalidate_caches()"""


def binder_url(repository: str, notebook: str) -> str:
    """Binder builds the notebooks itself, with ``.binder/postBuild``."""
    return f"https://mybinder.org/v2/gh/{repository}/HEAD?urlpath=lab/tree/source/tutorials/{notebook}"


def site_url(repository: str) -> str:
    """Where GitHub Pages publishes the site; empty if there is no repository."""
    owner, _, name = repository.partition("/")
    return f"https://{owner}.github.io/{name}/" if repository else ""


def _requirement(repository: str, extra: str = "lab") -> str:
    if repository:
        return f'"torchstow[{extra}] @ git+https://github.com/{repository}"'
    return f'"./{ARCHIVE}[{extra}]"'


def install_cell(repository: str, packages: dict[str, str]) -> str:
    """A notebook's first cell. ``packages`` maps what it imports to what pip must install for that."""
    names = ", ".join(["Torchstow", *packages.values()])
    wanted = {name: repr(each) for name, each in {"torchstow": _requirement(repository), **packages}.items()}
    lines = [
        f"# Install what this lesson needs, if it is missing: {names}. What you have stays as it is.",
        "import importlib.metadata",
        "import importlib.util",
        "",
    ]
    if not repository:
        remedy = (
            f"Download {ARCHIVE} from the course's home page, put it beside this notebook, and try again."
        )
        lines[-1:] = [
            "import os",
            "",
            f'if importlib.util.find_spec("torchstow") is None and not os.path.exists({ARCHIVE!r}):',
            f"    raise ImportError({remedy!r})",
        ]
    if "executorch" in wanted:
        lines += [
            "# Each ExecuTorch is built for one torch, and pip doesn't know which: 1.2 for 2.11, and so on.",
            'executorch_minor = int(importlib.metadata.version("torch").split(".")[1]) - 9',
        ]
        wanted["executorch"] = 'f"executorch~=1.{executorch_minor}.0"'
    entries = ", ".join(f"{name!r}: {requirement}" for name, requirement in wanted.items())
    return "\n".join([*lines, _INSTALL_MISSING.replace("ENTRIES", entries)])


class Install(SphinxDirective):
    """The command that installs the library. Its argument names another extra than the course's."""

    optional_arguments = 1

    def run(self) -> list[nodes.Node]:
        repository = self.config.repository
        command = f"pip install {_requirement(repository, *self.arguments)}"
        block = nodes.literal_block(command, command, language="bash")
        if repository:
            return [block]
        address = "../" * self.env.docname.count("/") + ARCHIVE
        link = nodes.reference("", ARCHIVE, refuri=address)
        return [nodes.paragraph("", "Download ", link, nodes.Text(", and run this in its folder:")), block]


def write_archive(app: Sphinx, error: Exception | None) -> None:
    if error or app.config.repository:
        return

    def without_build_products(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        if member.name.endswith(("__pycache__", ".so", ".dylib", ".dll")):
            return None
        member.uname = member.gname = ""  # which would publish the builder's name
        return member

    with tarfile.open(Path(app.outdir, ARCHIVE), "w:gz") as archive:
        for name in _ARCHIVED:
            archive.add(Path(__file__).parents[3] / name, f"torchstow/{name}", filter=without_build_products)


def _remote(folder: Path) -> str:
    """The "owner/name" on GitHub that the checkout came from; empty if there is none."""
    if not (folder / ".git").exists() or not shutil.which("git"):
        return ""
    remotes = subprocess.run(["git", "remote", "-v"], cwd=folder, capture_output=True, text=True).stdout
    found = _GITHUB_REMOTE.search(remotes)
    return found[1] if found else ""


def link_source(app: Sphinx, config: Config) -> None:
    config.repository = config.repository or _remote(Path(app.confdir))
    if not config.repository:
        return
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", config.repository):
        raise ExtensionError(f'repository must be "owner/name" on GitHub, not {config.repository!r}')
    config.html_theme_options["github_url"] = f"https://github.com/{config.repository}"


def setup(app: Sphinx) -> ExtensionMetadata:
    app.add_config_value("repository", "", "env")
    app.add_directive("install", Install)
    app.connect("config-inited", link_source)
    app.connect("build-finished", write_archive)
    return {}
