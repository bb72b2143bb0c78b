"""The patches that an inspecting task keeps of its examples, so that it needs no pixels again.

A good frame is kept whole, and of a defective one only the strangest patches. Both are bounded in
number. They go by their example's digest, and leave with it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice

import torch
from torch import Tensor

from diki.backbone.frames import PatchReader
from diki.data.labels import label_key
from diki.errors import MissingPicturesError, UsageError, listed
from diki.model.examples import Examples, round_robin
from diki.model.patches import Patches, Survey, count_of, spread_first
from diki.model.pictures import Pictures

MOST_GOOD = 64
MOST_DEFECTIVE = 1024


@dataclass(frozen=True, eq=False)
class Kept:
    digests: Tensor
    patches: Tensor  # (frames, patches, width), in int8

    @classmethod
    def none(cls, patches: int, width: int) -> "Kept":
        return cls(torch.empty(0).long(), torch.empty(0, patches, width, dtype=torch.int8))

    @property
    def by_digest(self) -> dict[int, Tensor]:
        return dict(zip(self.digests.tolist(), self.patches, strict=True))

    def holding(self, by_digest: dict[int, Tensor]) -> "Kept":
        digests = sorted(by_digest)
        patches = torch.cat([self.patches[:0], *(by_digest[each][None] for each in digests)])
        return Kept(torch.tensor(digests, dtype=torch.long), patches)


@dataclass(frozen=True, eq=False)
class Frames:
    good: int  # the position of the good class
    reader: PatchReader
    whole: Kept  # good frames, in the order of `spread_first`
    suspects: Kept  # of the other classes' frames

    def rows_in(self, examples: Examples) -> tuple[Tensor, Tensor]:
        """Find the example that each good frame is, and each defective one."""
        are_good = (examples.targets == self.good).tolist()
        pairs = zip(examples.digests.tolist(), are_good, strict=True)
        rows = {pair: row for row, pair in enumerate(pairs)}
        good, defective = (
            torch.tensor([rows[each, is_good] for each in kept.digests.tolist()], dtype=torch.long)
            for kept, is_good in ((self.whole, True), (self.suspects, False))
        )
        return good, defective

    def lacking(self, examples: Examples) -> int:
        """Count the frames that there is room for, and whose pictures could not be read again."""
        good = len(examples.digests[examples.targets == self.good].unique())
        defective = len(examples.digests.unique()) - good
        wanted = min(good, MOST_GOOD) + min(defective, MOST_DEFECTIVE)
        return wanted - len(self.whole.digests) - len(self.suspects.digests)


def inspecting(
    examples: Examples, good: str, pictures: Pictures, size: int | None = None
) -> Examples:
    """Make `good` the class that frames are compared with, and read their patches."""
    classes = examples.classes
    if classes.multi_label:
        raise UsageError("A task of tags has no good class. Leave --good out.")
    if (position := classes.positions.get(label_key(good))) is None:
        raise UsageError(
            f"There is no class {good!r} for --good. Name one of {listed(classes.names)}."
        )
    if examples.frames and examples.frames.good == position:
        return with_frames(examples, pictures)
    if examples.frames and not size:
        size = round(math.sqrt(examples.frames.reader.count) * examples.frames.reader.patch)
    own = examples.targets == position
    widths, heights = examples.sizes[own].clamp(min=1).T
    reader = PatchReader.of(pictures.backbone, float((widths / heights).median()), size)
    width = pictures.backbone.named(reader.model).image.shape.width
    counts = reader.count, count_of(Patches.suspect_share, reader.count)
    kept = (Kept.none(each, width) for each in counts)
    examples = with_frames(replace(examples, frames=Frames(position, reader, *kept)), pictures)
    if examples.frames and not len(examples.frames.whole.digests):
        cause = "Inspecting needs the pictures of the good class."
        raise MissingPicturesError(cause, examples.take(own).shown(), "Give them as DATA.")
    return examples


def with_frames(examples: Examples, pictures: Pictures) -> Examples:
    """Bring the kept patches into line with the examples, as far as their pictures are at hand."""
    if not (frames := examples.frames):
        return examples
    is_good = examples.targets == frames.good
    is_defective = ~torch.isin(examples.digests, examples.digests[is_good])
    good, defective = (_in_turn(examples, mask) for mask in (is_good, is_defective))

    def filled(
        rows: Tensor, most: int, known: dict[int, Tensor], reduced: Callable[[Tensor], Tensor]
    ) -> dict[int, Tensor]:
        """Take the first of those rows that have patches, or whose pictures give them."""
        order = dict(zip(examples.digests[rows].tolist(), rows.tolist(), strict=True))
        at_hand = (
            (each, row)
            for each, row in order.items()
            if each in known or pictures.has_source(each, examples.origins[row])
        )
        new = [row for each, row in islice(at_hand, most) if each not in known]
        read = pictures.patches(examples.take(torch.tensor(new, dtype=torch.long)), frames.reader)
        known = known | {int(examples.digests[new[at]]): reduced(patches) for at, patches in read}
        return {each: known[each] for each in islice(filter(known.__contains__, order), most)}

    before = frames.whole.by_digest
    whole = frames.whole.holding(filled(good, MOST_GOOD, before, spread_first))
    suspects = _suspects_among(whole.patches, frames.reader)
    relabelled = before.keys() & set(examples.digests[defective].tolist())
    known = frames.suspects.by_digest | {each: suspects(before[each]) for each in relabelled}
    kept = frames.suspects.holding(filled(defective, MOST_DEFECTIVE, known, suspects))
    return replace(examples, frames=replace(frames, whole=whole, suspects=kept))


def _suspects_among(good: Tensor, reader: PatchReader) -> Callable[[Tensor], Tensor]:
    """Give the function that picks a frame's strangest patches. It is fitted when first called."""

    @cache
    def survey() -> Survey:
        frames = good if len(good) else good.new_zeros(1, *good.shape[1:])
        frames = frames.expand(max(len(frames), 2), -1, -1)  # each is compared with the others
        return Survey(reader, frames, torch.arange(len(frames)))

    return lambda patches: survey().suspects(patches)


def _in_turn(examples: Examples, mask: Tensor) -> Tensor:
    """Order those pictures by their digests, from each class and each given group in turn."""
    row_of = dict(zip(examples.digests[mask].tolist(), mask.nonzero()[:, 0].tolist(), strict=True))
    rows = torch.tensor([row_of[each] for each in sorted(row_of)], dtype=torch.long)
    given = examples.given_groups[rows]
    rows = rows[round_robin(given.where(given > 0, -rows))]
    return rows[round_robin(examples.targets[rows])]
