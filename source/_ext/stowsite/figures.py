"""Save each of a tutorial's figures twice: as it was drawn, and laid out again for a phone."""

from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.figure import Figure
from sphinx.util import logging

logger = logging.getLogger(__name__)
PHONE_INCHES = 4.4  # across a 390 px screen, this shows 11-point text at about 12 px

# Giving a width makes Sphinx link the image to its full-size file.
IMAGE = """
.. container:: plot plot-{layout}

   .. image:: /{path}
      :alt: {alt}
      :class: sphx-glr-single-img
      :width: {width:.0f}px
"""


def fit_to_phone(figure: Figure) -> None:
    """Narrow the figure without shrinking its text. Panels that stood side by side are stacked."""
    panels = [(ax, spec) for ax in figure.axes if (spec := ax.get_subplotspec())]
    places = sorted({(spec.rowspan.start, spec.colspan.start) for _, spec in panels})  # twins share a place
    height = figure.get_figheight()
    if len({column for _, column in places}) > 1:
        height = len(places) * min(height / len({row for row, _ in places}), 2.7)
        grid = figure.add_gridspec(len(places), 1)
        for ax, spec in panels:
            ax.set_subplotspec(grid[places.index((spec.rowspan.start, spec.colspan.start))])
            if len(ax.get_shared_y_axes().get_siblings(ax)) > 1:
                ax.tick_params(labelleft=True)
    for ax, _ in panels:
        ax.set_title(ax.get_title("left"), loc="left", wrap=True)
        ax.xaxis.label.set_wrap(True)
    for text in figure.texts:
        text.set_wrap(True)
    figure.set_size_inches(PHONE_INCHES, height)
    figure.draw_without_rendering()  # text wraps to the layout, which must then make room for the lines


def scrape(block: Any, block_vars: dict[str, Any], gallery_conf: dict[str, Any]) -> str:
    """Save the open figures, each with the alt text that ``lab.figure`` was given."""
    rst = ""
    for number, name in zip(plt.get_fignums(), block_vars["image_path_iterator"], strict=False):
        figure, wide = plt.figure(number), Path(name)
        if not (alt := str(figure.get_label())):
            logger.warning("%s: a figure has no alt text; make it with lab.figure", block_vars["src_file"])
        for layout, path in {"wide": wide, "phone": wide.with_stem(f"{wide.stem}_phone")}.items():
            if layout == "phone":
                fit_to_phone(figure)
            figure.savefig(path, dpi=200)
            address = path.relative_to(gallery_conf["src_dir"]).as_posix()
            rst += IMAGE.format(layout=layout, path=address, alt=alt, width=100 * figure.get_figwidth())
    plt.close("all")
    return rst
