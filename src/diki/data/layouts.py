"""Work out a folder's layout: class folders, tables, splits of either, or a folder around them."""

import filecmp
import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from diki.data.folder_tables import lists_images, read_tables, report_unused, tables_in
from diki.data.folders import files_below, files_in, images_among, images_below, subfolders
from diki.data.formats import Unsupported, kind_of_file, report_unsupported
from diki.data.labelled import LabelledSet, ReadOptions, UnlabelledError
from diki.data.labels import label_key
from diki.data.sorted_index import INDEX, meanings_for
from diki.data.split_names import (
    PLAIN_SPLIT_NAMES,
    by_split,
    containers_among,
    is_one_word,
    split_of,
    splits_among,
)
from diki.errors import DikiError, listed

Readers = dict[str, Callable[[], LabelledSet]]  # by split; the key is empty for an unsplit set
_WRAPPERS = 8  # the most nested lone folders to follow, since a link could make them endless
Found = dict[Path, list[Path]]  # the images of each class folder


def folder_readers(root: Path, reading: ReadOptions) -> Readers:
    if (root / INDEX).is_file():
        return {"": partial(read_class_folders, root, reading)}
    if tables_in(root) and (sets := _sets_of_tables(root, reading)):
        return ready(sets)
    if splits := _split_folders(root):
        _report_others(root, splits.values(), reading)
        return {name: partial(_read_part, name, it, reading) for name, it in splits.items()}
    inner = _lone_folder(root)
    is_taught = any(label_key(folder.name) in reading.taught for folder in subfolders(root))
    if not inner or is_taught or not _holds_set(inner):
        return {"": partial(_read_classes, root, reading)}
    if inner.name != root.name:
        reading.warn(
            f"{root} has images in the one folder {inner.name!r}, which is read in its place."
        )
    _report_others(root, [inner], reading)
    return folder_readers(inner, reading)


def ready(sets: Mapping[str, LabelledSet]) -> Readers:
    return {split: partial(replace, data) for split, data in sets.items()}


def _sets_of_tables(root: Path, reading: ReadOptions) -> dict[str, LabelledSet]:
    """Read a folder's tables. Beside class folders only metadata counts; others may be notes."""
    by_folders = not reading.expects_table and _holds_classes(root)
    sets, fault, unfit = read_tables(root, reading, only_metadata=by_folders)
    if sets:
        names = {label_key(folder.name) for folder in subfolders(root)}
        classes = {label_key(name) for data in sets.values() for name in data.classes}
        if by_folders and names.isdisjoint(classes):
            reading.warn(f"The classes of {root} are those of its metadata table, not its folders.")
        return sets
    if fault and not by_folders and (fault.lists_images or _only_holds_images(root)):
        raise fault
    if fault and not by_folders and not any(map(_holds_set, subfolders(root))):
        reading.warn(f"The labels in {root} are taken from its folders. {fault}")
    report_unused(tables_in(root), unfit, "its folders", reading)
    return {}


def _read_part(split: str, folder: Path, reading: ReadOptions) -> LabelledSet:
    readers = folder_readers(folder, reading)
    if split not in readers and len(readers) > 1:
        raise DikiError(f"{folder} is split again, into {', '.join(readers)}. Give one of those.")
    return readers.get(split, next(iter(readers.values())))()


def _read_classes(root: Path, reading: ReadOptions) -> LabelledSet:
    folders = subfolders(root)
    splits = splits_among([folder.name for folder in folders])
    if len(set(splits.values())) > 1:
        if len(splits) == len(folders) or not all(map(is_one_word, splits)):
            raise UnlabelledError(
                f"{root} holds the splits {', '.join(splits)}, but no class folders in them and no "
                "table of labels. Put each class's images in a folder of its own, such as "
                "train/cat/."
            )
        reading.warn(f"{listed([*splits])} in {root} are read as classes, not as splits.")
    for folder in folders:
        if folder.name in splits and subfolders(folder):
            reading.warn(
                f"{folder} is read as one class. If its folders are the classes, give it in place "
                f"of {root}."
            )
    if (lone := _lone_folder(root)) and not reading.taught and _names_no_class(lone):
        raise UnlabelledError(
            f"All images of {root} lie in {lone.name!r}, which names no class. Put each class's "
            "images in a folder of its own, or list them in a CSV file of path and label. For a "
            "task of one class, name the folder for it."
        )
    if reading.expects_table:
        reading.warn(f"{root} has no table for the options, so its folders are the classes.")
    return read_class_folders(root, reading)


