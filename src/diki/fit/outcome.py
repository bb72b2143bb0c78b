"""A fitted task, with how well it did on images that it was not fitted to."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from diki.errors import listed
from diki.results import Recall, TagResult, TagScores
from diki.task.base import Task
from diki.task.classes import Classes
from diki.task.examples import Examples
from diki.task.track_record import interval

LEAST_TO_HOLD_OUT = 4  # distinct pictures that a class needs before it can spare one
_ENOUGH_TO_TELL = 10
_SHARED_FITS = 1.5  # answers left out in turn err together, which raises the variance so much


class CountedAnswers(NamedTuple):
    """The answers that an accuracy counts, with a value for each in every field."""

    truths: Tensor
    answers: Tensor
    weights: Tensor


class LeftOutAnswers(NamedTuple):
    """What a task would say of some of its examples, had it not been taught them."""

    digests: Tensor
    probabilities: Tensor
    familiar: Tensor


class Accuracy(NamedTuple):
    images: int
    groups: int
    learned: float
    zero_shot: float | None  # None for tags, which need thresholds, and for a model without text
    tags: TagScores | None
    recalls: list[Recall]
    without_branch: int = 0
    in_turns: bool = False  # each image was left out in turn, and was fitted to in the other turns
    verdicts: CountedAnswers | None = None

    @classmethod
    def of(
        cls,
        probabilities: Tensor,
        truths: Tensor,
        embeddings: Tensor,
        classes: Classes,
        weights: Tensor,
        unsaid: Tensor | None = None,
    ) -> "Accuracy":
        """Beside that of the frozen model on the same images. A group's `weights` sum to 1."""
        answers = classes.chosen(probabilities)
        recalls = recalls_of(answers, truths, weights, classes)
        if classes.multi_label and unsaid is not None:  # no answer there is wrong
            answers = answers & ~unsaid

        def share(chosen: Tensor) -> float:
            right = is_right(chosen, truths)
            return float(weights[right].double().sum() / weights.double().sum())

        cosines = embeddings.float() @ classes.texts.T
        counts = len(truths), round(float(weights.sum()))
        if classes.multi_label:
            tags = tag_scores(probabilities, truths, cosines, classes, unsaid)
            return cls(*counts, share(answers), None, tags, recalls)
        zero_shot = share(classes.chosen(cosines)) if classes.has_zero_shot else None
        verdicts = CountedAnswers(truths, answers, weights)
        return cls(*counts, share(answers), zero_shot, None, recalls, verdicts=verdicts)

    @property
    def interval(self) -> tuple[float, float]:
        return interval(self.learned, self.groups / (_SHARED_FITS if self.in_turns else 1))


def is_right(answers: Tensor, truths: Tensor) -> Tensor:
    """A set of tags is right only as a whole."""
    return (answers == truths).all(1) if truths.ndim > 1 else answers == truths


def recalls_of(answers: Tensor, truths: Tensor, weights: Tensor, classes: Classes) -> list[Recall]:
    """For each class or tag that some image has."""
    if truths.ndim > 1:
        rows, kinds = truths.nonzero().T
        found = answers[rows, kinds]
    else:
        rows, kinds, found = torch.arange(len(truths)), truths, answers == truths
    weighed = weights[rows].double()
    hits, images = kinds.bincount(found.double()), kinds.bincount()
    shares = kinds.bincount(weighed * found) / kinds.bincount(weighed)
    return [
        Recall(classes.names[at], float(shares[at]), int(hits[at]), int(images[at]))
        for at in kinds.unique().tolist()
    ]


def tag_scores(
    probabilities: Tensor,
    truths: Tensor,
    cosines: Tensor,
    classes: Classes,
    unsaid: Tensor | None = None,
) -> TagScores:
    """Means are over the tags that some image has. `cosines` are the frozen model's."""
    from sklearn.metrics import average_precision_score

    said = torch.ones_like(truths) if unsaid is None else ~unsaid
    chosen = classes.chosen(probabilities) & said
    hits, given, wanted = (each.sum(0).tolist() for each in (chosen & truths, chosen, truths))
    present = [tag for tag, count in enumerate(wanted) if count]
    learned, frozen = (
        [
            float(average_precision_score(truths[said[:, t], t], scores[said[:, t], t]))
            for t in present
        ]
        for scores in (probabilities, cosines)
    )
    zero_shot = sum(frozen) / max(len(present), 1) if classes.has_zero_shot else None
    return TagScores(
        mean_average_precision=sum(learned) / max(len(present), 1),
        zero_shot_mean_average_precision=zero_shot,
        micro_f1=2 * sum(hits) / max(sum(given) + sum(wanted), 1),
        per_tag={
            classes.names[tag]: TagResult(
                wanted[tag], hits[tag] / max(given[tag], 1), hits[tag] / wanted[tag], precision
            )
            for tag, precision in zip(present, learned, strict=True)
        },
    )


@dataclass(frozen=True)
class Outcome:
    task: Task
    examples: Examples | None  # those to store, if the task can be derived from them
    accuracy: Accuracy | None  # None if there were too few images to tell
    pictures: list[int]  # how many distinct ones each class has
    notes: tuple[str, ...] = ()  # warnings from along the way
    left_out: LeftOutAnswers | None = None

    @property
    def warnings(self) -> list[str]:
        return [*self.notes, *self._of_measuring(), *self._of_size(), *self._of_gain()]

    def _of_measuring(self) -> list[str]:
        unbranched = self.task.method == "diki-plus" and self.task.branch is None
        if self.task.classes.only_one:
            return [
                f"The task has one class, {self.task.classes.names[0]!r}, so its answer is "
                "novelty: above 1, an image is unknown. To measure it, evaluate with other images."
            ]
        if self.accuracy is None and max(self.pictures) < LEAST_TO_HOLD_OUT:
            return [
                "There are too few images to hold any out, so accuracy was not measured and the "
                f"gate is rough.{' No branch was trained.' if unbranched else ''} Give a class at "
                f"least {LEAST_TO_HOLD_OUT} distinct images, or learn with --val."
            ]
        if self.accuracy is None:
            return [
                "No group can be held out, so accuracy was not measured. Give each class images "
                "from several groups, or learn with --val."
            ]
        return []

    def _of_size(self) -> list[str]:
        if self.accuracy is None and not self.task.classes.only_one:
            return []
        counted = zip(self.task.classes.names, self.pictures, strict=True)
        if few := [name for name, count in counted if count < LEAST_TO_HOLD_OUT]:
            return [
                f"These classes have fewer than {LEAST_TO_HOLD_OUT} distinct images, and will be "
                f"the least reliable: {listed(few)}."
            ]
        return []

    def _of_gain(self) -> list[str]:
        if self.accuracy is None or (zero_shot := self.accuracy.zero_shot) is None:
            return []
        images, learned = self.accuracy.images, self.accuracy.learned
        if learned > zero_shot:
            return []
        found = (
            f"Learning did not help on the {images} held-out images: {learned:.1%}, against "
            f"{zero_shot:.1%} zero-shot."
        )
        if images < _ENOUGH_TO_TELL:
            return [f"{found} So few prove little; evaluate the task on more."]
        return [found if zero_shot >= 0.9 else f"{found} Check the labels, or add images."]
