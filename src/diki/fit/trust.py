"""What left-out answers say of how far a task can be trusted: its novelty and its track record."""

from dataclasses import replace

import torch
from torch import Tensor

from diki.data.groups import once_each
from diki.fit.gate import draw_anchors
from diki.fit.groups import find_groups
from diki.fit.head import MOST_LEFT_OUT, LeftOut, judged_classes, leave_out, solve_member
from diki.fit.novelty import fit_novelty
from diki.fit.outcome import is_right
from diki.task.examples import Examples
from diki.task.head import Head
from diki.task.novelty import Novelty
from diki.task.track_record import TrackRecord


def novelty_of(examples: Examples, head: Head, anchors: Tensor, left_out: LeftOut) -> Novelty:
    features, groups, member = examples.features, examples.groups, head.members["frozen"]
    sample = slice(None, None, len(left_out.rows) // MOST_LEFT_OUT + 1)
    rows, scores = left_out.rows[sample], left_out.frozen_scores[sample]
    if not len(rows):  # no group can be spared, so single images must do
        rows, groups = anchors, torch.arange(len(groups))
        scores = member(features[rows]) * head.boost
    return fit_novelty(features, member.ridge.shares, groups, anchors, rows, head.best(scores))


def track_record_of(examples: Examples, head: Head, left_out: LeftOut) -> TrackRecord:
    """An answer of tags counts only if every one of them can be checked."""
    left_out = left_out.only(~examples.unsaid[left_out.rows].any(1))
    classes, rows, found = examples.classes, left_out.rows, head.calibrated(left_out.scores)
    right = is_right(classes.chosen(found), examples.targets[rows])
    confidences = torch.zeros(len(rows)) if classes.only_one else classes.confidence(found)
    weights = once_each(examples.groups[rows])
    return TrackRecord(confidences, right, weights, judged_classes(examples))


def trust_from_anchors(anchors: Examples, head: Head) -> tuple[Novelty, TrackRecord]:
    """For a task that stored neither: its frozen member, fitted again to the anchors alone."""
    member, features, targets = head.members["frozen"], anchors.features, anchors.targets
    shares = {part: share for part, share in member.ridge.shares.items() if part in features.parts}
    grouping = find_groups(features, shares, targets, anchors.origins, anchors.given_groups)
    anchors = replace(anchors, groups=grouping.groups)
    solve = solve_member(anchors, shares, member.texts, member.name_weight)
    left_out = leave_out(anchors, solve, head.boost).sample
    head = replace(head, members={"frozen": replace(member, ridge=solve.ridge)})
    drawn = draw_anchors(features, shares, targets, grouping)
    return novelty_of(anchors, head, drawn, left_out), track_record_of(anchors, head, left_out)
