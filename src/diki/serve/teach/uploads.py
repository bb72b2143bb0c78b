"""Turn uploaded files into pictures to keep, and pictures into JPEGs for a browser."""

import io
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath

from diki.data.colours import levels_of_set
from diki.data.file_kinds import RAW, has_image_suffix, is_tiff, unsupported_kind
from diki.data.images import (
    MAX_PIXELS,
    Decoded,
    ImageSource,
    Preprocessing,
    decode,
    digest,
    read_picture,
)
from diki.data.origins import Origin, example_id
from diki.model.sketches import sketch
from diki.serve.teach.catalogue import Entry, Picture

THUMBNAIL, LARGE = 256, 1280  # pixels on the longer side
_NAME_LENGTH = 200


def entries_of(
    files: Sequence[tuple[str, bytes]], preprocessing: Preprocessing, max_pixels: int = MAX_PIXELS
) -> tuple[Preprocessing, list[Entry | str]]:
    """Make each file's entry, or say why not. A task's first deep images set its levels."""
    images = [decode(content, preprocessing, max_pixels=max_pixels) for _, content in files]
    extents = [image.extent for image in images if image.extent]
    if extents and preprocessing.levels is None:
        levels = levels_of_set([extents])
        return entries_of(files, replace(preprocessing, levels=levels), max_pixels)
    pairs = zip(files, images, strict=True)
    return preprocessing, [_entry(*file, image, preprocessing) for file, image in pairs]


def _entry(name: str, content: bytes, image: Decoded, preprocessing: Preprocessing) -> Entry | str:
    """Make an upload's entry. Its file gets its id and a known suffix, never the uploaded name."""
    name = re.split(r"[/\\]", name)[-1][-_NAME_LENGTH:]
    unsupported = unsupported_kind(name, content)
    if image.pixels is None or image.scale_problem or (unsupported is RAW and is_tiff(content)):
        return unsupported.reason if unsupported else str(image.error or image.scale_problem)
    identity = example_id(digest(image.pixels))
    file = identity + (PurePath(name).suffix.lower() if has_image_suffix(name) else "")
    origins = (Origin(f"upload/{name}"),)  # so that `--forget` and the search for copies can use it
    sketched = sketch(image.pixels)
    picture = Picture(
        identity,
        file,
        len(content),
        origins,
        image.size,
        sketch=sketched,
        is_deep=bool(image.extent),
    )
    return Entry(picture, content, jpeg(content, THUMBNAIL, preprocessing))


def jpeg(source: ImageSource, side: int, preprocessing: Preprocessing) -> bytes:
    """Encode a picture anew as JPEG, since an upload's own bytes are never sent to a browser."""
    picture = read_picture(source, at_least=side, scaler=preprocessing.scaler())
    picture.thumbnail((side, side))
    picture.save(encoded := io.BytesIO(), "JPEG", quality=85, comment=b"")
    return encoded.getvalue()
