"""A fitted task, with how well it did on images that it was not fitted to."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from diki.errors import listed
from diki.task.base import Task
from diki.task.classes import Classes
from diki.task.examples import Examples

LEAST_TO_HOLD_OUT = 4  # distinct pictures that a class needs before it can spare one
_ENOUGH_TO_TELL = 10


class Accuracy(NamedTuple):
    images: int
    learned: float
    zero_shot: float

    @classmethod
    def of(
        cls,
        guesses: Tensor,
        truths: Tensor,
        embeddings: Tensor,
        classes: Classes,
        weights: Tensor | None = None,
    ) -> "Accuracy":
        """Of `guesses`, beside that of the frozen model on the same images."""
        counts = (truths.new_ones(len(truths)) if weights is None else weights).double()
        zero_shot = (embeddings.float() @ classes.texts.T).argmax(1)
        learned, frozen = (counts[each == truths].sum() for each in (guesses, zero_shot))
        return cls(len(truths), float(learned / counts.sum()), float(frozen / counts.sum()))


@dataclass(frozen=True)
class Outcome:
    task: Task
    examples: Examples | None  # those to store, if the task can be derived from them
    accuracy: Accuracy | None  # None if there were too few images to tell
    pictures: list[int]  # how many distinct ones each class has
    notes: tuple[str, ...] = ()  # warnings from along the way

    @property
    def warnings(self) -> list[str]:
        return [*self.notes, *self._of_size(), *self._of_gain()]

    def _of_size(self) -> list[str]:
        if self.accuracy is None:
            unbranched = self.task.method == "diki-plus" and self.task.branch is None
            return [
                "There are too few images to hold any out, so accuracy was not measured and the "
                f"gate is rough.{' No branch was trained.' if unbranched else ''} Give a class at "
                f"least {LEAST_TO_HOLD_OUT} distinct images, or learn with --val."
            ]
        counted = zip(self.task.classes.names, self.pictures, strict=True)
        if few := [name for name, count in counted if count < LEAST_TO_HOLD_OUT]:
            return [
                f"These classes have fewer than {LEAST_TO_HOLD_OUT} distinct images, and will be "
                f"the least reliable: {listed(few)}."
            ]
        return []

    def _of_gain(self) -> list[str]:
        if self.accuracy is None or self.accuracy.learned > self.accuracy.zero_shot:
            return []
        images, learned, zero_shot = self.accuracy
        found = (
            f"Learning did not help on the {images} held-out images: {learned:.1%}, against "
            f"{zero_shot:.1%} zero-shot."
        )
        if images < _ENOUGH_TO_TELL:
            return [f"{found} So few prove little; evaluate the task on more."]
        return [found if zero_shot >= 0.9 else f"{found} Check the labels, or add images."]
