"""What every kind of task can do. Code that answers never asks which kind it has."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from diki.backbone.branch import Branch
from diki.backbone.model import Backbone
from diki.data.preprocessing import Preprocessing
from diki.encode.features import Features, Part, Shares
from diki.task.classes import Classes
from diki.task.head import Member
from diki.task.novelty import Novelty
from diki.task.shapes import Shapes
from diki.task.track_record import TrackRecord

TRUST = 0.2  # the best score of an unknown image is then 0.6 among two classes, and 0.28 among ten


class Match(NamedTuple):
    """What a task's gate says of each image."""

    closeness: Tensor  # comparable among tasks with anchors, and among those without
    margin: Tensor  # from 0 on, the image is familiar
    branch_weight: Tensor


@dataclass(frozen=True)
class Rules:
    """How a task is weighed against other tasks and labels. Each task stores its own."""

    penalty: float  # these two are the tiebreak's, as in `fit.solve`
    damping: float
    contested: float = 0.1  # a second task this close to the nearest goes into a tiebreak
    reach: float = 0.2  # this far below the threshold, the frozen model knows better
    lead_quantile: float = 0.95  # of the task's own images, on which other labels may lead
    runner_up: float = 0.99  # the most odds that another label gets against the task's answer


@dataclass(frozen=True, eq=False)
class Anchors:
    """A sample of a task's examples, with what it takes to compare them with another task's."""

    features: Features
    targets: Tensor
    shares: Shares
    boost: Tensor
    inverse_temperature: float
    rules: Rules


@dataclass(frozen=True, eq=False)
class Task(ABC):
    method: str
    classes: Classes
    images: int
    digests: Tensor  # of the images that it learned from
    preprocessing: Preprocessing
    branch: Branch | None
    novelty: Novelty
    track_record: TrackRecord | None
    shapes: Shapes | None
    trust: float  # how much of its lead the best label keeps if the image is unknown

    @property
    @abstractmethod
    def parts(self) -> set[Part]:
        """The features that it reads."""

    @property
    def has_fitted_gate(self) -> bool:
        """One that was made to let its own images in, so that a shut gate speaks against it."""
        return True

    @property
    def anchors(self) -> Anchors | None:
        return None

    @property
    def member(self) -> Member | None:
        """The part of its head that reads frozen features, and is linear in the tokens."""
        return None

    @abstractmethod
    def match(self, features: Features) -> Match:
        """From frozen features alone."""

    @abstractmethod
    def probabilities(self, features: Features, branch_weights: Tensor) -> Tensor:
        """(images, classes). `features` has the embedding through the branch, at those weights."""

    def novelties(self, features: Features) -> Tensor:
        """From frozen features alone."""
        return self.novelty(features)

    @abstractmethod
    def direction(self, position: int, branch_weight: float) -> Tensor:
        """Where the embedding of an image of that class points."""

    def for_prompts(
        self, backbone: Backbone, prompts: Sequence[str], texts: Tensor
    ) -> "Task | None":
        """The task with those prompts in place of its classes, if it can score untaught ones.

        `texts` is their frozen features.
        """
        return None
