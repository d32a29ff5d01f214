"""Sphinx settings. Build with ``make docs``, or ``sphinx-build -c . source build/html -W``."""

import os
import sys
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parent
sys.path[:0] = [str(ROOT / "source" / "_ext"), str(ROOT)]  # the extension, and the benchmarks' results

project = "Torchstow"
author = copyright = "The Torchstow contributors"
release = metadata.version("torchstow")

# "owner/name" of the public GitHub repository. It drives the source link, the Binder links and the
# install cell of every notebook. GitHub's workflows set it. While it is empty, git's `origin` is tried.
repository = os.environ.get("GITHUB_REPOSITORY", "")

extensions = [
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
    "myst_parser",  # for CHANGELOG.md
    "sphinx_copybutton",
    "sphinx_design",
    "sphinx_gallery.gen_gallery",
    "stowsite",
]
exclude_patterns = ["_ext"]
highlight_language = "none"

# A misspelt public name is an error. Other projects' names stay plain text: the build fetches nothing.
nitpicky = True
nitpick_ignore_regex = [("py:.*", r"(?!torchstow\.(lab\.)?\w+$).*")]

autosummary_generate = False  # stowsite.api writes the pages, from __all__
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_inherit_docstrings = False
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"
python_use_unqualified_type_names = True

copybutton_exclude = ".linenos, .gp, .go, .gt, .gr"  # prompts, output and tracebacks

sphinx_gallery_conf = {
    "examples_dirs": "../tutorials",
    "gallery_dirs": "tutorials",
    "within_subsection_order": "FileNameSortKey",  # the order of running; each lesson declares its own place
    "backreferences_dir": "generated/backreferences",
    "doc_module": ("torchstow",),
    "image_scrapers": ("stowsite.gallery.scrape_figures",),
    "reset_modules": ("matplotlib", "stowsite.gallery.reset"),
    "reset_modules_order": "both",
    "ignore_repr_types": r"matplotlib\.",
    "thumbnail_size": (600, 300),
    "download_all_examples": False,
    "remove_config_comments": True,
    "show_signature": False,
    "write_computation_times": False,
}

html_theme = "pydata_sphinx_theme"
html_title = project
html_static_path = ["source/_static"]
html_css_files = ["site.css"]
html_js_files = [(script, {"defer": "defer"}) for script in ("lines.js", "tables.js")]
html_favicon = html_logo = "source/_static/logo.svg"
html_copy_source = html_use_index = html_domain_indices = False
html_sidebars: dict[str, list[str]] = {
    page: []
    for page in (
        "index",
        "troubleshooting",
        "benchmarks",
        "claims",
        "contributing",
        "changelog",
        "playground",
        "glossary",
        "cheatsheet",
    )
}
html_context = {"default_mode": "auto"}
html_theme_options = {
    "logo": {"text": project, "alt_text": "Home"},
    "header_links_before_dropdown": 6,
    "navbar_align": "left",
    "navbar_persistent": ["search-button"],
    "secondary_sidebar_items": {"**": ["page-toc"], "index": [], "troubleshooting": []},
    "footer_start": ["copyright"],
    "footer_end": [],
    "pygments_light_style": "a11y-high-contrast-light",
    "pygments_dark_style": "a11y-high-contrast-dark",
}
