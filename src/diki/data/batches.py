"""Images decoded in threads, a little ahead of whoever uses them."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np
import xxhash

from diki.data.images import ImageSource, path_of, read_picture
from diki.data.preprocessing import Preprocessing
from diki.errors import UnreadableImageError

T = TypeVar("T")
_WORKERS = min(os.cpu_count() or 1, 16)
_OVERSAMPLING = 3  # a JPEG reduced less than this scales to nearly the full decode's pixels


class Decoded(NamedTuple):
    path: str | None
    pixels: np.ndarray | None  # uint8, (size, size, 3)
    error: str | None

    def problem(self, row: int, source: str) -> str:
        return f"{self.path or f'image {row} of {source}'}: {self.error}"


def digest(pixels: np.ndarray) -> int:
    """Names a picture whatever its file is called. It fits a signed 64-bit integer."""
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(pixels).data) >> 1


def decode(source: ImageSource, preprocessing: Preprocessing) -> Decoded:
    try:
        picture = read_picture(source, at_least=_OVERSAMPLING * preprocessing.size)
    except UnreadableImageError as error:
        return Decoded(path_of(source), None, str(error))
    return Decoded(path_of(source), preprocessing.square(picture), None)


def decode_all(
    sources: Iterable[ImageSource], preprocessing: Preprocessing, *, ahead: int
) -> Iterator[Decoded]:
    """In order, and in constant memory however many sources there are."""
    with ThreadPoolExecutor(_WORKERS) as pool:
        pending: deque[Future[Decoded]] = deque()
        for source in sources:
            pending.append(pool.submit(decode, source, preprocessing))
            if len(pending) > ahead + _WORKERS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch
