"""A labelled set made ready for learning: each image decoded once and encoded once."""

import torch
from torch import Tensor

from diki import parallel
from diki.backbone.branch import Branch
from diki.data.decoded_set import DecodedSet
from diki.encode.batching import Work, stacked
from diki.encode.encoder import Encoder
from diki.progress import Progress


class TrainingSet:
    """Row r of every tensor here is image r of the decoded set; an unused image's row is zero."""

    def __init__(self, encoder: Encoder, decoded: DecodedSet, progress: Progress):
        self.backbone = encoder.backbone
        self.decoded = decoded
        self.targets = decoded.targets
        self._encoder = encoder
        self._progress = progress
        frozen = self._encoded(lambda pixels, _: encoder.frozen(pixels), "Encoding")
        self.features = encoder.named(frozen)

    def batches(self, rows: Tensor) -> tuple[Tensor, ...]:
        """One step's rows, in pieces that fit the device."""
        return rows.split(self.backbone.hardware.batch_size) if len(rows) else ()

    def adapted(self, branch: Branch) -> Tensor:
        """Unit embeddings with the branch fully on."""
        return self._encoded(lambda pixels, _: self._encoder.through(branch, pixels), "Measuring")

    def _encoded(self, work: Work[Tensor], stage: str) -> Tensor:
        def encode(rows: list[int]) -> Tensor:
            images, hardware = map(self.decoded.image, rows), self.backbone.hardware
            return stacked(work, rows, images, hardware, stage=stage, progress=self._progress)

        used = torch.cat([self.decoded.train, self.decoded.val])
        found = parallel.by_rows(encode, used.tolist())
        if len(used) == len(self.targets):
            return found
        return torch.zeros(len(self.targets), found.shape[1]).index_copy_(0, used, found)
