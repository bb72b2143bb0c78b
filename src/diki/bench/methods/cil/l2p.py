"""Learning to Prompt (Wang et al., CVPR 2022) in its class-incremental form."""

import torch
import torch.nn.functional as F
from torch import Tensor

from diki.backbone.tower import Rows
from diki.bench.methods.cil.incremental import Incremental, Parameters
from diki.bench.methods.prompts.prompting import insert

_POOL = 10
_LENGTH = 10
_CHOSEN = 4


class CilL2p(Incremental):
    """One pool of input prompts for all tasks; each image takes its best four. For `cil`."""

    def to_train(self, generator: torch.Generator) -> dict[str, Tensor]:
        if self.taught:
            return {f"pool.{name}": tensor for name, tensor in self.saved("pool").items()}
        tower = self.backbone.image
        shape = (_POOL, _LENGTH, tower.shape.width)
        pool = {
            "pool.match": self.start(generator, _POOL, tower.features),
            "pool.rows": self.start(generator, *shape),
        }
        if self.options.residual:  # the rows are then keys
            pool["pool.values"] = self.start(generator, *shape, values=True)
        return pool

    def features(
        self, parameters: Parameters, pixels: Tensor, queries: Tensor, stage: int | None
    ) -> tuple[Tensor, Tensor]:
        """The extra loss is −Σ cos(q, key) over the chosen keys."""
        cosines, chosen = (queries @ F.normalize(parameters["pool.match"]).T).topk(_CHOSEN)
        rows = parameters["pool.rows"][chosen].flatten(1, 2)
        if self.options.residual:
            branch = {0: Rows(rows, parameters["pool.values"][chosen].flatten(1, 2))}
            return self.read_class_token(pixels, branch), -cosines.sum()
        tower = self.backbone.image
        x = tower.run(insert(tower.embed(pixels), rows, 1))
        prompted = tower.project(tower.norm(x[:, 1 : 1 + rows.shape[1]]))
        return prompted.float().mean(1), -cosines.sum()
