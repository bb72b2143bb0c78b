"""The page of `diki audit --report`."""

from collections.abc import Mapping
from functools import cache
from itertools import islice

from diki.backbone.model import Backbone
from diki.pages.html import inline_picture, render
from diki.results import Suspect
from diki.review.neighbours import nearest, picture_of
from diki.task.base import Task
from diki.task.examples import Examples

_SUSPECTS = 100
_NEIGHBOURS = 4


def audit_page(
    name: str, suspects: Mapping[int, Suspect], examples: Examples, task: Task, backbone: Backbone
) -> bytes:
    @cache
    def thumbnail(path: str | None, identity: str) -> str | None:
        picture = picture_of(path, identity, backbone.preprocessing)
        return inline_picture(picture) if picture else None

    shown = dict(islice(suspects.items(), _SUSPECTS))
    rows = []
    if shown and task.member:
        found = nearest(examples, task.member.ridge, examples.features[[*shown]], _NEIGHBOURS + 1)
        for suspect, near in zip(shown.values(), found, strict=True):
            others = [each for each in near if (each.id, each.label) != (suspect.id, suspect.label)]
            rows.append((suspect, others[:_NEIGHBOURS]))
    counts = {"suspects": len(suspects), "examples": len(examples)}
    return render("audit.html", task=name, rows=rows, thumbnail=thumbnail, **counts)
