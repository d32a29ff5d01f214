"""All that the ``repository`` setting drives. While it is empty, nothing links to a repository."""

import re

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.config import Config
from sphinx.errors import ExtensionError
from sphinx.util.docutils import SphinxDirective
from sphinx.util.typing import ExtensionMetadata


def binder_url(repository: str, docname: str) -> str:
    """Binder builds the notebooks itself, with ``.binder/postBuild``."""
    return f"https://mybinder.org/v2/gh/{repository}/HEAD?urlpath=lab/tree/source/{docname}.ipynb"


def site_url(repository: str) -> str:
    """Where GitHub Pages publishes the site; empty if there is no repository."""
    owner, _, name = repository.partition("/")
    return f"https://{owner}.github.io/{name}/" if repository else ""


def _requirement(repository: str) -> str:
    return f'"torchstow[lab] @ git+https://github.com/{repository}"' if repository else '".[lab]"'


def install_cell(repository: str, packages: list[str]) -> str:
    command = " ".join(["pip install", _requirement(repository), *packages])
    remedy = f"raise ImportError('In a checkout of Torchstow, run: {command}')"
    if repository:
        remedy = (
            "# These are built for one torch each. Left behind by an upgrade, they break transformers.\n"
            '    companions = " ".join(filter(importlib.util.find_spec, ["torchvision", "torchaudio"]))\n'
            f"    %{command} {{companions}} --upgrade"
        )
    return (
        "# Install Torchstow, on Colab. Where it is installed already, this does nothing.\n"
        "import importlib.util\n\n"
        f'if importlib.util.find_spec("torchstow") is None:\n    {remedy}'
    )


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
