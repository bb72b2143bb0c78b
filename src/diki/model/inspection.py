"""Inspection: whether a frame is good, where its defect is, and how many defects would pass.

A frame has four signs of a defect. Two need only good frames: its strangest patches, and how new
the whole picture is. Two come with defects that were taught: patches that are like them, and the
head's score against the good class. Each sign is standardised on the left-out good frames. Their
sum is the frame's novelty, which is 0 for the median good frame and 1 at the threshold.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Annotated, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from diki.backbone.encoder import Features, Shares
from diki.errors import listed
from diki.model.examples import LEAST_TO_HOLD_OUT, Examples, round_robin
from diki.model.head import Head, LeftOut, LeftOutAnswers, OneClassHead
from diki.model.novelty import Novelty
from diki.model.patches import Patches, Sighting, Survey
from diki.model.ridge import column_scales

FALSE_ALARMS = 0.05
CONFIDENCE = 0.9  # of a promised miss rate
_HALF_WEIGHT = 2  # groups of defects at which a taught sign counts half as much as the others
_LEAST_SPREAD = 0.02  # of a sign among good frames
_OUTLIER = 3.0  # standard deviations, beyond which a frame has no further pull on an estimate
_DOUBTFUL = 2.5  # a good frame with this novelty may be mislabelled
_MOST_PICTURES = 256  # that the novelty of the whole picture is fitted to
_PATCH_SIGNS = [0, 2]  # among the four


class Inspected(NamedTuple):
    """What a task finds in one frame."""

    probabilities: Tensor  # (1, classes)
    novelty: Tensor  # (1,)
    familiar: Tensor  # (1,): it is good, or has a defect of a kind that was taught
    map: Tensor  # (rows, columns): about 1 where a patch alone would flag the frame
    region: Tensor  # left, top, right and bottom, as shares of the frame's sides


@dataclass(frozen=True, eq=False)
class Inspection:
    good: int  # the position of the good class
    patches: Patches
    centres: Annotated[Tensor, "signs"]
    spreads: Annotated[Tensor, "signs"]
    weights: Annotated[Tensor, "signs"]
    usual: float
    far: float
    defects: Tensor  # the least left-out novelty in each group of defective examples, rising
    steepness: float = OneClassHead.steepness

    def novelty(self, signs: Tensor) -> Tensor:
        """A sign that is not known counts as usual, and a low one does not make up for a high."""
        standard = (signs - self.centres) / self.spreads
        total = F.softplus(torch.where(standard.isnan(), 0, standard)) @ self.weights
        return (total - self.usual) / (self.far - self.usual)

    def __call__(
        self, seen: Sighting, variance: Tensor, scores: Tensor, by_class: Tensor, is_in: Tensor
    ) -> Inspected:
        """Join the patches with the whole picture's variance, and the head's and gate's answers."""
        novelty = self.novelty(_signs(seen.signs[None], variance, scores[:, self.good]))
        scales, reader = (self.weights / self.spreads)[_PATCH_SIGNS], self.patches.reader
        found = (seen.by_patch - self.centres[_PATCH_SIGNS]) @ scales
        found = found.view(reader.rows, reader.columns) / (self.far - self.usual)
        familiar = novelty <= 1
        if by_class.shape[1] > 1:  # or else the gate and the head take it for a known defect
            familiar = familiar | (is_in & (by_class.argmax(1) != self.good))
        probabilities = self.probabilities(novelty, by_class)
        return Inspected(probabilities, novelty, familiar, found, region_of(found))

    def probabilities(self, novelty: Tensor, by_class: Tensor) -> Tensor:
        """Let the good class lead up to a novelty of 1, and no further."""
        odds = (self.steepness * (1 - novelty[:, None])).clamp(-20, 20).exp()
        if by_class.shape[1] == 1:
            return odds / (1 + odds)
        is_good = torch.arange(by_class.shape[1]) == self.good
        kinds = by_class.clamp(min=1e-12) * ~is_good
        joined = kinds / kinds.amax(1, keepdim=True) + odds * is_good
        return joined / joined.sum(1, keepdim=True)

    def threshold(self, max_miss: float) -> float | None:
        """Find the novelty below which at most that share of defects lies, if the examples can.

        Were the share higher, so few of them would lie below it less than one time in ten.
        """
        from scipy.stats import binom

        count = len(self.defects)
        passed = int((binom.cdf(range(count), count, max_miss) <= 1 - CONFIDENCE).sum())
        return float(self.defects[passed - 1]) if passed else None

    def shortfall(self, max_miss: float) -> int:
        """Count the further groups of defective examples that a threshold takes."""
        return math.ceil(math.log(1 - CONFIDENCE) / math.log(1 - max_miss)) - len(self.defects)


