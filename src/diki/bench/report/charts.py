"""The charts of a protocol's runs and of a study."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes

from diki.bench.metrics import spread
from diki.bench.report.entries import Entry
from diki.bench.report.tables import HEADINGS, Figures, figure_text, measured
from diki.review.figures import literal, new_figure, png

Panel = Callable[[Axes], None]
Style = dict[str, Any]
_PAIRS = [colormaps["tab20"](at) for at in range(20)]
_COLOURS = [*_PAIRS[::2], *_PAIRS[1::2], *(colormaps["tab20b"](at) for at in range(0, 20, 2))]
_MARKERS, _LINES = "os^DvPX", ("-", "--", ":", "-.")


def styles_of(entries: Sequence[Entry]) -> dict[str, Style]:
    """By label, for all of a report's charts: a colour for each method, a shape for each variant.

    The methods that are on the most charts get the strongest colours.
    """
    labels: dict[str, set[str]] = {}
    protocols: dict[str, set[str]] = {}
    for entry in entries:
        labels.setdefault(entry.runs[0]["method"], set()).add(entry.label)
        protocols.setdefault(entry.runs[0]["method"], set()).add(entry.protocol)
    styles = {}
    for at, method in enumerate(sorted(labels, key=lambda name: (-len(protocols[name]), name))):
        for number, label in enumerate(sorted(labels[method])):
            marker, line = _MARKERS[number % len(_MARKERS)], _LINES[number % len(_LINES)]
            styles[label] = {"color": _COLOURS[at % len(_COLOURS)], "marker": marker, "ls": line}
    return styles


def protocol_chart(entries: Sequence[Entry], styles: dict[str, Style]) -> bytes | None:
    """A panel is drawn only if it shows something that the table does not."""
    if len(entries[0].matrix) < 2:
        return None
    transfers = [entry.spread("transfer")["mean"] or 0 for entry in entries]
    panels = [_sequence, _trade] if max(transfers) - min(transfers) >= 1 else [_sequence]
    figure = new_figure(3 + 4 * len(panels), max(3.6, 0.22 * len(entries)))
    for axes, draw in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        draw(axes, entries, styles)
        _tidy(axes)
    figure.legend(loc="outside right upper", frameon=False, fontsize=9)
    return png(figure)


def study_chart(
    title: str, rows: Sequence[Figures], metrics: Sequence[str], more: Sequence[Panel] = ()
) -> bytes:
    """A panel for each metric, with a row for each arm, and then those of `more`."""
    panels: list[Panel] = [
        *(partial(_dots, rows, metric) for metric in measured(rows, metrics)),
        *more,
    ]
    figure = new_figure(2.6 + 2.9 * len(panels), 1.6 + 0.38 * len(rows))
    figure.suptitle(literal(title))
    grid = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, draw in zip(grid, panels, strict=True):
        draw(axes)
        _tidy(axes)
    grid[0].set_yticks(range(len(rows)), [row["label"] for row in rows])
    return png(figure)


def _sequence(axes: Axes, entries: Sequence[Entry], styles: dict[str, Style]) -> None:
    for entry in entries:
        means = [spread(row)["mean"] or 0 for row in entry.matrix]
        axes.plot(means, label=literal(entry.label), markersize=4, **styles[entry.label])
    tasks = list(map(literal, entries[0].tasks))
    axes.set_xticks(range(len(tasks)), tasks, rotation=45, ha="right")
    axes.set(title="Accuracy over the sequence", xlabel="after learning", ylabel="mean of tasks")


def _trade(axes: Axes, entries: Sequence[Entry], styles: dict[str, Style]) -> None:
    for entry in entries:
        transfer, last = (entry.spread(metric)["mean"] for metric in ("transfer", "last"))
        if transfer is not None and last is not None:
            axes.plot(transfer, last, markersize=8, alpha=0.85, **styles[entry.label])
    axes.set(title="Transfer against Last", xlabel="Transfer", ylabel="Last")


def _dots(rows: Sequence[Figures], metric: str, axes: Axes) -> None:
    """A bar is the standard deviation over seeds."""
    shown = [(at, row) for at, row in enumerate(rows) if row[metric]["mean"] is not None]
    for series in {row.get("series") for _, row in shown} - {"", None}:
        points = [(row[metric]["mean"], at) for at, row in shown if row["series"] == series]
        axes.plot(*zip(*points, strict=True), color="C0", alpha=0.4)
    for at, row in shown:
        mean = row[metric]["mean"]
        axes.errorbar(mean, at, xerr=row[metric]["std"], marker="o", color="C0")
        text = figure_text(metric, {"mean": mean})
        axes.annotate(text, (mean, at), (0, 5), textcoords="offset points", ha="center", size=8)
    axes.set_yticks(range(len(rows)), [""] * len(rows))
    axes.set_ylim(len(rows) - 0.5, -0.7)
    axes.margins(x=0.2)
    axes.set_title(HEADINGS[metric], fontsize=10)


def _tidy(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
