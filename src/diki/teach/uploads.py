"""Uploaded files as pictures to keep, and pictures as a browser can show them."""

import io
import os
import re
from collections.abc import Callable
from pathlib import PurePath

from diki.data.batches import Decoded, digest
from diki.data.formats import RAW, has_image_suffix, is_tiff, unsupported_kind
from diki.data.images import ImageSource, read_picture
from diki.errors import UnreadableImageError
from diki.task.examples import example_id
from diki.teach.catalogue import Entry, Picture

THUMBNAIL, LARGE = 256, 1280  # pixels on the longer side
_NAME_LENGTH = 200


def entry_of(name: str, content: bytes, decode: Callable[[bytes], Decoded]) -> Entry:
    """Its file is named by its pixels, with one of the known suffixes. Its own name stays text."""
    name = re.split(r"[/\\]", name)[-1][-_NAME_LENGTH:]
    image, unsupported = decode(content), unsupported_kind(name, content)
    if image.pixels is None or (unsupported is RAW and is_tiff(content)):
        raise UnreadableImageError(unsupported.reason if unsupported else image.error)
    identity = example_id(digest(image.pixels))
    suffix = PurePath(name).suffix.lower() if has_image_suffix(name) else ""
    names = (f"upload{os.sep}{name}",)  # so that `--forget` and the search for copies can use it
    picture = Picture(identity, identity + suffix, len(content), names, image.size)
    return Entry(picture, content, jpeg(content, THUMBNAIL))


def jpeg(source: ImageSource, side: int) -> bytes:
    """Always encoded anew: an upload's own bytes are never sent to a browser."""
    picture = read_picture(source, at_least=side)
    picture.thumbnail((side, side))
    picture.save(encoded := io.BytesIO(), "JPEG", quality=85, comment=b"")
    return encoded.getvalue()
