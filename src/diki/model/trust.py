"""How far a task's answers can be relied on, by those that it gave for images that were left out.

`Accuracy` is what `learn` reports. `TrackRecord` is what `--min-accuracy` goes by.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from diki.backbone.encoder import EMBEDDING
from diki.model.examples import Examples
from diki.model.groups import group_weights
from diki.model.head import LeftOutAnswers, judged_classes
from diki.results import Recall, TagResult, TagScores

# Of each threshold's bound. Taking the lowest of many that pass leaves 90% for the one taken.
_CONFIDENCE = 0.93
# Of a label's own bound, where the answers of all labels together already keep the promise. On
# images held back from five training sets, fewer than one label in ten then fell short of it.
_CONFIDENCE_AMONG_ALL = 0.6
_FACTORS = 1.1 ** np.arange(1, 100)  # by which a task's examples might grow
_TRIED = 8  # labels, for that estimate
_SHARED_FITS = 1.5  # answers left out in turn err together, which raises the variance so much


class Accuracy(NamedTuple):
    images: int
    groups: int
    learned: float
    zero_shot: float | None  # None for tags, which need thresholds, and for a model without text
    tags: TagScores | None
    recalls: list[Recall]
    mistakes: Counter[tuple[str, str]]  # by the right class and the one that was answered
    without_branch: int = 0  # images that only the frozen member could leave out
    frozen: float | None = None  # what the frozen member reaches alone
    cross_validated: bool = False  # each image was also fitted to while others were left out

    @classmethod
    def of(cls, probabilities: Tensor, judged: Examples) -> "Accuracy":
        """Score the answers for those examples, beside the frozen model's. A group counts once."""
        classes, truths, weights = judged.classes, judged.targets, group_weights(judged.groups)
        answers = classes.chosen(probabilities)
        recalls, counts = recalls_of(answers, judged), (len(judged), round(float(weights.sum())))

        def share(chosen: Tensor) -> float:
            return float(weights[_is_right(chosen, truths)].double().sum() / weights.double().sum())

        cosines = judged.features.embedding.float() @ classes.texts.T
        if classes.multi_label:  # no answer is wrong about a tag that was not checked
            tags = tag_scores(probabilities, judged, cosines)
            return cls(*counts, share(answers & ~judged.unchecked), None, tags, recalls, Counter())
        zero_shot = share(classes.chosen(cosines)) if classes.has_zero_shot else None
        pairs = torch.stack([truths, answers], dim=1)[truths != answers].tolist()
        mistakes = Counter((classes.names[truth], classes.names[found]) for truth, found in pairs)
        return cls(*counts, share(answers), zero_shot, None, recalls, mistakes)

    @classmethod
    def of_left_out(cls, examples: Examples, left_out: LeftOutAnswers) -> "Accuracy":
        """Score the sample of left-out answers. The recalls take all of them."""
        judged = replace(examples, features=examples.features.only([EMBEDDING])).take(left_out.rows)
        found, sampled = left_out.probabilities, left_out.sampled
        return cls.of(found[sampled], judged.take(sampled))._replace(
            recalls=recalls_of(examples.classes.chosen(found), judged),
            without_branch=int(left_out.partial[sampled].sum()),
            cross_validated=True,
        )

    @property
    def interval(self) -> tuple[float, float]:
        return interval(self.learned, self.groups / (_SHARED_FITS if self.cross_validated else 1))


def recalls_of(answers: Tensor, judged: Examples) -> list[Recall]:
    """Work out the recall of each class or tag that some image has."""
    if (truths := judged.targets).ndim > 1:
        rows, kinds = truths.nonzero().T
        found = answers[rows, kinds]
    else:
        rows, kinds, found = torch.arange(len(truths)), truths, answers == truths
    weights = group_weights(judged.groups)[rows].double()
    hits, images = kinds.bincount(found.double()), kinds.bincount()
    shares = kinds.bincount(weights * found) / kinds.bincount(weights)
    return [
        Recall(judged.classes.names[at], float(shares[at]), int(hits[at]), int(images[at]))
        for at in kinds.unique().tolist()
    ]


def tag_scores(probabilities: Tensor, judged: Examples, zero_shot: Tensor) -> TagScores:
    """Score each tag that some image has, and take means over those."""
    from sklearn.metrics import average_precision_score

    classes, truths, checked = judged.classes, judged.targets, ~judged.unchecked
    chosen = classes.chosen(probabilities) & checked
    hits, given, wanted = (each.sum(0).tolist() for each in (chosen & truths, chosen, truths))
    present = [tag for tag, count in enumerate(wanted) if count]

    def precisions(scores: Tensor) -> list[float]:
        columns = ((truths[checked[:, t], t], scores[checked[:, t], t]) for t in present)
        return [float(average_precision_score(*pair)) for pair in columns]

    learned, count = precisions(probabilities), max(len(present), 1)
    frozen = sum(precisions(zero_shot)) / count if classes.has_zero_shot else None
    return TagScores(
        mean_average_precision=sum(learned) / count,
        zero_shot_mean_average_precision=frozen,
        micro_f1=2 * sum(hits) / max(sum(given) + sum(wanted), 1),
        per_tag={
            classes.names[tag]: TagResult(
                wanted[tag], hits[tag] / max(given[tag], 1), hits[tag] / wanted[tag], precision
            )
            for tag, precision in zip(present, learned, strict=True)
        },
    )