def region_of(found: Tensor) -> Tensor:
    """Box the patches around the map's peak that are more than halfway up to it, with a margin.

    The box grows a bounded number of steps, so it stays within about a quarter of the frame.
    """
    rows, columns = found.shape
    grid = found[None, None]
    grid = grid + F.avg_pool2d(F.pad(grid, (1, 1, 1, 1), "replicate"), 3, 1)
    peak = grid.max()
    is_high = (grid >= (peak + grid.mean()) / 2).float()
    inside = (torch.arange(rows * columns) == grid.flatten().argmax()).view_as(grid).float()
    for _ in range((math.isqrt(rows * columns) // 2 - 3) // 2):
        inside = F.max_pool2d(inside, 3, 1, 1) * is_high
    inside = F.max_pool2d(inside, 3, 1, 1)[0, 0]
    across, down = inside.amax(0), inside.amax(1)
    starts = torch.stack([across.argmax(), down.argmax()]).float()
    ends = starts + torch.stack([across.sum(), down.sum()])
    return torch.cat([starts, ends]) / torch.tensor([columns, rows, columns, rows])


def in_pixels(region: Tensor, sides: Tensor) -> Tensor:
    """Scale a region by an image's width, height, width and height. It is never empty."""
    starts, ends = (region * sides).split(2)
    return torch.cat([(starts + 1e-2).floor(), (ends - 1e-2).ceil()]).int()


class Surveyed(NamedTuple):
    """The first half of the fit, which comes before the head's, since that reads the spots."""

    examples: Examples  # with a spot for each
    patches: Patches
    novelty: Novelty  # of the whole picture, among good frames
    rows: Tensor  # of the examples whose patches are kept
    signs: Tensor  # their strangeness and likeness, each without its group
    variances: Tensor  # and their pictures'
    warnings: tuple[str, ...]


def survey(examples: Examples, shares: Shares) -> Surveyed | None:
    """Look at each kept frame without its group. That takes two good frames."""
    if not (frames := examples.frames) or len(frames.whole.digests) < 2:
        return None
    good, defective = frames.rows_in(examples)
    choices = (examples.groups, examples.picture_ids, torch.arange(len(examples)))
    groups = next(each for each in choices if len(each[good].unique()) > 1)
    found = Survey(frames.reader, frames.whole.patches, groups[good])
    patches, sightings = found.taught(frames.suspects.patches, groups[defective])

    rows = torch.cat([good, defective])
    novelty, variances = _whole_pictures(replace(examples, groups=groups), shares, rows)
    usual, far = _usual_and_far(variances[: len(good)], 1e-3)
    spots = {
        part: torch.full((len(examples), values.shape[1]), torch.nan).index_copy(0, rows, values)
        for part, values in Features.join([each.spot for each in sightings]).parts.items()
    }
    warnings = []
    if groups is not examples.groups:
        warnings.append(
            "The good frames are all of one group, such as one video, so the threshold is rough. "
            "Add good frames of other parts or runs."
        )
    if lacking := frames.lacking(examples):
        warnings.append(
            f"The files of {lacking} examples are gone or have changed, so their patches are not "
            "used. Give them again with `diki update`."
        )
    return Surveyed(
        replace(examples, features=Features({**examples.features.parts, **spots})),
        patches,
        novelty.scaled(usual, far),
        rows,
        torch.stack([each.signs for each in sightings]),
        variances,
        tuple(warnings),
    )


def _whole_pictures(examples: Examples, shares: Shares, rows: Tensor) -> tuple[Novelty, Tensor]:
    """Fit novelty to the good pictures, and give the variance of `rows` without their groups.

    Each is a fit of its own. `Novelty.fit` would keep a frame in the mean and the scale, which
    among 16 makes it look more usual than a new one, by a third of their spread.
    """
    assert examples.frames
    features, groups = examples.features.only(shares), examples.groups
    anchors = (examples.targets == examples.frames.good).nonzero()[:, 0]
    anchors = anchors[round_robin(groups[anchors])[:_MOST_PICTURES]]

    def fitted(to: Tensor) -> Novelty:
        return Novelty.spanning(features[to], shares, column_scales(features[to], shares))[0]

    novelty = fitted(anchors)
    variances = novelty.variance(features[rows])
    for group in groups[rows][torch.isin(groups[rows], groups[anchors])].unique():
        own = groups[rows] == group
        variances[own] = fitted(anchors[groups[anchors] != group]).variance(features[rows[own]])
    return novelty, variances


def fit_inspection(
    surveyed: Surveyed, head: Head, left_out: LeftOut
) -> tuple[Inspection, LeftOutAnswers, Tensor, tuple[str, ...]]:
    """Finish the fit. Also give the left-out answers, their novelties, and any warnings."""
    examples, rows = surveyed.examples, surveyed.rows
    scores = torch.full((len(examples), len(examples.classes)), torch.nan)
    if not examples.classes.only_one:
        scores[left_out.rows] = left_out.scores(head.weights)
    inspection, novelties = _calibrated(surveyed, scores)
    everyone = torch.ones(len(rows), dtype=torch.bool)
    found = inspection.probabilities(novelties, head.calibrated(scores[rows]))
    partial = torch.isin(rows, left_out.rows[left_out.partial])
    answers, is_known = LeftOutAnswers(rows, found, everyone, partial), ~found.isnan().any(1)
    warnings = (*surveyed.warnings, *_report_doubtful(surveyed, inspection.good, novelties))
    return inspection, answers.only(is_known), novelties[is_known], warnings


def _calibrated(surveyed: Surveyed, scores: Tensor) -> tuple[Inspection, Tensor]:
    """Set the threshold, and give the left-out novelty of `surveyed.rows`.

    `scores` are the head's left-out ones for every example, or NaN where it has none.
    """
    examples, rows = surveyed.examples, surveyed.rows
    assert examples.frames
    good, groups = examples.frames.good, examples.groups[rows]
    is_good = examples.targets[rows] == good
    signs = _signs(surveyed.signs, surveyed.variances, scores[rows, good])
    taught = len(groups[~is_good].unique())
    weights = torch.tensor([1, 1, *[taught / (taught + _HALF_WEIGHT)] * 2])
    own = signs[is_good]
    weights *= own.isfinite().sum(0) >= min(len(own), LEAST_TO_HOLD_OUT)
    own = own[(own.isfinite() | (weights == 0)).all(1)].nan_to_num()
    centres, spreads = _centre_and_spread(own)
    standard = centres, spreads.clamp(min=_LEAST_SPREAD), weights
    inspection = Inspection(good, surveyed.patches, *standard, 0.0, 1.0, torch.empty(0))
    usual, far = _usual_and_far(inspection.novelty(own), 1.0)
    inspection = replace(inspection, usual=usual, far=far)
    novelties = inspection.novelty(signs)
    numbers = groups[~is_good].unique(return_inverse=True)[1]
    least = torch.full((taught,), torch.inf).scatter_reduce(0, numbers, novelties[~is_good], "amin")
    return replace(inspection, defects=least.sort().values), novelties


def alarm_level(values: Tensor) -> float:
    """Estimate the value that one new frame in 20 exceeds.

    Among a few frames, the highest is a matter of luck. So this is the bound of a normal
    distribution over their roots, which are less skewed. It is kept between the two values that
    enclose the true level four times in five.
    """
    from scipy.stats import binom, t

    count, (centre, spread) = len(values), _centre_and_spread(values.relu().sqrt())
    level = centre + t.ppf(1 - FALSE_ALARMS, count - 1) * math.sqrt(1 + 1 / count) * spread
    fewest, most = binom.ppf([0.1, 0.9], count, FALSE_ALARMS).astype(int)
    falling = [math.inf, *values.sort(descending=True).values.tolist()]
    return min(max(float(level) ** 2, falling[most + 1]), falling[fewest])


def _report_doubtful(surveyed: Surveyed, good: int, novelties: Tensor) -> tuple[str, ...]:
    """Name the good frames that look defective, since their patches would hide such defects."""
    falling, order = novelties.sort(descending=True)
    far = surveyed.examples.take(surveyed.rows[order[falling > _DOUBTFUL]])
    shown = far.take(far.targets == good).shown()
    warning = (
        f"These good frames are far from the others: {listed(shown, 5)}. If one has a defect, "
        "give it its class, or take it out with `diki update --forget`."
    )
    return (warning,) if shown else ()


def detection_of(
    novelties: Sequence[float], flagged: Sequence[bool], kinds: Sequence[str | None]
) -> dict[str, Any]:
    """Compute a report's fields on defects. A frame's kind is None if it is good."""
    from sklearn.metrics import roc_auc_score

    by_kind = defaultdict(list)
    for kind, is_flagged in zip(kinds, flagged, strict=True):
        by_kind[kind].append(is_flagged)
    good, auroc = by_kind.pop(None, None), None
    if good and by_kind:
        auroc = float(roc_auc_score([kind is not None for kind in kinds], novelties))
    return {
        "auroc": auroc,
        "false_alarms": fmean(good) if good else None,
        "caught": {kind: fmean(by_kind[kind]) for kind in sorted(by_kind, key=str)},
    }


def _usual_and_far(values: Tensor, least_gap: float) -> tuple[float, float]:
    usual = float(values.quantile(0.5))
    return usual, max(alarm_level(values), usual + least_gap)


def _signs(of_patches: Tensor, variances: Tensor, good_scores: Tensor) -> Tensor:
    strangeness, likeness = of_patches.unbind(1)
    return torch.stack([strangeness, variances.clamp(min=1e-3).log(), likeness, -good_scores], 1)


def _centre_and_spread(values: Tensor) -> tuple[Tensor, Tensor]:
    """Give the mean and the standard deviation down the rows, with outliers pulled in."""
    median = values.quantile(0.5, dim=0)
    reach = _OUTLIER * 1.4826 * (values - median).abs().quantile(0.5, dim=0)
    kept = values.clamp(median - reach, median + reach)
    return kept.mean(0), kept.std(0)
