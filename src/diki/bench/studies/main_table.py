"""The paper's main table: every method that it compares, beside the published figures."""

from collections.abc import Sequence
from dataclasses import replace

from diki.bench.protocol import load_protocol
from diki.bench.report.published import FIGURES, ORDERS
from diki.bench.runner import Bench
from diki.bench.studies.base import Arm, Result, Study

ARMS = (
    Arm("Zero-shot", "zero-shot"),
    Arm("Upper bound", "upper-bound"),
    Arm("Continual fine-tuning", "finetune"),
    Arm("LwF", "lwf"),
    Arm("iCaRL", "icarl"),
    Arm("LwF-VR", "lwf-vr"),
    Arm("WiSE-FT", "wise-ft"),
    Arm("ZSCL*", "zscl-star"),
    Arm("ZSCL", "zscl"),
    Arm("L2P", "l2p"),
    Arm("DualPrompt", "dualprompt"),
    Arm("S-Prompts", "s-prompts"),
    Arm("DIKI", "diki", {"vote": True}),
)


class MainTable(Study):
    def measure(self, bench: Bench, seeds: Sequence[int]) -> tuple[Result, bytes]:
        result, figure = super().measure(bench, seeds)
        names = [task.name for task in bench.tasks]
        for order, paper in enumerate(map(load_protocol, ORDERS)):
            if names != [task.name for task in paper.tasks]:
                continue
            for arm in result["arms"]:
                if published := FIGURES.get(arm["label"]):
                    arm |= {"published": published.by_order[order], "source": published.source}
            used = replace(
                bench.protocol, name=paper.name, about=paper.about, backbone=paper.backbone
            )
            differs = {
                "backbone": bench.backbone.checkpoint.name != paper.backbone,
                "splits": any(task.differences for task in bench.tasks),
                "settings": used != paper,
            }
            if any(differs.values()):
                what = ", ".join(name for name, it in differs.items() if it)
                result["caveat"] = f"This run differs from the published ones in its {what}."
        return result, figure
