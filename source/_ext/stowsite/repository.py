"""All that the ``repository`` setting drives. While it is empty, nothing links to a repository."""

import re

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.config import Config
from sphinx.errors import ExtensionError
from sphinx.util.docutils import SphinxDirective
from sphinx.util.typing import ExtensionMetadata

# Naming the versions at hand stops pip from replacing them, which would break what was built for them.
_INSTALL_MISSING = """\
needed = {ENTRIES}
missing = [needed[name] for name in needed if importlib.util.find_spec(name) is None]
if missing:
    have = filter(importlib.util.find_spec, ["torch", "torchvision", "torchaudio", "transformers", "numpy"])
    kept = [f"{name}=={importlib.metadata.version(name)}" for name in have]
    %pip install --quiet {" ".join(missing + kept)}
    importlib.invalidate_caches()"""


def binder_url(repository: str, docname: str) -> str:
    """Binder builds the notebooks itself, with ``.binder/postBuild``."""
    return f"https://mybinder.org/v2/gh/{repository}/HEAD?urlpath=lab/tree/source/{docname}.ipynb"


def site_url(repository: str) -> str:
    """Where GitHub Pages publishes the site; empty if there is no repository."""
    owner, _, name = repository.partition("/")
    return f"https://{owner}.github.io/{name}/" if repository else ""


def _requirement(repository: str) -> str:
    return f'"torchstow[lab] @ git+https://github.com/{repository}"' if repository else '".[lab]"'


def install_cell(repository: str, packages: dict[str, str]) -> str:
    """A notebook's first cell. ``packages`` maps what it imports to what pip must install for that."""
    names = ", ".join(["Torchstow", *packages.values()])
    wanted = {name: repr(requirement) for name, requirement in packages.items()}
    lines = [
        f"# Install what this lesson needs, if it is missing: {names}. What you have stays as it is.",
        "import importlib.metadata",
        "import importlib.util",
        "",
    ]
    if repository:
        wanted = {"torchstow": repr(_requirement(repository)), **wanted}
    else:
        remedy = f"In a checkout of Torchstow, run: pip install {_requirement(repository)}"
        lines += ['if importlib.util.find_spec("torchstow") is None:', f"    raise ImportError({remedy!r})"]
    if "executorch" in wanted:
        lines += [
            "# Each ExecuTorch is built for one torch, and pip doesn't know which: 1.2 for 2.11, and so on.",
            'executorch_minor = int(importlib.metadata.version("torch").split(".")[1]) - 9',
        ]
        wanted["executorch"] = 'f"executorch~=1.{executorch_minor}.0"'
    entries = ", ".join(f"{name!r}: {requirement}" for name, requirement in wanted.items())
    return "\n".join(lines + [_INSTALL_MISSING.replace("ENTRIES", entries)] * bool(wanted))


class Install(SphinxDirective):
    """The command that installs the library."""

    def run(self) -> list[nodes.Node]:
        repository = self.config.repository
        command = f"pip install {_requirement(repository)}" + ("" if repository else "  # in a checkout")
        return [nodes.literal_block(command, command, language="bash")]


def link_source(app: Sphinx, config: Config) -> None:
    if not config.repository:
        return
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", config.repository):
        raise ExtensionError(f'repository must be "owner/name" on GitHub, not {config.repository!r}')
    config.html_theme_options["github_url"] = f"https://github.com/{config.repository}"


def setup(app: Sphinx) -> ExtensionMetadata:
    app.add_config_value("repository", "", "env")
    app.add_directive("install", Install)
    app.connect("config-inited", link_source)
    return {}
