"""Self-contained pages: one template engine, which escapes everything, and inline pictures."""

import base64
import io
from collections.abc import Sequence
from functools import cache
from typing import Any

from PIL import Image, ImageDraw


@cache
def _templates() -> Any:
    from jinja2 import Environment, PackageLoader, StrictUndefined  # it would slow a cold start

    return Environment(
        loader=PackageLoader("diki.review"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def render(template: str, **values: Any) -> bytes:
    return _templates().get_template(template).render(**values).encode(errors="backslashreplace")


def inline(content: bytes, kind: str = "png") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def with_region(picture: Image.Image, region: Sequence[float]) -> Image.Image:
    """Draw a box, given in shares of the picture's sides, so that it shows on any ground."""
    marked, box = picture.copy(), [a * b for a, b in zip(region, picture.size * 2, strict=True)]
    width = max(max(picture.size) // 200, 1)
    for colour, times in (("black", 2), ("white", 1)):
        ImageDraw.Draw(marked).rectangle(box, outline=colour, width=times * width)
    return marked


def inline_picture(picture: Image.Image) -> str:
    encoded = io.BytesIO()
    picture.save(encoded, "JPEG", quality=88)
    return inline(encoded.getvalue(), "jpeg")
