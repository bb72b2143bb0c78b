"""Images as a method sees them: no names, no labels, and never encoded twice in the same way."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from diki import parallel
from diki.backbone.adapters import Adapters
from diki.backbone.encoder import Adaptation, Encoder, Features, Work, stacked
from diki.backbone.model import Backbone
from diki.backbone.tower import Branch
from diki.bench.cache import Cache, key_of, set_key
from diki.data.images import decode_all
from diki.data.labelled import LabelledSet
from diki.reporting import Progress, silent


class Images:
    def __init__(
        self, data: LabelledSet, backbone: Backbone, cache: Cache, progress: Progress = silent
    ):
        self._data = data
        self._backbone = backbone
        self._cache = cache
        self._progress = progress

    def __len__(self) -> int:
        return len(self._data)

    @cached_property
    def key(self) -> str:
        return set_key(self._data)

    @cached_property
    def frozen(self) -> Features:
        """`frozen.embedding` is the backbone's unit features, (images, features)."""
        encoder = Encoder(self._backbone, self._cache)
        return encoder.as_parts(self.encode(lambda pixels, _: encoder.frozen(pixels)))

    def pixels(self, rows: Sequence[int]) -> Tensor:
        """uint8, (rows, size, size, 3), decoded anew."""
        return self._stacked(lambda pixels, _: pixels, rows, silent)

    def encode(
        self, encode: Work[Tensor], rows: Sequence[int] | None = None, *, key: str | None = None
    ) -> Tensor:
        """`encode(pixels, rows)` over all images or some, in batches and without a gradient.

        Give a `key` that names everything that `encode` depends on, and the result is cached.
        """
        rows = range(len(self)) if rows is None else [int(row) for row in rows]
        return self._encode(encode, rows, None if key is None else dict.fromkeys(rows, key))

    def adapted(self, requests: Sequence[Adaptation]) -> Tensor:
        weights: dict[Branch | Adapters, dict[int, float]] = defaultdict(dict)
        for row, branch, weight in requests:
            weights[branch][row] = weight
        found = {branch: self._through(branch, by_row) for branch, by_row in weights.items()}
        return torch.stack([found[branch][row] for row, branch, _ in requests])

    def _through(self, branch: Branch | Adapters, weights: dict[int, float]) -> dict[int, Tensor]:
        def encode(pixels: Tensor, rows: list[int]) -> Tensor:
            requests = [Adaptation(at, branch, weights[row]) for at, row in enumerate(rows)]
            return Encoder(self._backbone).adapted(pixels, requests)

        name = branch.fingerprint()
        keys = {row: f"{name} {weight}" for row, weight in weights.items()}
        return dict(zip(weights, self._encode(encode, list(weights), keys), strict=True))

    def _encode(
        self, work: Work[Tensor], rows: Sequence[int], keys: dict[int, str] | None
    ) -> Tensor:
        """These entries are keyed by the set and the row, so that a hit needs no decoding."""

        def compute(wanted: Sequence[int]) -> Tensor:
            return self._stacked(work, wanted, self._progress).float()

        def remembered(share: list[int]) -> Tensor:
            named = [key_of(self._cache.code, self.key, row, (keys or {})[row]) for row in share]
            return self._cache.tensors(
                named, lambda missing: compute([share[at] for at in missing])
            )

        return parallel.by_rows(compute if keys is None else remembered, rows)

    def _stacked(self, work: Work[Tensor], rows: Sequence[int], progress: Progress) -> Tensor:
        hardware = self._backbone.hardware
        sources = (self._data.images[row] for row in rows)
        images = decode_all(sources, self._backbone.preprocessing, ahead=hardware.batch_size)
        return stacked(work, rows, images, hardware, source=self._data.source, progress=progress)
