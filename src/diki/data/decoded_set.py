"""Decoding and checking a labelled set, before any model runs on it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diki import parallel
from diki.data.batches import Decoded, decode_all, digest
from diki.data.depth import Extent, levels_of_set
from diki.data.groups import group_number, once_each, stated_group
from diki.data.labelled import LabelledSet, LazyImages
from diki.data.labels import label_key
from diki.data.origins import Origin, Origins
from diki.data.preprocessing import Preprocessing
from diki.data.sketches import SKETCH, originals_of, sketch, turned_sketches
from diki.data.spool import Spool
from diki.errors import DikiError, listed
from diki.progress import Progress, silent


@dataclass(frozen=True)
class DecodedSet:
    """The training images, then the validation images, numbered as one set."""

    data: LabelledSet  # its classes are those that have a training image
    targets: Tensor  # as `as_targets` gives them; an image that is not used has no label
    train: Tensor  # row numbers
    val: Tensor
    preprocessing: Preprocessing  # with levels, if there are deep images
    pixels: Spool  # this process's rows only
    digests: Tensor
    sketches: Tensor
    sizes: Tensor  # each image's width and height
    groups: Tensor  # the `group_number` of each image
    origins: list[Origins]  # none for an image that came from memory
    empty_classes: list[str]  # named, but with no training image
    warnings: tuple[str, ...]

    def weights(self, rows: Tensor) -> Tensor:
        """Each group of validation images counts once."""
        groups = [
            stated_group(
                int(self.groups[r]), self.origins[r], self.data.labels[r], int(self.digests[r])
            )
            for r in rows.tolist()
        ]
        return once_each(torch.tensor(groups))

    def image(self, row: int) -> Decoded:
        return Decoded(None, self.pixels[torch.tensor([row])][0].numpy(), None)


def decode_set(
    train: LabelledSet,
    val: LabelledSet | None,
    preprocessing: Preprocessing,
    *,
    skip_unreadable: bool = False,
    progress: Progress = silent,
) -> DecodedSet:
    """If `preprocessing` has no levels for deep images yet, the training images set them."""
    data = _joined(train, val) if val is not None else train
    read = _Read(data, len(train), progress)
    read.decode(range(len(data)), preprocessing)
    extents = defaultdict(list)
    for row in filter(read.extents.__contains__, range(len(train))):
        extents[data.labels[row]].append(read.extents[row])
    if extents and preprocessing.levels is None:
        preprocessing = replace(preprocessing, levels=levels_of_set(extents.values()))
        read.decode([*read.extents], preprocessing)
    digests, unreadable = read.digests, read.unreadable
    folders = [train.folder] * len(train) + ([val.folder] * len(val) if val else [])
    origins: list[Origins] = [()] * len(data)
    for row, path in read.paths.items():
        origins[row] = (
            Origin.of(path, folders[row], [data.classes[at] for at in data.labels[row]]),
        )

    warnings = report_unreadable([unreadable[row] for row in sorted(unreadable)], skip_unreadable)
    if doubtful := read.doubtful:
        warnings.append(f"{doubtful[min(doubtful)]}. Images like this: {len(doubtful)}.")
    learned = [row for row in range(len(train)) if row not in unreadable]
    if not learned:
        raise DikiError(f"There are no readable images in {train.source}. Mend or replace them.")
    taught = sorted({label for row in learned for label in data.labels[row]})
    positions = {label: position for position, label in enumerate(taught)}
    labels = [tuple(positions[at] for at in its if at in positions) for its in data.labels]
    if data.multi_label:  # a picture in the folders of two tags has both
        tags: dict[int, set[int]] = defaultdict(set)
        for row in learned:
            tags[int(digests[row])].update(labels[row])
        for row in learned:
            labels[row] = tuple(sorted(tags[int(digests[row])]))
    groups = [group_number(data.group(row)) for row in range(len(data))]

    def ties(row: int) -> set[int]:
        picture = int(digests[row])
        return {picture, stated_group(groups[row], origins[row], labels[row], picture)}

    offered = [row for row in range(len(train), len(data)) if row not in unreadable]
    offered = [row for row in offered if labels[row] or data.multi_label]
    seen = set().union(*map(ties, learned)) if offered else set()
    judged = [row for row in offered if seen.isdisjoint(ties(row))]
    copied = read.originals(judged, learned)
    judged = [row for row in judged if row not in copied or labels[row] != labels[copied[row]]]
    if len(judged) < len(offered):
        warnings.append(
            f"{len(offered) - len(judged)} validation images are also training images, copies of "
            "one or in a group with one, and are not counted."
        )
    if val is not None and not judged:
        warnings.append(
            f"No image of {val.source} can be used to validate, so training images are held out."
        )

    used = {*learned, *judged}
    labels = [its if row in used else () for row, its in enumerate(labels)]
    classes = tuple(data.classes[label] for label in taught)
    return DecodedSet(
        data=replace(data, classes=classes, labels=labels),
        targets=as_targets(labels, len(classes), multi_label=data.multi_label),
        train=torch.tensor(learned),
        val=torch.tensor(judged, dtype=torch.long),
        preprocessing=preprocessing,
        pixels=read.pixels,
        digests=digests,
        sketches=read.sketches,
        sizes=read.sizes,
        groups=torch.tensor(groups),
        origins=origins,
        empty_classes=sorted(set(data.classes) - set(classes)),
        warnings=tuple(warnings),
    )


def as_targets(labels: Sequence[Sequence[int]], classes: int, *, multi_label: bool) -> Tensor:
    """Each image's class, or −1 for none. With several labels an image, a bool for each tag."""
    if not multi_label:
        return torch.tensor([its[0] if its else -1 for its in labels])
    targets = torch.zeros(len(labels), classes, dtype=torch.bool)
    rows = [row for row, its in enumerate(labels) for _ in its]
    targets[rows, [label for its in labels for label in its]] = True
    return targets


