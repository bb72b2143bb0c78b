"""Labelled sets, written to disk from a few lines each."""

import io
import json
from collections import Counter
from functools import cache

import tiny
from PIL import Image, ImageDraw

import diki


@cache
def picture(kind):
    image = tiny.picture((90, 140, 200), 0)
    if kind != "photo":
        mode, ink = {"mask": ("L", 255), "regions": ("RGB", (128, 0, 0))}[kind]
        image = Image.new(mode, image.size)
        ImageDraw.Draw(image).ellipse((8, 8, 24, 24), fill=ink)
    image.save(saved := io.BytesIO(), "PNG")
    return saved.getvalue()


def write(root, files):
    """Write files by their paths. A content is text, bytes, or else a value for JSON."""
    for name, content in files.items():
        content = content if isinstance(content, str | bytes) else json.dumps(content)
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def images(*patterns, kind="photo", count=2):
    """Give so many files for each pattern, which has `#` for their number."""
    return {it.replace("#", str(n)): picture(kind) for it in patterns for n in range(count)}


def counts(data, **options):
    """Give the images of each class by split, as `inspect` reports them."""
    splits = diki.inspect(data, **options).splits
    return {split: dict(+Counter(part.classes)) for split, part in splits.items()}
