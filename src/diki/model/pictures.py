"""The way from a labelled set to examples. Each picture is decoded once, and encoded once."""

import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from diki import parallel
from diki.backbone.adapters import Adapters
from diki.backbone.cache import RecentFeatures
from diki.backbone.encoder import Encoder, Features, Part, Work, pixels_of, stacked
from diki.backbone.frames import PatchReader
from diki.backbone.tower import Branch
from diki.data.colours import levels_of_set
from diki.data.images import Decoded, ImageSource, Preprocessing, decode, decode_all, digest
from diki.data.labelled import LabelledSet
from diki.data.labels import label_key
from diki.data.origins import Origin, Origins, group_number
from diki.data.video import is_on_disk
from diki.errors import DikiError, listed
from diki.model.examples import Classes, Examples
from diki.model.sketches import sketch, stacked_sketches
from diki.reporting import Progress, silent

MEMORY_BYTES = 512 * 2**20  # of pixels; more go to a temporary file


class Found(NamedTuple):
    """What decoding found out about one image."""

    image: Decoded  # without its pixels
    digest: int | None  # None if it cannot be used
    sketch: bytes = b""


class Pictures:
    """The pixels of some examples, by digest. One thread at a time may use it.

    Under `torchrun`, each process decodes and encodes its share, and all get all the results.
    """

    def __init__(self, encoder: Encoder, progress: Progress = silent):
        self.backbone, self.progress, self._encoder = encoder.backbone, progress, encoder
        self._patch_encoder = encoder.cached(RecentFeatures())  # an update reads new frames twice
        self._spool = tempfile.SpooledTemporaryFile(MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._spool.close)
        self._kept: dict[int, tuple[int, int]] = {}  # each square's place in the spool, and side
        self._readers: dict[int, Callable[[], Decoded]] = {}
        self._encoded: dict[object, tuple[dict[int, int], list[Tensor]]] = {}  # rows by digest
        self._sources: dict[int, tuple[Sequence[ImageSource], int]] = {}  # a set, and a row of it
        self._owners: dict[int, int] = {}  # the process that decoded each

    def __contains__(self, digest: object) -> bool:
        return digest in self._kept or digest in self._readers

    def offer(self, digest: int, read: Callable[[], Decoded]) -> None:
        """Say how to get a picture, should it be needed."""
        self._readers[digest] = read

    def decode(
        self, images: Sequence[ImageSource], rows: Sequence[int], preprocessing: Preprocessing
    ) -> dict[int, Found]:
        """Decode those rows of the images, and keep their pixels."""
        own, found = parallel.own_rows(torch.tensor(rows, dtype=torch.long)).tolist(), {}
        decoded = decode_all((images[row] for row in own), preprocessing, ahead=32)
        for row, image in zip(own, decoded, strict=True):
            found[row] = Found(image._replace(pixels=None, views={}), None)
            if image.pixels is not None and not image.scale_problem:
                self._keep(identity := digest(image.pixels), image.pixels)
                found[row] = Found(found[row].image, identity, sketch(image.pixels))
            self.progress("Reading", len(found), len(own))
        found = dict(sorted(pair for its in parallel.gather(found) for pair in its.items()))
        count = parallel.count()
        for row, it in found.items():
            if not it.digest:
                continue
            self._sources[it.digest] = images, row
            if self._owners.setdefault(it.digest, row % count) != parallel.rank():
                self.offer(it.digest, partial(_decode_row, images, row, preprocessing))
        return found

    def image(self, digest: int) -> Decoded:
        if digest not in self._kept:
            if (image := self._readers[digest]()).pixels is None:
                return image
            self._keep(digest, image.pixels)
        place, side = self._kept[digest]
        pixels = np.empty((side, side, 3), np.uint8)
        self._spool.seek(place)
        self._spool.readinto(pixels.data)
        return Decoded(None, pixels, None)

    def pixels(self, digests: Tensor) -> Tensor:
        return pixels_of(map(self.image, digests.tolist()))

    def frozen(
        self, digests: Tensor, parts: Iterable[Part] = (), dtype: torch.dtype = torch.float16
    ) -> Features:
        """Encode pictures with the frozen model: the parts of a new task, and any in `parts`."""
        encoder = self._encoder.with_parts(parts)
        key = (*encoder.parts, dtype)
        return encoder.as_parts(
            self._encode(
                digests, key, lambda pixels, _: encoder.frozen(pixels).to(dtype), "Encoding"
            )
        )

    def adapted(self, digests: Tensor, branch: Branch | Adapters) -> Tensor:
        """Encode pictures through a branch, as unit features in fp16."""

        def work(pixels: Tensor, rows: list[int]) -> Tensor:
            return self._encoder.through(branch, pixels).half()

        return self._encode(digests, branch.fingerprint(), work, "Measuring")

    def has_source(self, digest: int, origins: Origins) -> bool:
        """Say whether a picture may be had in full: it was given, or its file is still there."""
        return digest in self._sources or any(is_on_disk(each.path) for each in origins)

    def patches(self, examples: Examples, reader: PatchReader) -> Iterator[tuple[int, Tensor]]:
        """Read the examples again as frames, by row. One that is gone or changed is passed over."""
        square, frame = examples.preprocessing, reader.view(examples.preprocessing)
        facts = zip(
            examples.digests.tolist(), examples.sizes.tolist(), examples.origins, strict=True
        )
        for row, (wanted, size, origins) in enumerate(facts):
            given = [self._sources[wanted]] if wanted in self._sources else []
            for source in [*(images[at] for images, at in given), *(it.path for it in origins)]:
                image = decode(source, square, frame)
                is_full = max(image.size) >= max(size)  # a kept copy has the same square
                if image.pixels is not None and digest(image.pixels) == wanted and is_full:
                    yield row, self._patch_encoder.patches(image.under(frame), reader)
                    break
            self.progress("Reading patches", row + 1, len(examples))

    def features_like(self, digests: Tensor, like: Examples) -> Features:
        """Encode pictures with the parts that those examples have, and through their branch."""
        features = self.frozen(digests, like.features.parts)
        if like.tuning:
            features = features.with_adapted(self.adapted(digests, like.tuning.branch))
        return features.only(like.features.parts)

    def drop_features(self) -> None:
        """Let go of what was encoded, which may be a second copy of the examples' features."""
        self._encoded.clear()

    def each(
        self, digests: Sequence[int], work: Work[Tensor], stage: str, turn: int = 0, turns: int = 1
    ) -> Tensor:
        """Run `work` on batches of the pictures' pixels, and stack its results.

        `work` is told the pictures' places in `digests`. A stage may go over them in several turns.
        """
        count, hardware = parallel.count(), self.backbone.hardware

        def progress(stage: str, done: int, total: int) -> None:
            self.progress(stage, turn * total + done, turns * total)

        def share(rows: list[int]) -> Tensor:
            places = [row // count for row in rows]
            images = (self.image(digests[at]) for at in places)
            return stacked(work, places, images, hardware, stage=stage, progress=progress)

        # Row r goes to process r mod n, so each picture gets a row of the one that decoded it.
        owners = (self._owners.get(each, at % count) for at, each in enumerate(digests))
        return parallel.by_rows(share, [at * count + owner for at, owner in enumerate(owners)])

    def _encode(self, digests: Tensor, key: object, work: Work[Tensor], stage: str) -> Tensor:
        """Run `work` on the pictures that have no result under `key` yet."""
        (rows, results), wanted = self._encoded.setdefault(key, ({}, [])), digests.tolist()
        if new := [each for each in dict.fromkeys(wanted) if each not in rows]:
            results.append(self.each(new, work, stage))
            rows |= {each: row for row, each in enumerate(new, len(rows))}
        if new == wanted:  # as in most calls, which are thus spared a copy
            return results[-1]
        everything = torch.cat(results) if len(results) > 1 else results[0]
        return everything[[rows[each] for each in wanted]]

    def _keep(self, digest: int, pixels: np.ndarray) -> None:
        try:
            self._kept[digest] = self._spool.seek(0, 2), len(pixels)
            self._spool.write(pixels.tobytes())
        except OSError as error:
            raise DikiError(
                f"Cannot cache images in {tempfile.gettempdir()} ({error.strerror}). "
                "Free some space there, or set TMPDIR to a larger disk."
            ) from error


def decode_sets(
    pictures: Pictures,
    train: LabelledSet,
    val: LabelledSet | None,
    preprocessing: Preprocessing,
    skip_unreadable: bool,
) -> tuple[Examples, Examples, list[str]]:
    """Decode both sets into examples without features, and list what is wrong with them.

    Their classes are those that have a training image. If `preprocessing` has no levels for deep
    images yet, the training images set them.
    """
    found = pictures.decode(train.images, range(len(train)), preprocessing)
    extents = {row: it.image.extent for row, it in found.items() if it.image.extent}
    if extents and preprocessing.levels is None:
        by_class = defaultdict(list)
        for row, extent in extents.items():
            by_class[train.labels[row]].append(extent)
        preprocessing = replace(preprocessing, levels=levels_of_set(by_class.values()))
        found |= pictures.decode(train.images, [*extents], preprocessing)
    taught = sorted({at for row, it in found.items() if it.digest for at in train.labels[row]})
    classes = Classes.named((train.classes[at] for at in taught), multi_label=train.multi_label)

    val = train.take([]) if val is None else val
    known = {at for at, name in enumerate(val.classes) if label_key(name) in classes.positions}
    rows = [row for row, its in enumerate(val.labels) if val.multi_label or known.issuperset(its)]
    sets = [(train, found), (val, pictures.decode(val.images, rows, preprocessing))]

    images = [(it, row, data.source) for data, its in sets for row, it in its.items()]
    unreadable = [it.image.problem(row, source) for it, row, source in images if not it.digest]
    doubtful = [it.image.problem(row, source) for it, row, source in images if it.image.warning]
    warnings = report_unreadable(unreadable, skip_unreadable)
    warnings += [f"{doubtful[0]}. Images like this: {len(doubtful)}."] if doubtful else []
    examples, held_out = (_examples(*each, classes, preprocessing) for each in sets)
    if not examples:
        raise DikiError(f"There are no readable images in {train.source}. Mend or replace them.")
    return _with_tags_joined(examples), held_out, warnings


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


def report_empty(named: Iterable[str], *taught: Classes) -> list[str]:
    """Warn of the classes that a set names, and that have no image in any of `taught`."""
    keys = {key for classes in taught for key in classes.positions}
    empty = sorted({name for name in named if label_key(name) not in keys})
    warning = f"These classes have no training image and are left out: {listed(empty)}."
    return [warning] if empty else []


def _examples(
    data: LabelledSet, found: dict[int, Found], classes: Classes, preprocessing: Preprocessing
) -> Examples:
    usable = {row: it for row, it in found.items() if it.digest}
    moved = [classes.positions.get(label_key(name)) for name in data.classes]
    labels = [[to for at in data.labels[row] if (to := moved[at]) is not None] for row in usable]
    origins = []
    for row, (image, _, _) in usable.items():
        names = [data.classes[at] for at in data.labels[row]]
        origins.append((Origin.of(image.path, data.folder, names),) if image.path else ())
    longs = partial(torch.tensor, dtype=torch.long)
    return Examples.of(
        classes,
        preprocessing,
        [*map(tuple, labels)],
        digests=longs([it.digest for it in usable.values()]),
        sketches=stacked_sketches([it.sketch for it in usable.values()]),
        sizes=longs([it.image.size for it in usable.values()]).view(-1, 2),
        given_groups=longs([group_number(data.group(row)) for row in usable]),
        origins=tuple(origins),
    )


def _decode_row(images: Sequence[ImageSource], row: int, preprocessing: Preprocessing) -> Decoded:
    return decode(images[row], preprocessing)


def _with_tags_joined(examples: Examples) -> Examples:
    """A picture that lies in the folders of two tags has both."""
    if not examples.classes.multi_label:
        return examples
    pictures = examples.digests.unique(return_inverse=True)[1]
    tags = torch.zeros_like(examples.targets).index_add(0, pictures, examples.targets)
    return replace(examples, targets=tags[pictures])
