"""Who answers for an image: one of the tasks, or the frozen model.

There are three ways to ask: by a task's name, with no hint, and among labels. Each picks from the
image's frozen features alone, and `answers` then runs the task that was picked.

Nothing here asks which method a task has. It goes by what every task states: its gate's `Match`,
`precedence`, `vetoes` and anchors, its `Rules`, and whether it `scores_any_label`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from diki.backbone.encoder import Features, Views
from diki.data.images import Preprocessing
from diki.model.question import Question
from diki.model.ridge import Ridge, Solve
from diki.model.task import Task

# A pair's ridge is kept for as long as both tasks are. There is no lock: at worst, two threads
# each fit the same ridge once.
_ridges: WeakKeyDictionary[Task, WeakKeyDictionary[Task, Ridge]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Route:
    task: str | None  # None: the frozen model
    accepting: frozenset[str]  # the tasks whose gate lets the image in
    margin: float = 0.0  # at the gate of `task`
    branch_weight: float = 1.0
    usual_lead: float = 0.0  # taken off the zero-shot logits of labels that the task did not teach
    rival: str | None = None  # the task that lost a tiebreak
    rival_scores: Tensor | None = None  # the probability that its classes got there


@dataclass(frozen=True)
class GatedImage:
    """One image, and what each task's gate says of it."""

    views: Views
    row: int
    closeness: dict[str, float]
    margin: dict[str, float]
    branch_weight: dict[str, float]

    def features(self, preprocessing: Preprocessing) -> Features:
        return self.views(preprocessing).frozen[self.row : self.row + 1]

    @cached_property
    def accepting(self) -> frozenset[str]:
        return frozenset(name for name, margin in self.margin.items() if margin >= 0)

    def route(self, name: str) -> Route:
        return Route(name, self.accepting, self.margin[name], self.branch_weight[name])


def routes_for(question: Question, views: Views) -> list[Route]:
    """Put the images through every gate, once, and pick who answers for each."""
    found = torch.empty(len(views(question.frozen_view).frozen), 3, len(question.tasks))
    for column, task in enumerate(question.tasks.values()):
        found[:, :, column] = torch.stack(task.match(views(task.preprocessing).frozen), dim=1)
    images = (
        GatedImage(views, row, *(dict(zip(question.tasks, x, strict=True)) for x in values))
        for row, values in enumerate(found.tolist())
    )
    way = by_name if question.named else among_labels if question.gives_labels else without_hint
    return [way(question, image) for image in images]


def by_name(question: Question, image: GatedImage) -> Route:
    """The one task answers, with its branch fully on."""
    (name,) = question.tasks
    return Route(name, image.accepting, image.margin[name])


def without_hint(question: Question, image: GatedImage) -> Route:
    """The closest task answers. If no gate accepts the image, the better class names decide."""
    for names in question.tiers:
        if image.accepting.intersection(names):
            return _closest(question, image, names)

    def best_cosine_to_a_name(route: Route) -> float:
        task = question.tasks[route.task or ""]
        return float((image.features(task.preprocessing).embedding @ task.classes.texts.T).max())

    routes = (_closest(question, image, names) for names in question.tiers)
    return max(routes, key=best_cosine_to_a_name)


def among_labels(question: Question, image: GatedImage) -> Route:
    """The closest task answers if it can score the label that zero-shot picks. Else zero-shot does.

    Where the task's gate is open, untaught labels first lose the lead that they have even on the
    task's own images. An image far outside the gate is left to zero-shot in any case.
    """
    for names in question.tiers:
        route = _closest(question, image, names)
        task = question.tasks[name := route.task or ""]
        if route.margin < -task.rules.zero_shot_margin or not route.branch_weight:
            continue
        lead = question.usual_lead(name) if route.margin >= 0 else 0.0
        logits = question.zero_shot(image.features(question.frozen_view).embedding)[0]
        pick = (logits - lead * question.untaught).argmax()
        if task.scores_any_label or not question.untaught[pick]:
            return replace(route, usual_lead=lead)
    return Route(None, image.accepting)


def _closest(question: Question, image: GatedImage, names: Sequence[str]) -> Route:
    """Pick the closest task of one tier. Two that are about as close go into a tiebreak."""
    tasks, closeness = question.tasks, image.closeness
    running = [name for name in names if name in image.accepting or not tasks[name].gate.vetoes]
    first, *others = sorted(running or names, key=lambda name: -closeness[name])
    if not others or closeness[others[0]] <= closeness[first] - tasks[first].rules.tie_margin:
        return image.route(first)
    pair = sorted([first, others[0]])
    seen = [image.features(tasks[name].preprocessing) for name in pair]
    scores = dict(zip(pair, tiebreak(tasks[pair[0]], tasks[pair[1]], seen), strict=True))
    winner, rival = sorted(pair, key=lambda name: -question.placed(name, scores[name]).sum())
    return replace(image.route(winner), rival=rival, rival_scores=scores[rival])


def tiebreak(first: Task, second: Task, views: Sequence[Features]) -> Sequence[Tensor]:
    """Share one image's probability among the classes of two tasks, each of which has its view.

    New classes in a known domain look alike to both gates, and neither head has seen the other's
    classes. One ridge over the anchors of both has.
    """
    kept = _ridges.setdefault(first, WeakKeyDictionary())
    if second not in kept:
        kept[second] = _tiebreak_ridge(first, second)
    count, (ours, theirs) = len(first.classes), (kept[second](image)[0] for image in views)
    scores = torch.cat(
        [ours[:count] * first.head.class_boost, theirs[count:] * second.head.class_boost]
    )
    inverse_temperature = (first.head.inverse_temperature + second.head.inverse_temperature) / 2
    return (inverse_temperature * scores).softmax(0).tensor_split([count])


def _tiebreak_ridge(first: Task, second: Task) -> Ridge:
    """Where the two tasks differ in a constant, their ridge takes the mean."""
    ours, theirs = first.gate, second.gate
    common = [part for part in ours.shares if part in theirs.shares]
    return Solve(
        Features.join([ours.anchors.only(common), theirs.anchors.only(common)]),
        {part: (ours.shares[part] + theirs.shares[part]) / 2 for part in common},
        torch.cat([ours.targets, len(first.classes) + theirs.targets]),
        len(first.classes) + len(second.classes),
        penalty=(first.rules.penalty + second.rules.penalty) / 2,
        damping=(first.rules.damping + second.rules.damping) / 2,
    ).ridge
