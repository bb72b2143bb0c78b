"""Read any supported form of labelled set as its training, validation and test parts."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from diki.data.archives import zip_readers
from diki.data.formats import kind_of_file
from diki.data.images import from_bgr, path_of
from diki.data.labelled import LabelledSet, LazyImages, ReadOptions, UnlabelledError
from diki.data.layouts import Readers, folder_readers, ready
from diki.data.manifests import read_manifest
from diki.data.origins import absolute
from diki.data.pairs import is_dataset, is_frame, read_dataset, read_frame, read_pairs
from diki.data.split_names import PLAIN_SPLIT_NAMES, by_split
from diki.data.video import frame_names, group_of, is_video
from diki.errors import DikiError, UsageError

Data: TypeAlias = str | os.PathLike[str] | Iterable[Any] | LabelledSet

_FORMS = "Give a folder of class folders, a zip of one, or a CSV file."


class SplitReader:
    """The splits of some data. Each is read when it is asked for."""

    def __init__(self, data: Data, reading: ReadOptions | None = None):
        self._name = os.fspath(data) if isinstance(data, str | os.PathLike) else "The dataset"
        self._reading = reading or ReadOptions()
        self._folder: str | None = None
        self._readers = self._readers_of(data)

    def first(self, *splits: str) -> LabelledSet:
        """Read the first of `splits` that the data has, or all the data if it is not split."""
        if present := [split for split in ("", *splits) if split in self._readers]:
            found = filter(None, map(self.get, present[:-1]))
            return next(found, None) or self._read(present[-1])
        raise DikiError(
            f"{self._name} is split into {', '.join(self._readers)} and has no "
            f"{next(iter(splits), 'unsplit')} part. Give the part that you mean."
        )

    def get(self, split: str) -> LabelledSet | None:
        """Read exactly that split. Return None if it is missing or has no labels."""
        try:
            return self._read(split) if split in self._readers else None
        except UnlabelledError as error:
            self._reading.warn(f"The {split} part is not used. {error}")
            return None

    def _read(self, split: str) -> LabelledSet:
        if not len(data := self._readers[split]()):
            raise UnlabelledError(
                f"No images were found in {data.source}. Put each class's images in a folder of "
                "its own, or list them in a CSV file with the columns path and label."
            )
        if self._reading.every:
            data = _with_frames(data, self._reading.every)
        if self._reading.bgr:
            given = data.images
            data = replace(data, images=LazyImages(lambda r: from_bgr(given[r]), range(len(data))))
        return replace(data, folder=self._folder) if data.folder is None else data

    def _readers_of(self, data: Data) -> Readers:
        reading = self._reading
        if isinstance(data, LabelledSet):
            return {"": lambda: data}
        if isinstance(data, str | os.PathLike):
            return self._readers_at(Path(data).expanduser())
        if is_frame(data):
            return ready(by_split(self._name, read_frame(data, reading)))
        if is_dataset(data):
            return {"": partial(read_dataset, data, reading)}
        if isinstance(data, Mapping):
            inner = replace(reading, bgr=False)  # or the colours would be swapped twice
            parts = {key: partial(_read_whole, it, inner) for key, it in data.items()}
            return by_split(self._name, parts, " Give classes as (image, label) pairs.")
        return {"": partial(read_pairs, data, reading.multi_label)}

    def _readers_at(self, path: Path) -> Readers:
        if not os.path.exists(path):  # noqa: PTH110 (false for impossible names too)
            raise DikiError(f"{path} does not exist. {_FORMS}")
        is_table = path.is_file() and path.suffix.lower() != ".zip"
        self._folder = absolute(path.parent if is_table else path)
        if path.is_dir():
            return folder_readers(path, self._reading)
        if path.suffix.lower() == ".zip":
            return zip_readers(path, self._reading)
        if kind := kind_of_file(path):
            raise DikiError(
                f"{path} is one image. {_FORMS}" if kind is True else f"{path}: {kind.reason}."
            )
        return ready(by_split(self._name, read_manifest(path, self._reading)))


def _with_frames(data: LabelledSet, every: float) -> LabelledSet:
    """Put its frames in place of each video. They are one group, unless the video is in one."""
    rows: list[int] = []
    names: dict[int, str] = {}
    groups: list[str] = []
    for row, path in enumerate(map(path_of, data.images)):
        frames = frame_names(path, every) if path and is_video(path) else []
        group = data.group(row) or (group_of(path) if path and frames else "")
        names |= dict(enumerate(frames, len(rows)))
        rows += [row] * max(len(frames), 1)
        groups += [group] * max(len(frames), 1)
    images = LazyImages(lambda at: names.get(at) or data.images[rows[at]], range(len(rows)))
    return replace(data.take(rows), images=images, groups=groups)


def read_labelled(data: Data, *splits: str, reading: ReadOptions | None = None) -> LabelledSet:
    return with_groups(SplitReader(data, reading).first(*splits), reading or ReadOptions())


def with_groups(data: LabelledSet, reading: ReadOptions) -> LabelledSet:
    """Return the set, or raise an error if a group column was named and it has no groups."""
    if reading.group_column and not any(data.groups):
        raise UsageError(
            f"There are no groups in a column {reading.group_column!r} of {data.source}. Give a "
            "table or a dataset with that column filled in, or (image, label, group) triples."
        )
    return data


def _read_whole(data: Data, reading: ReadOptions) -> LabelledSet:
    return SplitReader(data, reading).first()


def default_name(data: Data) -> str | None:
    """Name a task after its folder or table, or the folder above one with a name like `train`."""
    if not isinstance(data, str | os.PathLike):
        return None
    path = Path(absolute(data))
    names = [path.stem if path.is_file() else path.name, *(above.name for above in path.parents)]
    return next(
        (name for name in names if name.lower() not in (*PLAIN_SPLIT_NAMES, "metadata")), None
    )
