"""A task from its examples. `learn` and `update` both end here.

The result depends on which examples there are, and not on their order or on how often each was
given. That is why teaching in steps gives the task that teaching at once gives.
"""

from dataclasses import replace

import torch
import xxhash
from torch import Tensor

from diki.backbone.model import Backbone
from diki.encode.features import Shares, gate_shares, head_shares
from diki.errors import listed
from diki.fit.copies import find_groups, pictures_per_class
from diki.fit.gate import fit_gate
from diki.fit.head import LeftOut, fit_head
from diki.fit.outcome import LEAST_TO_HOLD_OUT, Accuracy, Outcome
from diki.task.base import MAX_DIGESTS, Rules
from diki.task.examples import Examples, example_id
from diki.task.ridge_task import RidgeTask


def derive(examples: Examples, backbone: Backbone) -> Outcome:
    depth = backbone.image.shape.depth
    shares = _available(examples, head_shares(depth), gate_shares(depth))
    examples, is_first = _shuffled(examples)
    distinct = examples if is_first.all() else examples.take(is_first.nonzero()[:, 0])
    groups = find_groups(distinct.features, shares, distinct.targets)
    distinct = replace(distinct, groups=groups)
    classes, targets, tuning = distinct.classes, distinct.targets, distinct.tuning

    head, left_out = fit_head(distinct, shares, backbone.scale)
    gate = fit_gate(distinct.features, gate_shares(depth), targets, groups, classes.texts)
    kept = replace(examples, groups=groups[is_first.cumsum(0) - 1]).trimmed()
    digests = torch.cat([kept.digests, kept.unkept, *([tuning.digests] if tuning else [])])
    task = RidgeTask(
        method=examples.method,
        classes=classes,
        images=len(examples),
        digests=digests[digests >= 0].unique()[:MAX_DIGESTS],
        branch=tuning.branch if tuning else None,
        gate=gate,
        head=head,
        rules=Rules(),
    )
    pictures = pictures_per_class(targets, groups).tolist()
    enough = max(pictures) >= LEAST_TO_HOLD_OUT and len(left_out.rows)
    accuracy = _accuracy(distinct, left_out) if enough else None
    return Outcome(task, kept, accuracy, pictures, _contradictions(distinct))


def _available(examples: Examples, wanted: Shares, fallback: Shares) -> Shares:
    """Examples that came from an older format have only the gate's parts."""
    return wanted if wanted.keys() <= examples.features.parts.keys() else fallback


def _shuffled(examples: Examples) -> tuple[Examples, Tensor]:
    """In an order that their hashes decide, and which rows are not a repeat of the row above."""
    keys = [
        (xxhash.xxh3_64_intdigest(str(digest).encode(), examples.seed), target)
        for digest, target in zip(examples.digests.tolist(), examples.targets.tolist(), strict=True)
    ]
    order = sorted(range(len(keys)), key=lambda row: (keys[row], examples.names[row]))
    is_first = [at == 0 or keys[row] != keys[order[at - 1]] for at, row in enumerate(order)]
    return examples.take(torch.tensor(order)), torch.tensor(is_first)


def _accuracy(examples: Examples, left_out: LeftOut) -> Accuracy:
    """A class is judged on the examples that the branch never saw, if it has any.

    Those are a fifth of an old class and all of a new one, so each class is weighted by its size.
    """
    truths = examples.targets[left_out.rows]
    judged = left_out.whole | ~torch.isin(truths, truths[left_out.whole])
    counted = truths[judged]
    weights = truths.bincount().double()[counted] / counted.bincount()[counted]
    embeddings = examples.features.embedding[left_out.rows[judged]]
    guesses = left_out.scores[judged].argmax(1)
    return Accuracy.of(guesses, counted, embeddings, examples.classes, weights)


def _contradictions(distinct: Examples) -> tuple[str, ...]:
    """Each picture has one row for each of its labels, and those lie together."""
    rows = (distinct.digests[1:] == distinct.digests[:-1]).nonzero()[:, 0].tolist()
    if not rows:
        return ()
    names = [(*distinct.names[row], example_id(int(distinct.digests[row])))[0] for row in rows]
    return (
        f"These pictures are there under more than one label: {listed(sorted(set(names)), 5)}. "
        "Update the task with each under its right label alone.",
    )
