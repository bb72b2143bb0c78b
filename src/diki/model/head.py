"""The head: it adds up its members' scores, and turns the sum into calibrated probabilities."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from diki.backbone.encoder import Features
from diki.backbone.model import Backbone
from diki.model.examples import Examples, round_robin
from diki.model.groups import count_by_class, group_weights
from diki.model.member import LeaveOut, Member
from diki.model.patches import SpotMember
from diki.model.ridge import PENALTY, RidgeMember, class_boost
from diki.model.tuned import TunedMember

# The first also gives novelty its scores, and `suggest` and `explain` their space.
MEMBERS: tuple[type[Member], ...] = (RidgeMember, TunedMember, SpotMember)

MOST_LEFT_OUT = 4096  # examples, and so also in one group
_LEAST_GROUPS = 32  # to leave out, however large they are
_FOR_RECALL = 32  # examples of each class that are left out, even if the sample has fewer
_USUAL_INVERSE_TEMPERATURE = 10.0
_EVEN_PULL = 1.0  # how firmly the weights are held toward being equal, in units of squared error
_THRESHOLD_SPREAD = 0.1  # how far a tag's threshold usually lies from 1/2


class LeftOut(NamedTuple):
    """The members' scores for some examples, each from a fit without its group."""

    rows: Tensor
    by_member: Tensor  # (rows, members, classes); NaN where a member could not leave it out
    sampled: Tensor  # false where it is here only so that a rare class gets a recall

    @property
    def frozen_scores(self) -> Tensor:
        return self.by_member[:, 0]

    @property
    def partial(self) -> Tensor:
        """True where some member has no answer, and so no say."""
        return self.by_member[:, :, 0].isnan().any(1)

    def scores(self, weights: Sequence[float]) -> Tensor:
        """Join the scores of the first members, as many as there are weights."""
        scores = self.by_member[:, : len(weights)]
        shares = torch.tensor(weights).clamp(min=1e-9)[:, None] * ~scores.isnan()
        return (shares * scores.nan_to_num()).sum(1) / shares.sum(1)

    def only(self, mask: Tensor) -> "LeftOut":
        return LeftOut(*(values[mask] for values in self))


class LeftOutAnswers(NamedTuple):
    """A task's answers for some examples, each from a fit without its group."""

    rows: Tensor
    probabilities: Tensor
    sampled: Tensor
    partial: Tensor

    def only(self, mask: Tensor) -> "LeftOutAnswers":
        return LeftOutAnswers(*(values[mask] for values in self))


@dataclass(frozen=True, eq=False)
class Head(ABC):
    """Calibration says nothing of images outside the gate, so their probabilities are flattened."""

    members: tuple[Member, ...]
    weights: tuple[float, ...]  # of the members; they sum to 1
    class_boost: Annotated[Tensor, "classes"]  # makes up for a small class's low scores
    inverse_temperature: float  # from scores to calibrated logits
    lead_if_unknown: float = 0.2  # the share of its lead that the best label keeps outside the gate
    fade_margin: float = 0.1  # this far below the gate's threshold, scores count 1/e as much
    least_fade: float = 0.01  # and they never count less than this

    def scores(self, features: Features) -> Tensor:
        """Run every member: (members, images, classes)."""
        return torch.stack([member(features) for member in self.members]) * self.class_boost

    def combined(self, scores: Tensor) -> Tensor:
        return (torch.tensor(self.weights)[:, None, None] * scores).sum(0)

    def left_out_answers(self, left_out: LeftOut) -> LeftOutAnswers:
        found = self.calibrated(left_out.scores(self.weights))
        return LeftOutAnswers(left_out.rows, found, left_out.sampled, left_out.partial)

    def calibrated(self, scores: Tensor) -> Tensor:
        """Turn combined scores into probabilities, for images like the task's own."""
        return (self.inverse_temperature * scores).softmax(1)

    @abstractmethod
    def probabilities(self, scores: Tensor, margins: Tensor) -> Tensor:
        """Turn combined scores into probabilities, for images with those margins at the gate."""


