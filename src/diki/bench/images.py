"""Images as a method sees them: no names, no labels, and never encoded twice in the same way."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from diki import parallel
from diki.backbone.model import Backbone
from diki.bench.cache import Cache, key_of, set_key, tensor_key
from diki.data.batches import batched, decode_all
from diki.data.labelled import LabelledSet
from diki.errors import DikiError
from diki.learning.branch import Branch
from diki.learning.encoding import Adaptation, Features, adapted_passes, frozen_pass
from diki.learning.progress import Progress, silent

Encode = Callable[[Tensor, list[int]], Tensor]  # uint8 pixels and their row numbers, to features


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
        tower = self._backbone.image

        def encode(pixels: Tensor, rows: list[int]) -> Tensor:
            features = frozen_pass(tower, pixels)
            return torch.cat([features.embedding, features.texture], dim=1)

        embedding, texture = self.encode(encode, key="frozen").tensor_split([tower.features], 1)
        return Features(embedding, texture)

    def pixels(self, rows: Sequence[int]) -> Tensor:
        """uint8, (rows, size, size, 3), decoded anew."""
        return next(self._batches(rows, len(rows)))[0]

    def encode(
        self, encode: Encode, rows: Sequence[int] | None = None, *, key: str | None = None
    ) -> Tensor:
        """`encode(pixels, rows)` over all images or some, in batches and without a gradient.

        Give a `key` that names everything that `encode` depends on, and the result is cached.
        """
        rows = range(len(self)) if rows is None else rows
        if key is None:
            return self._encode(encode, rows)
        return self._cached(key, dict.fromkeys(rows, 1.0), encode)

    def adapted(self, requests: Sequence[Adaptation]) -> Tensor:
        gates: dict[Branch, dict[int, float]] = defaultdict(dict)
        for row, branch, gate in requests:
            gates[branch][row] = gate
        found: dict[tuple[Branch, int], Tensor] = {}
        for branch, by_row in gates.items():
            key = key_of(tensor_key(branch.parameters), branch.blocks, branch.sigmoid)
            embeddings = self._cached(key, by_row, partial(self._adapt, branch, by_row))
            found.update(zip(((branch, row) for row in by_row), embeddings, strict=True))
        return torch.stack([found[request.branch, request.row] for request in requests])

    def _adapt(
        self, branch: Branch, gates: dict[int, float], pixels: Tensor, rows: list[int]
    ) -> Tensor:
        requests = [Adaptation(at, branch, gates[row]) for at, row in enumerate(rows)]
        return adapted_passes(self._backbone.image, pixels, requests)

    def _cached(self, key: str, gates: dict[int, float], encode: Encode) -> Tensor:
        key = key_of(self.key, key)
        saved = self._cache.read(key)
        entries = [tuple(pair) for pair in saved["entries"].tolist()] if saved else []
        known = dict(zip(entries, saved["features"], strict=True)) if saved else {}
        if new := [entry for entry in gates.items() if entry not in known]:
            started = time.perf_counter()
            known.update(zip(new, self._encode(encode, [row for row, _ in new]), strict=True))
            seconds = time.perf_counter() - started + (float(saved["seconds"]) if saved else 0)
            entry_pairs = torch.tensor(list(known), dtype=torch.float64)
            features = torch.stack(list(known.values()))
            self._cache.write(key, {"entries": entry_pairs, "features": features}, seconds)
        return torch.stack([known[entry] for entry in gates.items()])

    @torch.no_grad()
    def _encode(self, encode: Encode, rows: Sequence[int]) -> Tensor:
        share = rows[parallel.rank() :: parallel.count()]
        found: dict[int, Tensor] = {}
        for pixels, batch in self._batches(share, self._backbone.hardware.batch_size):
            found.update(zip(batch, encode(pixels, batch).float().cpu(), strict=True))
            self._progress("Encoding", len(found), len(share))
        everywhere: dict[int, Tensor] = {}
        for its_rows, features in parallel.gather((list(found), _stacked(found))):
            everywhere.update(zip(its_rows, features, strict=True))
        return torch.stack([everywhere[row] for row in rows])

    def _batches(self, rows: Sequence[int], size: int) -> Iterator[tuple[Tensor, list[int]]]:
        sources = (self._data.images[row] for row in rows)
        decoded = decode_all(sources, self._backbone.preprocessing, ahead=size)
        for batch in batched(zip(rows, decoded, strict=True), size):
            pixels = []
            for row, image in batch:
                if image.pixels is None:
                    raise DikiError(f"Cannot read {image.problem(row, self._data.source)}.")
                pixels.append(torch.from_numpy(image.pixels))
            yield torch.stack(pixels), [row for row, _ in batch]


def _stacked(found: dict[int, Tensor]) -> Tensor:
    """One tensor travels between processes far faster than its rows would."""
    return torch.stack(list(found.values())) if found else torch.empty(0)
