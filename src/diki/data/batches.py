"""Images decoded in threads, a little ahead of whoever uses them."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from types import MappingProxyType
from typing import NamedTuple, TypeVar

import numpy as np
import xxhash

from diki.data.depth import Extent
from diki.data.images import MAX_PIXELS, ImageSource, opened_picture, path_of
from diki.data.preprocessing import Preprocessing
from diki.errors import UnreadableImageError

T = TypeVar("T")
_WORKERS = min(os.cpu_count() or 1, 16)
_OVERSAMPLING = 3  # a JPEG reduced less than this scales to nearly the full decode's pixels


class Decoded(NamedTuple):
    """An image under one preprocessing. If it was read under several, `views` has them all."""

    path: str | None
    pixels: np.ndarray | None  # uint8, (size, size, 3)
    error: str | None
    size: tuple[int, int] = (0, 0)  # of the image as it was stored
    warning: str | None = None
    extent: Extent | None = None  # of a deep image's values
    misfit: str | None = None  # why the levels for deep images do not suit it
    views: Mapping[Preprocessing, "Decoded"] = MappingProxyType({})
    again: Callable[..., "Decoded"] | None = None  # reads it under others, if that can be done

    def under(self, preprocessing: Preprocessing) -> "Decoded":
        return self.views[preprocessing]._replace(views=self.views) if self.views else self

    def problem(self, row: int, source: str) -> str:
        name = self.path or f"image {row} of {source}"
        return f"{name}: {self.error or self.misfit or self.warning}"


def digest(pixels: np.ndarray) -> int:
    """Names a picture whatever its file is called. It fits a signed 64-bit integer."""
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(pixels).data) >> 1


def decode(
    source: ImageSource | Decoded, *preprocessings: Preprocessing, max_pixels: int = MAX_PIXELS
) -> Decoded:
    """Under the first of those, and unreadable unless it can be read under all."""
    if isinstance(source, Decoded):  # the server decodes an upload before it joins a batch
        is_stale = not source.error and any(each not in source.views for each in preprocessings)
        return source.again(*preprocessings) if source.again and is_stale else source
    views: dict[Preprocessing, Decoded] = {}
    try:
        for each in sorted(preprocessings, key=lambda each: each.verbatim):
            if each not in views:
                views |= _views(source, each, preprocessings, max_pixels)
    except UnreadableImageError as error:
        return Decoded(path_of(source), None, str(error))
    return views[preprocessings[0]]._replace(views=views)


def _views(
    source: ImageSource, first: Preprocessing, wanted: Sequence[Preprocessing], max_pixels: int
) -> dict[Preprocessing, Decoded]:
    """Under `first`, and under those of `wanted` that the same reading of the file serves."""
    path, scaler, at_least = path_of(source), first.scaler(), _OVERSAMPLING * first.size
    squares: dict[object, np.ndarray] = {}
    views = {}
    with opened_picture(source, scaler, at_least=at_least, max_pixels=max_pixels) as picture:
        for each in wanted:
            if picture.is_plain or (each.levels, each.verbatim) == (first.levels, first.verbatim):
                if (shape := (each.size, each.shorter_side)) not in squares:
                    squares[shape] = each.square(picture.rgb)
                facts = picture.size, picture.warning, scaler.extent, scaler.misfit
                views[each] = Decoded(path, squares[shape], None, *facts)
    return views


def decode_all(
    sources: Iterable[ImageSource], *preprocessings: Preprocessing, ahead: int
) -> Iterator[Decoded]:
    """In order, and in constant memory however many sources there are."""
    with ThreadPoolExecutor(_WORKERS) as pool:
        pending: deque[Future[Decoded]] = deque()
        try:
            for source in sources:
                pending.append(pool.submit(decode, source, *preprocessings))
                if len(pending) > ahead + _WORKERS:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)  # Ctrl-C waits for no image that has not begun


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch
