"""The course around the tutorials: each one's header and last line, and the page that lists the tracks."""

import textwrap
from typing import ClassVar

from docutils import nodes
from docutils.parsers.rst import directives
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective
from sphinx.util.typing import ExtensionMetadata, OptionSpec

from stowsite import lessons
from stowsite.lessons import TRACKS, Lesson

TRACK = """
.. _track-{key}:

{title}
{rule}

{introduction}

.. container:: lesson-cards

{cards}

.. toctree::
   :hidden:
   :caption: {title}

{names}
"""
CARD = """\
.. container:: lesson-card

   .. image:: /tutorials/images/thumb/sphx_glr_{lesson.name}_thumb.png
      :alt:

   :doc:`{lesson.name}`

   {lesson.summary}

   Runs in about {lesson.duration}
"""


class Header(SphinxDirective):
    """The ``lesson`` directive. Its content lists what the reader will learn."""

    has_content = True
    # `lessons.read` takes these from the script, because the index needs them before any page is parsed.
    option_spec: ClassVar[OptionSpec] = dict.fromkeys(
        ("track", "order", "seconds", "read-first"), directives.unchanged_required
    )

    def run(self) -> list[nodes.Node]:
        self.assert_has_content()
        box = nodes.container("", nodes.rubric("", "You will learn"), classes=["lesson-header"])
        box += self.parse_content_to_nodes()
        return [box]


def following(lesson: Lesson, course: list[Lesson]) -> Lesson | None:
    return next(iter(course[course.index(lesson) + 1 :]), None)


def facts(lesson: Lesson, course: list[Lesson]) -> str:
    """The rest of the header, as reStructuredText."""
    track = [each for each in course if each.track == lesson.track]
    packages, hub = lessons.to_install(lesson.script), lessons.requirements(lesson.script)[1]
    needs = [", ".join([":ref:`Torchstow <install>`", *(f"``{name}``" for name in packages.values())])]
    needs += [f"a download of ``{hub}`` from the Hugging Face Hub"] if hub else []
    slow = ", and several times as long on a busy machine" * (lesson.seconds > lessons.LIGHT_SECONDS)
    after = following(lesson, course)
    rows = {
        "Track": f":ref:`{TRACKS[lesson.track][0]} <track-{lesson.track}>`, "
        f"lesson {track.index(lesson) + 1} of {len(track)}",
        "Read first": "; ".join(f":doc:`{name}`" for name in lesson.read_first) or "Nothing",
        "Runs in": f"About {lesson.duration} on two cores{slow}",
        "Needs": "; ".join(needs),
        "Next": f":doc:`{after.name}`" if after else "",
    }
    return "".join(f":{label}: {value[0].upper()}{value[1:]}\n" for label, value in rows.items() if value)


def ending(lesson: Lesson, course: list[Lesson]) -> str:
    """The page's last section, as reStructuredText."""
    after = following(lesson, course)
    if after is None:
        text = "This is the last lesson. :doc:`The list of tracks <index>` shows any that you skipped."
    else:
        text = f":doc:`{after.name}`: {after.summary}"
        if after.track != lesson.track:
            text = f"That ends this track. The next one, *{TRACKS[after.track][0]}*, begins with {text}"
    return f"\nWhat comes next\n---------------\n\n{text}\n"


def write_index(app: Sphinx, docname: str, source: list[str]) -> None:
    """Replace sphinx-gallery's one grid of thumbnails with a section for each track."""
    if docname != "tutorials/index":
        return
    course = lessons.course(app)
    source[0] = course[0].script.with_name("GALLERY_HEADER.rst").read_text(encoding="utf-8")
    for key, (title, introduction) in TRACKS.items():
        if track := [lesson for lesson in course if lesson.track == key]:
            source[0] += TRACK.format(
                key=key,
                title=title,
                rule="-" * len(title),
                introduction=introduction,
                cards=textwrap.indent("\n".join(CARD.format(lesson=lesson) for lesson in track), "   "),
                names="\n".join(f"   {lesson.name}" for lesson in track),
            )


def setup(app: Sphinx) -> ExtensionMetadata:
    app.add_directive("lesson", Header)
    app.connect("source-read", write_index)
    app.add_css_file("course.css")
    return {}
