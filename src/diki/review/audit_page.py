"""The page of `diki audit --report`."""

from collections.abc import Mapping
from functools import cache
from itertools import islice

from diki.pages.html import inline_picture, render
from diki.results import Suspect
from diki.review.audit import neighbours_of
from diki.review.neighbours import picture_of
from diki.task.base import Task
from diki.task.examples import Examples

_SUSPECTS = 100


def audit_page(name: str, suspects: Mapping[int, Suspect], examples: Examples, task: Task) -> bytes:
    """The page is for sharing, so it names each image from its labelled set on."""
    names = {origin.path: origin.name for its in examples.origins for origin in its[:1]}

    @cache
    def thumbnail(path: str | None, identity: str) -> str | None:
        picture = picture_of(path, identity, task.preprocessing)
        return inline_picture(picture) if picture else None

    shown = dict(islice(suspects.items(), _SUSPECTS))
    rows = list(zip(shown.values(), neighbours_of(shown, examples, task), strict=True))
    counts = {"suspects": len(suspects), "examples": len(examples)}
    return render("audit.html", task=name, rows=rows, names=names, thumbnail=thumbnail, **counts)
