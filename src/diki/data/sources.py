"""Whatever a user calls a labelled set, as its training, validation and test parts."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from diki.data.folders import read_class_folders, subfolders
from diki.data.frames import is_frame, read_frame
from diki.data.images import is_image_file
from diki.data.labelled import LabelledSet
from diki.data.manifests import read_manifest
from diki.data.pairs import is_dataset, read_dataset, read_pairs
from diki.data.sorted_index import INDEX
from diki.errors import DikiError

Data: TypeAlias = str | os.PathLike[str] | Iterable[Any] | LabelledSet

logger = logging.getLogger("diki")
_SPLITS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "test": "test",
    "testing": "test",
}
_METADATA = ("metadata.csv", "metadata.jsonl")
Readers = dict[str, Callable[[], LabelledSet]]  # by split; the key is empty for an unsplit set


def read_labelled(data: Data, *splits: str, multi_label: bool = False) -> LabelledSet:
    """The first of `splits` that the data has, or all of it if it is not split."""
    readers = _readers(data, multi_label)
    for split in ("", *splits):
        if split in readers:
            return _not_empty(readers[split]())
    raise DikiError(
        f"{_name(data)} is split into {', '.join(readers)} and has no {splits[0]} part. "
        "Give the part that you mean."
    )


def read_split(data: Data, split: str, *, multi_label: bool = False) -> LabelledSet | None:
    """That very split, if the data has it."""
    if not isinstance(data, str | os.PathLike | Mapping) and not is_frame(data):
        return None
    reader = _readers(data, multi_label).get(split)
    return reader() if reader else None


def default_name(data: Data) -> str | None:
    """The name of the folder or table, or of the folder above one called `train` or the like."""
    if not isinstance(data, str | os.PathLike):
        return None
    path = Path(os.path.abspath(data))  # noqa: PTH100 (resolving would follow a link's name away)
    names = [path.stem if path.is_file() else path.name, *(above.name for above in path.parents)]
    return next((name for name in names if name.lower() not in (*_SPLITS, "metadata")), None)


def _readers(data: Data, multi_label: bool) -> Readers:
    if isinstance(data, LabelledSet):
        return {"": lambda: data}
    if isinstance(data, str | os.PathLike):
        return _path_readers(Path(data).expanduser(), multi_label)
    if is_frame(data):
        return _table_readers(data, read_frame(data, multi_label))
    if is_dataset(data):
        return {"": partial(read_dataset, data, multi_label)}
    if isinstance(data, Mapping):
        return _split_readers(data, data, multi_label)
    return {"": partial(read_pairs, data, multi_label)}


def _path_readers(path: Path, multi_label: bool) -> Readers:
    if not path.exists():
        raise DikiError(f"{path} does not exist. Give a folder of class folders, or a CSV file.")
    if path.is_file() and is_image_file(path):
        raise DikiError(f"{path} is one image. Give a folder of class folders, or a CSV file.")
    tables = [path] if path.is_file() else [path / name for name in _METADATA]
    for table in filter(Path.is_file, tables):
        return _table_readers(
            table, read_manifest(table, multi_label) or {"": LabelledSet.of(str(table), [], [])}
        )
    if (path / INDEX).is_file():
        return {"": partial(read_class_folders, path, multi_label)}
    folders = {folder.name: folder for folder in subfolders(path)}
    splits = {name: folder for name, folder in folders.items() if name.lower() in _SPLITS}
    # A class may be called "train", but then it holds images, not classes, beside other classes.
    nested = any(map(_holds_classes, splits.values()))
    if nested and (len(splits) > 1 or len(splits) == len(folders)):
        return _split_readers(path, splits, multi_label)
    if len(splits) == len(folders) > 1:
        raise DikiError(
            f"{path} holds the splits {', '.join(splits)}, but no class folders in them. "
            "Put each class's images in a folder of its own, such as train/cat/."
        )
    return {"": partial(_read_classes, path, list(splits.values()) if nested else [], multi_label)}


def _split_readers(data: Data, parts: Mapping[str, Data], multi_label: bool) -> Readers:
    read = partial(read_labelled, multi_label=multi_label)
    return _by_split(data, {name: partial(read, part) for name, part in parts.items()})


def _table_readers(table: Data, sets: Mapping[str, LabelledSet]) -> Readers:
    readers: Readers = {name: partial(_not_empty, part) for name, part in sets.items()}
    return readers if list(readers) == [""] else _by_split(table, readers)


def _read_classes(root: Path, doubtful: list[Path], multi_label: bool) -> LabelledSet:
    for folder in doubtful:
        logger.warning(
            "%s is read as one class. If its folders are the classes, give it in place of %s.",
            folder,
            root,
        )
    return read_class_folders(root, multi_label)


def _holds_classes(folder: Path) -> bool:
    return bool(subfolders(folder)) or any((folder / name).is_file() for name in _METADATA)


def _by_split(data: Data, readers: Readers) -> Readers:
    known: Readers = {}
    for name, reader in readers.items():
        split = _SPLITS.get(str(name).lower())
        if split is None or split in known:
            raise DikiError(
                f"{_name(data)} has the splits {list(readers)}. "
                "Call them train, val and test, once each."
                + (" Give classes as (image, label) pairs." if isinstance(data, Mapping) else "")
            )
        known[split] = reader
    return known


def _not_empty(data: LabelledSet) -> LabelledSet:
    if not len(data):
        raise DikiError(
            f"No images were found in {data.source}. Put each class's images in a folder of its "
            "own, or list them in a CSV file with the columns path and label."
        )
    return data


def _name(data: Data) -> str:
    return os.fspath(data) if isinstance(data, str | os.PathLike) else "The dataset"
