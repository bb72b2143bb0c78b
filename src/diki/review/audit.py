"""Wrong labels: the examples that the others, taken together, speak against."""

from collections.abc import Mapping
from functools import cache
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor

from diki.backbone.model import Backbone
from diki.model.examples import Examples
from diki.model.head import LeftOut, can_be_spared, fit_members
from diki.model.task import Task
from diki.results import Neighbour, Suspect
from diki.review.neighbours import described, nearest, picture_of
from diki.review.pages import inline_picture, render

_PENALTY = 0.8  # stiffer than the head's, so that wrong labels do not vouch for each other
_STEEPNESS = 4.0  # from a margin to a score
_NEIGHBOURS = 4
_SUSPECTS = 100


def audit(
    task: Task, examples: Examples, backbone: Backbone, top: int | None
) -> dict[int, Suspect]:
    """List the suspects by their row, the likeliest first."""
    if task.classes.only_one or not task.ridge_member or len(examples) < 2:
        return {}
    rows, groups = torch.arange(len(examples)), _groups(examples)
    _, members = fit_members(examples, backbone, _PENALTY)
    by_member = torch.stack([left_out(rows, groups) for left_out in members], dim=1)
    scores = LeftOut(rows, by_member, rows >= 0).scores(task.head.weights[: len(members)])
    if task.classes.multi_label:
        margins, suggested = _against_tags(scores, examples.targets, examples.unchecked)
    else:
        margins, suggested = _against_class(scores, examples.targets)
    order = margins.argsort(descending=True, stable=True)
    return {
        row: Suspect(
            *described(examples, row),
            suggested=task.classes.text(suggested[row]),
            score=float((_STEEPNESS * margins[row]).sigmoid()),
        )
        for row in order[: top or int((margins > 0).sum())].tolist()
    }


def neighbours_of(
    suspects: Mapping[int, Suspect], examples: Examples, task: Task
) -> list[list[Neighbour]]:
    """Find the other examples that are nearest to each suspect."""
    if not suspects or not task.ridge_member:
        return []
    found = nearest(
        examples, task.ridge_member.ridge, examples.features[[*suspects]], _NEIGHBOURS + 1
    )
    return [
        [each for each in near if (each.id, each.label) != (own.id, own.label)][:_NEIGHBOURS]
        for own, near in zip(suspects.values(), found, strict=True)
    ]


def _groups(examples: Examples) -> Tensor:
    """A group that cannot be left out whole is judged image by image."""
    groups = examples.groups
    whole = ~torch.isin(groups, groups[~can_be_spared(examples)])
    return torch.where(whole, groups, groups.max() + 1 + torch.arange(len(groups)))


def _against_class(scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """How far the best other class leads each example's own, and which that is."""
    own = F.one_hot(targets, scores.shape[1]).bool()
    best, suggested = scores.masked_fill(own, -torch.inf).max(1)
    return best - scores[own], suggested


def _against_tags(scores: Tensor, targets: Tensor, unchecked: Tensor) -> tuple[Tensor, Tensor]:
    """How far the scores speak against each example's most doubtful tag, and the tags they give."""
    against = ((2 * scores - 1) * torch.where(targets, -1, 1)).masked_fill(unchecked, -torch.inf)
    worst = against.amax(1, keepdim=True)
    return worst[:, 0], targets ^ ((against > 0) | (against == worst))


def audit_page(name: str, suspects: Mapping[int, Suspect], examples: Examples, task: Task) -> bytes:
    """Make the page of `audit --report`. It is for sharing, so it shows no absolute path."""
    names = {origin.path: origin.name for its in examples.origins for origin in its[:1]}

    @cache
    def thumbnail(path: str | None, identity: str) -> str | None:
        picture = picture_of(path, identity, task.preprocessing)
        return inline_picture(picture) if picture else None

    shown = dict(islice(suspects.items(), _SUSPECTS))
    rows = list(zip(shown.values(), neighbours_of(shown, examples, task), strict=True))
    counts = {"suspects": len(suspects), "examples": len(examples)}
    return render("audit.html", task=name, rows=rows, names=names, thumbnail=thumbnail, **counts)
