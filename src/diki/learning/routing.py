"""Who answers for each image, decided from its frozen features alone."""

from dataclasses import dataclass

import torch
from torch import Tensor

from diki.learning.encoding import Features
from diki.learning.gaussian import OPEN, SHUT
from diki.learning.question import Question
from diki.learning.referee import CONTESTED, referee
from diki.learning.task import PaperTask, PlusTask

_REACH = 0.2  # this far below a gate's threshold, the frozen model knows better than the task


@dataclass(frozen=True)
class Route:
    task: str | None  # None: the frozen model
    familiar: bool
    gate: float = 1.0  # the weight of the task's branch
    text_gate: float | None = None  # and of its text branch, if that differs
    handicap: float = 0.0  # taken off the zero-shot logits of labels that the task did not teach
    rival: str | None = None  # a task that nearly won
    rival_scores: Tensor | None = None  # the probability of each of its classes


def route(question: Question, features: Features) -> list[Route]:
    """Tasks with a calibrated gate go first, since a Gaussian's scores do not compare to theirs."""
    plus = {name: t for name, t in question.tasks.items() if isinstance(t, PlusTask)}
    paper = {name: t for name, t in question.tasks.items() if isinstance(t, PaperTask)}
    closeness = {name: t.gate.closeness(features).tolist() for name, t in plus.items()}
    densities = {name: t.gate.log_density(features.embedding) for name, t in paper.items()}
    weights = {name: t.gate.weight(densities[name]).tolist() for name, t in paper.items()}
    logits = question.zero_shot(features.embedding) if question.open else None

    routes = []
    for row in range(len(features)):
        near = {name: values[row] for name, values in closeness.items()}
        accepted = any(near[name] >= task.gate.threshold for name, task in plus.items())
        familiar = accepted or any(values[row] >= OPEN for values in weights.values())
        own_logits = None if logits is None else logits[row]
        chosen = _among_plus(question, plus, near, features[[row]], own_logits, familiar)
        if paper and (chosen is None or not (accepted or question.open)):
            name = max(paper, key=lambda name: densities[name][row])
            weight = 1.0 if question.named else weights[name][row]
            if chosen is None:
                claims = weight >= SHUT or not question.open
            else:  # where no gate accepts the image, zero-shot breaks the tie
                claims = familiar or _names_fit_better(question, name, chosen, features[[row]])
            if claims:
                chosen = Route(name, familiar, gate=weight if weight >= SHUT else 0.0)
        routes.append(chosen or Route(None, familiar, gate=0.0))
    return routes


def _names_fit_better(question: Question, name: str, other: Route, features: Features) -> bool:
    ours, theirs = (question.tasks[each].lesson.texts for each in (name, other.task or name))
    return bool((features.embedding @ ours.T).max() > (features.embedding @ theirs.T).max())


def _among_plus(
    question: Question,
    tasks: dict[str, PlusTask],
    closeness: dict[str, float],
    features: Features,
    logits: Tensor | None,
    familiar: bool,
) -> Route | None:
    """The nearest task that shares a label with the question, if it has a claim."""
    ranked = sorted(tasks.keys() & question.overlaps, key=lambda name: (-closeness[name], name))
    if not ranked:
        return None
    name, rival, rival_scores = ranked[0], None, None
    if len(ranked) > 1 and closeness[name] - closeness[ranked[1]] < CONTESTED:
        pair = sorted(ranked[:2])
        verdict = referee(tasks[pair[0]], tasks[pair[1]], features)
        scores = {each: found[0] for each, found in zip(pair, verdict, strict=True)}
        name, rival = sorted(pair, key=lambda t: -scores[t][question.overlaps[t].classes].sum())
        rival_scores = scores[rival]
    if logits is None:
        return Route(name, familiar, rival=rival, rival_scores=rival_scores)

    # The task answers when zero-shot picks a taught label, or when its gate is open and the best
    # untaught label leads by no more than it does on the task's own images.
    task = tasks[name]
    margin = closeness[name] - task.gate.threshold
    handicap = question.handicap(name, task) if margin >= 0 else 0.0
    best = torch.where(question.untaught, logits - handicap, logits).argmax()
    if question.untaught[best] or margin < -_REACH:
        return None
    return Route(name, familiar, handicap=handicap, rival=rival, rival_scores=rival_scores)
