"""The member that looks at patches: how strange each is, and how like a defect that was taught.

A patch x is compared with a blend of its nearest patches in a memory of good frames. What is left,
r, also varies among good frames, by light and by pose, with a covariance R:

    strangeness = log rᵀR⁻¹r

The strangest patches of the defective frames, P, are set against all good patches, whose covariance
is C. Both are taken less the mean good patch:

    likeness = x·w,  w ∝ (C + γ·PᵀP / |P|)⁻¹·mean(P)

A ridge over each frame's strangest patches then names the class. An example is judged by a memory,
an R and a w that lack its group.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from diki.backbone.encoder import Features, Part
from diki.backbone.frames import PatchReader
from diki.backbone.model import Backbone
from diki.model.examples import Examples
from diki.model.member import LeaveOut, Member
from diki.model.ridge import Ridge, Solve

_MEMORY = 8  # frames' worth of patches
_SHRINKAGE = 0.1  # of its mean variance is added to the diagonal of R and of C
_DEFECT_WEIGHT = 0.05  # γ
_CHUNK = 128  # patches whose distances fit the processor's cache
_NO_GROUP = -1
_HAS_BYTE_PRODUCTS = bool(torch.cpu.get_capabilities().get("avx512_vnni"))

SPOT, SPOT_RESIDUAL = Part("spot"), Part("residual")


def count_of(share: float, patches: int) -> int:
    return max(round(share * patches), 1)


@dataclass(frozen=True, eq=False)
class Memory:
    """Patches of good frames. They are whole numbers, so distances are exact on any hardware."""

    patches: Annotated[Tensor, "memory width"]  # in int8
    neighbours: int = 6

    @classmethod
    def of(cls, frames: Tensor) -> "Memory":
        """Take as many patches from each frame. They must be in the order of `spread_first`."""
        count, each, _ = frames.shape
        return cls(frames[:, : -(-_MEMORY * each // count)].flatten(0, 1))

    def residuals(self, x: Tensor) -> Tensor:
        """Give each patch less a blend of its neighbours.

        One counts by how much nearer it is than the last, so a change of places changes little.
        """
        count = min(self.neighbours, len(self.patches))
        found = []
        for some in x.split(_CHUNK):
            gaps = some[:, None] - self._wide[self._nearness(some).topk(count).indices]
            squares = gaps.square().sum(2, keepdim=True)
            weights = squares.amax(1, keepdim=True) - squares + 1e-3
            found.append((weights / weights.sum(1, keepdim=True) * gaps).sum(1))
        return torch.cat(found)

    def _nearness(self, x: Tensor) -> Tensor:
        """x·m − ‖m‖²/2 falls as the distance grows."""
        if _HAS_BYTE_PRODUCTS and not torch.compiler.is_exporting():
            return torch._int_mm(x.to(torch.int8), self.patches.T).sub_(self._half_squares)
        return x @ self._wide.T - self._half_squares

    @cached_property
    def _wide(self) -> Tensor:
        return self.patches.float()

    @cached_property
    def _half_squares(self) -> Tensor:
        return self.patches.int().square().sum(1, dtype=torch.int32) // 2


def spread_first(x: Tensor) -> Tensor:
    """Order a frame's patches so that the first few cover all, by taking the farthest next."""
    wide = x.float()
    squares, gaps = wide.square().sum(1), torch.full((len(x),), torch.inf)
    at, places = int((wide - wide.mean(0)).norm(dim=1).argmin()), torch.full((len(x),), len(x))
    for place in range(len(x) // 2):
        places[at] = place
        gaps = gaps.minimum(torch.addmv(squares + squares[at], wide, wide[at], alpha=-2))
        at = int(gaps.masked_fill(places <= place, -1).argmax())
    return x[places.argsort(stable=True)]


class Sighting(NamedTuple):
    """What the patches of one frame show."""

    by_patch: Tensor  # (patches, 2): strangeness and likeness
    signs: Tensor  # (2,): the same for the frame
    suspects: Tensor  # the places of the strangest patches
    spot: Features


@dataclass(frozen=True, eq=False)
class Patches:
    reader: PatchReader
    memory: Memory
    whitening: Annotated[Tensor, "width width"]  # L⁻ᵀ, where R = L·Lᵀ
    mean: Annotated[Tensor, "width"]  # of the good patches
    direction: Annotated[Tensor, "width"]  # w; zeros if no defect was taught
    # These two are shares of a frame's patches, the strangest first.
    suspect_share: float = 0.04  # can be like a defect, and are what is kept of a defective frame
    spot_share: float = 0.003  # give the frame its signs, and are the defect that it teaches
    sharpness: float = 4.0  # with which the strangest suspects outweigh the rest in naming a class

    def __call__(self, x: Tensor) -> Sighting:
        """Look at the patches of one frame, (patches, width)."""
        return self.sighting(x, self.memory.residuals(x) @ self.whitening, self.direction)

    def sighting(self, x: Tensor, whitened: Tensor, direction: Tensor) -> Sighting:
        x, count = x - self.mean, self.reader.count
        by_patch = torch.stack([(whitened.square().sum(1) + 1).log(), x @ direction], dim=1)
        suspects = by_patch[:, 0].topk(count_of(self.suspect_share, count)).indices
        highest = by_patch[suspects].topk(count_of(self.spot_share, count), dim=0).values
        signs = torch.stack([highest[:, 0].exp().mean().log(), highest[:, 1].mean()])
        weights = (self.sharpness * by_patch[suspects, :1]).softmax(0).T
        parts = {SPOT: x[suspects], SPOT_RESIDUAL: whitened[suspects]}
        means = {part: F.normalize(weights @ values) for part, values in parts.items()}
        return Sighting(by_patch, signs, suspects, Features(means))


class Survey:
    """The fit of `Patches` to some frames, and what it sees in each without that frame's group."""

    def __init__(self, reader: PatchReader, good: Tensor, groups: Tensor):
        """`good` holds whole frames in several `groups`."""
        self._reader, self._good, self._groups = reader, good, groups
        self._memory = Memory.of(good)
        self._mean = torch.stack([x.float().mean(0) for x in good]).mean(0)
        self._owners = groups.repeat_interleave(len(self._memory.patches) // len(good))
        pairs = zip(good, groups.tolist(), strict=True)
        self._residuals = [self._memory_without(group).residuals(x.float()) for x, group in pairs]
        self._spreads = torch.stack([r.T @ r / len(r) for r in self._residuals])

    def suspects(self, x: Tensor) -> Tensor:
        """Pick the strangest patches of a new frame."""
        return x[self._untaught(x.float()).suspects.sort().values]

    def taught(self, defective: Tensor, groups: Tensor) -> tuple[Patches, list[Sighting]]:
        """Add the `suspects` of defective frames. The left-out sightings start with the good."""
        frames, groups = [*self._good, *defective], torch.cat([self._groups, groups])
        residuals = self._residuals + [
            self._memory_without(group).residuals(x.float())
            for x, group in zip(defective, groups[len(self._good) :].tolist(), strict=True)
        ]
        whitened = [r @ self._whitening(g) for r, g in zip(residuals, groups.tolist(), strict=True)]
        spot = count_of(self._untaught.spot_share, self._reader.count)
        spots = [
            x[its.norm(dim=1).topk(spot).indices] - self._mean
            for x, its in zip(defective, whitened[len(self._good) :], strict=True)
        ]
        directions = _Directions((x - self._mean for x in self._good), spots, groups)
        sightings = [
            self._untaught.sighting(x, its, directions.without(group))
            for x, its, group in zip(frames, whitened, groups.tolist(), strict=True)
        ]
        direction = directions.without(_NO_GROUP).nan_to_num()
        return replace(self._untaught, direction=direction), sightings

    @cached_property
    def _untaught(self) -> Patches:
        whitening = _inverse_root(self._spreads.mean(0))
        return Patches(self._reader, self._memory, whitening, self._mean, 0 * self._mean)

    def _memory_without(self, group: int) -> Memory:
        others = self._owners != group
        return self._memory if others.all() else Memory(self._memory.patches[others])

    def _whitening(self, group: int) -> Tensor:
        others = self._groups != group
        if others.all():
            return self._untaught.whitening
        return _inverse_root(self._spreads[others].mean(0))


class _Directions:
    """w, from the frames outside some group. `groups` has the good frames' first."""

    def __init__(self, good: Iterable[Tensor], spots: list[Tensor], groups: Tensor):
        self._moments = torch.stack([_moments(x) / len(x) for x in good])
        self._groups, self._spot_groups = groups.split([len(self._moments), len(spots)])
        self._spots = torch.stack(spots) if spots else self._moments[:0]
        self._all_moments, self._spot_moments = self._moments.sum(0), _moments(self._spots)

    def without(self, group: int) -> Tensor:
        """It is NaN if no defect is left."""
        own, own_spots = self._groups == group, self._spot_groups == group
        if own_spots.all():
            return torch.full(self._spots.shape[-1:], torch.nan)
        spots = self._spots[~own_spots].flatten(0, 1)
        good = _shrunk((self._all_moments - self._moments[own].sum(0)) / (~own).sum())
        defects = (self._spot_moments - _moments(self._spots[own_spots])) / len(spots)
        w = torch.linalg.solve(good + _DEFECT_WEIGHT * defects, spots.mean(0))
        return w / (w @ good @ w).sqrt().clamp(min=1e-9)


def _moments(x: Tensor) -> Tensor:
    rows = x.flatten(0, -2)
    return rows.T @ rows


def _shrunk(covariance: Tensor) -> Tensor:
    """Rounding to whole numbers has a variance of 1/12, so no direction may count as surer."""
    floor = _SHRINKAGE * covariance.diagonal().mean() + 1 / 12
    return covariance + floor * torch.eye(len(covariance))


def _inverse_root(covariance: Tensor) -> Tensor:
    lower = torch.linalg.cholesky(_shrunk(covariance))
    return torch.linalg.solve_triangular(lower, torch.eye(len(lower)), upper=False).T


@dataclass(frozen=True, eq=False)
class SpotMember(Member):
    """A ridge over a frame's strangest patches, and over what is strange in them."""

    kind = "spot"

    ridge: Ridge

    @classmethod
    def fit(
        cls, examples: Examples, backbone: Backbone, penalty: float
    ) -> tuple[Member, LeaveOut] | None:
        """An example whose patches were not kept has NaN for its spot, and no left-out answer."""
        if SPOT not in examples.features.parts:
            return None
        has_spot = ~examples.features.parts[SPOT][:, 0].isnan()
        targets, shares = examples.targets[has_spot], {SPOT: 1 / 2, SPOT_RESIDUAL: 1 / 2}
        if len(targets.unique()) < 2 or len(examples.groups[has_spot].unique()) < 2:
            return None
        features = examples.features.only(shares)[has_spot]
        solve = Solve(features, shares, targets, len(examples.classes), penalty=penalty)

        def left_out(rows: Tensor, groups: Tensor) -> Tensor:
            scores, own = torch.full((len(rows), len(examples.classes)), torch.nan), has_spot[rows]
            scores[own] = solve.left_out(has_spot.cumsum(0)[rows[own]] - 1, groups[own])
            return scores

        return cls(solve.ridge), left_out

    @property
    def parts(self) -> Iterable[Part]:
        """Its parts come from `Patches`, and not from the backbone."""
        return ()

    def __call__(self, features: Features) -> Tensor:
        return self.ridge(features)
