"""Decoding and checking a labelled set, before any model runs on it."""

import os
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from diki import parallel
from diki.data.batches import Decoded, decode_all, digest
from diki.data.labelled import LabelledSet, LazyImages
from diki.data.labels import label_key
from diki.data.preprocessing import Preprocessing
from diki.data.spool import Spool
from diki.errors import DikiError, listed
from diki.progress import Progress, silent


@dataclass(frozen=True)
class DecodedSet:
    """The training images, then the validation images, numbered as one set."""

    data: LabelledSet  # its classes are those that have a training image
    targets: Tensor  # −1 for an image that is not used
    train: Tensor  # row numbers
    val: Tensor
    pixels: Spool  # this process's rows only
    digests: Tensor
    names: list[tuple[str, ...]]  # each image's absolute path, unless it came from memory
    empty_classes: list[str]  # named, but with no training image
    warnings: tuple[str, ...]

    def image(self, row: int) -> Decoded:
        return Decoded(None, self.pixels[torch.tensor([row])][0].numpy(), None)


def decode_set(
    train: LabelledSet,
    val: LabelledSet | None,
    preprocessing: Preprocessing,
    *,
    least_classes: int = 2,
    skip_unreadable: bool = False,
    progress: Progress = silent,
) -> DecodedSet:
    _check_classes(train.source, [train.classes[at] for at in set(train.targets)], least_classes)
    data = _joined(train, val) if val is not None else train
    pixels, digests, names, unreadable = _decode(data, preprocessing, progress)
    warnings = report_unreadable(list(unreadable.values()), skip_unreadable)
    usable = torch.ones(len(data), dtype=torch.bool)
    usable[list(unreadable)] = False
    in_train = torch.arange(len(data)) < len(train)

    given = torch.tensor(data.targets)
    taught = given[usable & in_train].unique()
    classes = tuple(data.classes[target] for target in taught.tolist())
    _check_classes(train.source, classes, least_classes)
    usable &= torch.isin(given, taught)
    seen = usable & ~in_train & torch.isin(digests, digests[usable & in_train])
    if seen.any():
        warnings.append(
            f"{int(seen.sum())} validation images are also training images, and are not counted."
        )
    usable &= ~seen
    if val is not None and not (usable & ~in_train).any():
        warnings.append(
            f"No image of {val.source} can be used to validate, so training images are held out."
        )

    targets = torch.where(usable, torch.searchsorted(taught, given), -1)
    return DecodedSet(
        data=replace(data, classes=classes, targets=targets.tolist()),
        targets=targets,
        train=(usable & in_train).nonzero()[:, 0],
        val=(usable & ~in_train).nonzero()[:, 0],
        pixels=pixels,
        digests=digests,
        names=names,
        empty_classes=sorted(set(data.classes) - set(classes)),
        warnings=tuple(warnings),
    )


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
    return replace(train, images=images, targets=[*train.targets, *val.targets], classes=classes)


def _decode(
    data: LabelledSet, preprocessing: Preprocessing, progress: Progress
) -> tuple[Spool, Tensor, list[tuple[str, ...]], dict[int, str]]:
    pixels = Spool()
    digests = torch.zeros(len(data), dtype=torch.int64)
    paths, unreadable = {}, {}
    rows = parallel.own(torch.arange(len(data))).tolist()
    decoded = decode_all((data.images[row] for row in rows), preprocessing, ahead=32)
    for done, (row, image) in enumerate(zip(rows, decoded, strict=True), 1):
        if image.pixels is None:
            unreadable[row] = image.problem(row, data.source)
        else:
            pixels.put([row], torch.from_numpy(image.pixels)[None])
            digests[row] = digest(image.pixels)
        if image.path:
            paths[row] = example_name(image.path)
        progress("Reading", done, len(rows))
    parallel.add_up([digests])
    paths = _of_all_processes(paths)
    names: list[tuple[str, ...]] = [(paths[r],) if r in paths else () for r in range(len(data))]
    return pixels, digests, names, _of_all_processes(unreadable)


def example_name(path: str) -> str:
    return os.path.abspath(path)  # noqa: PTH100 (resolving would follow a link's name away)


def _of_all_processes(by_row: dict[int, str]) -> dict[int, str]:
    return dict(sorted(item for found in parallel.gather(by_row) for item in found.items()))


def _check_classes(source: str, classes: list[str] | tuple[str, ...], least: int) -> None:
    if not classes:
        raise DikiError(f"There are no readable images in {source}. Mend or replace them.")
    if len(classes) < least:
        raise DikiError(
            f"There is only one class with images, {classes[0]!r}, in {source}. A task needs at "
            "least two classes, each with its images in a folder of its own."
        )
