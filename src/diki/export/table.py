"""The file of `predict --out`, which a later run of the same job goes on with.

Rows are appended as they come, so the file is its own record of what is done. Each ends with the
name of its job, which thus also shows that the row is whole. Parquet cannot be appended to, so its
rows gather in JSON lines beside it until the job ends.
"""

import csv
import json
import os
import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from diki.data.images import ImageSource, batched, decode, path_of
from diki.data.labels import valid_text
from diki.data.video import file_and_time, frame_name, is_on_disk, is_video
from diki.errors import DikiError
from diki.export.rows import Row, columns, csv_row, line_of_cells, prediction_in
from diki.model.question import Question
from diki.results import Prediction
from diki.store.atomic import check_writable, draft, publish, sweep

SUFFIXES = (".csv", ".jsonl", ".parquet")
_ROWS_AT_ONCE = 4096
_FOREIGN = (
    "has other columns, rows or text than `predict --out` writes, as after another program saved "
    "it, and is left as it is"
)
_OTHER_JOB = "was begun with other options or other versions of tasks, or in another folder"
_ANEW = "Give --out another name, or delete the file"

Listener = Callable[[Prediction], None]


@dataclass(frozen=True)
class Job:
    """What is asked of every image. Rows of two jobs never share a file."""

    question: Question
    top: int | None
    has_promise: bool
    options: object  # all else that an answer depends on

    @property
    def name(self) -> str:
        versions = {name: task.version for name, task in self.question.tasks.items()}
        facts = self.question.backbone.checkpoint.fingerprint, versions, self.ranks, self.options
        return f"j{xxhash.xxh3_64_hexdigest(ascii(facts).encode())[:12]}"

    @property
    def ranks(self) -> range:
        labels = len(self.question.labels)
        return range(1, min(self.top or labels, labels) + 1)

    @property
    def keys(self) -> list[str]:
        optional = ["accepted"] * self.has_promise + ["labels"] * self.question.multi_label
        ranked = [f"{key}_{rank}" for rank in self.ranks for key in ("label", "score")]
        return [*columns(optional), *ranked, "warning", "job"]