def _split_folders(root: Path) -> dict[str, Path]:
    """Find each split's folder. A "train" that holds images beside other classes is a class."""
    folders = {folder.name: folder for folder in subfolders(root)}
    named = splits_among(list(folders))
    nested = any(subfolders(folders[name]) or tables_in(folders[name]) for name in named)
    may_be_class = len(named) == 1 and (is_one_word(*named) or "train" not in named.values())
    if not nested or (may_be_class and len(folders) > 1):
        return {}
    plain = {split for name, split in named.items() if name.lower() in PLAIN_SPLIT_NAMES}
    is_doubtful = len(plain) < 2 and len(named) < len(folders)
    if is_doubtful and not any(_holds_set(folders[name]) for name in named):
        return {}
    chosen = [
        name
        for name, split in named.items()
        if name.lower() in PLAIN_SPLIT_NAMES or split not in plain
    ]
    return by_split(str(root), {name: folders[name] for name in chosen})


def _lone_folder(root: Path) -> Path | None:
    """Find the only subfolder with images, if any. Folders of annotations may lie beside it."""
    folders = subfolders(root)
    if len(folders) > 1:
        folders = list(islice(filter(_has_images, folders), 2))
    return folders[0] if len(folders) == 1 else None


def _has_images(folder: Path) -> bool:
    return any(map(kind_of_file, files_below(folder, {folder.parent.resolve()})))


def _names_no_class(folder: Path) -> bool:
    return bool(containers_among([folder.name]) or split_of(folder.name))


def _holds_set(folder: Path) -> bool:
    """Say whether a folder, or a chain of lone folders below it, has several folders or a table."""
    for _ in range(_WRAPPERS):
        inner = subfolders(folder)
        if len(inner) > 1 or any(lists_images(file, ReadOptions()) for file in tables_in(folder)):
            return True
        if not inner:
            break
        folder = inner[0]
    return False


def _holds_classes(folder: Path) -> bool:
    """Say whether a folder's subfolders, or those of its splits, can be classes."""
    if splits := _split_folders(folder):
        return any(tables_in(each) or _holds_classes(each) for each in splits.values())
    names = [each.name for each in subfolders(folder)]
    is_split = len(set(splits_among(names).values())) > 1
    return len(names) > 1 and not is_split and not containers_among(names)


def _only_holds_images(root: Path) -> bool:
    """Say whether every subfolder is like `images/` or `train/`, with nothing to label by."""
    folders = subfolders(root)
    containers = containers_among([folder.name for folder in folders])
    return all(
        (it.name in containers or split_of(it.name)) and not _holds_set(it) for it in folders
    )


def _report_others(root: Path, used: Iterable[Path], reading: ReadOptions) -> None:
    unused = sorted({*subfolders(root)} - {*used})
    others = [folder for folder in unused if _has_images(folder)]
    if names := [each.name for each in (*others, *images_among(files_in(root)))]:
        reading.warn(f"These images or folders of {root} are left out: {listed(names, 3)}.")


def read_class_folders(root: Path, reading: ReadOptions | None = None) -> LabelledSet:
    """Read each folder in `root` as a class, which holds every image below that folder."""
    reading = reading or ReadOptions()
    index = meanings_for(root, reading.task)
    folders = {it: unicodedata.normalize("NFC", it.name) for it in _without_copies(root, reading)}
    _check_apart(root, (name for name in folders.values() if index.get(name, [name]) == [name]))
    meanings = {folder: index.get(name, [name]) for folder, name in folders.items()}
    names = [name for meaning in meanings.values() for name in meaning or ()]
    LabelledSet.of(str(root), [], [names])  # refuses too many classes before any is walked
    unsupported: list[tuple[Path, Unsupported]] = []
    among = partial(images_among, passed_over=unsupported.append, videos=bool(reading.every))
    found = {folder: list(among(files_below(folder, {root.resolve()}))) for folder in folders}
    loose = [file.name for file in among(files_in(root))]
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
    for warning in (*passed_over, *_report_same_subfolders(root, found, reading)):
        reading.warn(warning)
    if images and loose:
        reading.warn(f"Images in no class folder of {root} are left out: {listed(loose, 3)}.")
    return LabelledSet.of(str(root), images, labels, empty=names, multi_label=reading.multi_label)


def _without_copies(root: Path, reading: ReadOptions) -> list[Path]:
    """List the class folders, without any that holds the whole set again, as some archives do.

    Files are compared, since names alone mislead: classes 1 to 5 may each have the folders 1 and 2.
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
    """Refuse two folders whose names match as labels, since their maker meant two classes."""
    first: dict[str, str] = {}
    for name in map(str.strip, names):
        if first.setdefault(label_key(name), name) != name:
            raise DikiError(
                f"{root} has the folders {first[label_key(name)]!r} and {name!r}, which would be "
                "one class, since case does not count in a name. Rename one, or join them."
            )


def _without_links_between(found: Found, reading: ReadOptions) -> Found:
    """Keep an image that several classes reach only in the class that holds it without a link."""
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


def _report_same_subfolders(root: Path, found: Found, reading: ReadOptions) -> list[str]:
    """Warn if all classes hold the same subfolders: they may really be folds, years or splits."""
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