def as_labels(targets: Tensor) -> list[tuple[int, ...]]:
    if targets.ndim == 1:
        return [(target,) for target in targets.tolist()]
    return [tuple(row.nonzero()[0].tolist()) for row in targets.numpy()]


def report_empty(classes: list[str]) -> list[str]:
    if not classes:
        return []
    return [f"These classes have no training image and are left out: {listed(classes)}."]


def report_unreadable(problems: list[str], skip: bool) -> list[str]:
    """Name every unreadable image at once: in an error, or in a warning if they are skipped."""
    if not problems:
        return []
    names = "".join(f"\n  {problem}" for problem in problems)
    if skip:
        return [f"Skipped unreadable images ({len(problems)}):{names}"]
    raise DikiError(
        f"Unreadable images ({len(problems)}):{names}\n"
        "Mend or remove them, or go on without them with --skip-unreadable."
    )


def _joined(train: LabelledSet, val: LabelledSet) -> LabelledSet:
    spellings = {label_key(name): name for name in (*val.classes, *train.classes)}
    known = {label_key(name) for name in train.classes}
    classes = (*train.classes, *(name for key, name in spellings.items() if key not in known))
    val = val.with_classes(classes)
    images = LazyImages(
        lambda row: train.images[row] if row < len(train) else val.images[row - len(train)],
        range(len(train) + len(val)),
    )
    labels = [*train.labels, *val.labels]
    groups = [part.group(row) for part in (train, val) for row in range(len(part))]
    return replace(train, images=images, labels=labels, groups=groups, classes=classes)


class _Read:
    """What decoding found, by row. All processes know all of it, but for the pixels."""

    def __init__(self, data: LabelledSet, first_val: int, progress: Progress):
        self._data, self._first_val, self._progress = data, first_val, progress
        self.pixels = Spool()
        self.digests = torch.zeros(len(data), dtype=torch.int64)
        self.sizes = torch.zeros(len(data), 2, dtype=torch.int64)
        self.sketches = torch.zeros(len(data), SKETCH, dtype=torch.float16)
        self._turned: dict[int, np.ndarray] = {}  # the sketches of each validation image
        self.paths: dict[int, str] = {}
        self.extents: dict[int, Extent] = {}
        self.unreadable: dict[int, str] = {}
        self.doubtful: dict[int, str] = {}

    def decode(self, rows: Sequence[int], preprocessing: Preprocessing) -> None:
        data, own = self._data, parallel.own(torch.tensor(rows)).tolist()
        decoded = decode_all((data.images[row] for row in own), preprocessing, ahead=32)
        for done, (row, image) in enumerate(zip(own, decoded, strict=True), 1):
            if image.pixels is None or image.misfit:
                self.unreadable[row] = image.problem(row, data.source)
            else:
                self.pixels.put([row], torch.from_numpy(image.pixels)[None])
                self.digests[row], self.sizes[row] = digest(image.pixels), torch.tensor(image.size)
                self.sketches[row] = sketch(image.pixels)
                if row >= self._first_val:
                    self._turned[row] = turned_sketches(image.pixels).numpy()
            if image.warning:
                self.doubtful[row] = image.problem(row, data.source)
            if image.path:
                self.paths[row] = image.path
            if image.extent:
                self.extents[row] = image.extent
            self._progress("Reading", done, len(own))
        self._share(own)

    def originals(self, rows: list[int], known: list[int]) -> dict[int, int]:
        """Those of the validation `rows` that are a copy of one of `known`, each with that one."""
        if not rows:
            return {}
        sides = self.sizes.amin(1)
        turned = torch.from_numpy(np.stack([self._turned[row] for row in rows]))
        found = originals_of(turned, sides[rows], self.sketches[known], sides[known])
        return {row: known[at] for row, at in zip(rows, found.tolist(), strict=True) if at >= 0}

    def _share(self, own: list[int]) -> None:
        if parallel.count() == 1:
            return
        for tensor in (self.digests, self.sizes, self.sketches):
            for rows, values in parallel.gather((own, tensor[own])):
                tensor[rows] = values
        by_row: list[dict[int, Any]] = [self.paths, self.extents, self.unreadable, self.doubtful]
        for found in (*by_row, self._turned):
            for theirs in parallel.gather(found):
                found.update(theirs)
