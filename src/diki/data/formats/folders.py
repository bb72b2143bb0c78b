"""Layouts in which the folders' names give the labels, and perhaps the splits."""

import filecmp
import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from diki.data.folders import subfolders
from diki.data.inventory import Inventory
from diki.data.labels import label_key, number_key
from diki.data.names import (
    PHOTOS,
    SPLITS,
    containers_among,
    is_series,
    says_mask,
    split_of,
    splits_among,
    unlabelled_among,
)
from diki.data.reading import Entry, Reading, ReadOptions
from diki.data.sorted_index import INDEX, meanings_for
from diki.errors import DikiError, listed


@dataclass
class Tree:
    """A folder, with every image below it."""

    path: Path
    images: list[Path]
    taught: frozenset[str]

    @cached_property
    def branches(self) -> dict[str, "Tree"]:
        below, depth = defaultdict(list), len(self.path.parts)
        for image in self.images:
            if len(image.parts) > depth + 1:
                below[image.parts[depth]].append(image)
        return {name: Tree(self.path / name, its, self.taught) for name, its in below.items()}

    @cached_property
    def folders(self) -> dict[str, "Tree"]:
        """The branches, but for those whose name says that they have no label yet."""
        names = [name for name, tree in self.branches.items() if tree.loose]
        waiting = unlabelled_among(names) | (unlabelled_among(self.branches) - {*names})
        waiting = {*_untaught(self, waiting)}
        return {name: tree for name, tree in self.branches.items() if name not in waiting}

    @property
    def subfolders(self) -> list[str]:
        """The names of the branches, and of the folders on the disk that hold no image."""
        on_disk = subfolders(self.path) if self.path.is_dir() else []
        return [*dict.fromkeys([*(folder.name for folder in on_disk), *self.branches])]

    @property
    def loose(self) -> int:
        return len(self.images) - sum(len(tree.images) for tree in self.branches.values())

    def unwrapped(self, classes: Collection[str] | None = None) -> "Tree":
        """Go down through lone folders, to where the classes or the splits are.

        A split is given the `classes` of its neighbours, and holds no further split.
        """
        found = inner = self
        while not (inner.path / INDEX).is_file():
            names = {*map(label_key, inner.subfolders)}
            if len(inner.folders) > 1 or names & {*self.taught, *(classes or ())}:
                break
            if not inner.folders:
                return found
            ((name, below),) = inner.folders.items()
            if below.folders and splits_among([name]) and classes is None:
                break
            if len(inner.branches) > 1:
                found = inner
            if below.folders and found is inner and containers_among([name]):
                found = below
            inner = below
        return inner


def read_layouts(found: Inventory, options: ReadOptions) -> list[Reading]:
    """Give the readings by folders that fit, each with what speaks against it."""
    tree, readings = Tree(found.root, found.images, options.taught).unwrapped(), []
    real_path = cache(os.path.realpath)  # the layouts share their images
    for format, read in LAYOUTS.items():
        reading = Reading(format)
        if options.data_format in (None, format):
            read(reading, tree, options)
        if not reading.labelled:
            continue
        if tree.path.name != found.root.name:
            inner = tree.path.relative_to(found.root).as_posix()
            note = f"has images in the one folder {inner!r}, which is read in its place."
            reading.notes.append(f"{found.root} {note}")
        if len(reading.labelled) < tree.loose and not options.taught:
            reading.doubts.append(f"most images of {tree.path} lie in no folder")
        _count_links_once(reading, real_path, options)
        readings.append(reading)
    return readings


def _class_folders(reading: Reading, tree: Tree, options: ReadOptions) -> None:
    """CLASS/…"""
    _add_classes(reading, tree, "", options)
    _doubt_splits(reading, tree)
    if _has_splits_inside(tree):
        reading.doubts.append("they hold folders that are named like splits")


