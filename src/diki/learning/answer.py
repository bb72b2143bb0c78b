"""Answer a question about images from tasks, in memory."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from diki.learning.encoding import Adaptation, Features, View
from diki.learning.question import Question
from diki.learning.routing import Route, route
from diki.learning.task import PaperTask, PlusTask, gated_cosines

_RUNNER_UP = 0.99  # the most odds that another label gets against the answer of a task


@dataclass(frozen=True)
class Answer:
    route: Route
    probabilities: Tensor  # of the question's labels


def answer(question: Question, view: View, routes: Sequence[Route] | None = None) -> list[Answer]:
    """One frozen pass for every image, and a second only for those that a branch applies to.

    `routes` overrules the gates, for the benchmark's variants.
    """
    routes = routes or route(question, view.frozen)
    requests = [
        Adaptation(row, branch, chosen.gate)
        for row, chosen in enumerate(routes)
        if chosen.task and chosen.gate and (branch := question.tasks[chosen.task].branch)
    ]
    adapted = view.frozen.embedding.clone()
    if requests:
        adapted[[request.row for request in requests]] = view.adapted(requests)

    by_task = defaultdict(list)
    for row, chosen in enumerate(routes):
        by_task[chosen.task].append(row)
    found = torch.empty(len(routes), len(question.labels))
    for rows in by_task.values():
        alike = [routes[row] for row in rows]
        found[rows] = probabilities(question, alike, view.frozen[rows], adapted[rows])
    return [Answer(*pair) for pair in zip(routes, found, strict=True)]


def probabilities(
    question: Question, routes: Sequence[Route], features: Features, adapted: Tensor
) -> Tensor:
    """(images, labels), for images that all go to the same task or all to the frozen model."""
    name = routes[0].task
    if name is None:
        return question.zero_shot(features.embedding).softmax(1)
    task = question.tasks[name]
    if isinstance(task, PaperTask):
        return _of_paper_task(question, name, task, routes, adapted)
    return _of_plus_task(question, name, task, routes, features, adapted)


def _of_paper_task(
    question: Question, name: str, task: PaperTask, routes: Sequence[Route], adapted: Tensor
) -> Tensor:
    gates = torch.tensor([r.gate if r.text_gate is None else r.text_gate for r in routes])
    texts = question.gated_texts(name, task) if question.open else task.gated_texts
    found = (question.backbone.scale * gated_cosines(adapted, texts, gates)).softmax(1)
    return found if question.open else _placed(question, name, found)


def _of_plus_task(
    question: Question,
    name: str,
    task: PlusTask,
    routes: Sequence[Route],
    features: Features,
    adapted: Tensor,
) -> Tensor:
    own = _placed(question, name, task.probabilities(features, adapted))
    rows = []
    for chosen, found in zip(routes, own, strict=True):
        if chosen.rival is not None and chosen.rival_scores is not None:
            rivals = _placed(question, chosen.rival, chosen.rival_scores[None])[0]
            found = (1 - chosen.rival_scores.sum()) * found + rivals
        rows.append(found / found.sum().clamp(min=1e-30))
    taught = torch.stack(rows)
    if question.open and question.overlaps[name].others.any():
        return _among_other_labels(question, name, routes, features, taught, own.sum(1, True))
    return taught


def _among_other_labels(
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
    handicaps = torch.tensor([chosen.handicap for chosen in routes])[:, None]
    leads = logits - handicaps - logits[:, ~others].amax(1, keepdim=True)
    # Other tasks have lost at the gate, unless the image is unfamiliar or of a class not asked for.
    settled = torch.tensor([chosen.familiar for chosen in routes])[:, None] * asked_share
    theirs = torch.where(question.untaught, 1, others * (1 - settled))
    odds = torch.maximum(taught / taught.amax(1, True), theirs * leads.exp().clamp(max=_RUNNER_UP))
    return odds / odds.sum(1, keepdim=True)


def _placed(question: Question, name: str, by_class: Tensor) -> Tensor:
    """A task's values for its classes, moved to the question's labels; the others get 0."""
    overlap = question.overlaps[name]
    placed = by_class.new_zeros(len(by_class), len(question.labels))
    placed[:, overlap.labels] = by_class[:, overlap.classes]
    return placed
