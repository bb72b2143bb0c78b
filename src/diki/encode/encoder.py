"""A backbone's passes, behind the cache if there is one."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from diki.backbone.branch import Branch
from diki.backbone.model import Backbone
from diki.data.batches import Decoded, digest
from diki.data.preprocessing import Preprocessing
from diki.encode import passes
from diki.encode.batching import pixels_of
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


Views = Callable[[Preprocessing], Encoded]  # some images, as each task or zero-shot sees them


class EncodedBatch(NamedTuple):
    encoder: Encoder
    pixels: Tensor
    frozen: Features

    def adapted(self, requests: Sequence[Adaptation]) -> Tensor:
        return self.encoder.adapted(self.pixels, requests)


def encoded_views(encoder: Encoder, images: Sequence[Decoded]) -> Views:
    """An image takes another pass only where a preprocessing gives it other pixels."""
    passed: list[list[tuple[Tensor, Tensor]]] = [[] for _ in images]  # pixels and features

    @cache
    def under(preprocessing: Preprocessing) -> Encoded:
        pixels = pixels_of(image.under(preprocessing) for image in images)
        found = {
            row: features
            for row, earlier in enumerate(passed)
            for square, features in earlier
            if square.equal(pixels[row])
        }
        if new := [row for row in range(len(images)) if row not in found]:
            for row, features in zip(new, encoder.frozen(pixels[new]), strict=True):
                found[row] = features
                passed[row].append((pixels[row], features))
        frozen = torch.stack([found[row] for row in range(len(images))])
        return EncodedBatch(encoder, pixels, encoder.named(frozen))

    return under
