"""Fitting a head's members, and calibrating it on the answers of examples that were left out."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from diki.encode.features import ADAPTED, Shares
from diki.fit.calibration import fit_inverse_temperature, fit_thresholds
from diki.fit.groups import count_by_class
from diki.fit.solve import PENALTY, Solve, SolveByTag
from diki.task.examples import Examples, in_turns, strata
from diki.task.head import ClassHead, Head, Member, TagHead, guess_by_name

MOST_LEFT_OUT = 4096  # examples, and so also in one group
_LEAST_GROUPS = 32  # to leave out, however large they are
_FOR_RECALL = 32  # examples of each class that are left out, even if the sample has fewer
_NAME_WEIGHT = 0.5
_TUNED_NAME_WEIGHT = 0.4
_ADAPTED_WEIGHT = 1 / 3  # alone, that member is the weaker on a small set
_FEW = 4  # images a class up to which good names may count for more than their usual weight
_PLENTY = 16  # images from which a class needs no help against larger ones


class LeftOut(NamedTuple):
    """Answers for some examples, each from a fit without its group."""

    rows: Tensor
    scores: Tensor
    frozen_scores: Tensor  # those of the frozen member alone
    unbranched: Tensor  # true where the branch trained on it, so that only that member answered
    sampled: Tensor  # false where it is here only so that a rare class gets a recall

    def only(self, mask: Tensor) -> "LeftOut":
        return LeftOut(*(values[mask] for values in self))

    @property
    def sample(self) -> "LeftOut":
        return self.only(self.sampled)


def fit_head(examples: Examples, shares: Shares, scale: float) -> tuple[Head, LeftOut]:
    """The examples must come shuffled. `scale` is the backbone's, from cosine to logit."""
    targets, texts = examples.targets, (scale * examples.classes.texts).half().float()
    name_weight, boost = 0.0, torch.ones(len(texts))
    if not examples.classes.multi_label and len(texts) > 1:
        counts = targets.bincount().clamp(max=_PLENTY)
        boost = (counts.max() / counts) ** 0.25
        name_weight = _worth_of_names(examples.features.embedding, targets, texts)
        if counts.median() > _FEW:
            name_weight = min(name_weight, _NAME_WEIGHT)
    solve = solve_member(examples, shares, texts, name_weight)
    members = {"frozen": Member(texts, name_weight, solve.ridge)}
    left_out = leave_out(examples, solve, boost)
    if tuning := examples.tuning:
        texts = tuning.texts.half().float()
        solve = solve_member(examples, {ADAPTED: 1.0}, texts, _TUNED_NAME_WEIGHT)
        members = {
            "frozen": replace(members["frozen"], weight=1 - _ADAPTED_WEIGHT),
            "adapted": Member(texts, _TUNED_NAME_WEIGHT, solve.ridge, _ADAPTED_WEIGHT),
        }
        trained_on = examples.groups[torch.isin(examples.digests, tuning.digests)]
        unbranched = torch.isin(examples.groups[left_out.rows], trained_on)
        weights = _ADAPTED_WEIGHT * ~unbranched[:, None]
        scores = left_out.scores.lerp(leave_out(examples, solve, boost).scores, weights)
        left_out = left_out._replace(scores=scores, unbranched=unbranched)
    sample = left_out.sample
    judged = (sample.scores, targets[sample.rows])
    if examples.classes.multi_label:
        inverse_temperature, thresholds = fit_thresholds(*judged, ~examples.unsaid[sample.rows])
        return TagHead(members, boost, inverse_temperature, thresholds=thresholds), left_out
    return ClassHead(members, boost, fit_inverse_temperature(*judged)), left_out


def solve_member(
    examples: Examples, shares: Shares, texts: Tensor, name_weight: float, penalty: float = PENALTY
) -> Solve | SolveByTag:
    if examples.unsaid.any():
        return SolveByTag(examples.features, shares, examples.targets, examples.unsaid, penalty)
    embeddings = examples.features.parts[next(iter(shares))]

    def guess(rows: Tensor) -> Tensor:
        return guess_by_name(embeddings[rows], texts, name_weight)

    return Solve(examples.features, shares, examples.targets, len(texts), guess, penalty=penalty)


def judged_classes(examples: Examples) -> Tensor:
    """Which classes left-out answers speak for: every tag, and a class with several groups."""
    if examples.classes.multi_label:
        return torch.ones(len(examples.classes), dtype=torch.bool)
    return count_by_class(examples.targets, examples.groups) > 1


def can_be_spared(examples: Examples) -> Tensor:
    """For each example: its group is not too large, and is not its class's only one."""
    sizes = examples.groups.bincount()[examples.groups]
    spared = (sizes <= MOST_LEFT_OUT) & (sizes < len(sizes))
    if not examples.classes.multi_label:
        spared &= judged_classes(examples)[examples.targets]
    return spared


def leave_out(examples: Examples, solve: Solve | SolveByTag, boost: Tensor) -> LeftOut:
    """A bounded number, in whole groups."""
    groups, spared = examples.groups, can_be_spared(examples)
    candidates = torch.tensor(list(dict.fromkeys(groups[spared].tolist())), dtype=torch.long)
    fitting = int((groups.bincount()[candidates].cumsum(0) <= MOST_LEFT_OUT).sum())
    sampled = torch.isin(groups, candidates[: max(fitting, _LEAST_GROUPS)])
    kinds = strata(examples.targets)
    wanted = min(max(MOST_LEFT_OUT // len(examples.classes), 1), _FOR_RECALL)
    is_rare = kinds[sampled].bincount(minlength=int(kinds.max()) + 1) < wanted
    rare = (spared & is_rare[kinds]).nonzero()[:, 0]
    firsts = rare[in_turns(kinds[rare])[: int(kinds[rare].bincount().clamp(max=wanted).sum())]]
    rows = (sampled | torch.isin(groups, groups[firsts])).nonzero()[:, 0]
    scores = solve.left_out(rows, groups[rows]) * boost
    unbranched = torch.zeros(len(rows), dtype=torch.bool)
    return LeftOut(rows, scores, scores, unbranched, sampled[rows]).only(spared[rows])


def _worth_of_names(embeddings: Tensor, targets: Tensor, texts: Tensor) -> float:
    """How far zero-shot gets from chance to perfect: 0 for names that mean nothing."""
    guesses = torch.cat([(chunk.float() @ texts.T).argmax(1) for chunk in embeddings.split(4096)])
    recall = (targets.bincount((guesses == targets).float()) / targets.bincount()).mean()
    chance = 1 / len(texts)
    return float(((recall - chance) / (1 - chance)).clamp(0, 1))
