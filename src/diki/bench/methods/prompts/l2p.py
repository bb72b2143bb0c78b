"""Learning to Prompt (Wang et al., CVPR 2022), with one prompt a task in both towers."""

from dataclasses import dataclass

from diki.backbone.tower import Tower
from diki.bench.methods.prompts.prompting import Prompting


class L2p(Prompting):
    """Input tokens for each task, chosen by a learned key."""

    @dataclass(frozen=True)
    class Options(Prompting.Options):
        length: int = 32
        learning_rate: float = 0.001  # input tokens are far smaller than a prefix's rows

    def shapes(self, tower: Tower) -> dict[str, tuple[int, ...]]:
        return {"tokens": (self.options.length, tower.shape.width)}

    def bound(self, part: str) -> float:
        return 0.03  # about the size of a word's embedding
