"""A labelled set kept as a folder for each class."""

import filecmp
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from diki.data.folders import files_below, files_in, images_among, images_below, subfolders
from diki.data.formats import Unsupported, report_unsupported
from diki.data.labelled import LabelledSet, UnlabelledError
from diki.data.labels import label_key
from diki.data.reading import Reading
from diki.data.sorted_index import meanings_for
from diki.errors import DikiError, listed

Found = dict[Path, list[Path]]  # the images of each class folder


def read_class_folders(root: Path, reading: Reading | None = None) -> LabelledSet:
    """Each folder in `root` is a class, and every image below that folder belongs to it."""
    reading = reading or Reading()
    index = meanings_for(root, reading.task)
    folders = {it: unicodedata.normalize("NFC", it.name) for it in _without_copies(root, reading)}
    _check_apart(root, (name for name in folders.values() if index.get(name, [name]) == [name]))
    meanings = {folder: index.get(name, [name]) for folder, name in folders.items()}
    names = [name for meaning in meanings.values() for name in meaning or ()]
    LabelledSet.of(str(root), [], [names])  # refuses too many classes before any is walked
    unsupported: list[tuple[Path, Unsupported]] = []
    found = {
        folder: list(images_among(files_below(folder, {root.resolve()}), unsupported.append))
        for folder in folders
    }
    loose = [file.name for file in images_among(files_in(root), unsupported.append)]
    if not reading.multi_label:  # among tags, a link gives an image a second one
        found = _without_links_between(found, reading)
    of_task = f" of {reading.task!r}" if reading.task else ""
    images: list[Path] = []
    labels: list[list[str]] = []
    for folder, meaning in meanings.items():
        if meaning is not None and (meaning or reading.multi_label):
            images += found[folder]
            labels += [meaning] * len(found[folder])
        elif count := len(found[folder]):
            reading.warn(f"{folder} is no class{of_task}, so its {count} images are left out.")
    passed_over = report_unsupported(root, unsupported)
    if passed_over and not images:
        raise UnlabelledError(" ".join([f"{root} has no class folder with images.", *passed_over]))
    for warning in (*passed_over, *_of_same_folders(root, found, reading)):
        reading.warn(warning)
    if images and loose:
        reading.warn(f"Images in no class folder of {root} are left out: {listed(loose, 3)}.")
    return LabelledSet.of(str(root), images, labels, empty=names, multi_label=reading.multi_label)


def _without_copies(root: Path, reading: Reading) -> list[Path]:
    """Some archives hold the whole set a second time, in a folder beside its classes.

    Names alone do not show that: the classes 1 to 5 may each have the folders 1 and 2.
    """
    folders = subfolders(root)
    inside = {folder.name: {each.name for each in subfolders(folder)} for folder in folders}
    kept = []
    for folder in folders:
        inner = inside[folder.name]
        is_nested = len(inner) > 1 and inner <= inside.keys() - {folder.name}
        if is_nested and all(_has_twin(file, folder, root) for file in images_below(folder)):
            reading.warn(f"{folder} holds the other classes again, so it is no class and left out.")
        elif is_nested and not any(inside[name] for name in inner):
            raise DikiError(
                f"{folder} holds folders that are named like the classes beside it, "
                f"{listed(sorted(inner), 3)}, but with other images. Move those images to their "
                "classes, or rename the folders if it is a class itself."
            )
        else:
            kept.append(folder)
    return kept


def _has_twin(file: Path, folder: Path, root: Path) -> bool:
    twin = root / file.relative_to(folder)
    return twin.is_file() and file.is_file() and filecmp.cmp(file, twin)


def _check_apart(root: Path, names: Iterable[str]) -> None:
    """Whoever made two folders meant two classes."""
    first: dict[str, str] = {}
    for name in map(str.strip, names):
        if first.setdefault(label_key(name), name) != name:
            raise DikiError(
                f"{root} has the folders {first[label_key(name)]!r} and {name!r}, which would be "
                "one class, since case does not count in a name. Rename one, or join them."
            )


def _without_links_between(found: Found, reading: Reading) -> Found:
    """An image that several classes reach belongs to the one that holds it without a link."""
    ways: dict[str, list[tuple[int, Path]]] = defaultdict(list)
    for folder, images in found.items():
        real, is_link = folder.resolve(), folder.is_symlink()
        for image in images:
            target = os.path.realpath(image)
            is_direct = target == str(real / image.relative_to(folder))
            ways[target].append((is_link + 2 * (not is_direct), image))
    linked = {image for its in ways.values() for links, image in its if links > min(its)[0]}
    kept = {}
    for folder, images in found.items():
        kept[folder] = [image for image in images if image not in linked]
        if count := len(images) - len(kept[folder]):
            reading.warn(
                f"{folder} reaches {count} of the set's images a second time, by a link. They "
                "count only in the class where they lie."
            )
    return kept


def _of_same_folders(root: Path, found: Found, reading: Reading) -> list[str]:
    """Folds, years or splits of an unknown name look like classes that all hold the same ones."""
    inner = [
        {image.relative_to(folder).parts[0] for image in images if image.parent != folder}
        for folder, images in found.items()
        if images and label_key(folder.name) not in reading.taught
    ]
    shared = sorted(set.intersection(*inner)) if len(inner) > 1 else []
    if len(shared) < 2:
        return []
    return [
        f"The classes of {root} are {listed([folder.name for folder in found], 3)}, though each "
        f"holds the folders {listed(shared, 3)}. If those are the classes, give one of the former."
    ]
