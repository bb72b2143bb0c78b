"""A labelled set made ready for learning: each image decoded once and encoded once."""

import torch
from torch import Tensor

from diki import parallel
from diki.backbone.branch import Branch
from diki.data.decoded_set import DecodedSet
from diki.encode.batching import Work, stacked
from diki.encode.encoder import Encoder
from diki.encode.features import Features
from diki.progress import Progress


class TrainingSet:
    """Row r of every tensor here is image r of the decoded set; an unused image's row is zero."""

    def __init__(
        self,
        encoder: Encoder,
        decoded: DecodedSet,
        progress: Progress,
        dtype: torch.dtype = torch.float32,
    ):
        self.backbone = encoder.backbone
        self.decoded = decoded
        self.targets = decoded.targets
        self._encoder = encoder
        self._progress = progress
        self._dtype = dtype
        frozen = self._encoded(lambda pixels, _: encoder.frozen(pixels).to(dtype), "Encoding")
        self.features = encoder.named(frozen)

    @property
    def training_features(self) -> Features:
        """Those of `decoded.train`. They are not copied unless an image was passed over."""
        rows = self.decoded.train
        return self.features[slice(len(rows)) if rows[-1] + 1 == len(rows) else rows]

    def batches(self, rows: Tensor) -> tuple[Tensor, ...]:
        """One step's rows, in pieces that fit the device."""
        return rows.split(self.backbone.hardware.batch_size) if len(rows) else ()

    def adapted(self, branch: Branch) -> Tensor:
        """Unit embeddings with the branch fully on."""

        def work(pixels: Tensor, rows: list[int]) -> Tensor:
            return self._encoder.through(branch, pixels).to(self._dtype)

        return self._encoded(work, "Measuring")

    def _encoded(self, work: Work[Tensor], stage: str) -> Tensor:
        def encode(rows: list[int]) -> Tensor:
            images, hardware = map(self.decoded.image, rows), self.backbone.hardware
            return stacked(work, rows, images, hardware, stage=stage, progress=self._progress)

        used = torch.cat([self.decoded.train, self.decoded.val])
        found = parallel.by_rows(encode, used.tolist())
        if len(used) == len(self.targets):
            return found
        return found.new_zeros(len(self.targets), found.shape[1]).index_copy_(0, used, found)
