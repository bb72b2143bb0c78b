"""A labelled set made ready for learning: each image decoded once and encoded once."""

import torch
from torch import Tensor

from diki import parallel
from diki.backbone.model import Backbone
from diki.learning.augmentation import crop_and_flip
from diki.learning.branch import Branch
from diki.learning.encoding import Features, adapted_pass, frozen_pass
from diki.learning.intake import Intake
from diki.learning.progress import Progress


class Examples:
    """Row r of every tensor here is image r of the intake; an unused image's row is zero."""

    def __init__(
        self, backbone: Backbone, intake: Intake, progress: Progress, frozen: Features | None = None
    ):
        """`frozen` is every row's features, if the caller already has them."""
        self.backbone = backbone
        self.intake = intake
        self.targets = intake.targets
        self.features = frozen or self._encode(torch.cat([intake.train, intake.val]), progress)

    def batches(self, rows: Tensor) -> tuple[Tensor, ...]:
        return rows.split(self.backbone.hardware.batch_size) if len(rows) else ()

    def through(self, branch: Branch, rows: Tensor, augment_seed: int | None = None) -> Tensor:
        """Unit embeddings of one batch of this process's rows, on the device, with a gradient."""
        pixels = self.intake.pixels[rows]
        if augment_seed is not None:
            seeds = [augment_seed + row for row in rows.tolist()]
            pixels = crop_and_flip(pixels, seeds, least_area=0.7, flip=True)
        return adapted_pass(self.backbone.image, pixels, branch.rows())

    @torch.no_grad()
    def adapted(self, branch: Branch, rows: Tensor, progress: Progress) -> Tensor:
        """Unit embeddings with the branch fully on, filled in for `rows`."""
        embeddings = torch.zeros_like(self.features.embedding)
        batches = self.batches(parallel.own(rows))
        for done, batch in enumerate(batches, 1):
            embeddings[batch] = self.through(branch, batch).cpu()
            progress("Measuring", done, len(batches))
        parallel.add_up([embeddings])
        return embeddings

    def _encode(self, rows: Tensor, progress: Progress) -> Features:
        tower = self.backbone.image
        embedding = torch.zeros(len(self.targets), tower.features)
        texture = torch.zeros(len(self.targets), tower.shape.width)
        batches = self.batches(parallel.own(rows))
        for done, batch in enumerate(batches, 1):
            features = frozen_pass(tower, self.intake.pixels[batch])
            embedding[batch], texture[batch] = features.embedding, features.texture
            progress("Encoding", done, len(batches))
        parallel.add_up([embedding, texture])
        return Features(embedding, texture)
