"""DualPrompt (Wang et al., ECCV 2022) in its class-incremental form."""

import torch
import torch.nn.functional as F
from torch import Tensor

from diki.backbone.tower import Rows
from diki.bench.methods.cil.incremental import Incremental, Parameters

_GENERAL_BLOCKS = (0, 1)
_EXPERT_BLOCKS = (2, 3, 4)
_LENGTH = 5


class CilDualPrompt(Incremental):
    """A general prefix for all tasks, and an expert prefix for each. For `cil`."""

    def to_train(self, generator: torch.Generator) -> dict[str, Tensor]:
        tower, stage = self.backbone.image, len(self.taught)
        trained = {f"expert.{stage}.match": self.start(generator, tower.features)}
        for stem, blocks in (("general", _GENERAL_BLOCKS), (f"expert.{stage}", _EXPERT_BLOCKS)):
            for part in ("keys", "values"):
                shape = (len(blocks), _LENGTH, tower.shape.width)
                new = self.start(generator, *shape, values=part == "values")
                trained[f"{stem}.{part}"] = self.state.get(f"{stem}.{part}", new)
        return trained

    def features(
        self, parameters: Parameters, pixels: Tensor, queries: Tensor, stage: int | None
    ) -> tuple[Tensor, Tensor]:
        """Training uses the task's own expert, and the extra loss −cos(q, its key)."""
        stages = range(len(self.taught)) if stage is None else [stage]
        match, keys, values = (
            torch.stack([parameters[f"expert.{each}.{part}"] for each in stages])
            for part in ("match", "keys", "values")
        )
        cosines, chosen = (queries @ F.normalize(match).T).max(1)
        general = map(Rows, parameters["general.keys"], parameters["general.values"])
        expert = map(Rows, keys[chosen].unbind(1), values[chosen].unbind(1))
        rows = dict(zip((*_GENERAL_BLOCKS, *_EXPERT_BLOCKS), (*general, *expert), strict=True))
        return self.read_class_token(pixels, rows), -cosines.sum()
