"""The probability of each label, once it is known who answers."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from diki.answer.question import Question
from diki.encode.encoder import Encoded
from diki.encode.features import Features
from diki.encode.passes import Adaptation


@dataclass(frozen=True)
class Route:
    """Who answers for one image."""

    task: str | None  # None: the frozen model
    familiar: bool
    branch_weight: float = 1.0
    usual_lead: float = 0.0  # taken off the zero-shot logits of labels that the task did not teach
    rival: str | None = None  # the task that lost a tiebreak
    rival_scores: Tensor | None = None  # the probability that its classes got there


@dataclass(frozen=True)
class Answer:
    route: Route
    probabilities: Tensor  # of the question's labels
    embedding: Tensor  # the frozen model's


def scored(question: Question, images: Encoded, routes: Sequence[Route]) -> list[Answer]:
    """An image takes a second pass only if a branch applies to it."""
    requests = [
        Adaptation(row, branch, route.branch_weight)
        for row, route in enumerate(routes)
        if route.task and route.branch_weight and (branch := question.tasks[route.task].branch)
    ]
    adapted = images.frozen.embedding.clone()
    if requests:
        adapted[[request.row for request in requests]] = images.adapted(requests)
    features = images.frozen.with_adapted(adapted)

    by_task = defaultdict(list)
    for row, route in enumerate(routes):
        by_task[route.task].append(row)
    found = torch.empty(len(routes), len(question.labels))
    for name, rows in by_task.items():
        found[rows] = _probabilities(question, name, [routes[row] for row in rows], features[rows])
    return [Answer(*each) for each in zip(routes, found, features.embedding, strict=True)]


def _probabilities(
    question: Question, name: str | None, routes: Sequence[Route], features: Features
) -> Tensor:
    if name is None:
        return question.zero_shot(features.embedding).softmax(1)
    weights = torch.tensor([route.branch_weight for route in routes])
    if on_labels := question.on_labels(name):
        return on_labels.probabilities(features, weights)
    own = question.placed(name, question.tasks[name].probabilities(features, weights))
    taught = torch.stack([_with_rival(question, *each) for each in zip(routes, own, strict=True)])
    if question.gives_labels and question.overlaps[name].others.any():
        return _with_other_labels(question, name, routes, features, taught, own.sum(1, True))
    return taught


def _with_rival(question: Question, route: Route, own: Tensor) -> Tensor:
    """The loser of a tiebreak keeps what it got there, and the winner shares out the rest."""
    if route.rival is not None and route.rival_scores is not None:
        rivals = question.placed(route.rival, route.rival_scores)
        own = (1 - route.rival_scores.sum()) * own + rivals
    return own / own.sum().clamp(min=1e-30)


def _with_other_labels(
    question: Question,
    name: str,
    routes: Sequence[Route],
    features: Features,
    taught: Tensor,
    asked_share: Tensor,
) -> Tensor:
    """The task's best label stands at its best zero-shot logit, and the others at their own.

    `asked_share` is the task's probability for those of its classes that are in the question.
    """
    others = question.overlaps[name].others
    logits = question.zero_shot(features.embedding)
    usual = torch.tensor([route.usual_lead for route in routes])[:, None]
    leads = logits - usual - logits[:, ~others].amax(1, keepdim=True)
    # Other tasks have lost at the gate, unless the image is unfamiliar or of a class not asked for.
    settled = torch.tensor([route.familiar for route in routes])[:, None] * asked_share
    theirs = torch.where(question.untaught, 1, others * (1 - settled))
    theirs = theirs * leads.exp().clamp(max=question.anchors[name].rules.runner_up)
    odds = torch.maximum(taught / taught.amax(1, True), theirs)
    return odds / odds.sum(1, keepdim=True)
