"""A fixed gate against the paper's, and the paper's by how many images its Gaussian has seen."""

from collections.abc import Sequence
from functools import partial

import torch
from matplotlib.axes import Axes

from diki.bench.methods.gaussians import gaussian_of, gaussian_state
from diki.bench.report.charts import study_chart
from diki.bench.runner import Bench
from diki.bench.studies.base import Result, Study

_POINTS = 12
_LEAST = 8


class GateStudy(Study):
    def measure(self, bench: Bench, seeds: Sequence[int]) -> tuple[Result, bytes]:
        arms, curve = self.summaries(bench, seeds), _gate_by_size(bench, seeds[0])
        figure = study_chart(self.title(bench), arms, self.metrics, [partial(_draw, curve)])
        return {"arms": arms, "gate_by_images": curve}, figure


def _gate_by_size(bench: Bench, seed: int) -> list[dict[str, float]]:
    """On the first task's test images, with the covariance as coded and shrunk."""
    setup, task = bench.setup(seed), bench.tasks[0]
    train, test = (setup.images(part).frozen.embedding for part in (task.train, task.test))
    train = train[torch.randperm(len(train), generator=torch.Generator().manual_seed(seed))]
    least = min(_LEAST, len(train))
    sizes = {round(least * (len(train) / least) ** (n / _POINTS)) for n in range(_POINTS + 1)}

    def weight(images: int, shrink: bool) -> float:
        gate = gaussian_of(gaussian_state(train[:images], shrink=shrink))
        return float(gate.weight(gate.log_density(test)).mean())

    return [
        {"images": n, "coded": weight(n, False), "shrunk": weight(n, True)} for n in sorted(sizes)
    ]


def _draw(curve: Sequence[dict[str, float]], axes: Axes) -> None:
    sizes = [point["images"] for point in curve]
    for kind in ("coded", "shrunk"):
        axes.plot(sizes, [point[kind] for point in curve], "o-", label=kind)
    axes.set(xscale="log", xlabel="training images", ylim=(-0.05, 1.05))
    axes.set_xticks(sizes[::3], map(str, sizes[::3]))
    axes.minorticks_off()
    axes.set_title("Gate on its own test images", fontsize=10)
    axes.legend(title="covariance", frameon=False)
