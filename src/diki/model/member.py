"""The interface of a member: one of the classifiers whose scores a task's head adds up.

To add one, subclass `Member` as a frozen dataclass in a file of its own, and append it to
`head.MEMBERS`. Its fields are what the task's file stores. The head then takes its weight,
calibration, accuracy and thresholds from its left-out answers.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar

from torch import Tensor

from diki.backbone.adapters import Adapters
from diki.backbone.encoder import Features, Part
from diki.backbone.model import Backbone
from diki.backbone.tower import Branch
from diki.model.examples import Examples

# Given some rows of the examples, in whole groups, and their groups: the scores of each row from a
# fit without its group. They are NaN for a row that the member cannot leave out.
LeaveOut = Callable[[Tensor, Tensor], Tensor]


class Member(ABC):
    kind: ClassVar[str]  # its name in a task's file

    @classmethod
    def fit(
        cls, examples: Examples, backbone: Backbone, penalty: float
    ) -> "tuple[Member, LeaveOut] | None":
        """Fit the member to the examples, or return None if it has no part in such a task.

        `penalty` is a ridge's λ: the higher, the less a single label counts.
        """
        return None

    @property
    @abstractmethod
    def parts(self) -> Iterable[Part]:
        """The parts of an image's features that the member reads."""

    @abstractmethod
    def __call__(self, features: Features) -> Tensor:
        """Score each class for each image: about 1 for the right class, and 0 for the others."""

    @property
    def branch(self) -> Branch | Adapters | None:
        """The branch that an image must go through, if the member reads the part `ADAPTED`."""
        return None

    def direction(self, position: int, branch_weight: float) -> Tensor | None:
        """Where the embedding of an image of that class points, for the maps of `explain`."""
        return None


class TextMember(Member):
    """A member that scores by the classes' prompts alone, and so can score any other label too."""

    @abstractmethod
    def for_prompts(
        self, backbone: Backbone, own: Sequence[str], prompts: Sequence[str], texts: Tensor
    ) -> Member:
        """Put `prompts`, whose frozen features are `texts`, in place of the member's `own`."""
