"""The three ways to ask: by a task's name, with no hint, and among labels.

Each picks who answers for every image, from its frozen features alone. `scores` then runs that
task. Tasks with anchors go first, since the closeness of one without does not compare with theirs.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from diki.answer.question import Question
from diki.answer.scores import Answer, Route, scored
from diki.answer.tiebreak import tiebreak
from diki.encode.encoder import Encoded
from diki.encode.features import Features


class _Match(NamedTuple):
    """One gate's word on one image."""

    closeness: float
    margin: float
    branch_weight: float


_Matches = dict[str, _Match]  # by task


def answer(question: Question, images: Encoded) -> list[Answer]:
    way = by_name if question.named else among_labels if question.gives_labels else without_hint
    features = images.frozen
    columns = {
        name: torch.stack(task.match(features), dim=1).tolist()
        for name, task in question.tasks.items()
    }
    routes = [
        way(
            question,
            features[[row]],
            {name: _Match(*found[row]) for name, found in columns.items()},
        )
        for row in range(len(features))
    ]
    return scored(question, images, routes)


def by_name(question: Question, image: Features, matches: _Matches) -> Route:
    """The one task answers, with its branch fully on."""
    (name,) = question.tasks
    return Route(name, _is_familiar(matches))


def without_hint(question: Question, image: Features, matches: _Matches) -> Route:
    """The closest task answers. If no gate accepts the image, the better class names do."""
    first, second = (
        _closest_with_anchors(question, image, matches),
        _closest_other(question, matches),
    )
    if first is None or second is None:
        return next(filter(None, (first, second)))
    if any(matches[name].margin >= 0 for name in question.anchors):
        return first
    if second.familiar or _best_cosine(question, second, image) > _best_cosine(
        question, first, image
    ):
        return second
    return first


def among_labels(question: Question, image: Features, matches: _Matches) -> Route:
    """The closest task that taught one of the labels answers if it has a claim, else zero-shot.

    It has one when zero-shot picks a taught label, or when its gate is open and the best untaught
    label leads by no more than it does on the task's own images.
    """
    if (first := _closest_with_anchors(question, image, matches)) and first.task:
        margin = matches[first.task].margin
        lead = question.usual_lead(first.task) if margin >= 0 else 0.0
        best = (question.zero_shot(image.embedding)[0] - lead * question.untaught).argmax()
        if not question.untaught[best] and margin >= -question.anchors[first.task].rules.reach:
            return replace(first, usual_lead=lead)
    if (second := _closest_other(question, matches)) and second.branch_weight:
        return second
    return Route(None, _is_familiar(matches))


def _closest_with_anchors(question: Question, image: Features, matches: _Matches) -> Route | None:
    """Of those that taught one of the labels. Two that are about as close go into a tiebreak."""
    candidates = question.anchors.keys() & question.overlaps.keys()
    ranked = sorted(candidates, key=lambda name: (-matches[name].closeness, name))
    if not ranked:
        return None
    closest, familiar = ranked[0], _is_familiar(matches)
    gaps = [matches[closest].closeness - matches[name].closeness for name in ranked[1:2]]
    if not any(gap < question.anchors[closest].rules.contested for gap in gaps):
        return Route(closest, familiar)
    pair = sorted(ranked[:2])
    found = tiebreak(question.anchors[pair[0]], question.anchors[pair[1]], image)
    scores: dict[str, Tensor] = dict(zip(pair, found, strict=True))
    winner, rival = sorted(pair, key=lambda name: -question.placed(name, scores[name]).sum())
    return Route(winner, familiar, rival=rival, rival_scores=scores[rival])


def _closest_other(question: Question, matches: _Matches) -> Route | None:
    others = [name for name in matches if name not in question.anchors]
    if not others:
        return None
    closest = max(others, key=lambda name: matches[name].closeness)
    return Route(closest, _is_familiar(matches), matches[closest].branch_weight)


def _is_familiar(matches: _Matches) -> bool:
    return any(match.margin >= 0 for match in matches.values())


def _best_cosine(question: Question, route: Route, image: Features) -> float:
    return float((image.embedding @ question.tasks[route.task or ""].classes.texts.T).max())
