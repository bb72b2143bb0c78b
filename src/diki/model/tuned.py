"""The tuned member of `diki-plus`: a trained branch, and a ridge on the embedding through it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

from diki.backbone.encoder import ADAPTED, Features, Part, adapted_pass
from diki.backbone.model import Backbone
from diki.backbone.tower import Branch, ImageTower
from diki.model.examples import Classes, Examples
from diki.model.member import LeaveOut, Member
from diki.model.pictures import Pictures
from diki.model.ridge import Ridge, guess_by_name, solve_for
from diki.model.training import Settings, Split, cosine, shuffled_steps, train

_OFFSET_RATE = 3e-4
_NAME_WEIGHT = 0.4


@dataclass(frozen=True, eq=False)
class Tuning:
    """What was trained. The examples carry it from one fit to the next."""

    branch: Branch
    texts: Annotated[Tensor, "classes features"]  # tuned, in fp16, times the logit scale
    digests: Tensor  # of the images that it trained on

    def for_classes(self, classes: Classes, before: Sequence[int | None], scale: float) -> "Tuning":
        """Follow a change of classes. One with no position `before` gets its frozen text."""
        pairs = zip(before, classes.texts, strict=True)
        texts = [(scale * text).half() if at is None else self.texts[at] for at, text in pairs]
        return replace(self, texts=torch.stack(texts))


@dataclass(frozen=True, eq=False)
class TunedMember(Member):
    """It scores as `RidgeMember` does, from the adapted embedding and the tuned texts."""

    kind = "tuned"
    votes = 1.0  # half those of the frozen member: alone, this is the weaker on a small set

    tuning: Tuning
    name_weight: float
    ridge: Ridge

    @classmethod
    def fit(cls, examples: Examples, backbone: Backbone) -> tuple[Member, LeaveOut] | None:
        """No formula leaves out a group that the branch trained on, so those get no answer."""
        if not (tuning := examples.tuning):
            return None
        solve = solve_for(examples, {ADAPTED: 1.0}, tuning.texts, _NAME_WEIGHT)
        trained_on = examples.groups[torch.isin(examples.digests, tuning.digests)]

        def left_out(rows: Tensor, groups: Tensor) -> Tensor:
            is_spoiled = torch.isin(groups, trained_on)[:, None]
            return solve.left_out(rows, groups).masked_fill(is_spoiled, torch.nan)

        return cls(tuning, _NAME_WEIGHT, solve.ridge), left_out

    @property
    def parts(self) -> Iterable[Part]:
        return self.ridge.shares

    @property
    def branch(self) -> Branch:
        return self.tuning.branch

    def __call__(self, features: Features) -> Tensor:
        guess = guess_by_name(features.parts[ADAPTED], self.tuning.texts, self.name_weight)
        return guess + self.ridge(features)

    def direction(self, position: int, branch_weight: float) -> Tensor:
        return self.tuning.texts[position].float()


def tune(
    pictures: Pictures, examples: Examples, val: Examples, settings: Settings
) -> Tuning | None:
    """Train a branch by cross-entropy against the frozen text features, each with a trained offset.

    The offsets do the text branch's job at no cost per class, and they part classes whose names
    mean nothing or tokenize alike. Without text, each class starts from its mean embedding. Each
    step sees a random share of the patches, as in FLIP (Li et al., arXiv 2212.00794).

    It returns None if no image can be held out, since no one could then tell if it did harm.
    """
    if len(examples.classes) < 2 or not (split := Split.of(pictures, examples, val)).held_out:
        return None
    backbone, rows, targets = pictures.backbone, split.rows, examples.targets
    device = backbone.hardware.device
    generator = torch.Generator().manual_seed(settings.seed)
    branch = settings.new_branch(backbone.image, generator)
    names = examples.classes.texts
    if not examples.classes.has_zero_shot:
        embeddings = examples.features.embedding[rows].float()
        names = F.normalize(names.index_add(0, targets[rows], embeddings))
    names = names.to(device)
    offsets = torch.zeros_like(names, requires_grad=True)
    steps = shuffled_steps(rows, settings.step_size(len(rows)), settings.epochs, generator)
    seeds = torch.randint(2**62, (len(steps),), generator=generator).tolist()

    def texts() -> Tensor:
        return backbone.scale * F.normalize(names + offsets)

    def losses(step: int, share: Tensor) -> Iterator[Tensor]:
        tokens = _some_tokens(backbone.image, settings.patch_share, seeds[step])
        for batch in split.batches(share):
            pixels = settings.augmented(split.pixels(examples, batch), batch, step)
            logits = adapted_pass(backbone.image, pixels, branch.rows(), tokens) @ texts().T
            yield F.cross_entropy(logits, targets[batch].to(device), reduction="sum")

    optimizer = torch.optim.Adam(branch.parameters, settings.learning_rate)
    optimizer.add_param_group({"params": [offsets], "lr": _OFFSET_RATE})
    schedule, progress = cosine(len(steps)), pictures.progress
    train(optimizer, losses, steps, backbone.hardware, schedule=schedule, progress=progress)
    return Tuning(branch.snapshot(), texts().detach().cpu().half(), examples.digests[rows].unique())


def with_branch(examples: Examples, tuning: Tuning, pictures: Pictures) -> Examples:
    """Give the examples a branch, and put them through it. Their frozen features stay."""
    features = examples.features.with_adapted(pictures.adapted(examples.digests, tuning.branch))
    return replace(examples, features=features, method="diki-plus", tuning=tuning)


def without_branch(examples: Examples) -> Examples:
    frozen = [part for part in examples.features.parts if part != ADAPTED]
    return replace(examples, features=examples.features.only(frozen), method="ridge", tuning=None)


def _some_tokens(tower: ImageTower, share: float, seed: int) -> Tensor:
    """Pick the class token, if there is one, and that share of the patches."""
    patches = tower.grid**2
    first = len(tower.positions) - patches
    order = torch.randperm(patches, generator=torch.Generator().manual_seed(seed))
    return torch.cat([torch.arange(first), first + order[: math.ceil(share * patches)]])
