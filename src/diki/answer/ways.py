"""The three ways to ask: by a task's name, with no hint, and among labels.

Each picks who answers for one image, from its frozen features alone. `scores` then runs that task.
Tasks with anchors go first, since the closeness of one without does not compare with theirs.
"""

from dataclasses import dataclass, replace

import torch

from diki.answer.question import Question
from diki.answer.scores import Answer, Route, scored
from diki.answer.tiebreak import tiebreak
from diki.encode.encoder import Encoded
from diki.encode.features import Features


@dataclass(frozen=True)
class GatedImage:
    """One image's features, and what each task's gate says of it."""

    features: Features
    closeness: dict[str, float]
    margin: dict[str, float]
    branch_weight: dict[str, float]

    @property
    def familiar(self) -> bool:
        return any(margin >= 0 for margin in self.margin.values())


def answer(question: Question, images: Encoded) -> list[Answer]:
    way = by_name if question.named else among_labels if question.gives_labels else without_hint
    routes = [way(question, image) for image in _through_gates(question, images.frozen)]
    return scored(question, images, routes)


def by_name(question: Question, image: GatedImage) -> Route:
    """The one task answers, with its branch fully on."""
    (name,) = question.tasks
    return Route(name, image.familiar)


def without_hint(question: Question, image: GatedImage) -> Route:
    """The closest task answers. If no gate accepts the image, the better class names decide."""
    anchored = _closest_with_anchors(question, image)
    if anchored and any(image.margin[name] >= 0 for name in question.anchors):
        return anchored
    other = _closest_without_anchors(question, image)
    if other and image.familiar:
        return other
    routes = filter(None, (anchored, other))
    return max(routes, key=lambda route: _best_cosine_to_a_name(question, route, image))


def among_labels(question: Question, image: GatedImage) -> Route:
    """The closest task that taught one of the labels answers if it has a claim, else zero-shot.

    It has one when zero-shot picks a taught label, or when its gate is open and the best untaught
    label leads by no more than it does on the task's own images.
    """
    if (anchored := _closest_with_anchors(question, image)) and (name := anchored.task):
        lead = question.usual_lead(name) if image.margin[name] >= 0 else 0.0
        logits = question.zero_shot(image.features.embedding)[0] - lead * question.untaught
        within_reach = image.margin[name] >= -question.anchors[name].rules.reach
        if within_reach and not question.untaught[logits.argmax()]:
            return replace(anchored, usual_lead=lead)
    if (other := _closest_without_anchors(question, image)) and other.branch_weight:
        return other
    return Route(None, image.familiar)


def _through_gates(question: Question, features: Features) -> list[GatedImage]:
    found = torch.empty(len(features), 3, len(question.tasks))
    for column, task in enumerate(question.tasks.values()):
        found[:, :, column] = torch.stack(task.match(features), dim=1)
    return [
        GatedImage(features[[row]], *(dict(zip(question.tasks, x, strict=True)) for x in values))
        for row, values in enumerate(found.tolist())
    ]


def _closest_with_anchors(question: Question, image: GatedImage) -> Route | None:
    """Of those that taught one of the labels. Two that are about as close go into a tiebreak."""
    anchors, closeness = question.anchors, image.closeness
    ranked = sorted(anchors.keys() & question.overlaps, key=lambda name: (-closeness[name], name))
    if not ranked:
        return None
    least = closeness[ranked[0]] - anchors[ranked[0]].rules.contested
    if len(ranked) == 1 or closeness[ranked[1]] <= least:
        return Route(ranked[0], image.familiar)
    pair = sorted(ranked[:2])
    found = tiebreak(anchors[pair[0]], anchors[pair[1]], image.features)
    scores = dict(zip(pair, found, strict=True))
    winner, rival = sorted(pair, key=lambda name: -question.placed(name, scores[name]).sum())
    return Route(winner, image.familiar, rival=rival, rival_scores=scores[rival])


def _closest_without_anchors(question: Question, image: GatedImage) -> Route | None:
    """On few images the authors' gate finds even its own far away, so it is never ruled out."""
    tasks = {name: task for name, task in question.tasks.items() if name not in question.anchors}
    if not tasks:
        return None
    possible = [n for n, task in tasks.items() if image.margin[n] >= 0 or not task.has_fitted_gate]
    closest = max(possible or tasks, key=image.closeness.__getitem__)
    return Route(closest, image.familiar, image.branch_weight[closest])


def _best_cosine_to_a_name(question: Question, route: Route, image: GatedImage) -> float:
    texts = question.tasks[route.task or ""].classes.texts
    return float((image.features.embedding @ texts.T).max())
