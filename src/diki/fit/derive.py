"""A task from its examples. `learn` and `update` both end here.

The result depends on which examples there are, and not on their order or on how often each was
given. That is why teaching in steps gives the task that teaching at once gives.
"""

from dataclasses import replace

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
from diki.fit.head import fit_head, judged_classes
from diki.fit.outcome import LEAST_TO_HOLD_OUT, Accuracy, Outcome
from diki.fit.solve import DAMPING, PENALTY
from diki.fit.trust import novelty_of, track_record_of
from diki.task.base import MAX_DIGESTS, TRUST, Rules
from diki.task.examples import Examples, strata
from diki.task.ridge_task import OneClassTask, RidgeTask
from diki.task.shapes import Shapes


def derive(examples: Examples, backbone: Backbone) -> Outcome:
    depth = backbone.depth
    shares = _available(examples, head_shares(depth), gate_shares(depth))
    examples, is_first = _shuffled(examples)
    distinct = examples if is_first.all() else examples.take(is_first.nonzero()[:, 0])
    features, classes, targets = distinct.features, distinct.classes, distinct.targets
    grouping = find_groups(features, shares, targets, distinct.names, distinct.given_groups)
    distinct, tuning = replace(distinct, groups=grouping.groups), distinct.tuning

    head, left_out = fit_head(distinct, shares, backbone.scale)
    gated = (features, gate_shares(depth), strata(targets), grouping)
    anchors = draw_anchors(*gated)
    kept = replace(examples, groups=grouping.groups[is_first.cumsum(0) - 1]).trimmed()
    digests = torch.cat([kept.digests, kept.unkept, *([tuning.digests] if tuning else [])])
    task = (OneClassTask if classes.only_one else RidgeTask)(
        method=examples.method,
        classes=classes,
        images=len(examples),
        digests=digests[digests >= 0].unique()[:MAX_DIGESTS],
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
    accuracy, rows = None, left_out.rows
    if not classes.only_one and max(pictures) >= LEAST_TO_HOLD_OUT and len(rows):
        found, weights = head.calibrated(left_out.scores), once_each(grouping.groups[rows])
        accuracy = Accuracy.of(found, targets[rows], features.embedding[rows], classes, weights)
        accuracy = accuracy._replace(without_branch=int(left_out.unbranched.sum()), in_turns=True)
    notes = contradictions(distinct.digests, targets, distinct.names, grouping.twins)
    notes += _unjudged(distinct, pictures, accuracy)
    return Outcome(task, kept, accuracy, pictures, tuple(notes))


def _available(examples: Examples, wanted: Shares, fallback: Shares) -> Shares:
    """Examples that came from an older format have only the gate's parts."""
    return wanted if wanted.keys() <= examples.features.parts.keys() else fallback


def _shuffled(examples: Examples) -> tuple[Examples, Tensor]:
    """In an order that their hashes decide, and which rows are not a repeat of the row above."""
    keys = [
        (xxhash.xxh3_64_intdigest(str(digest).encode(), examples.seed), labels)
        for digest, labels in zip(
            examples.digests.tolist(), as_labels(examples.targets), strict=True
        )
    ]
    order = sorted(range(len(keys)), key=lambda row: (keys[row], examples.names[row]))
    is_first = [at == 0 or keys[row] != keys[order[at - 1]] for at, row in enumerate(order)]
    return examples.take(torch.tensor(order)), torch.tensor(is_first)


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
