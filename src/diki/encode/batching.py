"""The one loop that takes images to the model a batch at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from diki.backbone.hardware import Hardware
from diki.data.batches import Decoded, batched
from diki.errors import UnreadableImageError
from diki.progress import Progress, silent

T = TypeVar("T")
Work = Callable[[Tensor, list[int]], Iterable[T]]  # uint8 pixels and their rows, to a result each
Batch = dict[int, Decoded]  # readable images, by row


def each_result(
    work: Work[T], images: Iterable[tuple[int, Decoded]], hardware: Hardware
) -> Iterator[tuple[Decoded, T | None]]:
    """Each numbered image with its result, or None if it is unreadable, in constant memory."""
    return in_batches(lambda batch: work(pixels_of(batch.values()), [*batch]), images, hardware)


def in_batches(
    work: Callable[[Batch], Iterable[T]], images: Iterable[tuple[int, Decoded]], hardware: Hardware
) -> Iterator[tuple[Decoded, T | None]]:
    """As `each_result`, for work that needs more of an image than one square of pixels."""

    def results_of(readable: Batch) -> dict[int, T]:
        results: dict[int, T] = {}
        for rows in batched(readable, hardware.batch_size):  # which may have been halved meanwhile
            with torch.no_grad():
                results.update(zip(rows, work({row: readable[row] for row in rows}), strict=True))
        return results

    for batch in batched(images, hardware.batch_size):
        readable = {row: image for row, image in batch if image.pixels is not None}
        results = hardware.fitting_memory(partial(results_of, readable))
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
    """The results for the images of `rows` as one tensor on the CPU. All must be readable."""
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
