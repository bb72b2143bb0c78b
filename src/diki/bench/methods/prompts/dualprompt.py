"""DualPrompt (Wang et al., ECCV 2022), with its task prompts in both towers and no shared one."""

from dataclasses import dataclass

from diki.backbone.tower import Tower
from diki.bench.methods.prompts.prompting import Prompting


class DualPrompt(Prompting):
    """A prefix of keys and values for each task, chosen by a learned key."""

    @dataclass(frozen=True)
    class Options(Prompting.Options):
        length: int = 8
        depth: int = 8

    def shapes(self, tower: Tower) -> dict[str, tuple[int, ...]]:
        depth = min(self.options.depth, tower.shape.depth)
        return dict.fromkeys(("keys", "values"), (depth, self.options.length, tower.shape.width))