@dataclass(frozen=True, eq=False)
class ClassHead(Head):
    """An image has one class: softmax(τ·s)."""

    kind = "classes"

    def probabilities(self, scores: Tensor, margins: Tensor) -> Tensor:
        fade = (margins / self.fade_margin).exp().clamp(self.least_fade, 1.0)
        kept = torch.where(margins < 0, self.lead_if_unknown, 1.0)[:, None]
        return kept * self.calibrated(fade[:, None] * scores) + (1 - kept) / scores.shape[1]


@dataclass(frozen=True, eq=False)
class TagHead(Head):
    """An image has any number of tags: sigmoid(τ·(s − thresholds)). A tag holds from 1/2 on."""

    kind = "tags"
    thresholds: Annotated[Tensor, "classes"] = field(kw_only=True)

    def calibrated(self, scores: Tensor) -> Tensor:
        return (self.inverse_temperature * (scores - self.thresholds)).sigmoid()

    def probabilities(self, scores: Tensor, margins: Tensor) -> Tensor:
        found = self.calibrated(scores)
        return found - (1 - self.lead_if_unknown) * (margins[:, None] < 0) * (found - 0.5).relu()


@dataclass(frozen=True, eq=False)
class OneClassHead(Head):
    """The task has one class. Its margin is `fade_margin`·(1 − novelty), and at 0 it scores 1/2."""

    kind = "one-class"
    steepness: float = 3.0  # gives the median example a score of 0.95

    def probabilities(self, scores: Tensor, margins: Tensor) -> Tensor:
        logits = self.steepness * margins / self.fade_margin
        return logits.clamp(min=-20).sigmoid()[:, None]  # never 0, which would drop it from a list


def fit_members(
    examples: Examples, backbone: Backbone, penalty: float = PENALTY
) -> tuple[tuple[Member, ...], tuple[LeaveOut, ...]]:
    found = [each for kind in MEMBERS if (each := kind.fit(examples, backbone, penalty))]
    return tuple(member for member, _ in found), tuple(its for _, its in found)


def fit_head(examples: Examples, backbone: Backbone) -> tuple[Head, LeftOut]:
    """Fit every member to the examples, which must come shuffled, and weigh and calibrate them."""
    members, leave_outs = fit_members(examples, backbone)
    boost = torch.ones(len(examples.classes))
    if not examples.classes.multi_label:
        boost = class_boost(examples.targets)
    left_out = leave_out(examples, leave_outs, boost)
    return head_of(members, boost, examples, left_out), left_out


def head_of(
    members: tuple[Member, ...], boost: Tensor, examples: Examples, left_out: LeftOut
) -> Head:
    """Make a head of the first members, by their left-out answers."""
    sample, classes = left_out.only(left_out.sampled), examples.classes
    weights = fit_weights(examples, sample, len(members))
    judged = (sample.scores(weights), examples.targets[sample.rows])
    if classes.multi_label:
        inverse_temperature, thresholds = fit_thresholds(*judged, ~examples.unchecked[sample.rows])
        return TagHead(members, weights, boost, inverse_temperature, thresholds=thresholds)
    kind = OneClassHead if classes.only_one else ClassHead
    return kind(members, weights, boost, fit_inverse_temperature(*judged))


def fit_weights(examples: Examples, left_out: LeftOut, members: int) -> tuple[float, ...]:
    """Find the w ≥ 0 with the least ‖Y − Σ wₘSₘ‖² + κ‖w − 1/M‖², and scale it to sum to 1.

    Sₘ is a member's left-out scores. A hundred of those say little, so κ pulls the weights even.
    """
    from scipy.optimize import nnls

    if members == 1:
        return (1.0,)
    left_out = left_out.only(~left_out.partial)
    rows, scores = left_out.rows, left_out.by_member[:, :members].mT.double()
    wanted, weights = examples.targets[rows], group_weights(examples.groups[rows])[:, None]
    if examples.classes.multi_label:
        weights = weights * ~examples.unchecked[rows]
    else:
        wanted = F.one_hot(wanted, len(examples.classes))
    pull, root = _EVEN_PULL**0.5 * torch.eye(members).double(), weights.sqrt()
    inputs = torch.cat([(root[..., None] * scores).flatten(0, 1), pull])
    found, _ = nnls(inputs, torch.cat([(root * wanted).flatten(), pull.mean(1)]))
    return tuple(((found + 1e-9) / (found + 1e-9).sum()).tolist())


