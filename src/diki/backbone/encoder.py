"""Turn pixels into named features: the passes through the image tower, and the batching loop."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from diki.backbone.adapters import Adapters
from diki.backbone.cache import Cache
from diki.backbone.frames import PatchReader
from diki.backbone.hardware import Hardware
from diki.backbone.model import Backbone
from diki.backbone.tower import Branch, ImageTower, RowsByBlock, side_by_side
from diki.data.images import Decoded, Preprocessing, batched, digest
from diki.errors import UnreadableImageError
from diki.reporting import Progress, silent

T = TypeVar("T")
Work = Callable[[Tensor, list[int]], Iterable[T]]  # uint8 pixels and their rows, to a result each
Batch = dict[int, Decoded]  # readable images, by row


class Part(NamedTuple):
    """One kind of feature vector: the tower's output, or a token statistic after `block`."""

    kind: str  # "embedding", "adapted", "mean" or "deviation"
    block: int = 0

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.block}" if self.block else self.kind

    @classmethod
    def named(cls, name: str) -> "Part":
        kind, _, block = name.partition("-")
        return cls(kind, int(block or 0))


EMBEDDING = Part("embedding")  # the frozen model's output, which is compared with text
ADAPTED = Part("adapted")  # what comes out of a task's branch
BRANCH_WEIGHT = Part("weight")  # (images, 1): how far that branch was on, if not fully
Shares = Mapping[Part, float]  # how much of the variance each part gets; they sum to 1


