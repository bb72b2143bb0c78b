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
from diki.data.video import file_and_time
from diki.errors import DikiError
from diki.export.rows import Row, columns, csv_row, line_of_cells, prediction_in
from diki.model.question import Question
from diki.results import Prediction
from diki.store.atomic import check_writable, draft, publish, sweep

SUFFIXES = (".csv", ".jsonl", ".parquet")
_ROWS_AT_ONCE = 4096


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
        self._file, self._job, self._name, self._keys = file, job, job.name, job.keys
        self._is_csv, self._is_parquet = (file.suffix.lower() == it for it in (".csv", ".parquet"))
        self._lines = file.with_name(f"{file.name}.unfinished.jsonl") if self._is_parquet else file
        self._done, self._repeats = np.empty(0, np.uint64), np.empty(0, np.int64)

    @contextmanager
    def opened(self, resumed: Callable[[Prediction], None]) -> Iterator[None]:
        """Take up the rows that are there, and finish the file if the block ends well."""
        from filelock import FileLock, Timeout

        check_writable(self._file)
        lock = self._file.with_name(f".{self._file.name}.lock")
        try:
            with FileLock(lock, blocking=False, thread_local=False):
                try:
                    self._take_up(resumed)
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
        if not len(self._done) or (path := path_of(source)) is None:
            return True
        key = np.uint64(_key(path))
        at = min(int(self._done.searchsorted(key)), len(self._done) - 1)
        if self._done[at] != key or not self._repeats[at]:
            return True
        self._repeats[at] -= 1
        return False

    def append(self, found: Prediction) -> None:
        row = found.to_dict()
        for rank, entry in zip(self._job.ranks, found.top, strict=False):
            row |= {f"label_{rank}": entry.label, f"score_{rank}": entry.score}
        row |= {"warning": found.warning, "job": self._name}
        line = _line(csv_row(row, self._keys) if self._is_csv else json.dumps(row))
        try:
            while line:
                line = line[self._output.write(line) :]
        except OSError as error:
            raise DikiError(
                f"Cannot write {self._lines} ({error.strerror}). Free some space, and run the "
                "same command to go on."
            ) from error

    def _take_up(self, resumed: Callable[[Prediction], None]) -> None:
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
                if self._still_holds(found, written):
                    keys.append(_key(found.image or "", found.time))
                    resumed(found)
                    yield _line(line_of_cells(row.values()) if self._is_csv else json.dumps(row))

        with draft(self._lines, lines(), like=source) as drafted:
            publish(drafted, self._lines, replace=True)
        self._done, self._repeats = np.unique(np.array(keys, np.uint64), return_counts=True)

    def _still_holds(self, found: Prediction, written: float) -> bool:
        """An image is answered again if its file has changed since, or can now be read."""
        image = found.image or ""
        if found.error is not None:
            return decode(image, *self._job.question.views).error == found.error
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
                job = row.get("job") or ""
                is_cut = job != self._name and self._name.startswith(job.rstrip("\0"))
                if is_cut and following is None:
                    return
                found = prediction_in(row)
                if job != self._name or found.image is None:
                    raise self._refusal(file, None if is_cut else found)
                yield row, found
        except (ValueError, TypeError, AttributeError, csv.Error) as error:
            raise self._refusal(file, None) from error

    def _records(self, file: Path) -> Iterator[Row]:
        if file == self._file and self._is_parquet:
            import pyarrow.parquet

            with file.open("rb") as opened:
                table = pyarrow.parquet.ParquetFile(opened)
                if "job" not in table.schema_arrow.names:
                    raise self._refusal(file, None)
                for batch in table.iter_batches(_ROWS_AT_ONCE):
                    yield from batch.to_pylist()
            return
        with file.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as opened:
            if self._is_csv:
                reader = csv.DictReader(opened)
                if reader.fieldnames not in (None, self._keys):
                    is_ours = (reader.fieldnames or [""])[-1] == "job"
                    raise self._refusal(file, Prediction("") if is_ours else None)
                yield from reader
                return
            for line in filter(str.strip, opened):
                yield _json_row(line)

    def _refusal(self, file: Path, found: Prediction | None) -> DikiError:
        """Say why `found`, which is None for a row that no job wrote, is not of this job."""
        remedy, tasks = "Give --out another name, or delete the file", self._job.question.tasks
        if found is None:
            cause = "is not as `predict --out` writes it, and is left as it is"
        elif found.task in tasks and found.version != (now := tasks[found.task].version):
            cause = f"was begun with version {found.version} of {found.task!r}, which is now {now}"
            remedy = (
                f"To go on, run `diki undo` with --to {found.version}. Or else: {remedy.lower()}"
            )
        elif found.image is None:
            cause = "holds answers for images that had no path, so none can be known as done"
        else:
            cause = "was begun with other options, or with other versions of the bank's tasks"
        return DikiError(f"{file} {cause}. {remedy}.")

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


def _key(path: str, time: float | None = None) -> int:
    """Hash an image's place, however its path is spelled."""
    path, time = file_and_time(path) if time is None else (path, time)
    place = f"{os.path.abspath(path)} {time and round(time, 3)}"  # noqa: PTH100
    return xxhash.xxh3_64_intdigest(place.encode(errors="backslashreplace"))


def _valid(row: Row) -> Row:
    """Spell out the bytes of a file's name that are no Unicode, as CSV does."""
    texts = {key: row[key] for key in ("image", "warning", "error") if row.get(key)}
    return {
        **row,
        **{key: it.encode(errors="backslashreplace").decode() for key, it in texts.items()},
    }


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
