"""Running a study, and writing `studies/NAME.json` and `studies/NAME.png`."""

from collections.abc import Sequence

from diki import parallel
from diki.bench.machine import describe_machine
from diki.bench.runner import Bench, write_json
from diki.bench.studies.base import Result, Study
from diki.store.atomic import write_whole


def run_study(study: Study, bench: Bench, seeds: Sequence[int]) -> Result:
    bench.results.clear()
    measured, figure = study.measure(bench, seeds)
    result = {
        "study": study.name,
        "varies": study.varies,
        "finding": study.finding,
        "protocol": bench.name,
        "backbone": bench.backbone.checkpoint.name,
        "precision": bench.backbone.hardware.precision,
        "hardware": describe_machine(bench.backbone.hardware),
        "seeds": list(seeds),
        "settings": bench.protocol.settings.get("studies", {}),
        "metrics": list(study.metrics),
        "runs": [*bench.results.values()],
        **measured,
    }
    folder = bench.out / "studies"
    write_json(folder / f"{study.name}.json", result)
    parallel.once(lambda: write_whole(folder / f"{study.name}.png", figure))
    return result
