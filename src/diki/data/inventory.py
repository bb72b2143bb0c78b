"""Everything below a folder that a reading must account for."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import product
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

from diki.data.file_kinds import kind_of_file
from diki.data.folders import files_below
from diki.data.images import read_picture
from diki.data.names import containers_among, says_mask
from diki.errors import DikiError

_SAMPLE = 5  # so many files of a folder are looked at, to see whether they are masks
_SIDE, _MASK_COLOURS = 256, 32
_GREY, _FLAT, _STARK = 1, 2, 3  # grey; a few colours on black; black and white


class Inventory:
    def __init__(self, root: Path, *, videos: bool, files: Iterable[Path] | None = None):
        """`files` stands in for a listing of `root`. They need not exist, and then go by name."""
        self.root = root
        self.images: list[Path] = []
        self.other_files: list[Path] = []
        self.unusable: dict[Path, str] = {}  # pictures that no reading takes, with the reason
        for file in files_below(root, twice=True) if files is None else files:
            if (kind := kind_of_file(file, videos=videos)) is True:
                self.images.append(file)
                continue
            self.other_files.append(file)
            if kind:
                self.unusable[file] = kind.reason
        self.unusable |= dict.fromkeys(_masks_among(self.images), "they look like masks")
        self.images = [image for image in self.images if image not in self.unusable]
        self.folder_names = {part for it in self.images for part in folders_between(root, it)}

    def mentioned_in(self, content: bytes) -> int:
        """Count the images that a file names, whatever its format and encoding."""
        tokens = _tokens(content.replace(b"\0", b"").decode("latin-1"))
        return sum(token in self._ends for token in tokens)

    @cached_property
    def _ends(self) -> set[str]:
        """The last word of each image's name. Without its suffix, it has a letter and a digit."""
        stems = {image.stem for image in self.images} - self.folder_names
        ids = {it for stem in stems for it in _tokens(stem)[-1:] if re.search(r"\d", it)}
        names = {it for image in self.images for it in _tokens(image.name)[-1:]}
        return {it for it in ids | names if re.search("[A-Za-z]", it)}


def folders_between(root: Path, file: Path) -> tuple[str, ...]:
    is_inside = file.parts[: len(root.parts)] == root.parts
    return file.parts[len(root.parts) : -1] if is_inside else ()


def _tokens(text: str) -> list[str]:
    return re.findall(r"[\w.-]+", text, re.ASCII)


def _masks_among(images: Sequence[Path]) -> list[Path]:
    """Find the masks: their path sets them apart, and they are flatter than the other images.

    A name alone would catch a class of face masks, and flatness alone a class of drawings.
    """
    masks = {*_masks_beside(images)}
    by_folder: dict[Path, list[Path]] = defaultdict(list)
    for image in (image for image in images if image not in masks):
        by_folder[image.parent].append(image)
    shared = set.intersection(*({*folder.parts} for folder in by_folder)) if by_folder else set()
    suspects, others = [], []
    for folder, files in by_folder.items():
        named = [file for file in files if says_mask(file.stem)]
        rest = sorted({*files} - {*named}) if named else files
        in_masks = any(says_mask(part) for part in {*folder.parts} - shared)
        # Beside one other folder that may be a class, it is the second class.
        if len(by_folder) == 2 and len({it.parent for it in by_folder}) == 1:
            in_masks &= bool(containers_among([it.name for it in by_folder]))
        suspects += [named, rest] if in_masks else [named]
        others += [] if in_masks else rest
    if judged := [(_flatness(files), files) for files in suspects if files]:
        usual = max(_flatness(others) if others else min(judged)[0], _GREY)
        masks.update(file for flatness, files in judged if flatness > usual for file in files)
    return [image for image in images if image in masks]


def _masks_beside(images: Sequence[Path]) -> Iterator[Path]:
    """Find the masks that are named after an image beside them, as `1_gt.png` is after `1.jpg`."""
    by_stem, by_ending = defaultdict(list), defaultdict(list)
    for image in images:
        by_stem[image.parts[:-1], image.stem].append(image)
    for (folder, stem), files in by_stem.items():
        for end in (found.start() for found in re.finditer(r"[-_. ]|$", stem)):
            for pair in product(files, by_stem.get((folder, stem[:end]), ())):
                if pair[0] is not pair[1]:
                    by_ending[folder, re.sub(r"\d", "", pair[0].name[end:])].append(pair)
    for (_, ending), pairs in by_ending.items():
        variants, originals = zip(*pairs, strict=True)
        if (own := _flatness(variants)) >= (_GREY if says_mask(ending) else _STARK):
            usual = _flatness(originals)
            yield from variants if own > usual or (own == usual and says_mask(ending)) else ()


def _flatness(files: Sequence[Path]) -> float:
    """Judge some files by a sample. Colour photos have a flatness of 0."""
    found = []
    for file in files[:: len(files) // _SAMPLE + 1]:
        try:
            picture = read_picture(file, at_least=_SIDE)
        except DikiError:
            continue
        picture.thumbnail((_SIDE, _SIDE), Image.Resampling.NEAREST, reducing_gap=None)
        pixels, is_few = np.asarray(picture, np.int16), bool(picture.getcolors(_MASK_COLOURS))
        is_grey = np.ptp(pixels, axis=2).max() < 8
        is_stark = np.mean((pixels < 24) | (pixels > 231)) > 0.75  # JPEG blurs a mask's edges
        has_black = pixels.max(axis=2).min() < 24 or pixels.min() == 255
        is_flat = has_black and (is_few or (is_grey and is_stark))
        found.append((_STARK if is_grey else _FLAT) if is_flat else _GREY * bool(is_grey))
    return median(found or [0])