def leave_out(examples: Examples, members: Sequence[LeaveOut], boost: Tensor) -> LeftOut:
    """Leave out a bounded number of examples, in whole groups, from every member."""
    groups, kinds, spared = examples.groups, examples.strata, can_be_spared(examples)
    candidates = torch.tensor(list(dict.fromkeys(groups[spared].tolist())), dtype=torch.long)
    fitting = int((groups.bincount()[candidates].cumsum(0) <= MOST_LEFT_OUT).sum())
    sampled = torch.isin(groups, candidates[: max(fitting, _LEAST_GROUPS)])
    wanted = min(max(MOST_LEFT_OUT // len(examples.classes), 1), _FOR_RECALL)
    is_rare = kinds[sampled].bincount(minlength=int(kinds.max()) + 1) < wanted
    rare = (spared & is_rare[kinds]).nonzero()[:, 0]
    firsts = rare[round_robin(kinds[rare])[: int(kinds[rare].bincount().clamp(max=wanted).sum())]]
    rows = (sampled | torch.isin(groups, groups[firsts])).nonzero()[:, 0]

    scores = torch.stack([member(rows, groups[rows]) for member in members], dim=1) * boost
    return LeftOut(rows, scores, sampled[rows]).only(spared[rows])


def judged_classes(examples: Examples) -> Tensor:
    """Mark the classes that can be left out: every tag, and a class with several groups."""
    if examples.classes.multi_label:
        return torch.ones(len(examples.classes), dtype=torch.bool)
    counts = count_by_class(examples.targets, examples.groups)
    return F.pad(counts, (0, len(examples.classes) - len(counts))) > 1


def can_be_spared(examples: Examples) -> Tensor:
    """Mark the examples whose group is not too large, and is not their class's only one."""
    sizes = examples.groups.bincount()[examples.groups]
    spared = (sizes <= MOST_LEFT_OUT) & (sizes < len(sizes))
    if not examples.classes.multi_label:
        spared &= judged_classes(examples)[examples.targets]
    return spared


def fit_inverse_temperature(scores: Tensor, targets: Tensor) -> float:
    """Find the multiplier that makes left-out scores most likely, under a log-normal prior.

    Without the prior, a set with no mistake would drive it to infinity.
    """
    from scipy.optimize import minimize_scalar

    def cost(logarithm: float) -> float:
        logits = _USUAL_INVERSE_TEMPERATURE * math.exp(logarithm) * scores
        losses = F.cross_entropy(logits, targets, reduction="none")
        return float(losses.sum(dtype=torch.float64)) + 2 * logarithm**2

    best = minimize_scalar(cost, bounds=(-3, 1.5), options={"xatol": 1e-3})
    return _USUAL_INVERSE_TEMPERATURE * math.exp(best.x)


def fit_thresholds(scores: Tensor, targets: Tensor, checked: Tensor) -> tuple[float, Tensor]:
    """Fit τ and each tag's t in sigmoid(τ·(score − t)). A prior keeps a rare tag's t near 1/2.

    Only the entries that are `checked` count.
    """
    from scipy.optimize import minimize

    @torch.enable_grad()
    def cost(values: np.ndarray) -> tuple[float, np.ndarray]:
        unknowns = torch.tensor(values, requires_grad=True)
        logarithm, shifts = unknowns[0], unknowns[1:]
        margins = scores - 0.5 - _THRESHOLD_SPREAD * shifts
        logits = _USUAL_INVERSE_TEMPERATURE * logarithm.exp() * margins
        loss = F.binary_cross_entropy_with_logits(
            logits, targets.double(), checked, reduction="sum"
        )
        loss = loss + 2 * logarithm**2 + shifts.square().sum() / 2
        return loss.item(), torch.autograd.grad(loss, unknowns)[0].numpy()

    best = minimize(cost, np.zeros(1 + scores.shape[1]), jac=True, method="L-BFGS-B").x
    thresholds = 0.5 + _THRESHOLD_SPREAD * torch.from_numpy(best[1:]).float()
    return _USUAL_INVERSE_TEMPERATURE * math.exp(best[0]), thresholds
