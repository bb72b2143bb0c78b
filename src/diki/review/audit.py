"""Wrong labels: the examples that the others, taken together, speak against."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from diki.fit.head import can_be_spared, solve_member
from diki.results import Neighbour, Suspect
from diki.review.neighbours import described, label_text, nearest
from diki.task.base import Task
from diki.task.examples import Examples

_PENALTY = 0.8  # stiffer than the head's, so that wrong labels do not vouch for each other
_STEEPNESS = 4.0  # from a margin to a score
_NEIGHBOURS = 4


def audit(task: Task, examples: Examples, top: int | None) -> dict[int, Suspect]:
    """By row, the likeliest first."""
    if task.classes.only_one or not (member := task.member) or len(examples) < 2:
        return {}
    shares = member.ridge.shares
    solve = solve_member(examples, shares, member.texts, member.name_weight, _PENALTY)
    scores = solve.left_out(torch.arange(len(examples)), _groups(examples))
    if task.classes.multi_label:
        margins, suggested = _against_tags(scores, examples.targets, examples.unsaid)
    else:
        margins, suggested = _against_class(scores, examples.targets)
    order = margins.argsort(descending=True, stable=True)
    return {
        row: Suspect(
            *described(examples, row),
            suggested=label_text(task.classes, suggested[row]),
            score=float((_STEEPNESS * margins[row]).sigmoid()),
        )
        for row in order[: top or int((margins > 0).sum())].tolist()
    }


def neighbours_of(
    suspects: Mapping[int, Suspect], examples: Examples, task: Task
) -> list[list[Neighbour]]:
    """The other examples nearest to each."""
    if not suspects or not task.member:
        return []
    found = nearest(examples, task.member.ridge, examples.features[[*suspects]], _NEIGHBOURS + 1)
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


def _against_tags(scores: Tensor, targets: Tensor, unsaid: Tensor) -> tuple[Tensor, Tensor]:
    """The same for each example's most doubtful tag, present against absent."""
    against = ((2 * scores - 1) * torch.where(targets, -1, 1)).masked_fill(unsaid, -torch.inf)
    worst = against.amax(1, keepdim=True)
    return worst[:, 0], targets ^ ((against > 0) | (against == worst))
