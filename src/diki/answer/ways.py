"""The three ways to ask: by a task's name, with no hint, and among labels.

Each picks who answers for one image, from its frozen features alone. `scores` then runs that task.
Tasks with anchors go first, since the closeness of one without does not compare with theirs.
"""

from dataclasses import dataclass, replace

import torch

from diki.answer.question import Question
from diki.answer.scores import Answer, Route, scored
from diki.answer.tiebreak import tiebreak
from diki.data.preprocessing import Preprocessing
from diki.encode.encoder import Views
from diki.encode.features import Features


@dataclass(frozen=True)
class GatedImage:
    """One image, and what each task's gate says of it."""

    views: Views
    row: int
    closeness: dict[str, float]
    margin: dict[str, float]
    branch_weight: dict[str, float]

    def features(self, preprocessing: Preprocessing) -> Features:
        return self.views(preprocessing).frozen[[self.row]]

    @property
    def accepting(self) -> frozenset[str]:
        return frozenset(name for name, margin in self.margin.items() if margin >= 0)


def answer(question: Question, views: Views) -> list[Answer]:
    way = by_name if question.named else among_labels if question.gives_labels else without_hint
    routes = [way(question, image) for image in _through_gates(question, views)]
    return scored(question, views, routes)


def by_name(question: Question, image: GatedImage) -> Route:
    """The one task answers, with its branch fully on."""
    (name,) = question.tasks
    return Route(name, image.accepting)


def without_hint(question: Question, image: GatedImage) -> Route:
    """The closest task answers. If no gate accepts the image, the better class names decide."""
    anchored = _closest_with_anchors(question, image)
    if anchored and any(image.margin[name] >= 0 for name in question.anchors):
        return anchored
    other = _closest_without_anchors(question, image)
    if other and image.accepting:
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
        logits = (
            question.zero_shot(image.features(question.frozen_view).embedding)[0]
            - lead * question.untaught
        )
        within_reach = image.margin[name] >= -question.anchors[name].rules.reach
        if within_reach and not question.untaught[logits.argmax()]:
            return replace(anchored, usual_lead=lead)
    if (other := _closest_without_anchors(question, image)) and other.branch_weight:
        return other
    return Route(None, image.accepting)


def _through_gates(question: Question, views: Views) -> list[GatedImage]:
    found = torch.empty(len(views(question.frozen_view).frozen), 3, len(question.tasks))
    for column, task in enumerate(question.tasks.values()):
        found[:, :, column] = torch.stack(task.match(views(task.preprocessing).frozen), dim=1)
    return [
        GatedImage(views, row, *(dict(zip(question.tasks, x, strict=True)) for x in values))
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
        return Route(ranked[0], image.accepting)
    pair = sorted(ranked[:2])
    seen = [image.features(question.tasks[name].preprocessing) for name in pair]
    found = tiebreak(anchors[pair[0]], anchors[pair[1]], seen)
    scores = dict(zip(pair, found, strict=True))
    winner, rival = sorted(pair, key=lambda name: -question.placed(name, scores[name]).sum())
    return Route(winner, image.accepting, rival=rival, rival_scores=scores[rival])


def _closest_without_anchors(question: Question, image: GatedImage) -> Route | None:
    """On few images the authors' gate finds even its own far away, so it is never ruled out."""
    tasks = {name: task for name, task in question.tasks.items() if name not in question.anchors}
    if not tasks:
        return None
    possible = [n for n, task in tasks.items() if image.margin[n] >= 0 or not task.has_fitted_gate]
    closest = max(possible or tasks, key=image.closeness.__getitem__)
    return Route(closest, image.accepting, image.branch_weight[closest])


def _best_cosine_to_a_name(question: Question, route: Route, image: GatedImage) -> float:
    task = question.tasks[route.task or ""]
    return float((image.features(task.preprocessing).embedding @ task.classes.texts.T).max())
