"""Stored runs, gathered over their seeds, and the reasons why some do not compare."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diki.bench.metrics import spread, summarise
from diki.errors import DikiError

Run = dict[str, Any]
_KEYS = {"protocol", "method", "variant", "backbone", "tasks", "matrix", "settings"}
_CONDITIONS: dict[str, Callable[[Run], object]] = {
    "tasks": lambda run: run["tasks"],
    "backbone": lambda run: run["settings"].get("weights", run["backbone"]),
    "splits": lambda run: run["settings"].get("splits"),
    "templates": lambda run: run["settings"].get("templates"),
    "candidate labels": lambda run: run["settings"].get("candidates"),
    "precision": lambda run: run["settings"].get("precision"),
}


@dataclass(frozen=True)
class Entry:
    """The runs of one method that differ in their seed alone."""

    runs: list[Run]

    @property
    def label(self) -> str:
        return label_of(self.runs[0])

    @property
    def protocol(self) -> str:
        return str(self.runs[0]["protocol"])

    @property
    def tasks(self) -> list[str]:
        return list(self.runs[0]["tasks"])

    @property
    def matrix(self) -> list[list[float | None]]:
        stages = zip(*(run["matrix"] for run in self.runs), strict=True)
        return [[spread(cells)["mean"] for cells in zip(*rows, strict=True)] for rows in stages]

    def spread(self, metric: str) -> dict[str, float | None]:
        return spread([run.get(metric) for run in self.runs])


def label_of(run: Run) -> str:
    return f"{run['method']}-{run['variant']}" if run["variant"] else str(run["method"])


def read_runs(folder: Path) -> list[Run]:
    """Read the files of single runs, and those that hold a run on each line."""
    files = [file for file in sorted(folder.rglob("seed-*.json")) if not _of_a_study(file, folder)]
    runs = [_checked(read_json(file, _KEYS), file) for file in files]
    for file in sorted(folder.glob("*.runs.jsonl")):
        lines = filter(bytes.strip, file.read_bytes().splitlines())
        runs += [_checked(read_json(file, _KEYS, line), file) for line in lines]
    return runs


def _of_a_study(file: Path, folder: Path) -> bool:
    return "studies" in file.relative_to(folder).parts


def _checked(run: Run, file: Path) -> Run:
    """Check a run, and work its summaries out anew, so that no table disagrees with its matrix."""
    try:
        fault = _fault_of_matrix(run)
    except (TypeError, AttributeError):
        fault = "is no table of numbers"
    if fault:
        raise DikiError(f"The matrix in {file} {fault}. Delete the file and run it again.")
    return run | summarise(run["matrix"])


def _fault_of_matrix(run: Run) -> str | None:
    matrix, tasks, settings = run["matrix"], run["tasks"], run["settings"]
    stages = settings.get("stop_after") or len(tasks)
    if not stages or [len(row) for row in matrix] != [len(tasks)] * stages:
        return f"is not {stages} rows of {len(tasks)} cells, as its tasks call for"
    for stage, row in enumerate(matrix):
        for tested, cell in enumerate(row):
            where = f"for {tasks[tested]!r} after learning {tasks[stage]!r}"
            if cell is None and (settings.get("candidates") != "seen" or tested <= stage):
                return f"has empty cells, the first {where}"
            if cell is not None and not 0 <= cell <= 100:
                return f"has {cell} {where}, which is no percentage"
    return None


def read_json(file: Path, keys: set[str], line: bytes | None = None) -> dict[str, Any]:
    """Read the object in a file, or in that line of it."""
    try:
        content = dict(json.loads(line or file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise DikiError(f"{file} is damaged ({error}). Delete it and run it again.") from error
    if missing := sorted(keys - content.keys()):
        raise DikiError(f"{file} is no result: it lacks {', '.join(missing)}. Move it elsewhere.")
    return content


def entries_of(runs: Iterable[Run]) -> list[Entry]:
    groups = defaultdict(list)
    for run in runs:
        conditions = [read(run) for read in _CONDITIONS.values()]
        key = [run["protocol"], label_of(run), conditions, run["settings"].get("options")]
        groups[json.dumps(key)].append(run)
    return sorted(map(Entry, groups.values()), key=_rank)


def _rank(entry: Entry) -> tuple[object, ...]:
    """Within each protocol, the best Last comes first, and then the best Avg."""
    figures = (-round(entry.spread(metric)["mean"] or 0, 1) for metric in ("last", "avg"))
    return (entry.protocol, *figures, entry.label)


def differences(runs: Sequence[Run]) -> list[str]:
    by_protocol = defaultdict(list)
    for run in runs:
        by_protocol[run["protocol"]].append(run)
    warnings = []
    if len(by_protocol) > 1:
        warnings.append(
            f"These runs differ in protocol ({', '.join(by_protocol)}). Each protocol has a table "
            "of its own, and figures do not compare across them."
        )
    for protocol, its_runs in by_protocol.items():
        for condition, read in _CONDITIONS.items():
            sides = defaultdict(set)
            for run in its_runs:
                sides[json.dumps(read(run))].add(label_of(run))
            if len(sides) > 1:
                groups = " against ".join(", ".join(sorted(side)) for side in sides.values())
                warnings.append(f"The runs of {protocol} differ in {condition}: {groups}.")
    return warnings
