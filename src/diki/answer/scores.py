"""The probability of each label, once it is known who answers."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from diki.answer.question import Question
from diki.data.preprocessing import Preprocessing
from diki.encode.encoder import Views
from diki.encode.features import Features
from diki.encode.passes import Adaptation


@dataclass(frozen=True)
class Route:
    """Who answers for one image."""

    task: str | None  # None: the frozen model
    accepting: frozenset[str]  # the tasks whose gate lets the image in
    branch_weight: float = 1.0
    usual_lead: float = 0.0  # taken off the zero-shot logits of labels that the task did not teach
    rival: str | None = None  # the task that lost a tiebreak
    rival_scores: Tensor | None = None  # the probability that its classes got there


@dataclass(frozen=True)
class Answer:
    route: Route
    probabilities: Tensor  # of the question's labels
    task: str | None  # whose label won: the route's, or its rival's
    view: Preprocessing  # that task's, or zero-shot's
    features: Features  # frozen, of this one image under that view
    embedding: Tensor  # under zero-shot's view
    familiar: bool  # by that task's gate; if the frozen model answered, by any
    rejected: bool  # the label is the one class of a task, and the image is not of that class
    novelty: float | None
    confidence: float  # as in the task's track record; 0 unless it stands behind the answer
    warnings: tuple[str, ...] = ()


def scored(question: Question, views: Views, routes: Sequence[Route]) -> list[Answer]:
    embeddings = views(question.frozen_view).frozen.embedding
    adapted = _adapted(question, views, routes)
    found, own = torch.zeros(2, len(routes), len(question.labels))
    for name, rows in _rows_by_task([route.task for route in routes]).items():
        features = views(_view(question, name)).frozen[rows].with_adapted(adapted[rows])
        its = [routes[row] for row in rows]
        found[rows], own[rows] = _probabilities(question, name, its, features, embeddings[rows])

    best = found.argmax(1)
    names = [_winner(question, *each) for each in zip(routes, best.tolist(), strict=True)]
    novelties, confidences = torch.zeros(2, len(routes))
    for name, rows in _rows_by_task(names).items():
        if name is not None:
            task = question.tasks[name]
            novelties[rows] = task.novelties(views(task.preprocessing).frozen[rows])
            stands = torch.tensor([name in routes[row].accepting for row in rows])
            stands &= own[rows].argmax(1) == best[rows]
            if task.track_record:
                stands &= question.placed(name, task.track_record.judged)[best[rows]]
            confidences[rows] = stands * task.classes.confidence(own[rows].minimum(found[rows]))

    def answer(row: int, name: str | None) -> Answer:
        route, view = routes[row], _view(question, name)
        rejected = _is_rejected(question, route, name, int(best[row]))
        return Answer(
            route=route,
            probabilities=found[row],
            task=name,
            view=view,
            features=views(view).frozen[[row]],
            embedding=embeddings[row],
            familiar=not rejected and (name in route.accepting if name else bool(route.accepting)),
            rejected=rejected,
            novelty=None if name is None else float(novelties[row]),
            confidence=float(confidences[row]),
        )

    return [answer(row, name) for row, name in enumerate(names)]


def _view(question: Question, name: str | None) -> Preprocessing:
    return question.frozen_view if name is None else question.tasks[name].preprocessing


def _adapted(question: Question, views: Views, routes: Sequence[Route]) -> Tensor:
    """Each image's embedding for its task. It takes a second pass only if a branch applies."""
    seen = [_view(question, route.task) for route in routes]
    adapted = torch.stack([views(view).frozen.embedding[row] for row, view in enumerate(seen)])
    requests = defaultdict(list)
    for row, route in enumerate(routes):
        if route.task and route.branch_weight and (branch := question.tasks[route.task].branch):
            requests[seen[row]].append(Adaptation(row, branch, route.branch_weight))
    for view, its in requests.items():
        adapted[[request.row for request in its]] = views(view).adapted(its)
    return adapted


def _is_rejected(question: Question, route: Route, name: str | None, label: int) -> bool:
    """A lone class has no rival to lose to, so it is given only through an open gate.

    That is the gate of the task that answered or, where its class won by its name, of any task
    that taught it.
    """
    if label not in question.lone_classes:
        return False
    teachers = {each for each, overlap in question.overlaps.items() if not overlap.others[label]}
    return route.accepting.isdisjoint({name} if name in teachers else teachers)


def _rows_by_task(names: Sequence[str | None]) -> dict[str | None, list[int]]:
    rows = defaultdict(list)
    for row, name in enumerate(names):
        rows[name].append(row)
    return rows


def _winner(question: Question, route: Route, label: int) -> str | None:
    """A rival that lost as a whole may still have the likeliest label."""
    if route.task and route.rival and question.overlaps[route.task].others[label]:
        return route.rival
    return route.task


def _probabilities(
    question: Question,
    name: str | None,
    routes: Sequence[Route],
    features: Features,
    embeddings: Tensor,
) -> tuple[Tensor, Tensor]:
    """Those of the labels, and those that the task would give them if it were asked by name."""
    if name is None:
        found = question.zero_shot(embeddings).softmax(1)
        return found, found
    weights = torch.tensor([route.branch_weight for route in routes])
    if on_labels := question.on_labels(name):
        found = on_labels.probabilities(features, weights)
        return found, found
    by_class = question.tasks[name].probabilities(features, weights)
    own = question.placed(name, by_class)
    if question.named:
        return own, own
    taught = torch.stack([_with_rival(question, *each) for each in zip(routes, own, strict=True)])
    if question.gives_labels and question.overlaps[name].others.any():
        return _with_other_labels(question, name, routes, embeddings, taught, own.sum(1, True)), own
    return taught * by_class.sum(1, keepdim=True), own  # a lone class's score is not 1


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
    embeddings: Tensor,
    taught: Tensor,
    asked_share: Tensor,
) -> Tensor:
    """The task's best label stands at its best zero-shot logit, and the others at their own.

    `asked_share` is the task's probability for those of its classes that are in the question.
    """
    others = question.overlaps[name].others
    logits = question.zero_shot(embeddings)
    usual = torch.tensor([route.usual_lead for route in routes])[:, None]
    leads = logits - usual - logits[:, ~others].amax(1, keepdim=True)
    # Other tasks have lost at the gate, unless the image is unfamiliar or of a class not asked for.
    settled = torch.tensor([bool(route.accepting) for route in routes])[:, None] * asked_share
    theirs = torch.where(question.untaught, 1, others * (1 - settled))
    theirs = theirs * leads.exp().clamp(max=question.anchors[name].rules.runner_up)
    odds = torch.maximum(taught / taught.amax(1, True), theirs)
    return odds / odds.sum(1, keepdim=True)
