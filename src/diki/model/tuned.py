"""The tuned member of `diki-plus`: a trained branch, and for each of its folds a ridge through it.

An image's score is the mean over the folds. An example's left-out score is the mean over those
that did not train on its group, each with that group left out of its ridge.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import torch
from torch import Tensor

from diki.backbone.adapters import Adapters
from diki.backbone.encoder import ADAPTED, Features, Part
from diki.backbone.model import Backbone
from diki.backbone.tower import Branch
from diki.model.examples import Classes, Examples
from diki.model.member import LeaveOut, Member
from diki.model.pictures import Pictures
from diki.model.ridge import Ridge, guess_by_name, solve_for
from diki.model.training import Effort


@dataclass(frozen=True, eq=False)
class TunedTexts:
    """The class texts that a branch in the backbone was trained against, in formats 1 and 2."""

    texts: Annotated[Tensor, "classes features"]  # in fp16, times the logit scale
    weight: float  # of the guess that they give


@dataclass(frozen=True, eq=False)
class Tuning:
    """What was trained. The examples carry it from one fit to the next."""

    branch: Adapters | Branch
    digests: Annotated[Tensor, "images"]  # of the images that it trained on
    seen: Annotated[Tensor, "images folds"]  # true where that fold did
    effort: Effort  # what the user asked for, which holds when it is trained again
    changes: tuple[str, ...]  # those that were made to the pictures
    names: TunedTexts | None = None

    def trained_on(self, digests: Iterable[int]) -> set[int]:
        return set(self.digests.tolist()).intersection(digests)

    def for_classes(self, classes: Classes, before: Sequence[int | None], scale: float) -> "Tuning":
        """Follow a change of classes. One with no position `before` gets its frozen text."""
        if not (names := self.names):
            return self
        pairs = zip(before, classes.texts, strict=True)
        texts = [(scale * text).half() if at is None else names.texts[at] for at, text in pairs]
        return replace(self, names=replace(names, texts=torch.stack(texts)))

    def by_fold(self, features: Features) -> list[Features]:
        pieces = features.parts[ADAPTED].chunk(self.seen.shape[1], dim=1)
        return [Features({ADAPTED: piece}) for piece in pieces]

    def guess(self, features: Tensor) -> Tensor:
        names = self.names
        return guess_by_name(features, names.texts, names.weight) if names else torch.zeros(())


@dataclass(frozen=True, eq=False)
class TunedMember(Member):
    kind = "tuned"

    tuning: Tuning
    ridges: tuple[Ridge, ...]

    @classmethod
    def fit(
        cls, examples: Examples, backbone: Backbone, penalty: float
    ) -> tuple[Member, LeaveOut] | None:
        """An update can join groups of all folds into one, which then gets no left-out answer."""
        if not (tuning := examples.tuning):
            return None
        solves = [
            solve_for(replace(examples, features=own), {ADAPTED: 1.0}, tuning.guess, penalty)
            for own in tuning.by_fold(examples.features)
        ]

        def left_out(rows: Tensor, groups: Tensor) -> Tensor:
            scores = torch.full((len(solves), len(rows), len(examples.classes)), torch.nan)
            for solve, seen, its in zip(solves, tuning.seen.T, scores, strict=True):
                trained_on = examples.groups[torch.isin(examples.digests, tuning.digests[seen])]
                is_new = ~torch.isin(examples.groups[rows], trained_on)
                its[is_new] = solve.left_out(rows[is_new], groups[is_new])
            return scores.nanmean(0)

        return cls(tuning, tuple(solve.ridge for solve in solves)), left_out

    @property
    def parts(self) -> Iterable[Part]:
        return [ADAPTED]

    @property
    def branch(self) -> Adapters | Branch:
        return self.tuning.branch

    def __call__(self, features: Features) -> Tensor:
        pairs = zip(self.ridges, self.tuning.by_fold(features), strict=True)
        scores = torch.stack([ridge(own) for ridge, own in pairs]).mean(0)
        return scores + self.tuning.guess(features.parts[ADAPTED])

    def direction(self, position: int, branch_weight: float) -> Tensor | None:
        return self.tuning.names.texts[position].float() if self.tuning.names else None


def with_branch(examples: Examples, tuning: Tuning, pictures: Pictures) -> Examples:
    """Give the examples a branch, and put them through it. Their frozen features stay."""
    features = examples.features.with_adapted(pictures.adapted(examples.digests, tuning.branch))
    return replace(examples, features=features, method="diki-plus", tuning=tuning)


def without_branch(examples: Examples, method: str = "ridge") -> Examples:
    frozen = [part for part in examples.features.parts if part != ADAPTED]
    return replace(examples, features=examples.features.only(frozen), method=method, tuning=None)