def _split_folders(reading: Reading, tree: Tree, options: ReadOptions) -> None:
    """SPLIT/CLASS/…, as MVTec AD is too. A split may have no classes."""
    named = splits_among(tree.folders)
    plain = {split for name, split in named.items() if name.lower() in SPLITS}
    named = {name: it for name, it in named.items() if name.lower() in SPLITS or it not in plain}
    parts = [tree.folders[name] for name in named]
    classes = {label_key(name) for it in parts if len(it.folders) > 1 for name in it.folders}
    if len({*named.values()}) < len(named):
        reading.doubts.append(f"{listed([*named])} name one split twice")
    is_surely_split = any(
        it == "train" and name.lower() not in SPLITS for name, it in named.items()
    )
    if len(named) == 1 < len(tree.folders) and not is_surely_split:
        reading.doubts.append(f"{min(named)!r} is the only split, and may be a class")
    for part, split in zip(parts, named.values(), strict=True):
        part = part.unwrapped(classes)
        if part.folders and not _names_no_class(part):
            _add_classes(reading, part, split, options)
        else:
            reading.entries += [Entry(image, None, split) for image in part.images]


def _class_split_folders(reading: Reading, tree: Tree, options: ReadOptions) -> None:
    """CLASS/SPLIT/…"""
    if not _has_splits_inside(tree):
        return
    _add_classes(reading, tree, "", options)
    _doubt_splits(reading, tree)
    parts = [(part, split) for it in tree.folders.values() for part, split in _splits_in(it)]
    splits = {image: split for part, split in parts for image in part.images}
    reading.entries = [it._replace(split=splits.get(it.image, "")) for it in reading.entries]
    if {"", "train"} <= {entry.split for entry in reading.entries}:
        reading.doubts.append("some images lie in no split")
    inner = [name for part, _ in parts if part.folders for name in part.unwrapped().folders]
    if len(containers_among({*inner})) < len({*inner}):
        reading.doubts.append(
            f"its splits hold folders such as {inner[0]!r}, so each of {listed([*tree.folders], 3)}"
            " may be a set of its own, to give by itself"
        )


def _inner_folders(reading: Reading, tree: Tree, options: ReadOptions) -> None:
    """BATCH/CLASS/…, where the outer folders are sites, days or folds."""
    if options.data_format or (len(_shared_folders(tree)) > 1 and not _has_splits_inside(tree)):
        for part in tree.folders.values():
            _add_classes(reading, part, "", options)
        reading.folders = {"": str(tree.path)}
        reading.doubts.append(f"{listed([*tree.folders], 3)} may be the classes")


def _add_classes(reading: Reading, tree: Tree, split: str, options: ReadOptions) -> None:
    """Read each folder of `tree` as a class, which holds every image below it."""
    index = meanings_for(tree.path, options.task)
    reading.folders[split] = str(tree.path)
    names: dict[str, str] = {}
    for written, folder in tree.folders.items():
        name = unicodedata.normalize("NFC", written)
        labels, reason, inside = index.get(name, [name]), "", folder.folders.keys()
        if labels is None or not (labels or options.multi_label):
            reason = f"{name!r} is no class" + f" of {options.task!r}" * bool(options.task)
        elif len(inside) > 1 and written not in inside and inside <= tree.folders.keys():
            if all(_has_twin(image, folder.path, tree.path) for image in folder.images):
                reason = f"{name!r} holds the other classes again"
            elif not any(tree.folders[inner].folders for inner in inside):
                reading.doubts.append(f"{name!r} holds the classes beside it, with other images")
        if reason or labels is None:
            reading.left_out[reason] = [*map(str, folder.images)]
            continue
        if labels == [name] and names.setdefault(number_key(name), name.strip()) != name.strip():
            raise DikiError(
                f"{tree.path} has the folders {names[number_key(name)]!r} and {name!r}, which "
                "would be one class, since case does not count in a name. Rename one, or join them."
            )
        reading.entries += [Entry(image, tuple(labels), split) for image in folder.images]
    bare = (name for name in tree.subfolders if name not in tree.branches)
    empty = [label for name in bare for label in index.get(name, [name]) or ()]
    reading.empty[split] = [it for it in empty if not says_mask(it) and not unlabelled_among([it])]
    _doubt_classes(reading, tree)