class Table:
    def __init__(self, file: Path, job: Job):
        file = file.resolve() if file.is_symlink() else file
        self._file, self._job, self._name, self._keys = file, job, job.name, job.keys
        self._here = xxhash.xxh32_hexdigest(os.fsencode(Path.cwd()))
        self._stale: dict[int, str] = {}  # the images whose rows were dropped
        self._is_csv, self._is_parquet = (file.suffix.lower() == it for it in (".csv", ".parquet"))
        self._lines = file.with_name(f"{file.name}.unfinished.jsonl") if self._is_parquet else file
        self._done, self._repeats = np.empty(0, np.uint64), np.empty(0, np.int64)

    @contextmanager
    def opened(self, on_resumed: Sequence[Listener]) -> Iterator[None]:
        """Take up the rows that are there, and finish the file if the block ends well."""
        from filelock import FileLock, Timeout

        check_writable(self._file)
        lock = self._file.with_name(f".{self._file.name}.lock")
        try:
            with FileLock(lock, blocking=False, thread_local=False):
                try:
                    self._take_up(on_resumed)
                    with self._lines.open("ab", buffering=0) as self._output:
                        yield
                        os.fsync(self._output.fileno())
                    if self._is_parquet:
                        self._write_parquet()
                finally:
                    with suppress(OSError):  # Windows deletes it as the lock is released
                        lock.unlink()
        except Timeout:
            raise DikiError(f"Another run is writing {self._file}. Wait, or stop it.") from None

    def lacks(self, source: ImageSource) -> bool:
        """Say whether an image still needs a row. One that is given twice gets two."""
        if (path := path_of(source)) is None:
            return True
        self._stale.pop(key := _key(path), None)
        at = int(self._done.searchsorted(np.uint64(key)))
        if at == len(self._done) or self._done[at] != key or not self._repeats[at]:
            return True
        self._repeats[at] -= 1
        return False

    def unnamed(self) -> Iterator[str]:
        """List, once all images have been named, the others whose rows need a new answer."""
        yield from self._stale.values()

    def _name_for(self, image: str | None) -> str:
        """A relative path means the same image only from the same folder."""
        is_relative = image and not Path(image).is_absolute()
        return f"{self._name}-{self._here}" if is_relative else self._name

    def append(self, found: Prediction) -> None:
        row = found.to_dict()
        for rank, entry in zip(self._job.ranks, found.top, strict=False):
            row |= {f"label_{rank}": entry.label, f"score_{rank}": entry.score}
        row |= {"warning": found.warning, "job": self._name_for(found.image)}
        line = _line(csv_row(row, self._keys) if self._is_csv else json.dumps(row))
        try:
            while line:
                line = line[self._output.write(line) :]
        except OSError as error:
            raise DikiError(
                f"Cannot write {self._lines} ({error.strerror}). Free some space, and run the "
                "same command to go on."
            ) from error

    def _take_up(self, on_resumed: Sequence[Listener]) -> None:
        """Write the lines anew, without a cut-off last one and those that no longer hold."""
        for each in {self._file, self._lines}:
            sweep(each.parent, of=each.name)
        source, keys = self._lines if self._lines.exists() else self._file, array("Q")
        next(self._rows(self._file), None)  # a file of another job is not replaced at the end

        def lines() -> Iterator[bytes]:
            if self._is_csv:
                yield _line(line_of_cells(self._keys))
            written = source.stat().st_mtime if source.exists() else 0.0
            for row, found in self._rows(source):
                image = found.image or ""
                image = image if found.time is None else frame_name(image, found.time)
                if not self._still_holds(found, written):
                    if is_on_disk(image) and not is_video(image):
                        self._stale[_key(image)] = image
                else:
                    keys.append(_key(image))
                    for listener in on_resumed:
                        listener(found)
                    yield _line(line_of_cells(row.values()) if self._is_csv else json.dumps(row))

        with draft(self._lines, lines(), like=source) as drafted:
            publish(drafted, self._lines, replace=True)
        self._done, self._repeats = np.unique(np.array(keys, np.uint64), return_counts=True)

    def _still_holds(self, found: Prediction, written: float) -> bool:
        """An image is answered again if its file has changed since, or can now be read.

        The row of a path that leads nowhere comes back only if that path is named again.
        """
        image = found.image or ""
        if found.error is not None:
            views = self._job.question.views
            return is_on_disk(image) and decode(image, *views).error == found.error
        with suppress(OSError, ValueError):
            return not written < Path(image).stat().st_mtime <= time.time()
        return True

    def _rows(self, file: Path) -> Iterator[tuple[Row, Prediction]]:
        """Read a file's rows, or refuse it. Only a last line may be cut off."""
        if not file.exists():
            return
        try:
            for row, following in pairwise(chain(self._records(file), [None])):
                assert row is not None
                job = (row.get("job") or "").rstrip("\0")
                if following is None and self._is_cut(file, job):
                    return
                found = prediction_in(row)
                if not job or None in row:  # a line or a cell that someone added
                    raise _refusal(file, _FOREIGN)
                if job != self._name_for(found.image) or found.image is None:
                    raise self._not_of_this_job(file, found)
                if self._is_csv:  # only a cut-off line may end in the midst of a character
                    "".join(row.values()).encode()
                yield row, found
        except (ValueError, TypeError, AttributeError, csv.Error) as error:
            raise _refusal(file, _FOREIGN) from error

    def _is_cut(self, file: Path, job: str) -> bool:
        """Say whether the last line, which names that job, lacks its end."""
        if file == self._file and self._is_parquet:
            return False
        with file.open("rb") as opened:
            opened.seek(-1, os.SEEK_END)
            return opened.read() != b"\n" and self._name_for(".").startswith(job)

    def _records(self, file: Path) -> Iterator[Row]:
        if file == self._file and self._is_parquet:
            import pyarrow.parquet

            with file.open("rb") as opened:
                table = pyarrow.parquet.ParquetFile(opened)
                self._check_columns(file, table.schema_arrow.names)
                for batch in table.iter_batches(_ROWS_AT_ONCE):
                    yield from batch.to_pylist()
            return
        with file.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as opened:
            if self._is_csv:
                reader = csv.DictReader(opened)
                self._check_columns(file, reader.fieldnames or self._keys)
                yield from reader
                return
            for line in filter(str.strip, opened):
                yield _json_row(line)

    def _check_columns(self, file: Path, names: Sequence[str]) -> None:
        if [*names] != self._keys:
            raise _refusal(file, _OTHER_JOB if names[-1] == "job" else _FOREIGN)

    def _not_of_this_job(self, file: Path, found: Prediction) -> DikiError:
        tasks = self._job.question.tasks
        if found.task in tasks and found.version != (now := tasks[found.task].version):
            return _refusal(
                file,
                f"was begun with version {found.version} of {found.task!r}, which is now {now}",
                f"To go on, run `diki undo` with --to {found.version}. Or else: {_ANEW.lower()}",
            )
        pathless = "holds answers for images that had no path, so none can be known as done"
        return _refusal(file, pathless if found.image is None else _OTHER_JOB)

    def _write_parquet(self) -> None:
        import pyarrow
        import pyarrow.parquet

        schema = _schema(self._keys)
        with draft(self._file, b"", like=self._lines) as drafted, drafted.open("wb") as opened:
            with pyarrow.parquet.ParquetWriter(opened, schema) as writer:
                for rows in batched(self._records(self._lines), _ROWS_AT_ONCE):
                    writer.write_table(pyarrow.Table.from_pylist([*map(_valid, rows)], schema))
            opened.flush()
            os.fsync(opened.fileno())
            opened.close()
            publish(drafted, self._file, replace=True)
        self._lines.unlink()


def _refusal(file: Path, cause: str, remedy: str = _ANEW) -> DikiError:
    return DikiError(f"{file} {cause}. {remedy}.")


def _line(text: str) -> bytes:
    return f"{text}\n".encode()


def _json_row(line: str) -> Row:
    """A line of ours that was cut off gives an empty row. A power cut may leave zeros in it."""
    try:
        row: Row = json.loads(line)
    except ValueError:
        if line.endswith("\n") or not '{"image"'.startswith(line[:8].rstrip("\0")):
            raise
        return {}
    if not row.get("job"):
        raise ValueError("a whole line names no job")
    return row


def _key(path: str) -> int:
    """Hash an image's place, however its path is spelled."""
    path, time = file_and_time(path)
    place = f"{os.path.abspath(path)} {time and round(time, 3)}"  # noqa: PTH100
    return xxhash.xxh3_64_intdigest(place.encode(errors="backslashreplace"))


def _valid(row: Row) -> Row:
    """Parquet takes only Unicode, and these keys may hold a file's name."""
    keys = filter(row.get, ("image", "warning", "error"))
    return {**row, **{key: valid_text(row[key]) for key in keys}}


def _schema(keys: Sequence[str]) -> Any:
    import pyarrow as pa

    types = {
        **dict.fromkeys(("score", "novelty", "time"), pa.float64()),
        **dict.fromkeys(("familiar", "accepted"), pa.bool_()),
        "top": pa.list_(pa.struct({"label": pa.string(), "score": pa.float64()})),
        "labels": pa.list_(pa.string()),
        "region": pa.list_(pa.int64()),
    }
    return pa.schema({key: types.get(key.partition("_")[0], pa.string()) for key in keys})
