"""The pictures that come to a task, each encoded once, and only if it is needed."""

from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from diki.data.batches import Decoded
from diki.encode.batching import stacked
from diki.encode.encoder import Encoder
from diki.encode.features import Features
from diki.fit.edit import FeaturesOf
from diki.progress import Progress
from diki.task.examples import Examples

_ROUNDING = 0.25  # of the way to the next example, a picture's features may be off by


class NewImageFeatures:
    def __init__(self, encoder: Encoder, progress: Progress):
        self._encoder = encoder
        self._progress = progress
        self._readers: dict[int, Callable[[], Decoded]] = {}  # by digest
        self._encoded: dict[object, dict[int, Tensor]] = defaultdict(dict)

    @property
    def offered(self) -> Container[int]:
        return self._readers.keys()

    def offer(self, digest: int, read: Callable[[], Decoded]) -> None:
        self._readers[digest] = read

    def features(self, digests: Sequence[int], like: Examples) -> Features:
        """With the parts that those examples have, and through their branch."""
        encoder = self._encoder.with_parts(like.features.parts)
        branch = like.tuning.branch if like.tuning else None

        def work(pixels: Tensor, rows: list[int]) -> Tensor:
            return encoder.features(pixels, branch).matrix(like.features.parts)

        known = self._encoded[tuple(like.features.parts), branch and branch.fingerprint()]
        if new := [each for each in digests if each not in known]:
            images = (self._readers[each]() for each in new)
            found = stacked(work, new, images, encoder.backbone.hardware, progress=self._progress)
            known.update(zip(new, found.half(), strict=True))
        matrix = torch.stack([known[each] for each in digests])
        return Features.of_matrix(matrix, like.features.widths)


def recognised(examples: Examples, offered: Container[int], features_of: FeaturesOf) -> Examples:
    """The examples, with a hash for each that had none and is among the offered pictures.

    Format 1 kept its images' hashes apart from their features, so the features pair them.
    """
    nameless = (examples.digests < 0).nonzero()[:, 0]
    again = [each for each in examples.unkept.tolist() if each in offered]
    if not len(nameless) or not again:
        return examples
    parts = examples.features.parts
    stored = examples.features[nameless].matrix(parts).double()
    given = features_of(again, examples).matrix(parts).double()
    gaps, nearest = torch.cdist(given, stored).min(0)
    apart = torch.cdist(stored, stored)
    same = gaps < _ROUNDING * apart.masked_fill(apart < 1e-6, torch.inf).amin(1)
    found = torch.tensor(again)[nearest[same]]
    return replace(examples, digests=examples.digests.index_put((nameless[same],), found))