def _doubt_classes(reading: Reading, tree: Tree) -> None:
    """Doubt that folders are classes if one is named like `images`, or all hold the same ones."""
    containers = _untaught(tree, containers_among(tree.folders))
    vague = _names_no_class(tree) or [name for name in containers if name.lower() not in PHOTOS]
    if vague and 2 * len(vague) < len(tree.folders):
        reading.notes.append(f"{tree.path / vague[0]} is read as a class.")
    elif vague:
        reading.doubts.append(f"{vague[0]!r} names no class")
    if len(shared := _shared_folders(tree)) > 1 and len(splits_among(shared)) < 2:
        sign = f"each of {listed([*tree.folders], 3)} holds the folders {listed(shared, 3)}"
        if (is_series(tree.folders) or len(shared) > len(tree.folders)) and not is_series(shared):
            reading.doubts.append(sign)
        else:
            reading.notes.append(f"In {tree.path}, {sign}. The former are read as the classes.")


def _doubt_splits(reading: Reading, tree: Tree) -> None:
    """Doubt that folders are classes if they are named like splits. A lone `train` may be one."""
    named = splits_among(tree.folders)
    nested = [name for name in named if tree.folders[name].folders]
    named = {name: named[name] for name in (*nested, *_untaught(tree, named))}
    are_words = all(name.lower() in SPLITS for name in named)
    is_several = len({*named.values()}) > 1
    if (
        (named and len(named) == len(tree.folders) and (nested or is_several))
        or (nested and (is_several or (not are_words and "train" in named.values())))
        or (is_several and not are_words)
        or any(named[name] == "train" and len(tree.folders[name].folders) > 1 for name in nested)
    ):
        reading.doubts.append(
            f"{listed([*named])} may be splits"
            + ", with no class folders in them and no table of labels" * (not nested)
        )
    elif is_several:
        reading.notes.append(f"{listed([*named])} in {tree.path} are read as classes, not splits.")


def _names_no_class(tree: Tree) -> list[str]:
    """Give a tree's one folder, if its name is like `images` or `cars_train`."""
    names = _untaught(tree, tree.folders) if len(tree.folders) == 1 else []
    return [it for it in names if containers_among([it]) or (split_of(it) and not tree.taught)]


def _untaught(tree: Tree, names: Collection[str]) -> list[str]:
    return [name for name in names if label_key(name) not in tree.taught]


def _splits_in(tree: Tree) -> list[tuple[Tree, str]]:
    inner = tree if splits_among(tree.folders) else tree.unwrapped()
    return [(inner.folders[name], split) for name, split in splits_among(inner.folders).items()]


def _has_splits_inside(tree: Tree) -> bool:
    """Say whether the classes are split: one of them in two ways, or else all of them."""
    found = [{split for _, split in _splits_in(folder)} for folder in tree.folders.values()]
    return any(len(splits) > 1 for splits in found) or (len(found) > 1 and all(found))


def _shared_folders(tree: Tree) -> list[str]:
    inner = [{*tree.folders[name].folders} for name in _untaught(tree, tree.folders)]
    return sorted(set.intersection(*inner)) if len(inner) > 1 else []


def _has_twin(file: Path, folder: Path, root: Path) -> bool:
    twin = root / file.relative_to(folder)
    return twin.is_file() and file.is_file() and filecmp.cmp(file, twin)


def _count_links_once(
    reading: Reading, real_path: Callable[[Path], str], options: ReadOptions
) -> None:
    """Keep an image where the fewest links lead to it. Among tags, a link gives it another tag."""
    ways, linked = defaultdict(list), set[Path]()
    for entry in reading.entries:
        tags = entry.labels if options.multi_label else ()
        ways[real_path(entry.image), entry.split, tags].append(entry.image)
    for paths in (paths for paths in ways.values() if len(paths) > 1):
        links = {path: sum(map(os.path.islink, (path, *path.parents))) for path in paths}
        linked |= {path for path in paths if links[path] > min(links.values())}
    if linked:
        reading.left_out["they are reached a second time, by a link"] = sorted(map(str, linked))
        reading.entries = [entry for entry in reading.entries if entry.image not in linked]


LAYOUTS: dict[str, Callable[[Reading, Tree, ReadOptions], None]] = {
    "class-folders": _class_folders,
    "split-folders": _split_folders,
    "class-split-folders": _class_split_folders,
    "inner-folders": _inner_folders,
}
