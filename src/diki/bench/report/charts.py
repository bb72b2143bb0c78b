"""The charts of a protocol's runs and of a study."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes

from diki.bench.metrics import spread
from diki.bench.report.entries import Entry
from diki.bench.report.tables import HEADINGS, figure_text
from diki.pages.figures import literal, new_figure, png

_MARKERS = "os^"  # with ten colours, thirty methods stay distinct


def protocol_chart(entries: Sequence[Entry]) -> bytes:
    figure = new_figure(11, max(4.2, 0.22 * len(entries)))
    sequence, trade = figure.subplots(1, 2)
    for at, entry in enumerate(entries):
        style = {"color": f"C{at % 10}", "marker": _MARKERS[at // 10 % 3], "alpha": 0.85}
        means = [spread(row)["mean"] for row in entry.matrix]
        sequence.plot(means, label=literal(entry.label), markersize=4, **style)
        if (transfer := entry.spread("transfer")["mean"]) is not None:
            trade.plot(transfer, entry.spread("last")["mean"], markersize=8, **style)
    tasks = list(map(literal, entries[0].tasks))
    sequence.set_xticks(range(len(tasks)), tasks, rotation=45, ha="right")
    sequence.set(
        title="Accuracy over the sequence", xlabel="after learning", ylabel="mean of tasks"
    )
    trade.set(title="Transfer against Last", xlabel="Transfer", ylabel="Last")
    for axes in (sequence, trade):
        _tidy(axes)
    figure.legend(loc="outside right upper", frameon=False, fontsize=9)
    return png(figure)


def study_chart(study: Mapping[str, Any]) -> bytes:
    """A panel for each metric, with a row for each arm."""
    arms, metrics, curve = study["arms"], study["metrics"], study.get("gate_by_images")
    panels = len(metrics) + bool(curve)
    figure = new_figure(2 + 2.9 * panels, 1.6 + 0.38 * len(arms))
    figure.suptitle(literal(f"{study['study']}, on {study['protocol']}"))
    grid = figure.subplots(1, panels, squeeze=False)[0]
    for axes, metric in zip(grid, metrics, strict=False):
        _dots(axes, arms, metric)
    grid[0].set_yticks(range(len(arms)), [arm["label"] for arm in arms])
    if curve:
        for kind in ("coded", "shrunk"):
            grid[-1].plot([p["images"] for p in curve], [p[kind] for p in curve], "o-", label=kind)
        grid[-1].set(xscale="log", xlabel="training images", ylim=(-0.05, 1.05))
        sizes = [point["images"] for point in curve[::3]]
        grid[-1].set_xticks(sizes, map(str, sizes))
        grid[-1].minorticks_off()
        grid[-1].set_title("Gate on its own test images", fontsize=10)
        grid[-1].legend(title="covariance", frameon=False)
        _tidy(grid[-1])
    return png(figure)


def _dots(axes: Axes, arms: Sequence[Mapping[str, Any]], metric: str) -> None:
    shown = [(row, arm) for row, arm in enumerate(arms) if arm[metric]["mean"] is not None]
    for series in {arm["series"] for _, arm in shown} - {""}:
        points = [(arm[metric]["mean"], row) for row, arm in shown if arm["series"] == series]
        axes.plot(*zip(*points, strict=True), color="C0", alpha=0.4)
    for row, arm in shown:
        mean = arm[metric]["mean"]
        axes.errorbar(mean, row, xerr=arm[metric]["std"], marker="o", color="C0")
        text = figure_text(metric, {"mean": mean, "std": None})
        axes.annotate(text, (mean, row), (0, 5), textcoords="offset points", ha="center", size=8)
    axes.set_yticks(range(len(arms)), [""] * len(arms))
    axes.set_ylim(len(arms) - 0.5, -0.7)
    axes.margins(x=0.2)
    axes.set_title(HEADINGS[metric], fontsize=10)
    _tidy(axes)


def _tidy(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
