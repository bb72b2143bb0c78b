"""The probability of each label, once `routing` has picked who answers."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from diki.backbone.encoder import Adaptation, Features, PatchesOf, Views
from diki.data.images import Preprocessing
from diki.model.inspection import Inspected
from diki.model.question import Question
from diki.model.routing import Route, routes_for


@dataclass(frozen=True)
class Answer:
    route: Route
    probabilities: Tensor  # of the question's labels
    task: str | None  # whose label won: the route's, or its rival's
    view: Preprocessing  # that task's, or zero-shot's
    features: Features  # frozen, of this one image under that view
    embedding: Tensor  # under zero-shot's view
    familiar: bool  # by that task's gate; if the frozen model answered, by any
    rejected: bool  # the label is the lone or good class of a task that did not pass the image
    novelty: float | None
    confidence: float  # as in the task's track record; 0 where that record says nothing
    inspected: Inspected | None = None  # if that task inspects
    warnings: tuple[str, ...] = ()


def answer(question: Question, views: Views, patches: PatchesOf | None = None) -> list[Answer]:
    """Answer for some encoded images. Each task runs once, on the images that are routed to it."""
    routes = routes_for(question, views)
    embeddings = views(question.frozen_view).frozen.embedding
    adapted = _adapted(question, views, routes)
    found, own = torch.zeros(2, len(routes), len(question.labels))
    novelties, inspected = torch.zeros(len(routes)), dict[int, Inspected]()
    for name, rows in _rows_by_task([route.task for route in routes]).items():
        if name is None:
            found[rows] = question.zero_shot(embeddings[rows]).softmax(1)
            continue
        its = [routes[row] for row in rows]
        margins, weights = torch.tensor([(it.margin, it.branch_weight) for it in its]).T
        through = torch.stack([adapted[row] for row in rows])
        features = views(question.view(name)).frozen[rows].with_adapted(through, weights)
        if (task := question.scorer(name)).inspection:
            assert patches
            for at, row in enumerate(rows):
                frame = patches(row, task.inspection.patches.reader, task.preprocessing)
                inspected[row] = task.inspect(features[[at]], margins[[at]], frame)
            by_class = torch.cat([inspected[row].probabilities for row in rows])
            novelties[rows] = torch.cat([inspected[row].novelty for row in rows])
        else:
            by_class, novelties[rows] = task.answer(features, margins)
        found[rows], own[rows] = _over_labels(question, name, its, by_class, embeddings[rows])

    is_known = [bool(route.accepting) for route in routes]
    routes = [_after_inspection(question, it, inspected.get(row)) for row, it in enumerate(routes)]
    labels = found.argmax(1)
    names = [_winner(question, *each) for each in zip(routes, labels.tolist(), strict=True)]
    confidences = torch.zeros(len(routes))
    for name, rows in _rows_by_task(names).items():
        if name is None:
            continue
        task = question.tasks[name]
        if taken := [row for row in rows if routes[row].task != name]:  # from the route's task
            novelties[taken] = task.novelties(views(task.preprocessing).frozen[taken])
        is_backed = torch.tensor([name in routes[row].accepting for row in rows])
        is_backed &= own[rows].argmax(1) == labels[rows]
        if task.record:
            is_backed &= question.placed(name, task.record.judged)[labels[rows]]
        confidences[rows] = is_backed * task.classes.confidence(own[rows].minimum(found[rows]))

    def one(row: int, name: str | None, label: int) -> Answer:
        route, view = routes[row], question.view(name)
        its = inspected.get(row) if name == route.task else None
        is_flagged = its is not None and bool(its.novelty > 1)
        rejected = _is_rejected(question, route, name, label, is_flagged)
        return Answer(
            route=route,
            probabilities=found[row],
            task=name,
            view=view,
            features=views(view).frozen[row : row + 1],
            embedding=embeddings[row],
            familiar=not rejected and (name in route.accepting if name else is_known[row]),
            rejected=rejected,
            novelty=float(novelties[row]) if name else None,
            confidence=0.0 if rejected else float(confidences[row]),
            inspected=its,
        )

    return list(map(one, range(len(routes)), names, labels.tolist()))


def _after_inspection(question: Question, route: Route, inspected: Inspected | None) -> Route:
    """A task that inspects accepts an image by its patches, and so only if it has looked."""
    accepting = {name for name in route.accepting if not question.tasks[name].inspection}
    if route.task and inspected and inspected.familiar:
        accepting.add(route.task)
    return replace(route, accepting=frozenset(accepting))


def _adapted(question: Question, views: Views, routes: Sequence[Route]) -> dict[int, Tensor]:
    """Give each image's features through its task's branch, or else its frozen embedding."""
    adapted, requests = {}, defaultdict(list)
    for row, route in enumerate(routes):
        view = question.view(route.task)
        adapted[row] = views(view).frozen.embedding[row]
        if route.task and route.branch_weight and (branch := question.tasks[route.task].branch):
            requests[view, branch.layout].append(Adaptation(row, branch, route.branch_weight))
    for (view, _), its in requests.items():
        adapted.update(zip((each.row for each in its), views(view).adapted(its), strict=True))
    return adapted


def _over_labels(
    question: Question, name: str, routes: Sequence[Route], by_class: Tensor, embeddings: Tensor
) -> tuple[Tensor, Tensor]:
    """Spread a task's probabilities over the labels: among all others, and as if it were named."""
    if question.gives_labels and question.tasks[name].scores_any_label:
        return by_class, by_class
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
    theirs = theirs * leads.exp().clamp(max=question.tasks[name].rules.most_other_odds)
    odds = torch.maximum(taught / taught.amax(1, True), theirs)
    return odds / odds.sum(1, keepdim=True)


def _winner(question: Question, route: Route, label: int) -> str | None:
    """A rival that lost as a whole may still have the likeliest label."""
    if route.task and route.rival and question.overlaps[route.task].others[label]:
        return route.rival
    return route.task


def _is_rejected(
    question: Question, route: Route, name: str | None, label: int, is_flagged: bool
) -> bool:
    """A lone or good class is given only through an open gate, and never to a flagged frame.

    That is the gate of the task that answered or, where its class won by its name, of any task
    that taught it.
    """
    if label not in question.good_labels:
        return False
    teachers = {each for each, overlap in question.overlaps.items() if not overlap.others[label]}
    return is_flagged or route.accepting.isdisjoint({name} if name in teachers else teachers)


def _rows_by_task(names: Sequence[str | None]) -> dict[str | None, list[int]]:
    rows = defaultdict(list)
    for row, name in enumerate(names):
        rows[name].append(row)
    return rows