def two_thirds_block(depth: int) -> int:
    """Give the block where tokens are first read: 8 of 12."""
    return max(2 * depth // 3, 1)


def head_shares(depth: int) -> Shares:
    """Weigh the parts that a head reads. Inner tokens keep detail that captions never name."""
    middle, late = two_thirds_block(depth), math.ceil(5 * depth / 6)
    inner = {Part("mean", middle), Part("deviation", middle), Part("mean", late)}
    return {EMBEDDING: 1 / 2} | dict.fromkeys(sorted(inner), 1 / 2 / len(inner))


def gate_shares(depth: int) -> Shares:
    """Weigh the parts that a gate reads. Gates compete, so a change would upset stored tasks."""
    return {EMBEDDING: 2 / 3, Part("mean", two_thirds_block(depth)): 1 / 3}


@dataclass(frozen=True)
class Features:
    """The features of some images. Each part is (images, width), in unit rows, on the CPU."""

    parts: Mapping[Part, Tensor]

    @property
    def embedding(self) -> Tensor:
        return self.parts[EMBEDDING]

    def __len__(self) -> int:
        return len(next(iter(self.parts.values())))

    def __getitem__(self, rows: Tensor | slice | list[int]) -> "Features":
        return Features({part: values[rows] for part, values in self.parts.items()})

    def only(self, parts: Iterable[Part]) -> "Features":
        return Features({part: self.parts[part] for part in parts})

    def with_adapted(self, embeddings: Tensor, weights: Tensor | None = None) -> "Features":
        weighted = {} if weights is None else {BRANCH_WEIGHT: weights[:, None]}
        return Features({**self.parts, ADAPTED: embeddings, **weighted})

    def to(self, dtype: torch.dtype) -> "Features":
        return Features({part: values.to(dtype) for part, values in self.parts.items()})

    def matrix(self, parts: Iterable[Part]) -> Tensor:
        """Put the given parts side by side, in fp32."""
        return torch.cat([self.parts[part] for part in parts], dim=1).float()

    @property
    def widths(self) -> dict[Part, int]:
        return {part: values.shape[1] for part, values in self.parts.items()}

    @staticmethod
    def of_matrix(matrix: Tensor, widths: Mapping[Part, int]) -> "Features":
        """Split a matrix back into its parts, keeping its precision."""
        return Features(dict(zip(widths, matrix.split([*widths.values()], dim=1), strict=True)))

    @staticmethod
    def join(pieces: Sequence["Features"]) -> "Features":
        """Put the pieces one below another."""
        parts = pieces[0].parts
        return Features({part: torch.cat([each.parts[part] for each in pieces]) for part in parts})


class Adaptation(NamedTuple):
    """A request for one image's features through a branch."""

    row: int
    branch: Branch | Adapters
    branch_weight: float


@torch.no_grad()
def frozen_pass(tower: ImageTower, pixels: Tensor, parts: Sequence[Part] = ()) -> Features:
    """Take `parts`, by default those of a new task, from one pass through the frozen tower."""
    parts = parts or list(head_shares(tower.shape.depth))
    found, x, reached = {}, tower.embed(pixels), 0
    for block in sorted({part.block for part in parts if part.block}):
        x, reached = tower.run(x, start=reached, stop=block), block
        tokens = tower.normalised(x)
        mean = found[Part("mean", block)] = tokens.mean(1)
        if (deviation := Part("deviation", block)) in parts:
            found[deviation] = (tokens - mean[:, None]).square().mean(1).sqrt()
    found[EMBEDDING] = tower.finish(x, start=reached)
    return Features({part: F.normalize(found[part]).cpu() for part in parts})


def adapted_pass(tower: ImageTower, pixels: Tensor, branch: RowsByBlock) -> Tensor:
    """Give unit embeddings on the device, with a gradient for the branch."""
    return F.normalize(tower.finish(tower.embed(pixels), branch=branch))


@torch.no_grad()
def adapted_passes(backbone: Backbone, pixels: Tensor, requests: Sequence[Adaptation]) -> Tensor:
    """Make one pass for requests of one layout, however many tasks they name.

    Adapters were trained beside weights in floating point, so int8 leaves their model as it is.
    """
    rows, branches, weights = zip(*requests, strict=True)
    if isinstance(adapters := branches[0], Adapters):
        return adapters.features(backbone.named(adapters.model).image, pixels[[*rows]]).cpu()
    return adapted_pass(backbone.inference, pixels[[*rows]], side_by_side(branches, weights)).cpu()


class Encoder:
    """An encoder runs a backbone's passes, behind a cache if there is one.

    A frozen pass gives the parts of a new task and those in `more`, so one entry serves all uses.
    """

    def __init__(self, backbone: Backbone, cache: Cache | None = None, more: Iterable[Part] = ()):
        self.backbone = backbone
        self._cache = cache
        self._more = frozenset(more) - {ADAPTED}

    def with_parts(self, parts: Iterable[Part]) -> "Encoder":
        return Encoder(self.backbone, self._cache, parts)

    def cached(self, cache: Cache) -> "Encoder":
        """Put it behind that cache, unless it has one."""
        return Encoder(self.backbone, self._cache or cache, self._more)

    @property
    def parts(self) -> list[Part]:
        return sorted({*head_shares(self.backbone.depth), *self._more})

    def frozen(self, pixels: Tensor) -> Tensor:
        """Compute the frozen parts side by side, (images, total width). `as_parts` splits them."""
        parts = self.parts

        def compute(rows: list[int]) -> Tensor:
            return frozen_pass(self.backbone.inference, pixels[rows], parts).matrix(parts)

        recipe = " ".join(part.name for part in parts)
        return self._remembered(((image, recipe) for image in pixels), len(pixels), compute)

    def as_parts(self, frozen: Tensor) -> Features:
        tower, parts = self.backbone.inference, self.parts
        widths = {
            part: tower.features if part == EMBEDDING else tower.shape.width for part in parts
        }
        return Features.of_matrix(frozen, widths)

    def features(self, pixels: Tensor, branch: Branch | Adapters | None = None) -> Features:
        """Compute the frozen parts and, given a branch, the features through it."""
        features = self.as_parts(self.frozen(pixels))
        return features.with_adapted(self.through(branch, pixels)) if branch else features

    def through(self, branch: Branch | Adapters, pixels: Tensor) -> Tensor:
        """Compute unit features with the branch fully on."""
        return self.adapted(pixels, [Adaptation(row, branch, 1.0) for row in range(len(pixels))])

    def adapted(self, pixels: Tensor, requests: Sequence[Adaptation]) -> Tensor:
        """Compute unit features for each request. Their branches must have one `layout`."""

        def compute(positions: list[int]) -> Tensor:
            wanted = [requests[position] for position in positions]
            return adapted_passes(self.backbone, pixels, wanted)

        recipes = ((pixels[row], f"{branch.fingerprint()} {w}") for row, branch, w in requests)
        return self._remembered(recipes, len(requests), compute)

    def patches(self, image: Decoded, reader: PatchReader) -> Tensor:
        """Compute the patches of one frame, in int8. Alone, its attention fits the CPU's cache."""
        pixels = pixels_of([image])

        @torch.no_grad()
        def compute(positions: list[int]) -> Tensor:
            tower = self.backbone.named(reader.model).image
            return reader.tokens(tower, pixels).to("cpu", torch.int8)

        return self._remembered([(pixels[0], repr(reader))], 1, compute)[0]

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
    """The encoded images that answering needs: a user's batch, or a benchmark's whole set."""

    @property
    def frozen(self) -> Features: ...

    def adapted(self, requests: Sequence[Adaptation]) -> Tensor: ...


Views = Callable[[Preprocessing], Encoded]  # some images, as each task or zero-shot sees them
PatchesOf = Callable[[int, PatchReader, Preprocessing], Tensor]  # by an image's row, and a task's


class EncodedBatch(NamedTuple):
    encoder: Encoder
    pixels: Tensor
    frozen: Features

    def adapted(self, requests: Sequence[Adaptation]) -> Tensor:
        return self.encoder.adapted(self.pixels, requests)


def encoded_views(encoder: Encoder, images: Sequence[Decoded]) -> Views:
    """Encode images under each preprocessing on demand, with a new pass only for new pixels."""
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
        return EncodedBatch(encoder, pixels, encoder.as_parts(frozen))

    return under


def each_result(
    work: Work[T], images: Iterable[tuple[int, Decoded]], hardware: Hardware
) -> Iterator[tuple[Decoded, T | None]]:
    """Yield each numbered image with its result, or with None if it is unreadable."""
    return in_batches(lambda batch: work(pixels_of(batch.values()), [*batch]), images, hardware)


def in_batches(
    work: Callable[[Batch], Iterable[T]], images: Iterable[tuple[int, Decoded]], hardware: Hardware
) -> Iterator[tuple[Decoded, T | None]]:
    """Do as `each_result` does, for work that needs more of an image than one square of pixels."""

    def results_of(readable: Batch) -> dict[int, T]:
        results: dict[int, T] = {}
        for rows in batched(readable, hardware.batch_size):  # the size may have halved meanwhile
            with torch.no_grad():
                results.update(zip(rows, work({row: readable[row] for row in rows}), strict=True))
        return results

    for batch in batched(images, hardware.batch_size):
        readable = {row: image for row, image in batch if image.pixels is not None}
        results = hardware.retrying_smaller(partial(results_of, readable))
        for row, image in batch:
            yield image, results.get(row)


def pixels_of(images: Iterable[Decoded]) -> Tensor:
    return torch.from_numpy(np.stack([it.pixels for it in images if it.pixels is not None]))


def stacked(
    work: Work[Tensor],
    rows: Sequence[int],
    images: Iterable[Decoded],
    hardware: Hardware,
    *,
    source: str = "those given",
    stage: str = "Encoding",
    progress: Progress = silent,
) -> Tensor:
    """Stack the results for the images of `rows` as one tensor on the CPU. All must be readable."""
    matrix = torch.empty(0)
    results = each_result(work, zip(rows, images, strict=True), hardware)
    for position, (image, result) in enumerate(results):
        if result is None:
            raise UnreadableImageError(f"Cannot read {image.problem(rows[position], source)}.")
        if position == 0:
            matrix = torch.empty(len(rows), *result.shape, dtype=result.dtype)
        matrix[position] = result
        progress(stage, position + 1, len(rows))
    return matrix
