"""How a task did on answers that it was not fitted to, and what can be promised from that."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

# Of each threshold's bound. Taking the lowest of many that pass leaves 90% for the one taken.
_CONFIDENCE = 0.93
_FACTORS = 1.1 ** np.arange(1, 100)  # by which a task's examples might grow


def lower_bound(right: ArrayLike, count: ArrayLike, confidence: float) -> np.ndarray:
    """Clopper and Pearson's, for a share seen as `right` of `count`. Neither need be whole."""
    from scipy.special import betaincinv

    right = np.maximum(right, 1e-9)
    return np.asarray(betaincinv(right, np.subtract(count, right) + 1, 1 - confidence))


def interval(share: float, count: float) -> tuple[float, float]:
    """The 95% interval of a share among `count` independent cases."""
    low, high = lower_bound([share * count, (1 - share) * count], count, 0.975).tolist()
    return low, 1 - high


@dataclass(frozen=True, eq=False)
class TrackRecord:
    """The first three have a value for each left-out answer."""

    confidences: Tensor
    right: Tensor
    weights: Tensor  # the answers of one group weigh 1 together
    judged: Tensor  # (classes,): false for one in a single group, which cannot be left out

    def threshold(self, accuracy: float) -> float | None:
        """The least confidence from which answers are right that often, if there is one."""
        confidences, right, counts = self._from_the_top
        passed = np.flatnonzero(lower_bound(right, counts, _CONFIDENCE) >= accuracy)
        return float(confidences[passed[-1]]) if len(passed) else None

    def shortfall(self, accuracy: float) -> tuple[int, bool]:
        """How many more groups a threshold takes, and whether more like these would do."""
        _, right, counts = self._from_the_top
        for factor in _FACTORS:
            if (lower_bound(factor * right, factor * counts, _CONFIDENCE) >= accuracy).any():
                return math.ceil((factor - 1) * counts[-1]), True
        return math.ceil(math.log(1 - _CONFIDENCE) / math.log(accuracy)), not len(counts)

    @cached_property
    def _from_the_top(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each confidence, falling, with the weight of right answers and of all down to there."""
        order = self.confidences.argsort(descending=True)
        confidences, weights = self.confidences[order].numpy(), self.weights[order].double()
        right, counts = (weights * self.right[order]).cumsum(0).numpy(), weights.cumsum(0).numpy()
        last_of_a_tie = np.diff(confidences, append=-1) != 0
        return confidences[last_of_a_tie], right[last_of_a_tie], counts[last_of_a_tie]
