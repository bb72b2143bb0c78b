"""Fitting a head's members, and calibrating it on the answers of examples that were left out."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from diki.encode.features import ADAPTED, Shares
from diki.fit.copies import pictures_per_class
from diki.fit.solve import Solve
from diki.task.examples import Examples
from diki.task.head import Head, Member, guess_by_name

_USUAL_INVERSE_TEMPERATURE = 10.0
_NAME_WEIGHT = 0.5
_TUNED_NAME_WEIGHT = 0.4
_ADAPTED_WEIGHT = 1 / 3  # alone, that member is the weaker on a small set
_FEW = 4  # images a class up to which good names may count for more than their usual weight
_PLENTY = 16  # images from which a class needs no help against larger ones
_MOST_LEFT_OUT = 4096


class LeftOut(NamedTuple):
    """Answers for some examples, each from a fit to neither it nor a copy of it."""

    rows: Tensor
    scores: Tensor
    whole: Tensor  # false where the branch trained on it, so that the frozen member answered alone


def fit_head(examples: Examples, shares: Shares, scale: float) -> tuple[Head, LeftOut]:
    """The examples must come shuffled. `scale` is the backbone's, from cosine to logit."""
    targets, texts = examples.targets, scale * examples.classes.texts
    counts = targets.bincount().clamp(max=_PLENTY)
    name_weight = _worth_of_names(examples.features.embedding, targets, texts)
    if counts.median() > _FEW:
        name_weight = min(name_weight, _NAME_WEIGHT)
    rows = _rows_to_leave_out(targets, examples.groups)
    frozen, scores = _fit_member(examples, shares, texts, name_weight, rows)
    members, whole = {"frozen": frozen}, torch.ones(len(rows), dtype=torch.bool)
    if tuning := examples.tuning:
        adapted, its_scores = _fit_member(
            examples, {ADAPTED: 1.0}, tuning.texts, _TUNED_NAME_WEIGHT, rows
        )
        trained_on = examples.groups[torch.isin(examples.digests, tuning.digests)]
        whole = ~torch.isin(examples.groups[rows], trained_on)
        weight = _ADAPTED_WEIGHT
        scores[whole] = scores[whole].lerp(its_scores[whole], weight)
        members = {
            "frozen": replace(frozen, weight=1 - weight),
            "adapted": replace(adapted, weight=weight),
        }
    boost = (counts.max() / counts) ** 0.25
    scores = scores * boost
    head = Head(members, boost, fit_inverse_temperature(scores, targets[rows]))
    return head, LeftOut(rows, scores, whole)


def fit_inverse_temperature(scores: Tensor, targets: Tensor) -> float:
    """The multiplier that makes left-out scores most likely, under a log-normal prior.

    Without the prior, a set with no mistake would drive it to infinity.
    """
    from scipy.optimize import minimize_scalar

    def cost(logarithm: float) -> float:
        logits = _USUAL_INVERSE_TEMPERATURE * math.exp(logarithm) * scores
        losses = F.cross_entropy(logits, targets, reduction="none")
        return float(losses.sum(dtype=torch.float64)) + 2 * logarithm**2

    best = minimize_scalar(cost, bounds=(-3, 1.5), options={"xatol": 1e-3})
    return _USUAL_INVERSE_TEMPERATURE * math.exp(best.x)


def _fit_member(
    examples: Examples, shares: Shares, texts: Tensor, name_weight: float, rows: Tensor
) -> tuple[Member, Tensor]:
    """The member, and its left-out scores for `rows`."""
    texts = texts.half().float()
    embeddings = examples.features.parts[next(iter(shares))]

    def guess(rows: Tensor) -> Tensor:
        return guess_by_name(embeddings[rows], texts, name_weight)

    solve = Solve(examples.features, shares, examples.targets, len(texts), guess)
    return Member(texts, name_weight, solve.ridge), solve.left_out(rows, examples.groups[rows])


def _rows_to_leave_out(targets: Tensor, groups: Tensor) -> Tensor:
    """A bounded number, in whole groups. A class's only picture cannot be spared."""
    sizes = groups.bincount()
    spared = (pictures_per_class(targets, groups)[targets] > 1) & (sizes[groups] <= _MOST_LEFT_OUT)
    candidates = torch.tensor(list(dict.fromkeys(groups[spared].tolist())), dtype=torch.long)
    chosen = candidates[sizes[candidates].cumsum(0) <= _MOST_LEFT_OUT]
    return torch.isin(groups, chosen).nonzero()[:, 0]


def _worth_of_names(embeddings: Tensor, targets: Tensor, texts: Tensor) -> float:
    """How far zero-shot gets from chance to perfect: 0 for names that mean nothing."""
    guesses = torch.cat([(chunk.float() @ texts.T).argmax(1) for chunk in embeddings.split(4096)])
    recall = (targets.bincount((guesses == targets).float()) / targets.bincount()).mean()
    chance = 1 / len(texts)
    return float(((recall - chance) / (1 - chance)).clamp(0, 1))
