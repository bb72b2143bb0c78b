"""Tables of results, and their Markdown, CSV and LaTeX forms."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from diki.bench.report.entries import Entry
from diki.data.labels import spreadsheet_text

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
}
_COLUMNS = ("transfer", "avg", "last", "trainable_parameters", "seconds", "peak_memory_mb")
_FORMATS = dict.fromkeys(_COLUMNS[3:], ",.0f") | {"map_correlation": ".2f"}
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"±": r"$\pm$", "<": r"\textless{}", ">": r"\textgreater{}", "–": "--"}


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    text_columns: tuple[str, ...] = ("Outside data", "Source")

    def markdown(self) -> str:
        def line(cells: Sequence[str]) -> str:
            return f"| {' | '.join(map(markdown_text, cells))} |"

        rule = "|" + "|".join("---" if left else "--:" for left in self._left()) + "|"
        lines = [line(self.header), rule, *map(line, self.rows)]
        return "\n".join([f"## {markdown_text(self.title)}", "", *lines, ""])

    def latex(self) -> str:
        def line(cells: Sequence[str]) -> str:
            return " & ".join(map(_latex_text, cells)) + r" \\"

        columns = "".join("l" if left else "r" for left in self._left())
        head = [r"\begin{table}", r"\centering", rf"\caption{{{_latex_text(self.title)}}}"]
        head += [rf"\begin{{tabular}}{{{columns}}}", r"\hline", line(self.header), r"\hline"]
        tail = [r"\hline", r"\end{tabular}", r"\end{table}", ""]
        return "\n".join([*head, *map(line, self.rows), *tail])

    def _left(self) -> list[bool]:
        return [at == 0 or name in self.text_columns for at, name in enumerate(self.header)]


def results_table(entries: Sequence[Entry], title: str = "") -> Table:
    header = ["Method", *(HEADINGS[metric] for metric in _COLUMNS), "Seeds", "Outside data"]
    rows = [
        [
            entry.label,
            *(figure_text(metric, entry.spread(metric)) for metric in _COLUMNS),
            str(len(entry.runs)),
            entry.runs[0].get("outside_data") or "none",
        ]
        for entry in entries
    ]
    return Table(title, header, rows)


def study_table(study: Mapping[str, Any]) -> Table:
    metrics, arms = study["metrics"], study["arms"]
    header = ["Arm", *(HEADINGS[metric] for metric in metrics)]
    rows = [[arm["label"], *(figure_text(m, arm[m]) for m in metrics)] for arm in arms]
    if any(arm["outside_data"] for arm in arms):
        header.append("Outside data")
        rows = [[*row, arm["outside_data"] or "none"] for row, arm in zip(rows, arms, strict=True)]
    return Table(f"Study {study['study']}, on {study['protocol']}", header, rows)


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
    steady = figure["std"] is None or metric == "trainable_parameters"
    return f"{figure['mean']:{form}}" + ("" if steady else f" ± {figure['std']:{form}}")


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&]", r"\\\g<0>", " ".join(text.split()))


def _latex_text(text: str) -> str:
    text = re.sub(r"[\\~^±<>–&%$#_{}]", lambda c: _LATEX.get(c[0], f"\\{c[0]}"), text)
    return " ".join(text.split())
