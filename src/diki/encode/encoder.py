"""A backbone's passes, behind the cache if there is one."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from torch import Tensor

from diki.backbone.branch import Branch
from diki.backbone.model import Backbone
from diki.data.batches import digest
from diki.encode import passes
from diki.encode.features import ADAPTED, EMBEDDING, Features, Part, head_shares
from diki.encode.passes import Adaptation


class Cache(Protocol):
    def tensors(self, keys: Sequence[str], compute: Callable[[list[int]], Tensor]) -> Tensor: ...


class Encoder:
    """Its frozen parts are those of a new task and any of `more`, so one entry serves all uses."""

    def __init__(self, backbone: Backbone, cache: Cache | None = None, more: Iterable[Part] = ()):
        self.backbone = backbone
        self._cache = cache
        self._more = frozenset(more) - {ADAPTED}

    def with_parts(self, parts: Iterable[Part]) -> "Encoder":
        return Encoder(self.backbone, self._cache, parts)

    @property
    def parts(self) -> list[Part]:
        return sorted({*head_shares(self.backbone.depth), *self._more})

    def frozen(self, pixels: Tensor) -> Tensor:
        """The parts side by side, (images, all their widths). `named` tells them apart."""
        parts = self.parts

        def compute(rows: list[int]) -> Tensor:
            return passes.frozen_pass(self.backbone.inference, pixels[rows], parts).matrix(parts)

        recipe = " ".join(part.name for part in parts)
        return self._remembered(((image, recipe) for image in pixels), len(pixels), compute)

    def named(self, frozen: Tensor) -> Features:
        tower, parts = self.backbone.inference, self.parts
        widths = {
            part: tower.features if part == EMBEDDING else tower.shape.width for part in parts
        }
        return Features.of_matrix(frozen, widths)

    def features(self, pixels: Tensor, branch: Branch | None = None) -> Features:
        """The frozen parts and, with a branch, the embedding through it."""
        features = self.named(self.frozen(pixels))
        return features.with_adapted(self.through(branch, pixels)) if branch else features

    def through(self, branch: Branch, pixels: Tensor) -> Tensor:
        """Unit embeddings with the branch fully on."""
        return self.adapted(pixels, [Adaptation(row, branch, 1.0) for row in range(len(pixels))])

    def adapted(self, pixels: Tensor, requests: Sequence[Adaptation]) -> Tensor:
        """The unit embedding for each request."""

        def compute(positions: list[int]) -> Tensor:
            wanted = [requests[position] for position in positions]
            return passes.adapted_passes(self.backbone.inference, pixels, wanted)

        recipes = ((pixels[row], f"{branch.fingerprint()} {w}") for row, branch, w in requests)
        return self._remembered(recipes, len(requests), compute)

    def _remembered(
        self,
        recipes: Iterable[tuple[Tensor, str]],
        count: int,
        compute: Callable[[list[int]], Tensor],
    ) -> Tensor:
        if self._cache is None:
            return compute(list(range(count)))
        keys = [f"{digest(image.numpy())} {recipe}" for image, recipe in recipes]
        return self._cache.tensors(keys, compute)


class Encoded(Protocol):
    """Some images, as answering needs them: one batch of a user's, or a benchmark's whole set."""

    @property
    def frozen(self) -> Features: ...

    def adapted(self, requests: Sequence[Adaptation]) -> Tensor: ...


class EncodedBatch:
    def __init__(self, encoder: Encoder, pixels: Tensor):
        self._encoder = encoder
        self._pixels = pixels
        self.frozen = encoder.features(pixels)

    def adapted(self, requests: Sequence[Adaptation]) -> Tensor:
        return self._encoder.adapted(self._pixels, requests)