def interval(share: float, count: float) -> tuple[float, float]:
    """The 95% interval of a share among `count` independent cases."""
    low, high = _lower_bound([share * count, (1 - share) * count], count, 0.975).tolist()
    return low, 1 - high


@dataclass(frozen=True, eq=False)
class TrackRecord:
    """Each left-out answer, with its confidence, whether it was right, and its weight."""

    answers: Tensor  # a class for each, or a row with a bool for each tag
    confidences: Annotated[Tensor, "answers"]
    right: Annotated[Tensor, "answers"]
    weights: Annotated[Tensor, "answers"]  # the answers of one group weigh 1 together
    judged: Annotated[Tensor, "classes"]  # false for one that lies in a single group

    @classmethod
    def fit(cls, examples: Examples, left_out: LeftOutAnswers) -> "TrackRecord":
        """Keep the sample of answers. One of tags counts only if every tag was checked."""
        left_out = left_out.only(left_out.sampled & ~examples.unchecked[left_out.rows].any(1))
        classes, (rows, found, _, _) = examples.classes, left_out
        answers, weights = classes.chosen(found), group_weights(examples.groups[rows])
        right = _is_right(answers, examples.targets[rows])
        confidences = torch.zeros(len(rows)) if classes.only_one else classes.confidence(found)
        return cls(answers, confidences, right, weights, judged_classes(examples))

    @property
    def groups(self) -> float:
        return float(self.weights.double().sum())

    @property
    def accuracy(self) -> float | None:
        """The share of right answers, or None for a task of one class, which has no other."""
        if (len(self.judged) == 1 and self.answers.ndim == 1) or not self.groups:
            return None
        return float(self.weights[self.right].double().sum()) / self.groups

    def thresholds(self, accuracy: float) -> Tensor:
        """Find, for each label, the least confidence from which it is right that often.

        It is infinite where there is none. After the tags comes one for answers with no tag.
        """
        return torch.tensor(self._thresholds(self._by_label, accuracy, 1.0))

    def shortfall(self, accuracy: float) -> tuple[int, bool]:
        """Estimate how many more groups a threshold takes, and whether more like these would do."""
        right = self.right.numpy() * self.weights.numpy()
        commonest = sorted(self._by_label, key=lambda rows: -right[rows].sum())[:_TRIED]
        for factor in _FACTORS:
            if min(self._thresholds(commonest, accuracy, factor)) < math.inf:
                return math.ceil((factor - 1) * self.groups), True
        return math.ceil(math.log(1 - _CONFIDENCE) / math.log(accuracy)), not len(self.right)

    @cached_property
    def _rising(self) -> np.ndarray:
        return self.confidences.argsort().numpy()

    @cached_property
    def _by_label(self) -> list[np.ndarray]:
        """The rows of the answers that give each label, by rising confidence."""
        if self.answers.ndim == 1:
            gives = self.answers == torch.arange(len(self.judged))[:, None]
        else:
            gives = with_no_tag(self.answers).T
        return [self._rising[its] for its in gives.numpy()[:, self._rising]]

    def _thresholds(self, labels: list[np.ndarray], accuracy: float, factor: float) -> list[float]:
        """With a `factor`, each answer counts so many times."""
        confidences, right = self.confidences.numpy(), self.right.numpy()
        weights = factor * self.weights.double().numpy()

        def keeps_promise(rows: np.ndarray, confidence: ArrayLike) -> np.ndarray:
            """Judge each of those answers with all of them that are at least as confident."""
            first = np.searchsorted(confidences[rows], confidences[rows])
            hits, counts = (
                its[::-1].cumsum()[::-1][first]
                for its in (weights[rows] * right[rows], weights[rows])
            )
            return _lower_bound(hits, counts, confidence) >= accuracy

        needed = np.full(len(confidences), _CONFIDENCE)
        needed[self._rising[keeps_promise(self._rising, _CONFIDENCE)]] = _CONFIDENCE_AMONG_ALL
        passed = (rows[keeps_promise(rows, needed[rows])] for rows in labels)
        return [float(confidences[rows].min(initial=math.inf)) for rows in passed]


def with_no_tag(tags: Tensor) -> Tensor:
    return torch.cat([tags, ~tags.any(-1, keepdim=True)], dim=-1)


def _is_right(answers: Tensor, truths: Tensor) -> Tensor:
    """A set of tags is right only as a whole."""
    return (answers == truths).all(1) if truths.ndim > 1 else answers == truths


def _lower_bound(right: ArrayLike, count: ArrayLike, confidence: ArrayLike) -> np.ndarray:
    """Clopper and Pearson's bound on a share seen as `right` of `count`, which may be fractions."""
    from scipy.special import betaincinv

    right = np.maximum(right, 1e-9)
    return np.asarray(betaincinv(right, np.subtract(count, right) + 1, np.subtract(1, confidence)))
