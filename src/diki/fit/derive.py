"""A task from its examples. `learn` and `update` both end here.

The result depends on which examples there are, and not on their order or on how often each was
given. That is why teaching in steps gives the task that teaching at once gives.
"""

from dataclasses import replace
from itertools import pairwise

import torch
import xxhash
from torch import Tensor

from diki.backbone.model import Backbone
from diki.data.decoded_set import as_labels
from diki.data.groups import once_each
from diki.encode.features import Shares, gate_shares, head_shares
from diki.errors import listed
from diki.fit.gate import draw_anchors, fit_gate
from diki.fit.groups import contradictions, count_by_class, find_groups
from diki.fit.head import LeftOut, fit_head, judged_classes
from diki.fit.outcome import LEAST_TO_HOLD_OUT, Accuracy, LeftOutAnswers, Outcome, recalls_of
from diki.fit.solve import DAMPING, PENALTY
from diki.fit.trust import novelty_of, track_record_of
from diki.task.base import TRUST, Rules
from diki.task.examples import Examples, check_count, strata
from diki.task.head import Head
from diki.task.ridge_task import OneClassTask, RidgeTask
from diki.task.shapes import Shapes


def derive(examples: Examples, backbone: Backbone) -> Outcome:
    check_count(len(examples))
    depth = backbone.depth
    shares = _available(examples, head_shares(depth), gate_shares(depth))
    examples, firsts = _shuffled(examples)
    distinct = examples.take(slice(int(firsts.max()) + 1))
    features, classes, targets = distinct.features, distinct.classes, distinct.targets
    grouping = find_groups(features, shares, targets, distinct.origins, distinct.given_groups)
    distinct, tuning = replace(distinct, groups=grouping.groups), distinct.tuning

    head, all_left_out = fit_head(distinct, shares, backbone.scale)
    left_out = all_left_out.sample
    gated = (features, gate_shares(depth), strata(targets), grouping)
    anchors = draw_anchors(*gated)
    kept = replace(examples, groups=grouping.groups[firsts])
    digests = torch.cat([kept.digests, kept.unkept, *([tuning.digests] if tuning else [])])
    task = (OneClassTask if classes.only_one else RidgeTask)(
        method=examples.method,
        classes=classes,
        images=len(examples),
        digests=digests[digests >= 0].unique(),
        preprocessing=examples.preprocessing,
        branch=tuning.branch if tuning else None,
        novelty=novelty_of(distinct, head, anchors, left_out),
        track_record=track_record_of(distinct, head, left_out),
        shapes=Shapes.of(kept.sizes),
        trust=TRUST,
        gate=fit_gate(*gated, anchors, classes.texts),
        head=head,
        rules=Rules(PENALTY, DAMPING),
    )
    pictures = count_by_class(targets, grouping.pictures).tolist()
    accuracy = None
    if not classes.only_one and max(pictures) >= LEAST_TO_HOLD_OUT and len(left_out.rows):
        accuracy = _accuracy(distinct, head, all_left_out)
    notes = contradictions(distinct.digests, targets, distinct.origins, grouping.twins)
    notes += _unjudged(distinct, pictures, accuracy)
    answers = None if classes.only_one else _answers(task, distinct, anchors, all_left_out)
    return Outcome(task, kept, accuracy, pictures, tuple(notes), answers)


def _accuracy(examples: Examples, head: Head, left_out: LeftOut) -> Accuracy:
    classes, sample = examples.classes, left_out.sample
    judged = examples.take(sample.rows)
    found, weights = head.calibrated(sample.scores), once_each(judged.groups)
    accuracy = Accuracy.of(
        found, judged.targets, judged.features.embedding, classes, weights, judged.unsaid
    )
    answers, rows = classes.chosen(head.calibrated(left_out.scores)), left_out.rows
    return accuracy._replace(
        recalls=recalls_of(
            answers, examples.targets[rows], once_each(examples.groups[rows]), classes
        ),
        without_branch=int(sample.unbranched.sum()),
        in_turns=True,
    )


def _answers(
    task: RidgeTask, examples: Examples, anchors: Tensor, left_out: LeftOut
) -> LeftOutAnswers:
    rows, gate = left_out.rows, task.gate
    features = examples.features.only(gate.shares)[rows].to(torch.float32)
    closeness = gate.closeness(features, examples.groups[rows, None] == examples.groups[anchors])
    found = task.head.calibrated(left_out.scores)
    return LeftOutAnswers(examples.digests[rows], found, closeness >= gate.threshold)


def _available(examples: Examples, wanted: Shares, fallback: Shares) -> Shares:
    """Examples that came from an older format have only the gate's parts."""
    return wanted if wanted.keys() <= examples.features.parts.keys() else fallback


def _shuffled(examples: Examples) -> tuple[Examples, Tensor]:
    """In an order that their hashes decide, with repeats last; and each row's first occurrence."""
    keys = [
        (xxhash.xxh3_64_intdigest(str(digest).encode(), examples.seed), labels)
        for digest, labels in zip(
            examples.digests.tolist(), as_labels(examples.targets), strict=True
        )
    ]
    order = sorted(range(len(keys)), key=lambda row: (keys[row], examples.origins[row]))
    is_repeat = torch.tensor([False, *(keys[a] == keys[b] for a, b in pairwise(order))])
    moved = is_repeat.argsort(stable=True)
    return examples.take(torch.tensor(order)[moved]), ((~is_repeat).cumsum(0) - 1)[moved]


def _unjudged(distinct: Examples, pictures: list[int], accuracy: Accuracy | None) -> list[str]:
    if accuracy is None or distinct.classes.multi_label:
        return []
    counted = zip(distinct.classes.names, judged_classes(distinct).tolist(), pictures, strict=True)
    if lone := [name for name, judged, pictures in counted if not judged and pictures > 1]:
        return [
            "The accuracy leaves out these classes, and --min-accuracy accepts none of them, since "
            f"each lies in one group: {listed(lone)}."
        ]
    return []
