"""Tables of results, and their Markdown, CSV and LaTeX forms."""

import csv
import io
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from diki.bench.report.entries import Entry
from diki.data.labels import spreadsheet_text

Figures = Mapping[str, Any]  # a label, and for each metric its mean with a spread or an interval
HEADINGS = {
    "transfer": "Transfer",
    "avg": "Avg",
    "last": "Last",
    "forgetting": "Forgetting",
    "learned": "Learned task",
    "trainable_parameters": "Parameters",
    "seconds": "Seconds",
    "peak_memory_mb": "Peak MB",
    "map_correlation": "Correlation with the frozen map",
    "tasks": "Tasks",
    "training_loss": "Final loss",
    "seeds": "Seeds",
}
_NOTES = {
    "published": ("Published Transfer / Avg / Last", "–"),
    "source": ("Source", "–"),
    "outside_data": ("Outside data", "none"),
}
_BETTER = dict.fromkeys(("transfer", "avg", "last", "learned"), max) | {"forgetting": min}
_COLUMNS = ("transfer", "avg", "last", "trainable_parameters", "seconds", "peak_memory_mb")
_FORMATS = dict.fromkeys(_COLUMNS[3:], ",.0f") | {"tasks": "d", "seeds": "d"}
_FORMATS |= dict.fromkeys(("map_correlation", "training_loss"), ".2f")
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"±": r"$\pm$", "<": r"\textless{}", ">": r"\textgreater{}", "–": "--"}


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    text_columns: tuple[str, ...] = ("Outside data", "Source", "What it is", "Leader")
    best: frozenset[tuple[int, int]] = frozenset()  # the row and column of each cell to mark

    def markdown(self) -> str:
        header, *rows = (f"| {' | '.join(cells)} |" for cells in self._as(markdown_text, "**{}**"))
        rule = "|" + "|".join("---" if left else "--:" for left in self._left()) + "|"
        return "\n".join([f"## {markdown_text(self.title)}", "", header, rule, *rows, ""])

    def latex(self) -> str:
        header, *rows = (" & ".join(c) + r" \\" for c in self._as(_latex_text, r"\textbf{{{}}}"))
        columns = "".join("l" if left else "r" for left in self._left())
        head = [r"\begin{table}", r"\centering", rf"\caption{{{_latex_text(self.title)}}}"]
        head += [rf"\begin{{tabular}}{{{columns}}}", r"\hline", header, r"\hline"]
        tail = [r"\hline", r"\end{tabular}", r"\end{table}", ""]
        return "\n".join([*head, *rows, *tail])

    def _as(self, escape: Callable[[str], str], bold: str) -> list[list[str]]:
        """The header and the rows in some markup."""
        lines = [list(map(escape, cells)) for cells in (self.header, *self.rows)]
        for row, column in self.best:
            lines[row + 1][column] = bold.format(lines[row + 1][column])
        return lines

    def _left(self) -> list[bool]:
        return [at == 0 or name in self.text_columns for at, name in enumerate(self.header)]


def results_table(entries: Sequence[Entry], title: str = "") -> Table:
    rows = [
        {"label": entry.label, "outside_data": entry.runs[0].get("outside_data")}
        | {metric: entry.spread(metric) for metric in _COLUMNS}
        | {"seeds": {"mean": len(entry.runs)}}
        for entry in entries
    ]
    return _table(title, "Method", rows, (*_COLUMNS, "seeds"))


def study_tables(study: Mapping[str, Any]) -> list[Table]:
    """Arms stay in the study's order, which is that of the thing that it varies."""
    title = f"Study {study['study']}, on {study['protocol']}"
    if "caveat" in study:
        title += f". {study['caveat']}"
    tables = [_table(title, "Arm", study["arms"], study["metrics"])]
    if contrasts := study.get("contrasts"):
        title += ": at equal learning, with 95% intervals"
        paired = _table(title, "Difference", contrasts, ("transfer", "tasks"))
        tables.append(replace(paired, best=frozenset()))
    return tables


def measured(rows: Sequence[Figures], metrics: Sequence[str]) -> list[str]:
    """The metrics that some row has. One task has no Transfer, for instance."""
    return [m for m in metrics if any(row.get(m, {}).get("mean") is not None for row in rows)]


def _table(title: str, first: str, rows: Sequence[Figures], metrics: Sequence[str]) -> Table:
    metrics = measured(rows, metrics)
    header = [first, *(HEADINGS[metric] for metric in metrics)]
    cells = [[row["label"], *(figure_text(m, row[m]) for m in metrics)] for row in rows]
    for key, (heading, blank) in _NOTES.items():
        if any(row.get(key) for row in rows):
            header.append(heading)
            cells = [[*its, row.get(key) or blank] for its, row in zip(cells, rows, strict=True)]
    best = {(row, at + 1) for at, metric in enumerate(metrics) for row in best_rows(rows, metric)}
    return Table(title, header, cells, best=frozenset(best))


def best_rows(rows: Sequence[Figures], metric: str) -> list[int]:
    """Those that show the best figure, unless all do."""
    if metric not in _BETTER:
        return []
    means = {at: row[metric]["mean"] for at, row in enumerate(rows)}
    shown = {at: round(mean, 1) for at, mean in means.items() if mean is not None}
    best = [at for at, figure in shown.items() if figure == _BETTER[metric](shown.values())]
    return best if len(best) < len(shown) else []


def results_csv(entries: Sequence[Entry]) -> str:
    """Measured runs only, as plain numbers."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    figures = [(metric, part) for metric in _COLUMNS for part in ("mean", "std")]
    names = [metric if part == "mean" else f"{metric}_std" for metric, part in figures]
    writer.writerow(["protocol", "method", "variant", "outside_data", "seeds", *names])
    for entry in entries:
        words = (
            entry.runs[0].get(key) for key in ("protocol", "method", "variant", "outside_data")
        )
        numbers = (entry.spread(metric)[part] for metric, part in figures)
        cells = [spreadsheet_text(word or "") for word in words]
        writer.writerow(
            [*cells, len(entry.runs), *("" if n is None else round(n, 2) for n in numbers)]
        )
    return text.getvalue()


def figure_text(metric: str, figure: Mapping[str, float | None]) -> str:
    form = _FORMATS.get(metric, ".1f")
    if figure["mean"] is None:
        return "–"
    if "low" in figure:
        return f"{figure['mean']:+.1f} ({figure['low']:+.1f} to {figure['high']:+.1f})"
    steady = figure.get("std") is None or metric == "trainable_parameters"
    return f"{figure['mean']:{form}}" + ("" if steady else f" ± {figure['std']:{form}}")


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&]", r"\\\g<0>", " ".join(text.split()))


def _latex_text(text: str) -> str:
    text = re.sub(r"[\\~^±<>–&%$#_{}]", lambda c: _LATEX.get(c[0], f"\\{c[0]}"), text)
    return " ".join(text.split())
